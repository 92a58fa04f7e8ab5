//! One history for all nodes, and `why`, `minions` and `prune` on it.

use rustix::process::Signal;
use serde_json::json;

use crate::history::{diagnoses, ids, json_of, run, sign_in_from, why};
use crate::support::operator::{Ran, pem, start, until_prompt};
use crate::support::{Client, Database, Key, Minion, Node, State, Wire, saltgate, wait_until};

const DAY: i64 = 86_400_000_000;
const DROPPED: &str = "saltgate_history_dropped_total";

/// A host that is no node, and so can ask no daemon.
pub fn desk(url: &str) -> State {
    let state = State::empty();
    state.configure(&format!("store = '{url}'"));
    state
}

/// From now on, the database's clock is ahead by this much, for statements prepared since the first call.
pub fn set_clock(database: &Database, ahead: &str) {
    database.sql(&format!(
        "DO $$ BEGIN ALTER FUNCTION pg_catalog.clock_timestamp RENAME TO true_clock;
            EXCEPTION WHEN duplicate_function THEN END $$;
        CREATE OR REPLACE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz
            LANGUAGE sql AS $$ SELECT true_clock() + interval '{ahead}' $$"
    ));
}

fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_micros().try_into().unwrap()
}

fn any(database: &Database, rows: &str) -> bool {
    database.sql(&format!("SELECT EXISTS (SELECT FROM saltgate.{rows})")) == "t"
}

#[track_caller]
fn wait_for_any(database: &Database, rows: &str) {
    wait_until(rows, || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        any(database, rows)
    });
}

#[track_caller]
fn wait_until_watching(database: &Database) {
    wait_for_any(database, &format!("watches WHERE until > greatest(start, {})", now()));
}

#[test]
fn the_sightings_of_all_nodes_are_merged_and_any_host_sees_them_at_once() {
    let database = Database::fresh();
    let (nodes, desk) = (Node::several::<3>(&database, ""), desk(&database.url()));
    let names = Vec::from_iter((0..8).map(|number| format!("web{number}")));
    names.iter().for_each(|id| database.put_key("accepted", id, pem(0)));
    std::thread::scope(|scope| {
        for node in &nodes {
            scope.spawn(|| {
                names.iter().for_each(|id| drop(Minion::new(id).sign_in(node.daemon.address)))
            });
        }
    });
    // The later sighting is written first.
    let send = |node: &Node, wire| {
        Minion::new("web0").request().send_on(&mut Client::connect(node.daemon.address, wire))
    };
    why(&desk, "web0");
    send(&nodes[0], Wire::WebSocket);
    nodes[0].link.freeze();
    send(&nodes[1], Wire::Tcp);
    wait_for_any(&database, "sightings WHERE transport = 'tcp'");
    let last = database.sql("SELECT max(last) FROM saltgate.sightings");
    nodes[0].link.mend();
    let row = &why(&desk, "web0")["sign_ins"];
    assert_eq!(json!([row[0]["count"], row[0]["transport"], row[1]]), json!([5, "tcp", null]));
    let totals =
        "SELECT count(*), sum(count), max(last), bool_and(first < last) FROM saltgate.sightings";
    assert_eq!(database.sql(totals), format!("8|26|{last}|t"));

    assert_eq!(diagnoses(&why(&desk, "web1")), ["signed_in"]);
    sign_in_from(2, &Minion::new("web1"), nodes[2].daemon.address);
    run("why", &desk, &["web1"]).ok().says("likely clone").says("balancers");
    assert!(!desk.dir().exists());
}

