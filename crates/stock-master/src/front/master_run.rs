//! All that holds for one run of the master under one set of saltgate's settings.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures_util::future::BoxFuture;
use saltgate_core::rekey::{ChangeRecords, MasterKeys};
use saltgate_core::requests::{Keyring, Proven};
use saltgate_core::secrets::RotationSettings;
use saltgate_core::secrets::key_files::KeyHome;
use saltgate_core::sign_in::{Announce, Auth, BusNews, Parts, Preview, Rules};
use saltgate_core::state::{Disk, Folder};
use saltgate_core::store::{Caps, NodeStore, Store, Verb};
use saltgate_proto::crypto::{Backend, KeyString, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;

use super::leaving::RecentReasons;
use super::rekey::PinJobs;
use super::secrets::MasterSecrets;
use super::{FrontMetrics, FrontSettings, Mode, Shared};
use crate::bus::{BusEvent, BusSocket};
use crate::bus_queue::BusQueue;
use crate::engine::{Engine, Hello};
use crate::mirroring::Mirroring;
use crate::release::Release;
use crate::rotation::RotationTerms;
use crate::session_holders::SessionHolders;
use crate::sessions::SessionFiles;
use crate::settings::MasterSettings;
use crate::{MasterKeyHome, Terms, key_folder};

pub(super) struct MasterRun {
    pub began: Instant,
    pub mode: Mode,
    pub backend: Backend,
    pub settings: MasterSettings,
    pub terms: Terms,
    /// saltgate's own rules, without the master's settings.
    pub rules: Rules,
    pub engine: Option<Arc<Engine>>,
    /// The master's keys and sessions, if they are plain files that can be opened.
    pub files: Option<(Arc<dyn NodeStore>, Arc<SessionFiles>)>,
    pub key_home: Arc<MasterKeyHome>,
    pub records: ChangeRecords,
    pub pin_jobs: Arc<PinJobs>,
    pub preview: Preview,
    /// There while saltgate answers sign-ins.
    pub auth: Option<Arc<Auth>>,
    /// Why it cannot answer them, whatever the mode.
    pub obstacle: Option<String>,
    /// Why saltgate has left single sign-ins to the master.
    pub lately: RecentReasons,
}

impl MasterRun {
    pub(super) fn new(
        shared: &Shared,
        own: &FrontSettings,
        settings: MasterSettings,
        engine: Result<Arc<Engine>, String>,
    ) -> Self {
        let terms = Terms::of(&settings, engine.as_ref().ok().map(|engine| &engine.hello));
        let rules = terms.applied_to(settings.rules(&own.rules));
        set_rotation_terms(shared, own, &settings, engine.as_ref().ok());
        let files = open_files(shared, own, &settings, engine.as_ref().ok().map(|it| &it.hello));
        let keys = files.as_ref().ok().map(|(keys, _)| Arc::clone(keys));
        let hello = engine.as_ref().ok().map(|engine| &engine.hello);
        let key_home = Arc::new(MasterKeyHome::new(&settings, hello, own.auth.master_key.backend));
        let table = shared.mirroring.as_ref().and_then(|it| it.rows().store().rekey_table());
        let audit = Arc::clone(&shared.telemetry.audit);
        let mut run = Self {
            records: ChangeRecords { home: key_home.clone(), audit, table },
            key_home,
            pin_jobs: Arc::clone(&shared.pin_jobs),
            began: Instant::now(),
            mode: own.mode,
            backend: own.auth.master_key.backend,
            engine: engine.as_ref().ok().cloned(),
            preview: Preview::new(keys, rules, settings.open_mode, &shared.telemetry),
            files: files.as_ref().ok().cloned(),
            settings,
            terms,
            rules: own.rules.clone(),
            auth: None,
            obstacle: None,
            lately: RecentReasons::default(),
        };
        let auth = run.check(engine).and_then(|engine| {
            let files = files?;
            let answers = own.mode == Mode::Answer;
            answers.then(|| run.start_auth(shared, own, engine, files)).transpose()
        });
        match auth {
            Ok(auth) => run.auth = auth,
            Err(error) => run.obstacle = Some(format!("{error:#}")),
        }
        if let (None, true, Ok(pub_key)) = (&run.auth, run.is_live(), run.key_home.installed_text())
        {
            run.pin_jobs.rekeying.note_master_key(&pub_key);
        }
        run.count_if_passing();
        run
    }

    /// The master keeps to no cap on waiting keys, so they are counted while it answers sign-ins.
    pub(super) fn count_if_passing(&self) {
        let passes_some = || {
            self.preview.is_crowded()
                || !self.preview.foreign_lines().is_empty()
                || !self.lately.causes().is_empty()
        };
        if self.mode == Mode::Answer && (self.auth.is_none() || passes_some()) {
            self.preview.count_waiting();
        }
    }

    /// Logs each of the master's files that cannot be read, unless that is `known`.
    pub(super) fn log_unread(&self, known: &[String]) {
        for reason in self.settings.unread.iter().filter(|it| !known.contains(it)) {
            tracing::warn!(reason, "a settings file of the master's cannot be read");
        }
    }

    /// What answers sign-ins, for as long as this run of the master lasts.
    pub(super) fn live_auth(&self) -> Option<&Arc<Auth>> {
        self.auth.as_ref().filter(|_| self.is_live())
    }

    pub(super) fn is_live(&self) -> bool {
        self.engine.as_ref().is_some_and(|engine| engine.is_live())
    }

    fn check(&self, engine: Result<Arc<Engine>, String>) -> anyhow::Result<Arc<Engine>> {
        ensure!(self.settings.obstacles.is_empty(), "{}", self.settings.obstacles.join("; "));
        let engine = engine.map_err(anyhow::Error::msg)?;
        self.terms.obstacle.as_ref().map_or(Ok(()), |obstacle| bail!("{obstacle}"))?;
        let differences = self.settings.differences(&engine.hello.settings);
        if !differences.is_empty() {
            bail!(
                "the master is running with other settings than its files hold, so restart it: {}",
                differences.join("; ")
            );
        }
        Ok(engine)
    }

    fn start_auth(
        &self,
        shared: &Shared,
        own: &FrontSettings,
        engine: Arc<Engine>,
        (keys, sessions): (Arc<dyn NodeStore>, Arc<SessionFiles>),
    ) -> anyhow::Result<Arc<Auth>> {
        let master = self.records.mend().and_then(|()| self.key_home.key_files()?.load());
        let master = master.context("cannot use the master's key")?;
        keys.store().disk().sweep_staging()?;
        sessions.prepare()?;
        engine.publish_key(Instant::now()).context("no publish key from the engine")?;
        shared.trial.allows(&engine.hello, &master)?;
        let master = MasterKeys::new(master, self.records.clone(), self.pin_jobs.rekeying.clone())?;
        let announce = Some(self.announce(shared, engine.hello.is_3008())?);
        let (relay, telemetry) = (Arc::clone(&shared.relay), Arc::clone(&shared.telemetry));
        // Other releases' workers would keep the old session key, and refuse a renewed one.
        let can_renew = engine.hello.release().is_some_and(Release::notices_session_files);
        let is_shared = self.settings.cluster.is_some();
        let holders = can_renew.then(|| {
            SessionHolders::new(sessions.clone(), keys.clone(), telemetry.clone(), is_shared)
        });
        let secrets = Arc::new(MasterSecrets {
            engine,
            keys: Arc::clone(&keys),
            sessions,
            holders,
            relay,
            telemetry,
            signed: None.into(),
        });
        let parts = Parts { keys, master, secrets, announce, revoker: None };
        self.preview.start_auth(parts, &own.auth, Arc::clone(&shared.telemetry))
    }

    fn announce(&self, shared: &Shared, is_3008: bool) -> std::io::Result<Announce> {
        let socket = BusSocket::new(&self.settings.sock_dir)
            .for_release(self.engine.as_ref().and_then(|engine| engine.hello.release()));
        let FrontMetrics { dropped_bus_events, bus_backlog, .. } = &shared.metrics;
        let bus = BusQueue::start(socket, dropped_bus_events.clone(), bus_backlog.clone())?;
        let auth_events = self.settings.auth_events;
        Ok(Arc::new(move |id, key, news| {
            let event = match news {
                BusNews::SignIn { .. } if !auth_events => None,
                BusNews::SignIn { outcome, is_held } => {
                    BusEvent::sign_in(id, key, outcome, is_held, is_3008)
                }
                BusNews::Replacement => {
                    Some(BusEvent::key_change(id, Verb::Accept, Some(key), is_3008))
                }
            };
            event.into_iter().for_each(|event| bus.send(event));
        }))
    }
}

/// Says what the master wants after a revocation.
fn set_rotation_terms(
    shared: &Shared,
    own: &FrontSettings,
    settings: &MasterSettings,
    engine: Option<&Arc<Engine>>,
) {
    let mut terms = shared.rotation.lock();
    let heard = engine.map(|engine| engine.hello.id.clone());
    // Of a key that was revoked on another master, only saltgate can tell this one.
    let is_ours = own.mode == Mode::Answer || shared.mirroring.is_some();
    *terms = RotationTerms {
        is_wanted: is_ours && settings.rotate_aes_key,
        master_id: heard.or(terms.master_id.take()).or(settings.id.clone()),
        engine: engine.cloned(),
        merge_window: own.rules.rotation.merge_window,
        preserve_minion_cache: settings.preserve_minion_cache,
    };
}

fn open_files(
    shared: &Shared,
    own: &FrontSettings,
    settings: &MasterSettings,
    hello: Option<&Hello>,
) -> anyhow::Result<(Arc<dyn NodeStore>, Arc<SessionFiles>)> {
    let follow = |it: &Mirroring| it.follow(settings, &shared.telemetry, &shared.rotation);
    let mirror = shared.mirroring.as_ref().map(follow).transpose()?;
    ensure!(settings.can_serve_from_files(hello), "the master's keys are not plain files");
    let mut disk = Disk::open_shared(settings.minion_key_dir())?.following_its_name()?;
    if hello.is_some_and(Hello::is_3008) {
        key_folder::ensure_3008_takes_links(settings.minion_key_dir())?;
        disk = disk.without_linked_files();
    }
    let (store, capacity) = (Store::in_files(disk), own.auth.cached_keys);
    let keys = match mirror {
        Some(mirror) => mirror.keys(store, capacity),
        None => shared.telemetry.file_cache(store, capacity),
    };
    Ok((keys, SessionFiles::open(&settings.cachedir)?.into()))
}

impl MasterSettings {
    /// What the master applies when it answers sign-ins itself.
    pub fn own_rules(&self, saltgates: &Rules) -> Rules {
        Rules {
            open_mode: self.open_mode,
            autosign: self.autosign.clone(),
            ordered: Vec::new(),
            hook: None,
            joins: Arc::default(),
            caps: Caps { accepted: None, waiting: usize::MAX },
            ..saltgates.clone()
        }
    }

    /// The master's settings, under the limits and rules that only saltgate has.
    pub fn rules(&self, own: &Rules) -> Rules {
        let mut autosign = self.autosign.clone();
        autosign.auto_accept |= own.autosign.auto_accept;
        let lifetime = Duration::from_secs(self.publish_session.into());
        Rules {
            minimum_version: self.minimum_auth_version,
            // Open mode would let in those whom the rules and the hook should keep out.
            open_mode: self.open_mode && own.ordered.is_empty() && own.hook.is_none(),
            autosign,
            publish_port: self.publish_port,
            rotation: RotationSettings { lifetime, ..own.rotation },
            ..own.clone()
        }
    }
}

/// The master checks each request again, so what cannot be checked here is left to it: `bad load`
/// would cost the minion a sign-in.
impl Keyring for MasterRun {
    /// The master would make a session file for any id, so strangers stop here.
    fn sender<'a>(
        &'a self,
        id: &'a [u8],
    ) -> BoxFuture<'a, Result<(MinionId, Option<PublicKey>), Refusal>> {
        Box::pin(async {
            let check =
                if self.mode == Mode::Answer { MinionId::offered } else { MinionId::stored };
            let id = check(id).map_err(|_| Refusal::Malformed)?;
            let Some((keys, _)) = &self.files else { return Ok((id, None)) };
            let found = keys.find(&id).await.ok().flatten();
            match found.filter(|found| found.seen.folder == Folder::Accepted) {
                Some(found) => Ok((id, found.key.clone().and_then(Result::ok))),
                None if matches!(keys.store().seen(Folder::Accepted, &id), Ok(None)) => {
                    Err(Refusal::NotAccepted)
                }
                None => Ok((id, None)),
            }
        })
    }

    /// Without a file, a worker may still have the key in memory.
    fn session_key(
        &self,
        id: &MinionId,
        _: Option<&PublicKey>,
    ) -> Result<Option<KeyString>, Refusal> {
        let files = self.files.as_ref();
        Ok(files.and_then(|(keys, sessions)| sessions.recall(id, keys.store()).ok()??.key))
    }

    fn publish_key(&self) -> BoxFuture<'_, Result<Option<KeyString>, Refusal>> {
        Box::pin(async { Ok(self.engine.as_ref().and_then(|engine| engine.last_key())) })
    }

    /// Without the engine the release is unknown.
    fn minimum_version(&self) -> u8 {
        self.engine.as_ref().map_or(0, |_| self.terms.minimum_version)
    }

    fn backend(&self) -> Backend {
        self.backend
    }

    fn intercept(&self, request: &Proven<'_>, envelope: &[u8]) -> Option<Vec<u8>> {
        let id = request.id.as_ref()?;
        if request.is_under_session_key() {
            self.pin_jobs.read_return(id, &request.load);
        }
        self.rescue(id, &request.load, envelope)
    }

    fn hands_out_keys(&self) -> bool {
        self.live_auth().is_some()
    }

    fn is_checked_again(&self) -> bool {
        true
    }
}
