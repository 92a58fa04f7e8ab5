//! Who does what: random work all the time, and over it scenes that aim at one rule each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Barrier;
use std::thread::{self, sleep};
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use super::actors::{Fleet, NODES, key_number};
use super::record::{Ask, Told};
use super::rules::BOUND;
use crate::support::{Link, enrolment, wait_for, wait_until};

/// Random work moves on to a new id this often, since a failed change leaves its id in doubt.
const ID_MILLISECONDS: u128 = 500;
const RACES: usize = 3;

pub const SCENES: [Scene; 7] = [
    Scene::Revocation(Fault::None),
    Scene::Revocation(Fault::Cut),
    Scene::Revocation(Fault::Freeze),
    Scene::Rivals(Fault::None),
    Scene::Rivals(Fault::Cut),
    Scene::Token(Fault::None),
    Scene::Token(Fault::Cut),
];

#[derive(Clone, Copy)]
pub enum Scene {
    /// A node has a key cached, and fails just before another node revokes it.
    Revocation(Fault),
    /// Each node meets the same new id at once, with a different key.
    Rivals(Fault),
    /// Each node meets the same single-use token at once, from a different id.
    Token(Fault),
}

#[derive(Clone, Copy)]
pub enum Fault {
    None,
    Cut,
    Freeze,
    Strand,
}

impl Fault {
    fn strike(self, link: &Link) {
        match self {
            Self::None => {}
            Self::Cut => link.cut(),
            Self::Freeze => link.freeze(),
            Self::Strand => link.strand(),
        }
    }
}

impl Scene {
    pub fn play(self, fleet: &Fleet, number: usize, rng: &mut StdRng) {
        match self {
            Self::Revocation(fault) => revoke(fleet, &format!("revoked-{number}"), fault, rng),
            Self::Rivals(fault) => (0..RACES).for_each(|turn| {
                let entrant = |key| (format!("rival-{number}-{turn}"), Ask::SignInByRule(key));
                race(fleet, entrant, fault, rng);
            }),
            Self::Token(fault) => (0..RACES).for_each(|turn| {
                let token = enrolment::token(&fleet.desk, "--uses 1");
                let entrant = |key| {
                    (
                        format!("bearer-{number}-{turn}-{key}"),
                        Ask::SignInByToken(key, token.clone()),
                    )
                };
                race(fleet, entrant, fault, rng);
            }),
        }
    }
}

fn is_in(told: &Told) -> bool {
    matches!(told, Told::In { .. })
}

fn pause(milliseconds: u64, rng: &mut StdRng) {
    sleep(Duration::from_micros(rng.random_range(0..1000 * milliseconds)));
}

fn revoke(fleet: &Fleet, id: &str, fault: Fault, rng: &mut StdRng) {
    let (behind, revocation) = (rng.random_range(0..NODES), any_revocation(rng));
    let (ahead, link) = ((behind + 1) % NODES, &fleet.nodes[behind].link);
    wait_until("the key to be added", || fleet.ask(ahead, id, Ask::Add(0)) != Told::Nothing);
    wait_until("the minion to get in", || is_in(&fleet.ask(behind, id, Ask::SignIn(0))));
    fault.strike(link);
    wait_until("the revocation", || fleet.ask(ahead, id, revocation.clone()) != Told::Nothing);
    let end = fleet.now() + BOUND.mul_f32(1.3);
    // Each on a thread of its own, since a node that is cut off may keep one waiting.
    thread::scope(|scope| {
        scope.spawn(|| fleet.ask(ahead, "", Ask::PublishKey));
        while fleet.now() < end {
            scope.spawn(|| fleet.ask(behind, id, Ask::SignIn(0)));
            scope.spawn(|| fleet.ask(behind, id, Ask::Session));
            sleep(BOUND / 16);
        }
        link.mend();
    });
    wait_until("the node to recover", || fleet.ask(behind, id, Ask::Session) != Told::Nothing);
}

