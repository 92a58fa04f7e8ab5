//! The three nodes, and each thing that can be asked of one.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::record::{Ask, Entry, KeyNumber, Told};
use crate::support::enrolment::offer;
use crate::support::operator::{fingerprint, pem};
use crate::support::{Client, Database, Key, Minion, Node, Reply, Request, State, Wire};
use crate::upstream::rig::Control;

pub const NODES: usize = 3;
/// A node that is overloaded does not answer at all.
const MINION_TIMEOUT: Duration = Duration::from_secs(5);
/// No key expires during a run.
const SETTINGS: &str = "publish_session = 1000000000\nrotation_merge_seconds = 1
    [[rule]]\naction = 'accept'\nid = 'rival-*'";

pub struct Fleet {
    pub nodes: [Node; NODES],
    /// For commands, with no link in the way.
    pub desk: State,
    pub database: Database,
    pub record: Mutex<Vec<Entry>>,
    began: Instant,
}

impl Fleet {
    pub fn start() -> Self {
        let database = Database::fresh();
        let (nodes, desk) = (Node::several(&database, SETTINGS), State::node(&database.url(), ""));
        (0..NODES).for_each(|number| _ = Key::nth(number));
        Self { nodes, desk, database, record: Mutex::default(), began: Instant::now() }
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    /// Asks, and records the answer.
    pub fn ask(&self, node: usize, id: &str, ask: Ask) -> Told {
        let (at, start) = (&self.nodes[node], self.now());
        let told = match &ask {
            &Ask::SignIn(key) | &Ask::SignInByRule(key) => {
                sign_in(at, key, &Minion::with_key(id, Key::nth(key)).request())
            }
            Ask::SignInByToken(key, token) => sign_in(at, *key, &offer(id, *key, &**token)),
            Ask::Session => command(at, "session_key", json!({"id": id})),
            Ask::Add(key) => command(at, "add", json!({"id": id, "public_key": pem(*key)})),
            Ask::Accept(key) => {
                command(at, "accept", json!({"id": id, "fingerprint": fingerprint(pem(*key))}))
            }
            Ask::Reject => command(at, "reject", json!({"id": id})),
            Ask::Delete => command(at, "delete", json!({"id": id})),
            Ask::Rotate => command(at, "rotate", json!({})),
            Ask::PublishKey => command(at, "publish_key", json!({})),
        };
        let entry = Entry { node, id: id.into(), ask, told: told.clone(), start, end: self.now() };
        self.record.lock().unwrap().push(entry);
        told
    }
}

pub fn key_number(text: &str) -> KeyNumber {
    (0..NODES).find(|&number| pem(number).trim() == text.trim()).expect("a key that was offered")
}

/// Enough of a secret to tell it from others.
fn short(secret: &[u8]) -> String {
    String::from_utf8_lossy(&secret[..12]).into()
}

fn sign_in(node: &Node, key: KeyNumber, request: &Request<'_>) -> Told {
    let mut client = Client::connect(node.daemon.address, Wire::Tcp);
    client.stream().set_read_timeout(Some(MINION_TIMEOUT)).unwrap();
    client.send(&request.bytes()).unwrap();
    match client.receive().map(|reply| request.read(&reply)) {
        Ok(Reply::Accepted(grant)) => {
            Told::In { key, session: short(&grant.session), publish: Some(short(&grant.aes)) }
        }
        Ok(Reply::Refused) => Told::Out,
        Ok(Reply::Pending) | Err(_) => Told::Nothing,
        Ok(other) => panic!("{other:?}"),
    }
}

fn command(node: &Node, command: &str, fields: Value) -> Told {
    let reply = Control::connect(&node.state).ask(command, fields);
    let secret = reply["key"].as_str().map(|key| short(key.as_bytes()));
    match (reply["code"].as_str(), secret, reply["public_key"].as_str()) {
        (None, Some(session), Some(key)) => {
            Told::In { key: key_number(key), session, publish: None }
        }
        (None, Some(key), None) => Told::Key(key),
        (None, ..) if reply["ok"] == true => Told::Done,
        (Some("not_accepted"), ..) => Told::Out,
        (Some("conflict"), ..) if command == "delete" => Told::Overtaken,
        (Some("conflict" | "not_found"), ..) => Told::Declined,
        (Some("failed"), ..) => Told::Nothing,
        _ => panic!("{command}: {reply}"),
    }
}
