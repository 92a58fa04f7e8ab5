//! saltgate in any mode, behind one set of methods.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use rmpv::Value;
use saltgate::{Admission, Applicant, Event};
use serde_json::json;

use super::Mode;
use crate::front::mock::{self, Master, SESSION, Site, clear};
use crate::history::brief;
use crate::library::rig::Host;
use crate::masters::rig::{FOLDERS, settle};
use crate::support::enrolment::{command, install_hook};
use crate::support::operator::{Ran, pem};
use crate::support::{
    Client, Daemon, Database, Minion, Reply, Request, State, Wire, pack, wait_until,
};
use crate::upstream::rig::Control;

/// A running saltgate, on ZeroMQ. The first shared key is accepted for `web1`.
pub(super) struct Rig {
    pub mode: Mode,
    pub address: SocketAddr,
    pub shell: Shell,
    database: Option<Database>,
}

pub(super) enum Shell {
    Daemon {
        daemon: Daemon,
        upstream: Option<Master>,
        state: State,
    },
    Front(Box<mock::Rig>),
    /// With a note of each request that its handler got.
    Library(Host, Receiver<()>),
}

/// What becomes of a request that is not a sign-in.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fate {
    /// The master or the handler gets it, and the minion gets the reply.
    Delivered,
    /// The minion gets `bad load`, and nobody else hears of it.
    Refused,
}

impl Rig {
    pub fn start(mode: Mode, settings: &str) -> Self {
        Self::launch(mode, settings, false, new_database(mode))
    }

    /// With the hook of [`install_hook`]. The library gets an admission rule that does the same.
    pub fn with_hook(mode: Mode) -> Self {
        let settings = if let Mode::Library(_) = mode { "" } else { "[hook]\nprogram = 'hook'" };
        Self::launch(mode, settings, true, new_database(mode))
    }

    /// Starts another node on this one's database.
    pub fn join(&self, mode: Mode, settings: &str) -> Self {
        Self::launch(mode, settings, false, self.database.clone())
    }

    fn launch(mode: Mode, settings: &str, has_hook: bool, database: Option<Database>) -> Self {
        let settings = format!("rotation_merge_seconds = 0\n{settings}");
        let own_state = || {
            let state = State::with_store(database.clone());
            if state.database().is_none() {
                state.put_key("accepted", "web1", pem(0));
            }
            state
        };
        let (address, shell) = match mode {
            Mode::Alone(_) | Mode::Upstream(_) => {
                let (state, mut settings) = (own_state(), format!("rsa_threads = 1\n{settings}"));
                let upstream = matches!(mode, Mode::Upstream(_)).then(|| {
                    let mut master = Master::reserve(Wire::ZeroMq);
                    master.start();
                    settings.insert_str(0, &format!("upstream = '{}'\n", master.address));
                    master
                });
                state.configure(&settings);
                has_hook.then(|| install_hook(&state));
                let daemon = Daemon::start(&state);
                (daemon.address, Shell::Daemon { daemon, upstream, state })
            }
            Mode::Answer | Mode::Mirror | Mode::Shadow | Mode::Pass => {
                let mut site = Site::new(Wire::ZeroMq, json!({}));
                site.store = database.as_ref().map(Database::url);
                has_hook.then(|| install_hook(&site.state));
                let front = site.run(&format!("mode = '{}'\n{settings}", mode.setting()));
                let record = front.site.path("state/audited-keys.json");
                wait_until("the keys to be watched", || mode == Mode::Mirror || record.exists());
                (front.address(), Shell::Front(front.into()))
            }
            Mode::Library(_) => serve(Host::on(own_state(), |builder| {
                let builder = builder.settings(format!("rsa_threads = 1\n{settings}"));
                if has_hook { builder.admission(like_the_hook) } else { builder }
            })),
        };
        Self { mode, address, shell, database }
    }

    pub fn state(&self) -> &State {
        match &self.shell {
            Shell::Daemon { state, .. } => state,
            Shell::Front(front) => &front.site.state,
            Shell::Library(host, _) => &host.state,
        }
    }

    /// The stock master or the upstream.
    fn master(&self) -> Option<&Master> {
        match &self.shell {
            Shell::Daemon { upstream, .. } => upstream.as_ref(),
            Shell::Front(front) => Some(&front.site.master),
            Shell::Library(..) => None,
        }
    }