/// Sends each node its entrant at the same moment, and then elsewhere until one is in.
fn race(fleet: &Fleet, entrant: impl Fn(usize) -> (String, Ask), fault: Fault, rng: &mut StdRng) {
    let entrants = Vec::from_iter((0..NODES).map(entrant));
    let (start, link) = (&Barrier::new(NODES + 1), &fleet.nodes[rng.random_range(0..NODES)].link);
    thread::scope(|scope| {
        for (node, (id, ask)) in entrants.iter().enumerate() {
            scope.spawn(move || {
                start.wait();
                fleet.ask(node, id, ask.clone())
            });
        }
        start.wait();
        pause(30, rng);
        fault.strike(link);
        pause(100, rng);
        link.mend();
    });
    wait_until("a winner", || {
        let again = entrants
            .iter()
            .map(|(id, ask)| is_in(&fleet.ask(rng.random_range(0..NODES), id, ask.clone())));
        again.filter(|is_in| *is_in).count() > 0
    });
}

fn any_revocation(rng: &mut StdRng) -> Ask {
    if rng.random_ratio(2, 3) { Ask::Delete } else { Ask::Reject }
}

/// One of the latest so many ids of the random work.
fn recent_id(fleet: &Fleet, latest: u128, rng: &mut StdRng) -> String {
    format!("any-{}", 100 + fleet.now().as_millis() / ID_MILLISECONDS - rng.random_range(0..latest))
}

/// An operator's next step.
pub fn operate(fleet: &Fleet, node: usize, rng: &mut StdRng) {
    let (id, key) = (recent_id(fleet, 2, rng), rng.random_range(0..2));
    match rng.random_range(0..10) {
        0..3 => fleet.ask(node, &id, Ask::Add(key)),
        3..6 => fleet.ask(node, &id, Ask::Accept(key)),
        6..9 => {
            fleet.ask(node, &id, any_revocation(rng));
            fleet.ask(node, "", Ask::PublishKey)
        }
        _ => fleet.ask(node, "", Ask::Rotate),
    };
    pause(200, rng);
}

/// The next sign-in or request, also for ids that the operators left over a second ago.
pub fn visit(fleet: &Fleet, node: usize, rng: &mut StdRng) {
    let ask = if rng.random() { Ask::Session } else { Ask::SignIn(rng.random_range(0..2)) };
    fleet.ask(node, &recent_id(fleet, 8, rng), ask);
    pause(60, rng);
}

/// Lets all come to rest, asks each node about every id, and tells of any disagreement.
pub fn settle(fleet: &Fleet) -> Option<String> {
    // No commit that was given up may arrive later.
    fleet.nodes.iter().for_each(|node| node.link.cut());
    let sessions = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND usename = 'saltgate'";
    wait_until("the nodes' sessions to end", || fleet.database.sql(sessions) == "0");
    fleet.nodes.iter().for_each(|node| node.link.mend());
    let answer = |node, id: &str, ask: &Ask| {
        let told = || Some(fleet.ask(node, id, ask.clone())).filter(|it| *it != Told::Nothing);
        wait_for("an answer", told)
    };
    // This makes any rotation that is owed.
    let publish_key = answer(0, "", &Ask::Rotate);
    sleep(BOUND);

    let rows = fleet
        .database
        .sql("SELECT id, encode(pem, 'escape') || ';' FROM saltgate.keys WHERE state = 'accepted'");
    let rows = rows.split_terminator(';').map(|row| row.trim().split_once('|').unwrap());
    let stored = BTreeMap::from_iter(rows.map(|(id, text)| (id, key_number(text))));
    let ids = BTreeSet::from_iter(fleet.record.lock().unwrap().iter().map(|it| it.id.clone()));
    let disagreements = ids.iter().filter(|id| !id.is_empty()).filter_map(|id| {
        let key = stored.get(&**id).copied();
        let ask = key.map_or(Ask::Session, Ask::SignIn);
        let answers = Vec::from_iter((0..NODES).map(|node| answer(node, id, &ask)));
        let is_right = match &answers[0] {
            Told::In { publish, .. } => publish.clone().map(Told::Key) == Some(publish_key.clone()),
            _ => key.is_none(),
        };
        let agree = is_right && answers.iter().all(|told| *told == answers[0]);
        let truth = format!("{id} has key {key:?}, and the publish key is {publish_key:?}");
        (!agree).then(|| format!("all nodes agree at the end: {truth}, but they say {answers:?}"))
    });
    Vec::from_iter(disagreements).into_iter().next()
}
