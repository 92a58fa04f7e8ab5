//! Working out the changes that prepare a master for saltgate.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use saltgate_core::os::files;
use saltgate_core::state::{MASTER_RECORD, master_record};
use saltgate_stock_master::settings::paths::{self, RECORD_FILE};
use saltgate_stock_master::settings::sources::{Pretend, Sources};
use saltgate_stock_master::settings::{MasterSettings, OtherTransport};
use saltgate_stock_master::user::Account;

use super::change::{Access, Change};
use super::drop_in::{self, DropIn, Wanted};
use super::ports::USUAL_PORT;
use super::record::{RECORD_VERSION, Record};
use super::{
    DRIVER_FILE, DRIVER_FOLDER, ENGINE_FILE, ENGINE_FOLDER, Forwarder, PORT_NOTE_FILE, Ports,
    STATE_FOLDER, SetupPlan, is_loopback, is_our_drop_in, our_drop_ins, read, remove_module,
    running_port, sweep,
};
use crate::host::sockets::PortUse;

const ENGINE: &str = include_str!("../../config/engine/saltgate.py");
const DRIVER: &str = include_str!("../../config/engine/localfs_key.py");
const PORT_NOTE: &str = "Written by `saltgate salt-setup`. The master uses port 4506, so \
saltgate.socket does not start while this file is here.\n";

/// The state of the master once a plan is applied.
pub struct Installation {
    /// The master's settings folder, as an absolute path.
    pub etc: PathBuf,
    pub ports: Ports,
    /// A folder above the engine that the master's user seems unable to enter.
    pub closed_folder: Option<PathBuf>,
    /// The drop-in, if a Salt state that cleans its folder would remove it.
    pub exposed_drop_in: Option<PathBuf>,
    pub lists_fast: bool,
}

/// Who closes the master's moved port to other hosts.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Firewall {
    /// saltgate, with an nftables table of its own
    Saltgate,
    /// You, with a firewall of yours; saltgate takes your word for it
    Own,
}

/// How a Salt 3008 master lists its minion keys.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum KeyListing {
    /// With a small module of saltgate's, which is far quicker before Salt 3008.7
    Fast,
    /// As Salt does by itself
    Stock,
}

