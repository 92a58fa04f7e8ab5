//! Opening a gate whose keys and secrets are saltgate's own.

use std::sync::Arc;

use super::custody::Custodian;
use super::own_secrets::OwnSecrets;
use super::{Claim, Gate, GateSettings, Hooks, Journal, Parts, Rules};
use crate::audit::{Actor, Audit, By};
use crate::crypto::MasterKey;
use crate::metrics::Metrics;
use crate::revoker::Revoker;
use crate::secrets::master_files;
use crate::store::{Disk, KeyCache, Layout, Store};

type Opened = (MasterKey, Arc<KeyCache>, Arc<dyn Custodian>, Option<Revoker>);

impl Gate {
    /// Opens the state, makes the master key if there is none, and starts the threads.
    pub fn start(
        settings: &GateSettings,
        rules: Rules,
        metrics: Arc<Metrics>,
        hooks: Hooks,
    ) -> anyhow::Result<Self> {
        let disk = Disk::create_state(&settings.state_dir, hooks.disk)?;
        disk.ensure_no_master()?;
        let disk = Arc::new(disk.following_its_name()?);
        let claim = Claim(disk.claim()?);
        disk.sweep_staging()?;
        let store = Store::of_folder(Arc::clone(&disk), settings.database.as_ref())?;
        let audit = store.audit().map_or_else(|| Audit::new(disk), Arc::clone);
        let journal = Arc::new(Journal::new(metrics, audit));
        let (master, keys, own, revoker) = open(store, settings, &journal)?;
        if hooks.rsa_fault {
            master.key.inject_fault();
        }
        let parts = Parts { keys, master, secrets: own.clone(), announce: None };
        Ok(Self {
            own: Some(own),
            _revoker: revoker,
            _claim: Some(claim),
            ..Self::assemble(parts, settings, rules, journal, hooks.work)?
        })
    }
}

fn open(store: Store, settings: &GateSettings, journal: &Arc<Journal>) -> anyhow::Result<Opened> {
    #[cfg(feature = "postgres")]
    if let Some(database) = store.database().cloned() {
        use super::shared_secrets::{SharedSecrets, join};
        let master = join(&store, &database, &settings.master_key)?;
        let mut keys = journal.key_cache(store, settings.cached_keys);
        let follower = keys.follow(Arc::clone(&database), master.key.public(), journal.clone())?;
        let secrets = SharedSecrets::new(&master.key, database, follower, Arc::clone(journal))?;
        return Ok((master, keys.into(), Arc::new(secrets), None));
    }
    // The key that is about to be made honours any request that is waiting.
    store.disk().take_rotation_request()?;
    let master = master_files::load(store.disk(), &settings.master_key)?;
    journal.audit_rotation("start", &Actor::new(By::Saltgate));
    let keys = Arc::new(journal.key_cache(store, settings.cached_keys));
    let secrets = Arc::new(OwnSecrets::new(&master.key, Arc::clone(&keys), Arc::clone(journal))?);
    let (audit, inbox) = (Arc::clone(&journal.audit), Arc::clone(&journal.revoker));
    let revoker =
        Revoker::start(&settings.state_dir, Layout::Hashed, audit, inbox, Arc::clone(&secrets))?;
    Ok((master, keys, secrets, Some(revoker)))
}
