//! A change of the master key, as the hosts of one database share it.

use std::sync::Arc;

use saltgate_core::audit::{Actor, Audit, AuditEvent};
use saltgate_core::state::StoreError;
use saltgate_core::store::RekeyTable;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use crate::audit::write_in;
use crate::connection::{Database, in_transaction};
use crate::tables::fleet;

pub(crate) struct SharedRekey {
    pub database: Arc<Database>,
    pub audit: Arc<Audit>,
}

impl RekeyTable for SharedRekey {
    fn record(&self) -> Result<Option<String>, StoreError> {
        self.database.run(async |client| {
            Ok(client.query_one("SELECT rekey FROM fleet", &[]).await?.try_get(0)?)
        })
    }

    fn put(
        &self,
        serial: u64,
        is_finished: bool,
        record: &str,
        keys: [PublicKey; 2],
        line: Option<(&Actor, AuditEvent)>,
    ) -> Result<bool, StoreError> {
        let update = "UPDATE fleet SET rekey = $1, rekey_serial = $2 
            WHERE rekey_serial < $2 AND master = ANY($3)";
        let pins = Vec::from(keys.each_ref().map(fleet::master_pin));
        self.database.run(in_transaction(async |transaction| {
            if transaction.execute(update, &[&record, &i64::try_from(serial)?, &pins]).await? == 0 {
                return Ok(false);
            }
            if let (true, [retired, kept]) = (is_finished, &keys) {
                fleet::retire_master(transaction, retired, kept).await?;
                transaction.batch_execute("DELETE FROM pins").await?;
            }
            write_in(&self.audit, transaction, line.clone()).await?;
            transaction.batch_execute("NOTIFY saltgate").await?;
            Ok(true)
        }))
    }

    fn add_pins(&self, change: &str, pins: &[(MinionId, String)]) -> Result<(), StoreError> {
        let insert = "INSERT INTO pins (id, change, pin) SELECT id, $1, pin
            FROM unnest($2::text[], $3::text[]) AS new (id, pin) ON CONFLICT (id)
            DO UPDATE SET change = $1, pin = excluded.pin, number = excluded.number";
        pins.chunks(4096).try_for_each(|group| {
            let (ids, pins): (Vec<_>, Vec<_>) =
                group.iter().map(|(id, pin)| (id.as_str(), pin.as_str())).unzip();
            self.database.run(in_transaction(async |transaction| {
                transaction.batch_execute("LOCK pins IN SHARE ROW EXCLUSIVE MODE").await?;
                Ok(transaction.execute(insert, &[&change, &ids, &pins]).await.map(drop)?)
            }))
        })
    }

    fn pins_after(
        &self,
        change: &str,
        after: i64,
    ) -> Result<(Vec<(MinionId, String)>, i64), StoreError> {
        let query = "SELECT id, pin, number FROM pins WHERE change = $1 AND number > $2";
        self.database.run(async |client| {
            let (mut pins, mut last) = (Vec::new(), after);
            for row in client.query(query, &[&change, &after]).await? {
                last = last.max(row.try_get(2)?);
                let id = MinionId::stored(row.try_get::<_, &str>(0)?.as_bytes());
                pins.extend(id.ok().zip(Some(row.try_get(1)?)));
            }
            Ok((pins, last))
        })
    }

    fn report_ready(&self, serial: u64) -> Result<(), StoreError> {
        let update = "UPDATE masters SET ready_for = $2 WHERE uid = $1 AND ready_for <> $2";
        let uid = self.database.member.get().map(|member| &member.uid);
        self.database.run(async |client| {
            Ok(client.execute(update, &[&uid, &i64::try_from(serial)?]).await.map(drop)?)
        })
    }

    fn masters_behind(&self, serial: u64) -> Result<Vec<String>, StoreError> {
        let query = "SELECT name FROM masters WHERE ready_for <> $1 ORDER BY name";
        self.database.run(async |client| {
            let rows = client.query(query, &[&i64::try_from(serial)?]).await?;
            rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
        })
    }

    fn masters_have_own_keys(&self) -> Result<bool, StoreError> {
        let query = "SELECT count(DISTINCT master_key) > 1 FROM masters";
        self.database.run(async |client| Ok(client.query_one(query, &[]).await?.try_get(0)?))
    }
}
