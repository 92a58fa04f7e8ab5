//! The check of a database. A finding's path is a table's name, and then what names the row.

use std::path::{Path, PathBuf};

use anyhow::Context;
use saltgate_core::secrets::master_files::MASTER;
use saltgate_core::state::{Folder, UNFINISHED_IMPORT};
use saltgate_postgres::{Database, UNFINISHED_MOVE_IN, master_pin, pinned_master};
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use super::{Check, Content, Verdict, repair_event};

const KEYS: &str = "saltgate.keys";
const FLEET: &str = "saltgate.fleet";
const TOKENS: &str = "saltgate.tokens";

impl Check<'_> {
    /// `master` is this host's key, if it has one.
    pub(super) fn database(&mut self, database: &Database, master: Option<&PublicKey>) {
        // The counts come first: a repair of a row would carry their error along.
        let results = [
            (KEYS, self.triggers(database)),
            (FLEET, self.counts(database)),
            (KEYS, self.rows(database)),
            (FLEET, self.pin(database, master)),
            (TOKENS, self.tokens(Path::new(TOKENS))),
        ];
        for (table, result) in results {
            if let Err(error) = result {
                let remedy = "see the database's log, and run fsck again";
                self.manual(Path::new(table), format!("cannot be checked: {error:#}"), remedy);
            }
        }
    }

    fn triggers(&mut self, database: &Database) -> anyhow::Result<()> {
        if !database.has_triggers()? {
            self.manual(
                Path::new(KEYS),
                "a trigger is off or missing, or an index is, so no node serves",
                "`ALTER TABLE saltgate.keys ENABLE TRIGGER USER`, or restore a whole dump",
            );
        }
        Ok(())
    }

    fn counts(&mut self, database: &Database) -> anyhow::Result<()> {
        let repair = self.quarantine.is_some();
        let (path, what) = (Path::new(FLEET), "its counts of keys, on which the caps rest,");
        let remedy = "`saltgate fsck --repair` counts again";
        match (database.check_counts(repair)?, repair) {
            (true, _) => {}
            (false, true) => self.add(path, format!("{what} are right again"), Verdict::Harmless),
            (false, false) => self.manual(path, format!("{what} are wrong"), remedy),
        }
        Ok(())
    }

    fn rows(&mut self, database: &Database) -> anyhow::Result<()> {
        let mut damaged = Vec::new();
        database.each_key_row(|row, text| match MinionId::stored(row.id.as_bytes()) {
            Err(error) => damaged.push((row, format!("an impossible name: {error}"), None)),
            Ok(id) => match Content::of(text) {
                Content::Key => self.report.keys += 1,
                Content::Placeholder => self.report.reserved.push(id),
                Content::Unusable(cause) => {
                    // A minion could claim the id once the row is gone.
                    let reserve = (row.state != Folder::Denied.name()).then_some(id);
                    damaged.push((row, cause, reserve));
                }
            },
        })?;
        for (row, cause, reserve) in damaged {
            let path = PathBuf::from(format!("{KEYS}/{}/{}", row.state, row.id));
            let moved = self.quarantine.is_some().then(|| {
                let audit = self.store.audit().context("there is no audit log")?;
                let event = |kept_at: &Path| repair_event(&path, &cause, kept_at);
                Ok(database.quarantine(&row, reserve.is_some(), (audit, &self.user), event)?)
            });
            self.report.reserved.extend(reserve.filter(|_| matches!(moved, Some(Ok(_)))));
            self.add(&path, cause, Verdict::of_repair(moved));
        }
        if database.document(UNFINISHED_IMPORT)?.is_some() {
            let what = "an import was cut short, and no node will start";
            self.manual(Path::new(KEYS), what, "run `saltgate import` again");
        }
        if database.document(UNFINISHED_MOVE_IN)?.is_some() {
            let what = "a move into the database was cut short, and no node will start";
            self.manual(Path::new(KEYS), what, "run `saltgate store move-in` again");
        }
        Ok(())
    }

    fn pin(&mut self, database: &Database, master: Option<&PublicKey>) -> anyhow::Result<()> {
        match (pinned_master(database)?, master) {
            (Some(pin), Some(master)) if pin != master_pin(master) => self.manual(
                Path::new(MASTER.private),
                "not the master key of the database's nodes, so this one will not start",
                "copy master.pem and master.pub from one of them",
            ),
            (None, _) if self.store.disk().joined()?.is_some() => self.manual(
                Path::new(FLEET),
                "no master key is pinned, though this folder has joined",
                "run `saltgate store move-in` again",
            ),
            _ => {}
        }
        Ok(())
    }
}
