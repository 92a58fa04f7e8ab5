//! Reading a result that may not fit in memory.

use deadpool_postgres::Transaction;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

/// How many rows are in memory at once.
const PAGE: i32 = 4096;

/// Calls `visit` with each row of a query, in order.
pub(crate) async fn each_result(
    transaction: &Transaction<'_>,
    query: &str,
    values: &[&(dyn ToSql + Sync)],
    mut visit: impl FnMut(&Row) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let portal = transaction.bind(query, values).await?;
    loop {
        let page = transaction.query_portal(&portal, PAGE).await?;
        if page.is_empty() {
            return Ok(());
        }
        page.iter().try_for_each(&mut visit)?;
    }
}