#[test]
fn time_is_watched_only_while_every_serving_node_records() {
    let database = Database::fresh();
    let [steady, doomed] = Node::several(&database, "");
    let (desk, mut blind) = (desk(&database.url()), Vec::new());
    let wait_for_a_break = |since: i64| {
        wait_for_any(&database, &format!("watches WHERE start > {since} + 2000000"));
    };

    // A node falls silent, and is then gone for good with its last second.
    wait_until_watching(&database);
    doomed.daemon.signal(Signal::STOP);
    blind.push(now());
    wait_for_any(&database, &format!("recorders WHERE until > {}", now()));
    drop(doomed);
    wait_until_watching(&database);

    // A batch is refused, and its minion gets in all the same.
    database.sql("ALTER TABLE saltgate.sightings ADD CHECK (id <> 'lost')");
    database.put_key("accepted", "lost", pem(0));
    assert!(Minion::new("lost").sign_in(steady.daemon.address).is_accepted());
    blind.push(now());
    wait_for_a_break(now());
    assert_eq!(steady.daemon.monitor().scrape()[DROPPED], 1.0);

    // A crash of the database takes back a batch that was written.
    let before = now();
    database
        .sql("SELECT FROM saltgate.history FOR UPDATE; UPDATE saltgate.recorders SET until = 1");
    wait_for_a_break(before);

    let unrecorded = Node::start(&database, "history = false");
    run("prune", &desk, &["--unseen", "1s", "-y", "--include-never-seen"])
        .fails_with("the node at 127.0.0.1")
        .says("keeps no history");
    blind.push(now());
    wait_for_a_break(now());
    drop(unrecorded);
    wait_until_watching(&database);
    for moment in blind {
        assert!(!any(&database, &format!("watches WHERE {moment} BETWEEN start AND until")));
    }
    assert_eq!(database.keys(), ["accepted/lost"]);
}

#[test]
fn prune_spares_whoever_any_node_has_seen_by_the_databases_clock() {
    let database = Database::fresh();
    set_clock(&database, "0");
    let ([one, other], desk) = (Node::several(&database, ""), desk(&database.url()));
    for id in ["back", "gone", "here"] {
        database.put_key("accepted", id, pem(0));
        assert!(Minion::new(id).sign_in(one.daemon.address).is_accepted());
    }
    wait_until_watching(&database);
    let unseen = || ids(&json_of("prune", &desk, &["--unseen", "90d"])["unseen"]);
    set_clock(&database, "2400 hours");
    assert_eq!(unseen(), [""; 0]);

    // As if those hundred days had been watched.
    database.sql(&format!(
        "UPDATE saltgate.watches SET until = {} WHERE start = (SELECT min(start) FROM saltgate.watches)",
        now() + 99 * DAY
    ));
    Minion::new("here").sign_in(other.daemon.address);
    assert_eq!(unseen(), ["back", "gone"]);
    // The nodes are one master, and what they saw can be given to another.
    let exported = run("prune", &desk, &["--export"]).ok().out;
    let seen = |id| exported.parse::<serde_json::Value>().unwrap()["last_seen"][id].as_i64();
    assert!(seen("here").unwrap() > seen("gone").unwrap() + 99 * DAY);
    desk.write("own.json", &exported);
    let own = desk.path("own.json");
    run("prune", &one.state, &["--unseen", "90d", "--other-master", own.to_str().unwrap()])
        .fails_with("is of this master");
    let asking = until_prompt(saltgate("prune", &desk).args(["--unseen", "90d"]));
    Minion::new("back").sign_in(other.daemon.address);
    Ran::answered(asking, "y\n").ok().says("gone deleted");
    assert_eq!(database.keys(), ["accepted/back", "accepted/here"]);
}

