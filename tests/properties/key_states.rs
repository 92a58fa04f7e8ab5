//! Random histories of sign-ins, operators' changes and rule changes, against a model of Salt's
//! key state machine. One that fails is shrunk to the steps that matter.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use proptest::bool::weighted;
use proptest::prelude::{Strategy, any, prop_oneof};
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use saltgate_core::answering::Received;
use saltgate_core::audit::Actor;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Folder;
use saltgate_core::store::{Action, Change, ChangeError, KeyVersion};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState::{self, Accepted, Pending, Rejected};
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;

use crate::support::{Embedded, Grant, Key, Minion, Reply, State, wait_for};

type Id = &'static str;
/// A state, and the number of the shared key that is in it.
type Held = (KeyState, usize);

const IDS: [Id; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Answer {
    In,
    Wait,
    Out,
    Full,
}

#[derive(Clone, Debug)]
enum Step {
    SignIn(Id, usize),
    Operate(Operation),
    Configure(Settings),
    WriteAutosignFile(Vec<Id>),
    WriteAutorejectFile(Vec<Id>),
    WriteStub(Id),
}

/// An operator's change. If the id has no key, any verb creates one.
#[derive(Clone, Debug)]
struct Operation {
    id: Id,
    verb: Verb,
    to: Held,
    /// Whether it rests on the operator's last look at the id, and not on a new one.
    is_late: bool,
}

#[derive(Clone, Copy, Debug)]
enum Verb {
    Delete,
    Move,
    Replace,
}

#[derive(Clone, Copy, Debug, Default)]
struct Settings {
    auto_accept: bool,
    open_mode: bool,
    max_accepted: usize,
}

fn settings() -> impl Strategy<Value = Settings> {
    (weighted(0.25), weighted(0.17), select(&[0, 0, 1, 2])).prop_map(
        |(auto_accept, open_mode, max_accepted)| Settings { auto_accept, open_mode, max_accepted },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let (id, key, ids) = (|| select(&IDS), || select(&[0, 0, 1]), || subsequence(&IDS, 0..=2));
    let verb = select(&[Verb::Delete, Verb::Delete, Verb::Move, Verb::Replace]);
    let to = (select(&[Accepted, Accepted, Pending, Rejected]), key());
    prop_oneof![
        10 => (id(), key()).prop_map(|(id, key)| Step::SignIn(id, key)),
        5 => (id(), verb, to, any::<bool>())
            .prop_map(|(id, verb, to, is_late)| Step::Operate(Operation { id, verb, to, is_late })),
        2 => settings().prop_map(Step::Configure),
        1 => ids().prop_map(Step::WriteAutosignFile),
        1 => ids().prop_map(Step::WriteAutorejectFile),
        1 => id().prop_map(Step::WriteStub),
    ]
}

#[derive(Debug, Default)]
struct Model {
    keys: BTreeMap<Id, Held>,
    denied: BTreeMap<Id, usize>,
    stubs: BTreeSet<Id>,
    /// On a node, the keys that were revoked since each stub was made.
    outdated: BTreeSet<(Id, usize)>,
    autosigned: Vec<Id>,
    autorejected: Vec<Id>,
    settings: Settings,
}

impl Model {
    fn sign_in(&mut self, id: Id, key: usize) -> Answer {
        let has_stub = self.stubs.contains(id) && !self.outdated.contains(&(id, key));
        let signed = self.settings.auto_accept || self.autosigned.contains(&id) || has_stub;
        let before = self.keys.get(id).copied();
        let after = match before {
            _ if self.settings.open_mode => (Accepted, key),
            Some((Rejected, held)) => (Rejected, held),
            Some((Pending, held)) if self.autorejected.contains(&id) => (Rejected, held),
            Some((_, held)) if held != key => {
                self.denied.insert(id, key);
                return Answer::Out;
            }
            Some((Accepted, _)) => (Accepted, key),
            _ if self.autorejected.contains(&id) => (Rejected, key),
            _ if signed => (Accepted, key),
            _ => (Pending, key),
        };
        let accepted = self.keys.values().filter(|(state, _)| *state == Accepted).count();
        let needs_room = after.0 != Rejected && before.map(|(state, _)| state) != Some(after.0);
        if needs_room && (1..=accepted).contains(&self.settings.max_accepted) {
            return Answer::Full;
        }
        self.keys.insert(id, after);
        self.stubs.retain(|&stub| stub != id || after.0 == Pending);
        match after.0 {
            Accepted => Answer::In,
            Pending => Answer::Wait,
            Rejected => Answer::Out,
        }
    }
}

struct History {
    daemon: Embedded,
    state: State,
    model: Model,
    /// What an operator saw of an id some time ago.
    sightings: BTreeMap<Id, (Option<KeyVersion>, Option<Held>)>,
    sessions: BTreeMap<Vec<u8>, (Id, usize)>,
    /// Publish keys that were handed out, and those of them that a revoked minion may know.
    handed_out: BTreeSet<Vec<u8>>,
    burnt: BTreeSet<Vec<u8>>,
}

impl History {
    fn start() -> Self {
        let state = State::new("rsa_threads = 1\nrotation_merge_seconds = 0");
        let (daemon, model) = (Embedded::start(&state, TestHooks::default()), Model::default());
        let (sightings, sessions, handed_out, burnt) = Default::default();
        Self { daemon, state, model, sightings, sessions, handed_out, burnt }
    }

    fn sign_in(&mut self, id: Id, key: usize) -> Answer {
        let request = Minion { with_token: false, ..Minion::with_key(id, Key::nth(key)) }.request();
        let peer = Peer { address: Ipv4Addr::LOCALHOST.into(), transport: Transport::ZeroMq };
        // A sign-in that a loaded machine made late is sent again, as a minion would.
        let reply = wait_for("a reply", || {
            self.daemon.runtime.block_on(async {
                match self.daemon.server.node().take(request.bytes(), peer) {
                    Received::SignIn(answering) => answering.await,
                    _ => panic!("not taken for a sign-in"),
                }
            })
        });
        let answer = match request.read(&rmpv::decode::read_value(&mut &reply[..]).unwrap()) {
            Reply::Accepted(Grant { aes, session, .. }) => {
                assert!(!self.burnt.contains(&aes), "a revoked minion may know this publish key");
                self.handed_out.insert(aes);
                assert_eq!(*self.sessions.entry(session).or_insert((id, key)), (id, key));
                Answer::In
            }
            Reply::Pending => Answer::Wait,
            Reply::Refused => Answer::Out,
            Reply::Ret(ret) if ret == "full" => Answer::Full,
            other => panic!("{other:?}"),
        };
        let expected = self.model.sign_in(id, key);
        assert_eq!(answer, expected, "{id} with key {key} leaves {:?}", self.model);
        answer
    }

    /// A change that rests on an old look at the store must fail if the key has changed since.
    fn operate(&mut self, Operation { id: name, verb, to: (state, key), is_late }: Operation) {
        let (store, id) =
            (self.daemon.server.auth().unwrap().store(), MinionId::offered(name.as_bytes()));
        let (id, held) = (id.unwrap(), self.model.keys.get(name).copied());
        let now = (store.current(&id).unwrap(), held);
        let outdated = self.sightings.insert(name, now).filter(|old| old.1 != held && is_late);
        let text = Key::nth(key).public_pem.clone().into_bytes();
        let (action, after) = match (outdated.unwrap_or(now), verb) {
            ((Some(seen), Some((old, key))), Verb::Move) if old != state => {
                (Action::Move(seen, state), Some((state, key)))
            }
            ((Some(seen), _), Verb::Replace) => {
                (Action::Replace(seen, state, text), Some((state, key)))
            }
            ((Some(seen), _), _) => (Action::Delete(seen), None),
            ((None, _), _) => (Action::Create(state, text), Some((state, key))),
        };
        let revokes = held.is_some_and(|(state, _)| state == Accepted);
        let result = store.apply(&[Change { id, action }]).remove(0);
        self.state.settle();
        if outdated.is_some() {
            return assert!(matches!(result, Err(ChangeError::Conflict)), "{result:?}");
        }
        result.unwrap();
        if revokes {
            self.burnt.append(&mut self.handed_out);
            let key = held.filter(|_| store.is_shared()).map(|(_, key)| key);
            self.model.outdated.extend(key.into_iter().flat_map(|key| IDS.map(|id| (id, key))));
        }
        self.model.keys.remove(name);
        self.model.keys.extend(after.map(|after| (name, after)));
    }

    fn configure(&mut self, settings: Settings) {
        let mut config = Embedded::config(&self.state).unwrap();
        self.model.settings = settings;
        (config.auto_accept, config.open_mode) = (settings.auto_accept, settings.open_mode);
        config.max_accepted_keys = settings.max_accepted;
        config.autosign_file = Some(self.state.path("autosign"));
        config.autoreject_file = Some(self.state.path("autoreject"));
        self.daemon.server.auth().unwrap().set_rules(config.rules());
        self.adopt_policy();
    }

    fn adopt_policy(&self) {
        let (gate, user) = (self.daemon.server.auth().unwrap(), Actor::this_user("test"));
        assert_eq!(gate.adopt_policy(&user).is_ok(), self.state.database().is_some());
    }

    /// With no reload: the daemon has to notice.
    fn write_rule_file(&self, name: &str, ids: Vec<Id>) -> Vec<Id> {
        self.state.write(name, ids.join("\n"));
        self.adopt_policy();
        ids
    }

    fn write_stub(&mut self, id: Id) {
        let stub = self.state.write(format!("state/minions_autosign/{id}"), "");
        // saltgate allows this much for the coarse clock of files.
        let now = std::time::SystemTime::now() - std::time::Duration::from_millis(10);
        std::fs::File::open(stub).unwrap().set_modified(now).unwrap();
        self.model.outdated.retain(|(stub, _)| *stub != id);
        self.model.stubs.insert(id);
    }

    /// Gives the answer, if the step is a sign-in.
    fn take(&mut self, step: Step) -> Option<Answer> {
        match step {
            Step::SignIn(id, key) => return Some(self.sign_in(id, key)),
            Step::Operate(operation) => self.operate(operation),
            Step::Configure(settings) => self.configure(settings),
            Step::WriteAutosignFile(ids) => {
                self.model.autosigned = self.write_rule_file("autosign", ids);
            }
            Step::WriteAutorejectFile(ids) => {
                self.model.autorejected = self.write_rule_file("autoreject", ids);
            }
            Step::WriteStub(id) => self.write_stub(id),
        }
        None
    }

    fn assert_disk_matches(&self) {
        let own = self.model.keys.iter().map(|(id, &(state, key))| (state.into(), id, key));
        let denied = self.model.denied.iter().map(|(id, &key)| (Folder::Denied, id, key));
        let mut files = Vec::new();
        for (folder, id, key) in own.chain(denied) {
            let text = self.state.key_text(folder.name(), id);
            assert_eq!(text.trim(), Key::nth(key).public_pem.trim(), "{id} in {folder:?}");
            files.push(format!("{}/{id}", folder.name()));
        }
        files.sort();
        assert_eq!(self.state.keys(), files);
        for id in IDS {
            let stub = self.state.dir().join("minions_autosign").join(id);
            assert_eq!(stub.exists(), self.model.stubs.contains(id), "the stub of {id}");
        }
    }
}

#[test]
fn any_history_ends_as_the_model_says() {
    let is_on_files = State::empty().database().is_none();
    let mut runner = TestRunner::new(Config {
        cases: if is_on_files { 8 } else { 5 },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 2000,
        max_shrink_time: 180_000,
        ..Config::default()
    });
    let answers = RefCell::new(BTreeSet::new());
    let histories = (settings(), proptest::collection::vec(step(), 0..240));
    let result = runner.run(&histories, |(settings, steps)| {
        let mut history = History::start();
        history.configure(settings);
        for (number, step) in steps.into_iter().enumerate() {
            answers.borrow_mut().extend(history.take(step));
            // Each look at a database starts a program.
            if is_on_files || number % 30 == 29 {
                history.assert_disk_matches();
            }
        }
        history.assert_disk_matches();
        Ok(())
    });
    result.unwrap_or_else(|shrunk| panic!("{shrunk}"));
    assert_eq!(answers.into_inner().len(), 4, "every answer came");
}

crate::support::also_on_postgres![any_history_ends_as_the_model_says,];
