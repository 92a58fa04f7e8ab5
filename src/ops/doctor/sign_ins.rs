//! What a running daemon's sign-ins have shown.

use saltgate_core::state::Folder;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::front::Shadow;

use super::Notes;
use crate::daemon::admin::status::Status;
use crate::history::LockedOut;

const SWITCH: &str = "set mode = \"answer\" in saltgate's settings, and reload saltgate";

pub(super) fn locked_out(notes: &mut Notes, found: &LockedOut) -> anyhow::Result<()> {
    if let Some(first) = found.minions.first() {
        notes.problem(
            format_args!("accepted minions that are locked out: {}, such as {first}", found.count),
            "`saltgate minions --locked-out` lists them, and `saltgate why ID` says what fixes \
             each; if a host is gone, delete its key",
        );
    }
    notes.ok_if_silent("no accepted minion is known to be locked out");
    Ok(())
}

/// Says whether to switch to answering.
pub(super) fn shadow(notes: &mut Notes, shadow: &Shadow, status: &Status) -> anyhow::Result<()> {
    let Shadow { compared, disagreed, accepted_by_both, .. } = *shadow;
    if let Some(obstacle) = &shadow.obstacle {
        let obstacle = Escaped(obstacle.as_bytes());
        notes.warn(
            format_args!("do not switch to answering yet: saltgate could not answer: {obstacle}"),
            "fix that first; until then, the master would go on answering",
        );
    }
    if let Some(latest) = shadow.disagreements.front() {
        notes.warn(
            format_args!(
                "do not switch to answering yet: the master disagreed on {disagreed} of \
                 {compared} sign-ins, most recently for {latest}"
            ),
            format_args!(
                "look for \"the master disagrees\" in the log; fix the cause, and reload saltgate \
                 to count afresh; or, if your own rules are meant to cause each one, {SWITCH}"
            ),
        );
    }
    let keys = status.keys.as_ref().and_then(|keys| keys.get(Folder::Accepted.name()));
    let wanted = Shadow::minions_wanted(keys.copied().unwrap_or_default());
    if accepted_by_both < wanted {
        notes.warn(
            format_args!(
                "do not switch to answering yet: too few accepted minions were compared \
                 ({accepted_by_both}, and {wanted} are needed)"
            ),
            "wait, since each minion signs in about once a day; or restart some minions",
        );
    }
    notes.ok_if_silent(format_args!(
        "it is safe to switch to answering: the master agreed on all {compared} sign-ins; {SWITCH}"
    ));
    Ok(())
}