impl SetupPlan {
    /// Installs the engine, and moves the request port to `port`. Without one, it stays put.
    /// So does the choice of `firewall`, while the port does, and that of `key_listing`.
    /// The state folder, which is the usual one unless `state_dir` is given, records the master.
    pub fn install(
        etc: &Path,
        port: Option<u16>,
        firewall: Option<Firewall>,
        key_listing: Option<KeyListing>,
        state_dir: Option<&Path>,
    ) -> anyhow::Result<(Self, Installation)> {
        let etc = paths::absolute(etc)?;
        let earlier = Record::read(&etc)?;
        let replaced = earlier.as_ref().map_or(Ok(Vec::new()), |it| our_drop_ins(&it.drop_in))?;
        let blank = replaced.iter().map(|path| Pretend { path, text: "" });
        let sources = Sources::read(&etc, blank)?;
        let own = MasterSettings::from_sources(&sources)?;
        let others = Vec::from_iter(own.other_transports.iter().map(ToString::to_string));
        ensure!(
            others.is_empty(),
            "saltgate can stand in front of request port {} only, and {}; {}",
            own.ret_port,
            others.join(", and "),
            OtherTransport::REMEDY
        );
        let now = MasterSettings::load(&etc)?;
        // Such a `--master-port` would move nothing, so the port would stay open to other hosts.
        ensure!(
            port != Some(own.ret_port) || port != Some(now.ret_port) || port == Some(USUAL_PORT),
            "the master's own settings already say `ret_port: {}`, so saltgate takes that for the \
             port that minions use, and cannot close it; set ret_port to the port that minions use \
             (usually {USUAL_PORT}), and run this again. To move no port, leave out --master-port",
            own.ret_port
        );
        let port = port.unwrap_or(now.ret_port);
        ensure!(port != own.publish_port, "{port} is the master's publish port; choose another");
        let moved_to = (port != own.ret_port).then_some(port);
        ensure!(
            moved_to.is_some() || firewall != Some(Firewall::Own),
            "--firewall is about the master's moved port, so give --master-port too"
        );
        let firewalled_port = moved_to.filter(|_| match firewall {
            Some(firewall) => firewall == Firewall::Own,
            None => earlier.as_ref().is_some_and(|record| record.firewalled_port == moved_to),
        });
        if moved_to.is_some() && port != now.ret_port && !is_loopback(&own.interface) {
            ensure_free(port, &now)?;
        }
        let user = Account::named(&own.user)?;
        user.check_reachable()?;

        let earlier_path = earlier.as_ref().map(|record| record.drop_in.as_path());
        let (driver, has_driver) = (etc.join(DRIVER_FILE), etc.join(DRIVER_FILE).exists());
        let lists_fast =
            key_listing.map_or(has_driver && earlier.is_some(), |it| it == KeyListing::Fast);
        let drop_in =
            choose_drop_in(&etc, &sources, &replaced, Wanted { port: moved_to, lists_fast })?;
        let in_the_way = |path: &Path| format!("{} is not saltgate's; move it", path.display());
        ensure!(is_our_drop_in(&drop_in.path)? != Some(false), in_the_way(&drop_in.path));
        let engine = etc.join(ENGINE_FILE);
        let is_ours = |file: files::Contents| earlier.is_some() || file.bytes == ENGINE.as_bytes();
        ensure!(read(&engine)?.is_none_or(is_ours), in_the_way(&engine));

        let mut changes = Vec::new();
        let record_file = etc.join(RECORD_FILE);
        make_folders(&mut changes, record_file.parent().unwrap_or(&etc), |_| (0o755, None))?;
        let before_record = changes.len();
        let state = state_dir.map_or(Ok(own.root_dir.join(STATE_FOLDER)), paths::absolute)?;
        make_state_folder(&mut changes, &state, &own.root_dir, &user)?;
        let own_folders = [etc.join(ENGINE_FOLDER), files::parent(&drop_in.path).into()];
        for folder in own_folders.into_iter().chain(lists_fast.then(|| etc.join(DRIVER_FOLDER))) {
            make_folders(&mut changes, &folder, |_| (0o755, None))?;
        }
        let mut folders = earlier.as_ref().map(|record| record.folders.clone()).unwrap_or_default();
        folders.extend(changes.iter().map(|change| change.path().to_owned()));
        folders.sort();
        folders.dedup();
        // Written early, so that a run that fails halfway can be undone.
        let record = Record {
            version: RECORD_VERSION,
            drop_in: drop_in.path.clone(),
            folders,
            firewalled_port,
        };
        let places = record.folders.iter().chain([&record.drop_in]).map(PathBuf::as_path);
        let swept = sweep(&etc, places.chain(earlier_path), [&state]);
        let record = write(&record_file, &record.text(&etc)?, Access::PUBLIC, "")?;
        changes.splice(before_record..before_record, record);
        let owner = Some(user.uid).filter(|_| !user.is_us());
        let private = Access { mode: 0o600, owner, group: owner.map(|_| user.gid) };
        changes.extend(write(&state.join(MASTER_RECORD), &master_record(&etc)?, private, "")?);
        changes.extend(write(&engine, ENGINE, Access::PUBLIC, "")?);
        if lists_fast {
            changes.extend(write(&driver, DRIVER, Access::PUBLIC, "")?);
        } else if has_driver && earlier.is_some() {
            changes.extend(remove_module(&driver)?);
        }
        let access = drop_in_access(&drop_in, &user)?;
        changes.extend(write(&drop_in.path, &drop_in.text, access, &drop_in.summary)?);
        changes.extend(replaced.into_iter().filter(|it| *it != drop_in.path).map(Change::Remove));
        let note = etc.join(PORT_NOTE_FILE);
        if [port, own.publish_port].contains(&USUAL_PORT) {
            changes.extend(write(&note, PORT_NOTE, Access::PUBLIC, "")?);
        } else if note.exists() {
            changes.push(Change::Remove(note));
        }

        let is_closed = |folder: &&Path| folder.metadata().is_ok_and(|it| !user.may_enter(&it));
        let closed_folder = engine.ancestors().skip(1).find(is_closed).map(PathBuf::from);
        let exposed_drop_in = (!drop_in.is_spared()).then(|| drop_in.path.clone());
        let ports = Ports { own, moved_to, has_own_firewall: firewalled_port.is_some() };
        let installation =
            Installation { etc: etc.clone(), ports, closed_folder, exposed_drop_in, lists_fast };
        changes.splice(..0, swept);
        Ok((Self { etc, changes, drop_in: Some(drop_in), firewall: None }, installation))
    }
}

