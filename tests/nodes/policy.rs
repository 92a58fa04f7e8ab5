//! The fleet has one admission policy.

use rustix::process::Signal;

use crate::support::enrolment::{command, offer, token};
use crate::support::operator::pem;
use crate::support::{Database, Key, Minion, Node, Reply, wait_until};

const STRICT: &str = "[[rule]]\naction = 'reject'\nid = 'test-*'";

#[test]
fn a_node_that_differs_serves_known_keys_accepts_no_new_one_and_says_why() {
    let database = Database::fresh();
    let strict = Node::start(&database, STRICT);
    database.put_key("accepted", "web1", pem(0));
    for (lenient, setting) in
        [("auto_accept", "[[rule]], auto_accept"), ("open_mode", "[[rule]], open_mode")]
    {
        let Node { daemon, state, .. } = &Node::start(&database, &format!("{lenient} = true"));
        assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
        assert_eq!(Minion::new("test-2").sign_in(daemon.address), Reply::Pending);
        assert_eq!(offer("new", 0, token(state, "")).send_to(daemon.address), Reply::Pending);
        assert!(!Minion::with_key("web1", Key::nth(1)).sign_in(daemon.address).is_accepted());
        daemon.logged(&["test-2", &format!("differs from the fleet's in {setting};")]);
        command(state, "status").fails_with("saltgate policy adopt");
        command(state, "policy test x --from ::1").ok().says("hold, by fleet_policy");
        assert_eq!(daemon.monitor().ask("GET /readyz").0, 200);
    }
    assert_eq!(Minion::new("test-2").sign_in(strict.daemon.address), Reply::Refused);
    assert_eq!(database.keys(), ["accepted/web1", "denied/web1", "pending/new", "rejected/test-2"]);
}

#[test]
fn only_an_explicit_step_changes_it() {
    let database = Database::fresh();
    let [one, other] = Node::several(&database, "");
    let gets_in = |node: &Node, id| Minion::new(id).sign_in(node.daemon.address).is_accepted();
    let open_up = |node: &Node| {
        let settings = std::fs::read_to_string(node.state.config_file()).unwrap();
        node.state.configure(&(settings + "\nauto_accept = true"));
        node.daemon.signal(Signal::HUP);
    };
    open_up(&one);
    one.daemon.logged(&["new keys stay pending on this node"]);
    assert!(!gets_in(&one, "a"));
    command(&one.state, "policy adopt").ok();
    assert!(gets_in(&one, "a"));
    command(&one.state, "audit").ok().says(" policy policy=");
    wait_until("the other to differ", || command(&other.state, "status").code == 1);
    open_up(&other);
    wait_until("it to agree again", || gets_in(&other, "b"));
}

#[test]
fn the_rules_in_a_file_count_and_its_path_and_layout_do_not() {
    let database = Database::fresh();
    let node = |name: &str, rules: &str| {
        let settings = format!("auto_accept = true\nautoreject_file = '{name}'");
        let state = crate::support::State::node(&database.url(), &settings);
        state.write(name, rules);
        (crate::support::Daemon::start(&state), state)
    };
    let nodes = [node("a", "test-*\n"), node("b", "# why\r\n\r\ntest-*\r\n"), node("a", "")];
    let gets_in =
        |n: usize| Minion::new(&format!("web{n}")).sign_in(nodes[n].0.address).is_accepted();
    assert_eq!([0, 1, 2].map(gets_in), [true, true, false]);
}

#[test]
fn a_stub_that_another_node_still_has_lets_no_revoked_key_back_in() {
    let database = Database::fresh();
    let [one, other] = Node::several(&database, "");
    for node in [&one, &other] {
        let stub = std::fs::File::open(node.state.write("state/minions_autosign/web1", ""));
        stub.unwrap().set_modified(std::time::SystemTime::now() - super::TRUST).unwrap();
    }
    assert!(Minion::new("web1").sign_in(one.daemon.address).is_accepted());
    command(&one.state, "key -d web1 -y").ok();
    assert_eq!(Minion::new("web1").sign_in(other.daemon.address), Reply::Pending);
    other.state.write("state/minions_autosign/web1", "");
    assert!(Minion::new("web1").sign_in(other.daemon.address).is_accepted());
}
