//! A client that gives up on a slow change, and asks again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::{DiskHook, Step};
use serde_json::json;

use super::rig::Control;
use crate::support::operator::state_with;
use crate::support::{Embedded, Minion, wait_until};

#[test]
fn a_repeated_revocation_is_not_answered_before_the_first_is_in_force() {
    for command in ["reject", "delete"] {
        let state = state_with(&[("accepted", "web1", 0)]);
        let (key, stalled) = (state.key_path("accepted", "web1"), Arc::new(AtomicBool::new(false)));
        let seen = Arc::clone(&stalled);
        let slow_disk: DiskHook = Arc::new(move |step| {
            if matches!(step, Step::Sync(_)) && !key.exists() && !seen.swap(true, Ordering::SeqCst)
            {
                std::thread::sleep(Duration::from_millis(500));
            }
            Ok(())
        });
        let daemon =
            Embedded::start(&state, TestHooks { disk: Some(slow_disk), ..TestHooks::default() });
        let had = Minion::new("web1").sign_in(daemon.address).grant().aes;
        let [mut first, mut second] = [(); 2].map(|()| Control::connect(&state));
        first.say(format!("{}\n", json!({"version": 1, "command": command, "id": "web1"})));
        wait_until("the key to be gone, and not synced", || stalled.load(Ordering::SeqCst));
        let reply = second.ask(command, json!({"id": "web1"}));
        assert!(reply["ok"] == true || reply["code"] == "not_found", "{reply}");
        assert!(second.key("publish_key", json!({})).as_bytes() != had, "{command}");
        assert_eq!(first.next()["ok"], true);
    }
}
