//! Tokens, rules and the hook in front of a master.

use serde_json::json;

use super::mock::{Rig, Site};
use crate::support::enrolment::{audit, command, install_hook, offer, token};
use crate::support::operator::pem;
use crate::support::{Minion, Reply, Wire, wait_until};

const RULES: &str = "[[rule]]\naction = 'hold'\nid = 'db*'\n[[rule]]\naction = 'reject'\n\
                     id = ['web*', 'test*']\nfrom = '127.0.0.0/8'";

fn sign_in(id: &str) -> Vec<u8> {
    Minion::new(id).request().bytes()
}

#[test]
fn a_token_admits_to_the_masters_folders_and_a_replacement_asks_for_a_rotation() {
    let rig = Rig::new(Wire::Tcp, "");
    let state = &rig.site.state;
    let (plain, replacing) = (token(state, ""), token(state, "--replace web1 --cloud-init"));
    assert!(replacing.contains("transport: \"tcp\""), "{replacing}");
    let send = |id, key, token: &str| offer(id, key, token).send_on(&mut rig.connect());
    assert!(send("web2", 0, &plain).is_accepted());
    assert_eq!(send("web3", 0, &plain), Reply::Pending);
    assert_eq!(audit(state, "admissions")[1]["by"], "token");
    rig.await_ticks(1);
    assert!(send("web1", 1, &replacing[replacing.find("sgt_").unwrap()..][..68]).is_accepted());
    let stored = std::fs::read_to_string(rig.site.path("pki/minions/web1")).unwrap();
    assert_eq!(stored.trim(), pem(1).trim());
    wait_until("a request for a rotation", || rig.site.path("cache/.dfn").exists());
}

#[test]
fn rules_and_the_hook_hold_over_the_masters_auto_accept_and_open_mode() {
    for setting in ["auto_accept", "open_mode"] {
        let rig = Site::new(Wire::ZeroMq, json!({setting: true})).run("");
        install_hook(&rig.site.state);
        rig.reload(&format!("{RULES}\n[hook]\nprogram = 'hook'"));
        let replies = ["db1", "test1", "hold"].map(|id| Minion::new(id).sign_in(rig.address()));
        assert_eq!(replies, [Reply::Pending, Reply::Refused, Reply::Pending], "{setting}");
        assert!(Minion::new("accept").sign_in(rig.address()).is_accepted());
        command(&rig.site.state, "policy test db1 --from 127.0.0.1").ok().says("hold, by rule 1");
    }
}

#[test]
fn what_a_rule_or_the_hook_might_stop_is_never_passed() {
    let rig = Site::new(Wire::ZeroMq, json!({"auto_accept": true})).run_with(None, RULES);
    rig.site.state.write("pki/minions_pre/db2", pem(0));
    ["db1", "db2", "test1"].iter().for_each(|id| rig.assert_refused(&sign_in(id)));
    ["web1", "mail1"].iter().for_each(|id| rig.assert_relayed(&sign_in(id)));

    install_hook(&rig.site.state);
    rig.reload("[hook]\nprogram = 'hook'");
    rig.assert_refused(&sign_in("accept"));
    rig.assert_relayed(&sign_in("web1"));

    // The master would deny it, and it would exit.
    rig.reload("");
    rig.assert_refused(&offer("web1", 1, token(&rig.site.state, "--replace web1")).bytes());
    for mode in ["shadow", "pass"] {
        rig.reload(&format!("mode = '{mode}'\n{RULES}"));
        ["db1", "test1"].iter().for_each(|id| rig.assert_relayed(&sign_in(id)));
    }
}

#[test]
fn a_master_whose_open_mode_is_overruled_is_passed_only_accepted_keys() {
    let rules = "[[rule]]\naction = 'accept'\nid = 'web*'";
    let rig = Site::new(Wire::ZeroMq, json!({"open_mode": true})).run_with(None, rules);
    rig.site.state.write("pki/minions_rejected/web2", pem(0));
    let offering = |text: String| Minion::new("web1").request().set("pub", text).bytes();
    // OpenSSL would skip the indented block, and take the other key.
    let hiding = offering(format!(" {}\n{}", pem(0), pem(1)));
    let refused = [sign_in("mail1"), sign_in("web2"), offering(pem(1).into()), hiding];
    refused.iter().for_each(|body| rig.assert_refused(body));
    rig.assert_relayed(&sign_in("web1"));
    rig.assert_relayed(&offering(pem(0).replace('\n', "\r\n")));
    rig.reload("");
    refused[..3].iter().for_each(|body| rig.assert_relayed(body));
    rig.assert_refused(&refused[3]);
}

