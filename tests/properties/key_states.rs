//! Random histories of sign-ins, operators' changes and rule changes, against a model of Salt's
//! key state machine.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use rand::RngExt;
use rand::rngs::StdRng;
use saltgate_core::answering::Received;
use saltgate_core::audit::Actor;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Folder;
use saltgate_core::store::{Action, Change, ChangeError, KeyVersion};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState::{self, Accepted, Pending, Rejected};
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;

use super::generate::{for_seeds, pick};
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

#[derive(Debug, Default)]
struct Model {
    keys: BTreeMap<Id, Held>,
    denied: BTreeMap<Id, usize>,
    stubs: BTreeSet<Id>,
    /// On a node, the keys that were revoked since each stub was made.
    outdated: BTreeSet<(Id, usize)>,
    autosigned: Vec<Id>,
    autorejected: Vec<Id>,
    auto_accept: bool,
    open_mode: bool,
    max_accepted: usize,
}

impl Model {
    fn sign_in(&mut self, id: Id, key: usize) -> Answer {
        let has_stub = self.stubs.contains(id) && !self.outdated.contains(&(id, key));
        let signed = self.auto_accept || self.autosigned.contains(&id) || has_stub;
        let before = self.keys.get(id).copied();
        let after = match before {
            _ if self.open_mode => (Accepted, key),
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
        if needs_room && (1..=accepted).contains(&self.max_accepted) {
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
    fn operate(&mut self, rng: &mut StdRng, name: Id, key: usize) {
        let (store, id) =
            (self.daemon.server.auth().unwrap().store(), MinionId::offered(name.as_bytes()));
        let (id, held) = (id.unwrap(), self.model.keys.get(name).copied());
        let now = (store.current(&id).unwrap(), held);
        let outdated = self.sightings.insert(name, now).filter(|old| old.1 != held && rng.random());
        let state = pick(rng, &[Accepted, Accepted, Pending, Rejected]);
        let text = Key::nth(key).public_pem.clone().into_bytes();
        let (action, after) = match (outdated.unwrap_or(now), rng.random_range(0..4)) {
            ((Some(seen), Some((old, key))), 0) if old != state => {
                (Action::Move(seen, state), Some((state, key)))
            }
            ((Some(seen), _), 1) => (Action::Replace(seen, state, text), Some((state, key))),
            ((Some(seen), _), _) => (Action::Delete(seen), None),
            ((None, _), _) => (Action::Create(state, text), Some((state, key))),
        };
        let revokes = held.is_some_and(|(state, _)| state == Accepted);
        let _rotation =
            (revokes && !store.is_shared()).then(|| store.disk().request_rotation().unwrap());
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

    fn change_settings(&mut self, rng: &mut StdRng) {
        let (model, mut config) = (&mut self.model, Embedded::config(&self.state).unwrap());
        (model.auto_accept, model.open_mode) = (rng.random_ratio(1, 4), rng.random_ratio(1, 6));
        model.max_accepted = pick(rng, &[0, 0, 1, 2]);
        (config.auto_accept, config.open_mode) = (model.auto_accept, model.open_mode);
        config.max_accepted_keys = model.max_accepted;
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
    fn edit_rule_file(&mut self, rng: &mut StdRng) {
        let (name, ids) = match rng.random() {
            true => ("autosign", &mut self.model.autosigned),
            false => ("autoreject", &mut self.model.autorejected),
        };
        *ids = IDS.into_iter().filter(|_| rng.random_ratio(1, 3)).collect();
        self.state.write(name, ids.join("\n"));
        self.adopt_policy();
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
    let seeds = if State::empty().database().is_some() { 5 } else { 8 };
    let answers = for_seeds(seeds, |rng| {
        let (mut history, mut answers) = (History::start(), Vec::new());
        history.change_settings(rng);
        for step in 0..120 {
            let (id, key) = (pick(rng, &IDS), pick(rng, &[0, 0, 1]));
            match rng.random_range(0..20) {
                0..10 => answers.push(history.sign_in(id, key)),
                10..15 => history.operate(rng, id, key),
                15..17 => history.change_settings(rng),
                17..19 => history.edit_rule_file(rng),
                _ => {
                    let stub = history.state.write(format!("state/minions_autosign/{id}"), "");
                    // saltgate allows this much for the coarse clock of files.
                    let now = std::time::SystemTime::now() - std::time::Duration::from_millis(10);
                    std::fs::File::open(stub).unwrap().set_modified(now).unwrap();
                    history.model.outdated.retain(|(stub, _)| *stub != id);
                    history.model.stubs.insert(id);
                }
            }
            // Each look at a database starts a program.
            if history.state.database().is_none() || step % 30 == 29 {
                history.assert_disk_matches();
            }
        }
        answers
    });
    assert_eq!(answers.concat().into_iter().collect::<BTreeSet<_>>().len(), 4, "every answer came");
}

crate::support::also_on_postgres![any_history_ends_as_the_model_says,];