/// Fills one kind to its cap, and has a minion of that kind come from a dozen addresses.
fn overflow(admitted: bool, most: u32) {
    let database = Database::fresh();
    let node = Node::start(&database, "");
    database.put_key("accepted", "web1", pem(0));
    database.sql(&format!(
        "SET search_path = saltgate; SELECT FROM history FOR UPDATE;
        INSERT INTO watches VALUES (5, 6);
        INSERT INTO sightings SELECT n, n, 1, 3, {admitted} = (n > 0), 'm' || n, '::1', 'x', '', 'tcp'
            FROM generate_series(0, {most}) n;
        UPDATE history SET (others, admitted) = (
            SELECT count(*) FILTER (WHERE NOT admitted), count(*) FILTER (WHERE admitted) FROM sightings)"
    ));
    let minion = Minion::with_key("web1", Key::nth(usize::from(!admitted)));
    (1..=12).for_each(|host| drop(sign_in_from(host, &minion, node.daemon.address)));
    let rows = why(&node.state, "web1");
    let addresses = rows["sign_ins"].as_array().unwrap().iter().map(|row| row["address"].clone());
    let kept = [12, 11, 10, 9, 8, 7, 6, 5, 1].map(|host| format!("127.0.0.{host}"));
    assert_eq!(Vec::from_iter(addresses), kept);

    let held = format!("SELECT count(*) FROM saltgate.sightings WHERE admitted = {admitted}");
    let held: u32 = database.sql(&held).parse().unwrap();
    assert!((most / 10 * 9..most / 10 * 9 + 9).contains(&held), "{held}");
    let counts = if admitted { format!("1|{held}") } else { format!("{held}|1") };
    assert_eq!(database.sql("SELECT others, admitted FROM saltgate.history"), counts);
    assert!(
        any(&database, "sightings WHERE id = 'm0'") && !any(&database, "sightings WHERE id = 'm1'")
    );
    assert_eq!(any(&database, "watches WHERE start = 5"), !admitted);
}

#[test]
fn strangers_push_out_only_their_own_kind() {
    overflow(false, 100_000);
}

#[test]
#[ignore = "a million rows"]
fn when_minions_that_got_in_are_forgotten_so_is_the_watch() {
    overflow(true, 1_000_000);
}

#[test]
fn a_stop_writes_the_last_batch_and_does_not_wait_for_a_silent_database() {
    let database = Database::fresh();
    let [mut sound, mut stranded] = Node::several(&database, "");
    stranded.link.freeze();
    Minion::new("web1").sign_in(sound.daemon.address);
    sound.daemon.signal(Signal::TERM);
    stranded.daemon.signal(Signal::TERM);
    assert!(sound.daemon.wait().success() && stranded.daemon.wait().success());
    assert!(any(&database, "sightings WHERE id = 'web1'"));
    let line = stranded.daemon.logged(&["cannot write the history"]);
    // A node asks once after its start about the master key, and a stop waits for that query.
    let was_asking = stranded.daemon.log().contains("cannot follow the master key");
    assert!(line.contains("in time to stop") || was_asking, "{line}");
}

#[test]
fn no_command_makes_a_query_for_each_id() {
    let database = Database::fresh();
    let link = database.link();
    let desk = desk(&database.url_at(link.address));
    run("minions", &desk, &[]).ok();
    database.sql(&format!(
        "SET search_path = saltgate;
        INSERT INTO keys (id, state, pem, written) SELECT 'node-' || n || '-x',
            CASE WHEN n > 2500 THEN 'pending' ELSE 'accepted' END, '{}', 'epoch' FROM generate_series(1, 3000) n;
        INSERT INTO sightings SELECT n, n, 1, 3, true, 'node-' || n || '-x', '10.0.0.0'::inet + n,
            'accepted', '', 'tcp' FROM generate_series(2, 3000, 2) n;
        INSERT INTO watches VALUES (0, {})",
        pem(0),
        now() + 100 * DAY
    ));
    let before = link.queries();
    let listed = json_of("minions", &desk, &["--address", "10.0.8.0/30"]);
    assert_eq!(ids(&listed), ["node-2048-x", "node-2050-x"]);
    assert_eq!(why(&desk, "ndoe-2499-x")["similar"][0], "node-2499-x");
    let pruned = json_of("prune", &desk, &["--unseen", "90d", "-y"]);
    assert_eq!(
        (pruned["deleted"].as_array().unwrap().len(), &pruned["kept_never_seen"]),
        (1250, &json!(1250))
    );
    Ran::answered(start(saltgate("key", &desk).arg("-A")), "n\n").ok().says("node-2999-x: ");
    run("fsck", &desk, &[]).ok().says("Sound keys: 1750.");
    let queries = link.queries() - before;
    assert!(queries < 300, "{queries}");
}
