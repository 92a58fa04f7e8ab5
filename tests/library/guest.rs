//! Gates that share a process. tests/leaks/guest.rs counts what they leave behind.

use saltgate::prometheus_client::encoding::text::encode;
use saltgate::prometheus_client::registry::Registry;
use saltgate::{Event, Outcome, Refusal};

use super::rig::{Host, id};
use crate::support::Minion;

#[test]
fn two_gates_in_one_process_do_not_meet() {
    let mut registry = Registry::default();
    // Even with one master key.
    let [first, second] = ["first", "second"].map(|name| {
        let registry = registry.sub_registry_with_prefix(name);
        Host::with(|gate| gate.auto_accept(name == "first").metrics(registry))
    });
    let mut events = second.events();
    let here = first.admit(Minion::new("web1"));
    first.wait(first.rotate()).unwrap();
    assert_eq!(second.outcome(&Minion::new("web1")), Outcome::Pending);
    assert!(matches!(second.wait(events.next()), Some(Event::Key { .. })));
    assert!(matches!(
        second.wait(events.next()),
        Some(Event::SignIn { outcome: Outcome::Pending, .. })
    ));

    second.wait(second.delete_key(&id("web1"))).unwrap();
    second.wait(second.add_key(&id("web1"), &here.minion.key.public_pem)).unwrap();
    let there = second.admit(Minion::new("web1"));
    assert!(here.grant.aes != there.grant.aes && here.grant.session != there.grant.session);
    let bytes = here.ask("_return").bytes();
    second.assert_refuses(&bytes, Refusal::WrongKey);
    first.opened(&bytes);
    first.admit(Minion::new("web2"));

    let mut text = String::new();
    encode(&mut text, &registry).unwrap();
    let series = [
        ("keys{state=\"accepted\"}", [2, 1]),
        ("rotations_total", [1, 0]),
        ("opened_requests_total", [1, 0]),
        ("unopened_requests_total{cause=\"wrong_key\"}", [0, 1]),
    ];
    for (series, [one, two]) in series {
        assert!(text.contains(&format!("\nfirst_saltgate_{series} {one}\n")), "{series}\n{text}");
        assert!(text.contains(&format!("\nsecond_saltgate_{series} {two}\n")), "{series}\n{text}");
    }
    drop(first);
    second.opened(&there.ask("_return").bytes());
}