#[test]
fn a_sign_in_that_is_passed_loses_its_token_and_nothing_else() {
    for mode in ["answer", "shadow", "pass"] {
        let rig = Site::new(Wire::ZeroMq, json!({})).run_with(None, &format!("mode = '{mode}'"));
        let request = offer("web2", 0, "sgt_secret");
        let _client = rig.send(&request.bytes());
        let mut expected = request.bytes();
        let at = expected.windows(10).position(|part| part == b"sgt_secret").unwrap();
        expected[at..at + 10].fill(b'*');
        rig.next().expect(&expected).answer(1);
    }
}

#[test]
fn no_token_admits_a_key_that_left_the_masters_folder_after_it_was_made() {
    let rig = Rig::new(Wire::ZeroMq, "");
    let old = token(&rig.site.state, "--uses 5");
    assert!(offer("web1", 0, &*old).send_to(rig.address()).is_accepted());
    std::fs::remove_file(rig.site.path("pki/minions/web1")).unwrap();
    assert_eq!(offer("alias", 0, &*old).send_to(rig.address()), Reply::Pending);
    assert!(offer("web1", 1, &*old).send_to(rig.address()).is_accepted());
    assert!(offer("alias", 0, token(&rig.site.state, "")).send_to(rig.address()).is_accepted());
}

#[test]
fn a_pub_of_two_blocks_is_passed_only_if_the_master_has_accepted_that_very_text() {
    let rig = Site::new(Wire::ZeroMq, json!({})).run_with(None, "");
    let both = format!("{}\n{}", pem(0), pem(1));
    let offering = |id| Minion::new(id).request().set("pub", &*both).bytes();
    ["new", "web1"].into_iter().for_each(|id| rig.assert_refused(&offering(id)));
    rig.site.state.write("pki/minions/web1", &both);
    rig.assert_relayed(&offering("web1"));
}

#[test]
fn an_instant_refusal_is_one_that_the_port_throttles() {
    use saltgate_core::answering::Received;
    use saltgate_core::sign_in::TestHooks;
    use saltgate_proto::wire::Peer;
    use saltgate_proto::wire::framing::Transport;
    let site = Site::new(Wire::ZeroMq, json!({}));
    let _engine = site.engine("3007.17");
    let front = crate::support::Embedded::start(&site.state, TestHooks::default());
    let (service, peer) = (
        front.server.node().clone(),
        Peer { address: [127, 0, 0, 1].into(), transport: Transport::ZeroMq },
    );
    let request = || Minion::new("web1").request();
    let is_instant = |body| matches!(service.take(body, peer), Received::Reply(_));
    assert!(is_instant(request().set("enc_algo", "none").bytes()));
    assert!(is_instant(request().set("id", "a\0b").bytes()));
    assert!(!is_instant(request().bytes()));
}

#[test]
fn policy_test_follows_the_mode() {
    let rig = Site::new(Wire::ZeroMq, json!({"auto_accept": true})).run(RULES);
    let told = || command(&rig.site.state, "policy test db1 --from 127.0.0.1").ok();
    told().says("hold, by rule 1");
    rig.reload(&format!("mode = 'shadow'\n{RULES}"));
    told().says("accept, by auto_accept").says("the master answers");
}

#[test]
fn policy_test_knows_that_the_master_answers_while_the_engine_is_away() {
    let rules = "[[rule]]\naction = 'accept'";
    let rig = Site::new(Wire::ZeroMq, json!({})).run_with(None, rules);
    let told = || command(&rig.site.state, "policy test web9 --from 127.0.0.1").ok();
    told().says("hold, since no rule matches").says("the master answers: the engine");
    rig.reload(&format!("max_accepted_keys = 9\n{rules}"));
    told().says(": hold").says("kept from it");
}

#[test]
fn policy_test_knows_what_is_kept_from_a_master_that_reads_a_line_more_widely() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    let file = site.state.write("autosign", "web9.example.com\n");
    site.set(json!({ "autosign_file": file }));
    let rig = site.run_with(None, "");
    let told = |id| command(&rig.site.state, &format!("policy test {id} --from 127.0.0.1")).ok();
    told("web9.example.com").says(": accept");
    told("web9-example.com").says(": hold").says("kept from it");
}