    /// Runs `saltgate` with these words, and waits until this node has seen any change.
    pub fn run(&self, words: &str) -> Ran {
        let ran = command(self.state(), words);
        self.settle();
        ran
    }

    fn settle(&self) {
        match &self.shell {
            // A gate catches up with the database for each job.
            Shell::Library(host, _) if host.state.database().is_some() => {
                host.wait(host.publication(b"\x80")).unwrap();
            }
            Shell::Front(_) if self.mode == Mode::Mirror => settle(self.state()),
            _ => self.state().settle(),
        }
    }

    /// Stores a key behind saltgate's back.
    pub fn put_key(&self, state: &str, id: &str, text: &str) {
        match self.masters_folder(state) {
            Some(folder) => drop(self.state().write(folder.join(id), text)),
            None => drop(self.state().put_key(state, id, text)),
        }
        self.settle();
    }

    /// Removes one in the same way.
    pub fn remove_key(&self, state: &str, id: &str) {
        match self.masters_folder(state) {
            Some(folder) => fs::remove_file(folder.join(id)).unwrap(),
            None => self.state().remove_key(state, id),
        }
        self.settle();
    }

    pub fn key_text(&self, state: &str, id: &str) -> String {
        match self.masters_folder(state) {
            Some(folder) => fs::read_to_string(folder.join(id)).unwrap(),
            None => self.state().key_text(state, id),
        }
    }

    /// Every key, as `state/id`, sorted. They are read without saltgate's help.
    pub fn keys(&self) -> Vec<String> {
        if self.mode.store().is_some() {
            return self.state().keys();
        }
        let mut keys = Vec::new();
        for (state, _) in FOLDERS {
            for file in self.masters_folder(state).unwrap().read_dir().unwrap() {
                keys.push(format!("{state}/{}", file.unwrap().file_name().display()));
            }
        }
        keys.sort();
        keys
    }

    fn masters_folder(&self, state: &str) -> Option<PathBuf> {
        let (_, folder) = FOLDERS.into_iter().find(|(name, _)| *name == state).unwrap();
        self.mode.store().is_none().then(|| self.state().path("pki").join(folder))
    }

    /// Checks saltgate's verdict on a sign-in, which is named as in the log.
    ///
    /// In shadow mode the master answers, and `status` has the verdict. In pass mode there is none.
    #[track_caller]
    pub fn assert_verdict(&self, request: &Request<'_>, verdict: &str) {
        if self.mode.answers() {
            let reply = request.send_to(self.address);
            return match verdict {
                "accepted" => assert!(reply.is_accepted(), "{reply:?}"),
                "pending" => assert_eq!(reply, Reply::Pending),
                "rejected" | "denied" | "refused" => assert_eq!(reply, Reply::Refused),
                _ => panic!("{verdict} is no verdict"),
            };
        }
        // saltgate never agrees with this answer, so it reports its own.
        self.assert_master_answers(request, "ret", "full");
        let shadow = &Control::connect(self.state()).ask("status", json!({}))["shadow"];
        match self.mode {
            Mode::Shadow => assert_eq!(shadow["disagreements"][0]["saltgate"], verdict),
            _ => assert!(shadow.is_null(), "{shadow}"),
        }
    }

    /// Checks that the master gets a sign-in, and the minion its reply, which has this field.
    #[track_caller]
    fn assert_master_answers(&self, request: &Request<'_>, field: &str, value: &str) {
        let load = pack(&Value::Map(vec![(field.into(), value.into())]));
        let reply = Value::Map(vec![("enc".into(), "clear".into()), ("load".into(), load.into())]);
        let mut client = self.send(&request.bytes());
        let taken = self.master().unwrap().next();
        // A join token is blanked out, so the bytes may differ.
        assert_eq!(taken.body.len(), request.bytes().len());
        taken.answer(reply.clone());
        assert_eq!(client.receive().unwrap(), reply);
    }

