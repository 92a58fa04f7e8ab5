//! Single sign-ins that saltgate cannot judge go to the master, while saltgate answers the others.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_core::answering::Received;
use saltgate_core::sign_in::{Auth, MasterFallback};
use saltgate_core::telemetry::SignInRecord;
use saltgate_proto::fault::{PassCause, PassReason};
use saltgate_proto::wire::request::SignIn;

use super::master_run::MasterRun;
use super::passing::sign_in;
use super::{Front, Mode};

/// A cause that only a sign-in can find is shown for this long. Accepted minions sign in seldom,
/// so the cause must stay until an alert has had time to fire.
const LATELY: Duration = Duration::from_secs(3600);

/// For each cause, the latest sign-in that was left to the master.
#[derive(Default)]
pub(super) struct RecentReasons(Mutex<[Option<(Instant, PassReason)>; PassCause::ALL.len()]>);

impl RecentReasons {
    pub(super) fn note(&self, left: PassReason) {
        let (cause, what) = (left.cause, left.what.clone());
        let before = self.0.lock()[cause as usize].replace((Instant::now(), left));
        if before.is_none_or(|(at, _)| at.elapsed() >= LATELY) {
            tracing::warn!(reason = what, "some sign-ins are left to the master");
        }
    }

    pub(super) fn causes(&self) -> Vec<PassReason> {
        let all = self.0.lock().clone().into_iter().flatten();
        all.filter(|(at, _)| at.elapsed() < LATELY).map(|(_, left)| left).collect()
    }
}

impl Front {
    /// Why sign-ins are left to the master although the mode is to answer them. It blocks.
    pub fn left_to_master(&self) -> Vec<PassReason> {
        let run = self.run();
        if run.mode != Mode::Answer {
            return Vec::new();
        }
        if let Some(reason) = self.reason_to_pass() {
            let cause = if run.is_live() { PassCause::Settings } else { PassCause::Engine };
            return vec![cause.because(reason)];
        }
        let lines = run.preview.foreign_lines().into_iter();
        let lines = lines.filter(|_| !run.preview.keeps_new_keys_back());
        lines.map(|what| PassCause::RuleFile.because(what)).chain(run.lately.causes()).collect()
    }

    /// Brings the metric up to date. It blocks.
    pub fn show_left_to_master(&self) {
        let left = self.left_to_master();
        for (cause, gauge) in PassCause::ALL.into_iter().zip(&self.shared.metrics.left_to_master) {
            gauge.set(left.iter().any(|it| it.cause == cause).into());
        }
    }

    /// Has `auth` answer the sign-in that `body` holds, or else the master.
    pub(super) fn answer<'a>(
        &'a self,
        run: Arc<MasterRun>,
        auth: Arc<Auth>,
        (request, body): (&SignIn<'_>, &[u8]),
        entry: SignInRecord<'a>,
    ) -> Received<'a> {
        let address = entry.peer.address;
        // Without room for its bytes, saltgate still answers it, but cannot leave it to the master.
        let charge = self.keep(body, 1);
        let body: Arc<[u8]> = if charge.is_some() { body } else { &[] }.into();
        let fallback: MasterFallback = {
            let (run, body) = (Arc::clone(&run), Arc::clone(&body));
            Box::new(move |left| {
                let may =
                    sign_in(&body).is_some_and(|it| run.preview.objection(&it, address).is_none());
                // The lines of a rule file are shown for just as long as they are there.
                if may && !run.preview.foreign_lines().contains(&left.what) {
                    run.lately.note(left);
                }
                may
            })
        };
        let begun = match auth.begin(request, entry, Some(fallback)) {
            Ok(begun) => begun,
            Err(reply) => return Received::Reply(reply),
        };
        // The future owns its `Auth`, since a new run of the master may begin while the sign-in waits.
        Arc::clone(&auth).then(begun, move |begun| {
            Box::pin(async move {
                let entry = match auth.finish_or_leave(begun).await {
                    Ok(reply) => return reply,
                    Err(entry) => entry,
                };
                let passed = self.pass(&run, &sign_in(&body)?, &body, entry);
                drop((body, charge));
                passed.reply().await
            })
        })
    }
}
