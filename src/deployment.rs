//! Where one installation's state and keys are, worked out once for a command or the daemon.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use saltgate_core::audit::AUDITED_KEYS;
use saltgate_core::secrets::master_files::MASTER;
use saltgate_core::state::{
    Disk, Folder, KEY_RECORD, Layout, MASTER_RECORD, MEMBER, UNFINISHED_IMPORT, UNFINISHED_RESTORE,
    recorded_master,
};
use saltgate_core::store::{KeyCount, Store};
use saltgate_postgres::DatabaseSettings;
use saltgate_stock_master::key_folder::plain_pki_dir;
use saltgate_stock_master::settings::{MasterSettings, paths};

use crate::config::Config;
use crate::setup::STATE_FOLDER;

/// Where Salt's packages put the master's settings.
const USUAL_SALT_CONFIG: &str = "/etc/salt";

/// The settings, completed from what the state folder has recorded.
pub struct Deployment {
    /// Its `state_dir` is set, and so is its `salt_config` in front of a stock master.
    pub config: Config,
    /// An error is kept until a command needs the master's settings, since `status` does not.
    master: Option<Result<MasterSettings, String>>,
}

impl Deployment {
    /// `config` is the settings file under the flags. What it names outranks any record.
    pub fn resolve(config: Config) -> anyhow::Result<Self> {
        Self::resolve_beside(config, Path::new(USUAL_SALT_CONFIG))
    }

    fn resolve_beside(mut config: Config, usual: &Path) -> anyhow::Result<Self> {
        let mut source = String::new();
        if config.salt_config.is_none() && config.upstream.is_none() {
            let state_dir = config.state_dir();
            // Any other database has nothing to do with this host's master.
            let is_masters = config.store.is_none() || state_dir.join(MEMBER).exists();
            if let Some(etc) =
                is_masters.then(|| recorded_master(&state_dir)).transpose()?.flatten()
            {
                source = format!(", which {} names", state_dir.join(MASTER_RECORD).display());
                (config.state_dir, config.salt_config) = (Some(state_dir), Some(etc));
            } else if is_masters && is_set_up_for(usual, config.state_dir.as_deref()) {
                config.salt_config = Some(usual.into());
            }
        }
        let master = config.salt_config.as_deref().map(|etc| {
            MasterSettings::load(etc).map_err(|error| match source.is_empty() {
                true => format!("{error:#}"),
                false => format!("cannot read the master's settings{source}: {error:#}"),
            })
        });
        let mut this = Self { config, master };
        if this.config.state_dir.is_none() {
            let beside_master = this.master()?.map(|master| master.root_dir.join(STATE_FOLDER));
            this.config.state_dir = Some(beside_master.unwrap_or_else(|| this.config.state_dir()));
        }
        Ok(this)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.config.state_dir()
    }

    /// The settings of the stock master that saltgate is in front of, if there is one.
    pub fn master(&self) -> anyhow::Result<Option<&MasterSettings>> {
        let master = self.master.as_ref().map(Result::as_ref).transpose();
        master.map_err(|error| anyhow::anyhow!("{error}"))
    }

    /// That master and its database, if it shares one with others.
    pub fn shared_master(&self) -> anyhow::Result<Option<(&MasterSettings, DatabaseSettings)>> {
        Ok(self.master()?.zip(self.config.database()))
    }

    /// Fails in front of a stock master, for a `command` that needs keys of saltgate's own.
    pub fn ensure_alone(&self, command: &str) -> anyhow::Result<()> {
        let Some(etc) = &self.config.salt_config else { return Ok(()) };
        bail!(
            "{command} works on saltgate's own keys, and not on a stock master's; the state folder \
             {} is for the master in {}",
            self.state_dir().display(),
            etc.display()
        )
    }

    /// Opens the place of the tokens, the audit log and the history. An empty folder is set up.
    pub fn open_state(&self) -> anyhow::Result<Store> {
        self.config.key_location().open(&self.state_dir())
    }

    /// Opens the minion keys, wherever they are. A store that was never set up is an error.
    pub fn open_keys(&self) -> anyhow::Result<Store> {
        let state = || Disk::open_as_it_is(&self.state_dir(), Layout::Hashed);
        match (self.master()?, &self.config.store) {
            (None, None) => self.ensure_folder_set_up()?,
            (None, Some(_)) => {}
            (Some(_), None) => {
                state().iter().try_for_each(Disk::ensure_not_joined)?;
                return self.open_key_files();
            }
            (Some(_), Some(_)) => drop(state()?.membership()?),
        }
        self.open_state()
    }

    /// As [`Deployment::open_keys`], but a master's own folders even if they mirror a database.
    pub fn open_key_files(&self) -> anyhow::Result<Store> {
        let Some(master) = self.master()? else { return self.open_keys() };
        let keys = Disk::open_shared(plain_pki_dir(master)?);
        Ok(Store::in_files(keys.context("start the master once")?))
    }

    /// Fails if the state folder has never held keys, as after a mistyped name.
    fn ensure_folder_set_up(&self) -> anyhow::Result<()> {
        let path = self.state_dir();
        let context =
            || format!("cannot use the state folder {} (see --state-dir)", path.display());
        path.read_dir().with_context(context)?;
        let folder = Store::in_files(Disk::open_as_it_is(&path, Layout::Hashed)?);
        folder.disk().ensure_not_joined()?;
        let has = |name| !matches!(folder.disk().stat(name), Ok(None));
        let has_keys = |state| !matches!(KeyCount::new(state).count(&folder), Ok(0));
        if [MASTER.private, UNFINISHED_IMPORT, UNFINISHED_RESTORE].into_iter().any(has)
            || Folder::ALL.into_iter().any(has_keys)
        {
            return Ok(());
        }
        ensure!(
            !has(KEY_RECORD) && !has(AUDITED_KEYS),
            "{}: it was used in front of a Salt master; name that master with --salt-config",
            context()
        );
        bail!("{}: `saltgate serve` or `saltgate import` has not set it up", context())
    }
}

/// Whether `salt-setup` has prepared the master in `etc`, and no other state folder is `named`.
/// That master's state folder is not the usual one if it has a `root_dir`.
fn is_set_up_for(etc: &Path, named: Option<&Path>) -> bool {
    let is_its = |named: &Path| {
        let own = MasterSettings::load(etc).map(|master| master.root_dir.join(STATE_FOLDER));
        own.is_ok_and(|own| own.canonicalize().ok() == named.canonicalize().ok() && own.exists())
    };
    paths::is_set_up(etc) && named.is_none_or(is_its)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_master_is_found_without_a_record_unless_another_folder_is_named() {
        let root = tempfile::tempdir().unwrap();
        let (etc, state) = (root.path().join("etc"), root.path().join(STATE_FOLDER));
        [&etc.join("saltgate"), &state].iter().for_each(|it| std::fs::create_dir_all(it).unwrap());
        std::fs::write(etc.join("master"), format!("root_dir: {}", root.path().display())).unwrap();
        let found = |state_dir: &Path| {
            let config = Config { state_dir: Some(state_dir.into()), ..Config::default() };
            Deployment::resolve_beside(config, &etc).unwrap().config.salt_config
        };
        assert_eq!(found(&state), None);
        std::fs::write(etc.join("saltgate/setup.json"), "").unwrap();
        assert_eq!(found(&state), Some(etc.clone()));
        assert_eq!(found(root.path()), None);
        assert!(is_set_up_for(&etc, None));
    }
}