    /// Signs `web1` in, with whoever answers, and gives its session key.
    #[track_caller]
    pub fn sign_in(&self, web1: &Minion<'_>) -> String {
        if self.mode.answers() {
            return String::from_utf8(web1.sign_in(self.address).grant().session).unwrap();
        }
        self.assert_master_answers(&web1.request(), "aes", "a key");
        SESSION.into()
    }

    /// Checks that the log named `feature` at the start, as one that this mode does not have.
    #[track_caller]
    pub fn assert_log_names(&self, feature: &str) {
        let Shell::Front(front) = &self.shell else { panic!("it works in {:?}", self.mode) };
        let mode = format!("no effect in {} mode", self.mode.setting());
        front.daemon.logged(&[&mode, feature]);
    }

    fn send(&self, body: &[u8]) -> Client {
        let mut client = Client::connect(self.address, Wire::ZeroMq);
        client.send(body).unwrap();
        client
    }

    /// Checks what becomes of a request. A daemon that is alone answers none, and logs that.
    #[track_caller]
    pub fn assert_fate(&self, body: &[u8], fate: Fate) {
        let mut client = self.send(body);
        match (&self.shell, fate) {
            (Shell::Daemon { daemon, upstream: None, .. }, _) => {
                // The first reply on the connection is the one to this junk.
                let junk = Minion::new("web1").request().set("enc_algo", "none");
                assert_eq!(junk.send_on(&mut client), Reply::Ret("bad enc algo".into()));
                daemon.logged(&["more than a sign-in", "master"]);
            }
            (Shell::Library(_, handled), _) => {
                let is_refused = client.receive().unwrap() == "bad load".into();
                let expected = matches!(fate, Fate::Refused);
                assert_eq!((is_refused, handled.try_recv().is_err()), (expected, expected));
            }
            (_, Fate::Delivered) => {
                self.master().unwrap().next().expect(body).answer("done");
                assert_eq!(client.receive().unwrap(), "done".into());
            }
            (_, Fate::Refused) => {
                assert_eq!(client.receive().unwrap(), "bad load".into());
                // The master's next request is this one.
                self.assert_fate(&clear("ping"), Fate::Delivered);
            }
        }
    }

    /// Subscribes now. The result waits for a `revocation` event, and gives its id.
    pub fn next_revocation(&self) -> Box<dyn FnOnce() -> String + '_> {
        if let Shell::Library(host, _) = &self.shell {
            let mut events = host.events();
            let revoked = |event| match event {
                Event::Revocation { id, .. } => Some(id.to_string()),
                _ => None,
            };
            return Box::new(move || host.next(&mut events, revoked));
        }
        let mut events = Control::subscribe(self.state(), &["revocation"]);
        Box::new(move || events.next()["id"].as_str().unwrap().into())
    }

    /// Waits until `saltgate audit` shows a line, which is written as [`brief`] does.
    #[track_caller]
    pub fn await_audit_line(&self, line: &str) {
        wait_until(&format!("the audit line {line:?}"), || {
            let lines = command(self.state(), "audit --json").ok().out;
            let lines = Vec::from_iter(lines.lines().map(|line| line.parse().unwrap()));
            let is_there = brief(&lines).iter().any(|found| found == line);
            // Each look starts a program.
            std::thread::sleep(Duration::from_millis(if is_there { 0 } else { 200 }));
            is_there
        });
    }
}

fn new_database(mode: Mode) -> Option<Database> {
    let database = mode.has_database().then(Database::with_schema);
    database.inspect(|database| database.put_key("accepted", "web1", pem(0)))
}

/// Has a gate serve a loopback port, until its runtime is dropped.
fn serve(host: Host) -> (SocketAddr, Shell) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, gate) = (listener.local_addr().unwrap(), host.gate.clone());
    let (note, handled) = sync_channel(64);
    let handler = move |request: saltgate::Request| {
        note.try_send(()).unwrap();
        async { request.reply(b"\x80").await.ok() }
    };
    host.runtime.spawn(async move { gate.serve(listener, handler).await.unwrap() });
    (address, Shell::Library(host, handled))
}

async fn like_the_hook(applicant: Applicant) -> Admission {
    match applicant.id().as_str() {
        "accept" => Admission::Accept,
        "reject" => Admission::Reject,
        "hold" => Admission::Hold,
        _ => Admission::Abstain,
    }
}
