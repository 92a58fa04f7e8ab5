//! The audit log that several nodes share.

use serde_json::Value;

use crate::support::enrolment::command;
use crate::support::operator::key;
use crate::support::{Database, Key, Minion, Node, State};

/// The id and the new state of each change to a key that `saltgate audit` prints.
fn changes(state: &State, flags: &str) -> Vec<String> {
    let out = command(state, &format!("audit --json {flags}")).ok().out;
    let lines = out.lines().map(|line| line.parse::<Value>().unwrap());
    let said = |line: Value| Some(format!("{} {}", line["id"].as_str()?, line["to"].as_str()?));
    lines.filter_map(said).collect()
}

#[test]
fn any_host_reads_what_all_nodes_did_with_repeats_thinned() {
    let database = Database::fresh();
    let [one, other] = Node::several(&database, "");
    Minion::new("web1").sign_in(one.daemon.address);
    Minion::new("db1").sign_in(other.daemon.address);
    key(&other.state, "-a web1 -y").ok();
    for n in 0..6 {
        Minion::with_key("web1", Key::nth(1 + n % 2)).sign_in(one.daemon.address);
    }
    let elsewhere = State::empty();
    elsewhere.name_store(&database);
    let denied = "web1 denied";
    let all = ["web1 pending", "db1 pending", "web1 accepted", denied, denied, denied];
    assert_eq!(changes(&elsewhere, "--since 1h"), all);
    assert_eq!(changes(&elsewhere, "db*"), ["db1 pending"]);
    assert_eq!(changes(&elsewhere, "--since 1us"), [""; 0]);
    assert!(!one.state.path("state/audit").exists() && !elsewhere.dir().exists());
}

#[test]
fn strangers_push_out_only_their_own_lines() {
    let database = Database::fresh();
    let node = Node::start(&database, "");
    let sign_in = |id| Minion::new(id).sign_in(node.daemon.address);
    let lengthen = |mebibytes: u64| {
        let length = (mebibytes << 20) - 1;
        let update = format!("SET length = {length} WHERE stream = 'attempts'");
        database.sql(&format!("UPDATE saltgate.audit_streams {update}"))
    };
    sign_in("first");
    key(&node.state, "-a first -y").ok();
    lengthen(112);
    sign_in("second");
    assert_eq!(changes(&node.state, ""), ["first pending", "first accepted", "second pending"]);
    lengthen(128);
    sign_in("third");
    assert_eq!(changes(&node.state, ""), ["first accepted", "second pending", "third pending"]);
}
