//! Starts sign-ins on a node whose keys and secrets are saltgate's own.

use std::path::Path;
use std::sync::Arc;

use super::pending_room::PendingRoom;
use super::{Auth, AuthSettings, HostRule, Parts, Policy, Rules, TestHooks};
use crate::audit::{Actor, Audit, By};
use crate::os::files::FileLock;
use crate::rekey::{ChangeRecords, MasterKeys, Rekeying};
use crate::revoker::Revoker;
use crate::secrets::{LocalSecrets, master_files};
use crate::state::Disk;
use crate::store::Store;
use crate::telemetry::Telemetry;
use crate::telemetry::metrics::Metrics;

/// Where saltgate's own keys are. That also decides where its secrets come from.
pub trait KeyLocation {
    /// The keys that go with an open state folder. It is an error if the folder names another place.
    fn store_of(&self, disk: Arc<Disk>) -> anyhow::Result<Store>;

    /// The keys for a command.
    fn open(&self, state_dir: &Path) -> anyhow::Result<Store> {
        self.store_of(Disk::open_state(state_dir)?.into())
    }

    /// What a node on `store` needs. The master key is made if there is none.
    fn parts(
        &self,
        store: Store,
        settings: &AuthSettings,
        telemetry: &Arc<Telemetry>,
    ) -> anyhow::Result<Parts>;
}

/// The keys are files in the state folder, and the secrets end with the process.
pub struct StateFolder;

impl KeyLocation for StateFolder {
    fn store_of(&self, disk: Arc<Disk>) -> anyhow::Result<Store> {
        disk.ensure_not_joined().map(|()| Store::in_files(disk))
    }

    fn parts(
        &self,
        store: Store,
        settings: &AuthSettings,
        telemetry: &Arc<Telemetry>,
    ) -> anyhow::Result<Parts> {
        // The key that is about to be made honours any request that is waiting.
        store.disk().take_rotation_request()?;
        let store = store.with_audit(Arc::clone(&telemetry.audit));
        let records = ChangeRecords::of_own_key(&store, &settings.master_key)?;
        records.mend()?;
        let own = master_files::load(store.disk(), &settings.master_key)?;
        let master = MasterKeys::new(own, records, Rekeying::new(Arc::clone(telemetry), false))?;
        telemetry.audit_rotation("start", &Actor::new(By::Saltgate));
        let secrets = LocalSecrets::new(store.shared_disk(), Arc::clone(telemetry))?;
        let (secrets, keys) =
            (Arc::new(secrets), telemetry.file_cache(store, settings.cached_keys));
        let revoker = Revoker::start(&settings.state_dir, Arc::clone(telemetry), None)?;
        Ok(Parts { keys, master, secrets, announce: None, revoker: Some(revoker) })
    }
}

impl Auth {
    /// Opens the state and starts the threads. A `host_rule` has a say in which keys are accepted.
    pub fn start(
        location: &dyn KeyLocation,
        settings: &AuthSettings,
        (rules, host_rule): (Rules, Option<HostRule>),
        metrics: Arc<Metrics>,
        hooks: TestHooks,
    ) -> anyhow::Result<Arc<Self>> {
        let disk = Disk::create_state(&settings.state_dir, hooks.disk)?;
        disk.ensure_no_master()?;
        let disk = Arc::new(disk.following_its_name()?);
        let claim = FileLock(disk.claim()?);
        disk.sweep_staging()?;
        let store = location.store_of(Arc::clone(&disk))?;
        let audit = store.audit().map_or_else(|| Audit::new(disk), Arc::clone);
        let telemetry = Arc::new(Telemetry::new(metrics, audit));
        let parts = location.parts(store, settings, &telemetry)?;
        if hooks.rsa_fault {
            let key = &parts.master.known().wanted.key;
            key.inject_fault();
            key.self_test();
        }
        let owner = parts.keys.store().disk().owner();
        let policy = Policy::start(rules, host_rule, owner, &settings.state_dir);
        let pending_room = PendingRoom::new(&parts.keys, &telemetry);
        let own = (hooks.work, Some(claim));
        let auth = Self::assemble(parts, settings, (policy, pending_room), telemetry, own)?;
        auth.offer_policy();
        auth.log_disagreement();
        Ok(auth)
    }
}
