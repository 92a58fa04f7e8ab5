//! The host's own admission rule.

use std::future::ready;
use std::sync::Arc;

use parking_lot::Mutex;
use saltgate::{Admission, Applicant, KeyState, Outcome};

use super::rig::{Host, id, map};
use crate::support::{Key, Minion, State, pem_with};

fn by_name(applicant: Applicant) -> impl Future<Output = Admission> {
    ready(match applicant.id().as_str() {
        "hold" => Admission::Hold,
        "reject" => Admission::Reject,
        "abstain" => Admission::Abstain,
        _ => Admission::Accept,
    })
}

#[test]
fn the_rule_has_the_last_word_except_against_the_autoreject_file() {
    use Outcome::{Accepted, Pending, Rejected};
    for (auto_accept, unadvised) in [(false, Pending), (true, Accepted)] {
        let state = State::new("");
        let settings = format!("autoreject_file = {:?}", state.write("autoreject", "banned\n"));
        let host =
            Host::on(state, |it| it.settings(settings).auto_accept(auto_accept).admission(by_name));
        let outcomes = ["accept", "hold", "reject", "abstain", "banned"]
            .map(|name| host.outcome(&Minion::new(name)));
        assert_eq!(outcomes, [Accepted, Pending, Rejected, unadvised, Rejected]);
        host.state.chmod("autoreject", 0o666);
        assert_eq!(host.outcome(&Minion::new("unscreened")), Pending);
    }
}

#[test]
fn the_rule_is_asked_only_about_the_very_key_that_is_undecided() {
    let (asked, verdict) =
        (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Admission::Hold)));
    let (record, say) = (Arc::clone(&asked), Arc::clone(&verdict));
    let host = Host::with(|gate| {
        gate.admission(move |applicant| {
            record.lock().push(applicant);
            ready(*say.lock())
        })
    });
    let (web1, impostor) = (Minion::new("web1"), Minion::with_key("web1", Key::nth(1)));
    let grains = map([("site", "a password".into()), ("rack", 4.into())]);
    assert_eq!(host.send(&web1.request().set("autosign_grains", grains)).0, Outcome::Pending);
    let applicant = asked.lock().pop().unwrap();
    let key = host.wait(host.key(&id("web1"), KeyState::Pending)).unwrap().unwrap();
    assert_eq!((applicant.fingerprint(), applicant.pem()), (key.fingerprint(), key.pem().trim()));
    assert_eq!((applicant.grain("site"), applicant.grain("rack")), (Some("a password"), None));
    assert_eq!(applicant.address().to_string(), "127.0.0.7");
    assert!(!format!("{applicant:?}").contains("password"));

    for admission in [Admission::Reject, Admission::Accept] {
        *verdict.lock() = admission;
        assert_eq!(host.outcome(&impostor), Outcome::Denied);
    }
    let weak = Minion::new("weak").request().set("pub", pem_with(65537, 128));
    assert_eq!(host.send(&weak).0, Outcome::Refused);
    assert_eq!(asked.lock().len(), 0);
    assert_eq!(host.outcome(&web1), Outcome::Accepted);
    *verdict.lock() = Admission::Reject;
    assert_eq!(host.outcome(&web1), Outcome::Accepted);
    assert_eq!(asked.lock().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_never_answers_sheds_the_sign_in_and_stores_nothing() {
    use saltgate::{Gate, Peer, Received, Transport};
    let state = State::new("");
    let builder = Gate::builder(state.dir()).auto_accept(true);
    let gate = builder.admission(|_| std::future::pending()).build().await.unwrap();
    for (transport, reply) in
        [(Transport::Tcp, None), (Transport::WebSocket, Some(b"\xa8bad load"))]
    {
        let peer = Peer::new([127, 0, 0, 1].into(), transport);
        let received = gate.receive(&Minion::new("web1").request().bytes(), peer).await;
        let Received::Answered(answer) = received else { panic!("{received:?}") };
        assert_eq!((answer.outcome(), answer.into_reply()), (Outcome::Shed, reply.map(Vec::from)));
    }
    assert_eq!(state.keys(), [""; 0]);
}
