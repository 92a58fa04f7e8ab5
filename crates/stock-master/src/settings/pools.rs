//! Salt 3008's `worker_pools`. They only size the relay's window, so no form of them is an error.

use super::sources::Sources;
use super::value::Value;

/// As for `relay.window`.
const MOST_WORKERS: usize = 1024;

pub(super) fn workers(sources: &Sources) -> usize {
    let is_off = sources.value("worker_pools_enabled").is_some_and(Value::is_blank);
    let Some(Value::Map(pools)) = sources.value("worker_pools").filter(|_| !is_off) else {
        return 0;
    };
    let count = |(_, pool): &(Value, Value)| match pool.get("worker_count") {
        Some(&Value::Integer(count)) => usize::try_from(count).unwrap_or(0),
        _ => 0,
    };
    pools.iter().map(count).fold(0, usize::saturating_add).min(MOST_WORKERS)
}
