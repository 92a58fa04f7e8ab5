//! Runs the mirror of a shared database for a stock master, wherever its settings put its folders.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use saltgate_core::mirror::{Mirror, MissingChoice, SharedStore, Until};
use saltgate_core::store::NodeStore;
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::wire::request::SignIn;

use crate::bus_listener::BusListener;
use crate::engine::Engine;
use crate::key_folder::mirrored_pki_dir;
use crate::rotation::{MasterRotation, RotationTerms};
use crate::settings::MasterSettings;

/// How long a start waits for the revocations that it has missed.
const START_PATIENCE: Duration = Duration::from_secs(15);
const COMMAND_PATIENCE: Duration = Duration::from_secs(3600);

pub(crate) struct Mirroring {
    database: Arc<dyn SharedStore>,
    /// Or else why there is none.
    running: Mutex<Result<Running, String>>,
}

struct Running {
    /// `pki_dir`, `cachedir` and `sock_dir`.
    folders: [PathBuf; 3],
    mirror: Arc<Mirror>,
    _listener: BusListener,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.mirror.stop();
    }
}

impl Mirroring {
    pub(crate) fn new(database: Arc<dyn SharedStore>) -> Self {
        Self { database, running: Mutex::new(Err("it has not started".into())) }
    }

    /// The database itself.
    pub(crate) fn rows(&self) -> &dyn NodeStore {
        self.database.keys()
    }

    pub(crate) fn mirror(&self) -> Option<Arc<Mirror>> {
        self.running.lock().as_ref().ok().map(|running| Arc::clone(&running.mirror))
    }

    /// The mirror for these settings. One that is new first tries to catch up. It blocks.
    pub(crate) fn follow(
        &self,
        settings: &MasterSettings,
        telemetry: &Arc<Telemetry>,
        terms: &Arc<Mutex<RotationTerms>>,
    ) -> anyhow::Result<Arc<Mirror>> {
        let is_it =
            |it: &&Running| it.folders == folders(settings) && mirrored_pki_dir(settings).is_ok();
        if let Some(running) = self.running.lock().as_ref().ok().filter(is_it) {
            return Ok(Arc::clone(&running.mirror));
        }
        self.stop();
        let started = start(&self.database, settings, telemetry, terms);
        *self.running.lock() = started.map_err(|error| format!("{error:#}"));
        let mirror = self.mirror().with_context(|| self.obstacle().unwrap_or_default())?;
        if let Err(error) = mirror.catch_up(Until::Revocations, START_PATIENCE) {
            tracing::warn!(
                error = format!("{error:#}"),
                "the key folders may lack recent revocations, and are served as they are"
            );
        }
        Ok(mirror)
    }

    /// Why a sign-in must not reach the master, while saltgate cannot look its key up in the files.
    pub(crate) fn objection(&self, request: &SignIn<'_>) -> Option<(Outcome, String)> {
        let known = self.mirror().zip(MinionId::offered(request.id).ok());
        if known.is_some_and(|(mirror, id)| mirror.accepts(&id, request.public_key)) {
            return None;
        }
        let why = self.obstacle().unwrap_or("saltgate cannot use the key folders".into());
        Some((Outcome::Retry, format!("not passed to the master: {why}")))
    }

    fn obstacle(&self) -> Option<String> {
        let why = self.running.lock().as_ref().err().cloned();
        why.map(|why| format!("the key folders do not follow the database: {why}"))
    }

    pub(crate) fn faults(&self) -> Vec<Fault> {
        let status = self.mirror().and_then(|mirror| mirror.status());
        let stopped = self.obstacle().map(|why| Cause::Store.because(why));
        status.iter().flat_map(|status| status.faults()).chain(stopped).collect()
    }

    pub(crate) fn stop(&self) {
        let running = std::mem::replace(&mut *self.running.lock(), Err("it has stopped".into()));
        drop(running);
    }
}

fn folders(settings: &MasterSettings) -> [PathBuf; 3] {
    [&settings.pki_dir, &settings.cachedir, &settings.sock_dir].map(Clone::clone)
}

fn start(
    database: &Arc<dyn SharedStore>,
    settings: &MasterSettings,
    telemetry: &Arc<Telemetry>,
    terms: &Arc<Mutex<RotationTerms>>,
) -> anyhow::Result<Running> {
    let (keys_at, shared) = (mirrored_pki_dir(settings)?, Arc::clone(database));
    let tell = move |id, what| shared.inbox().announced(id, what);
    let _listener = BusListener::start(&settings.sock_dir, tell)?;
    let master = Box::new(MasterRotation::new(&settings.cachedir, Arc::clone(terms)));
    database.inbox().missed_changes();
    let mirror = Mirror::start(keys_at, Arc::clone(database), Arc::clone(telemetry), master)?;
    Ok(Running { folders: folders(settings), mirror, _listener })
}

/// For a command on a host whose daemon is stopped: makes the key folders and the database agree,
/// and asks for any rotation. It gives the ids whose files went at once, after any `choice`.
pub fn catch_up_once(
    database: Arc<dyn SharedStore>,
    settings: &MasterSettings,
    telemetry: &Arc<Telemetry>,
    choice: Option<MissingChoice>,
) -> anyhow::Result<Vec<MinionId>> {
    let engine = Engine::connect(&settings.sock_dir).ok().map(Arc::new);
    let terms = RotationTerms {
        is_wanted: settings.rotate_aes_key,
        master_id: engine.as_ref().map(|engine| engine.hello.id.clone()).or(settings.id.clone()),
        engine,
        merge_window: Duration::ZERO,
        preserve_minion_cache: settings.preserve_minion_cache,
    };
    let running = start(&database, settings, telemetry, &Arc::new(terms.into()))?;
    running.mirror.catch_up(Until::Everything, COMMAND_PATIENCE)?;
    let missing = running.mirror.missing(choice);
    running.mirror.catch_up(Until::Everything, COMMAND_PATIENCE)?;
    Ok(missing)
}