/// Closing the port of another service, such as 22, would cut that off.
fn ensure_free(port: u16, master: &MasterSettings) -> anyhow::Result<()> {
    // After `--undo`, the master has its moved port until it is restarted.
    let is_masters = || running_port(master) == Some(port) || Forwarder::is_on(port);
    ensure!(
        PortUse::of(port)?.listeners.is_empty() || is_masters(),
        "another program listens on port {port}; choose another port"
    );
    Ok(())
}

/// The first place where a drop-in has its effect, once the `replaced` ones are gone.
fn choose_drop_in(
    etc: &Path,
    own: &Sources,
    replaced: &[PathBuf],
    wanted: Wanted,
) -> anyhow::Result<DropIn> {
    let mut places = drop_in::places(own);
    // The folder of an earlier one comes first, if Salt still reads it.
    places.sort_by_key(|place| !replaced.iter().any(|it| it.parent() == place.parent()));
    places.extend(replaced.iter().filter(|path| own.includes(path)).cloned());
    let mut refusal = None;
    for place in places {
        match DropIn::new(etc, place, own, wanted, replaced) {
            Ok(drop_in) => return Ok(drop_in),
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    Err(refusal.unwrap_or_else(|| {
        let main = etc.join("master");
        anyhow!("{} reads no drop-ins; add master.d/*.conf to its default_include", main.display())
    }))
}

/// Adds each missing folder down to `folder`, with the mode and owner that `rule` gives it.
fn make_folders(
    changes: &mut Vec<Change>,
    folder: &Path,
    rule: impl Fn(&Path) -> (u32, Option<Account>),
) -> anyhow::Result<()> {
    let start = changes.len();
    for path in folder.ancestors() {
        let exists = path.try_exists().with_context(|| format!("cannot use {}", path.display()))?;
        if exists || changes.iter().any(|change| change.path() == path) {
            break;
        }
        let (mode, owner) = rule(path);
        changes.insert(start, Change::MakeFolder { path: path.into(), mode, owner });
    }
    Ok(())
}

fn make_state_folder(
    changes: &mut Vec<Change>,
    state: &Path,
    root: &Path,
    user: &Account,
) -> anyhow::Result<()> {
    if let Ok(found) = state.metadata() {
        let (state, user_name) = (state.display(), &user.name);
        ensure!(found.is_dir(), "{state} is not a folder; move it");
        ensure!(
            found.uid() == user.uid,
            "{state} does not belong to the master's user; run `chown -R {user_name}: {state}`"
        );
    }
    make_folders(changes, state, |path| {
        // A master with a root_dir of its own makes its other folders there.
        let is_masters = path == state || (path.starts_with(root) && root != Path::new("/"));
        (if path == state { 0o700 } else { 0o755 }, is_masters.then(|| user.clone()))
    })
}

/// An engine's options may hold secrets, so a copy is open only to those who could read the
/// original, and to the master.
fn drop_in_access(drop_in: &DropIn, user: &Account) -> anyhow::Result<Access> {
    let mut access = Access::PUBLIC;
    for path in &drop_in.copied_from {
        let source = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        if source.mode() & 0o004 != 0 {
            continue;
        }
        let shared = source.mode() & 0o040 != 0 && access.mode != 0o600;
        access = if shared && (user.is_in(source.gid()) || user.uid == 0) {
            Access { mode: 0o640, group: Some(source.gid()), owner: None }
        } else if user.is_us() {
            Access { mode: 0o600, ..Access::PUBLIC }
        } else {
            Access { mode: 0o640, group: Some(user.gid), owner: None }
        };
    }
    Ok(access)
}

/// `None` if the file is like that already.
fn write(path: &Path, text: &str, access: Access, summary: &str) -> anyhow::Result<Option<Change>> {
    let same = read(path)?.is_some_and(|it| it.bytes == text.as_bytes() && it.mode == access.mode);
    let (path, text, summary) = (path.into(), text.into(), summary.into());
    Ok((!same).then_some(Change::Write { path, text, access, summary }))
}
