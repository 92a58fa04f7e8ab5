//! From an id's files and attempts to what is the matter with it.

use std::net::IpAddr;

use saltgate_core::history::Attempt;
use saltgate_core::os::clock::Time;
use saltgate_core::state::Folder;
use saltgate_core::telemetry::sightings::{MASTER_SILENT, REQUEST};
use saltgate_proto::outcome::Outcome;

use super::KeyFile;

/// A failure at another address no longer counts if the minion got in this much later.
const SUPERSEDED_AFTER: Time = 3600 * 1_000_000;

/// One thing to tell of an id. An attempt in it is the latest that shows it.
#[derive(Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Diagnosis<'a> {
    /// The key is accepted, and its minion got in.
    SignedIn(&'a Attempt),
    /// The key is accepted, and its minion has not got in since.
    Accepted,
    /// The key waits for an operator.
    Pending(Option<&'a Attempt>),
    /// The id is rejected.
    Rejected(Option<&'a Attempt>),
    /// The id's file is no key.
    DamagedKey,
    /// Another key was offered for the id, and is on record.
    Denied(&'a KeyFile, Option<&'a Attempt>),
    /// The minion knows another master key.
    OutdatedMasterKey(&'a Attempt),
    /// Its protocol version is below the minimum.
    TooOld(&'a Attempt),
    /// It got no reply.
    Shed(&'a Attempt),
    /// It was passed to a stock master, which gave no reply.
    MasterSilent(&'a Attempt),
    /// The cap on accepted keys kept it out.
    Full(&'a Attempt),
    /// Its request, id or key cannot be used.
    Refused(&'a Attempt),
    /// saltgate could not decide or reply.
    Fault(&'a Attempt),
    /// These addresses share the key.
    LikelyClone(Vec<IpAddr>),
    /// It has been here, and its key has gone since.
    Deleted,
    /// No request has claimed the id.
    NeverSeen,
}

impl Diagnosis<'_> {
    /// The name in JSON.
    pub fn name(&self) -> &'static str {
        self.into()
    }
}

/// All that holds for an id, given its key, its denied record and its attempts, the latest first.
pub fn diagnose<'a>(
    key: Option<&'a KeyFile>,
    denied: Option<&'a KeyFile>,
    attempts: &'a [Attempt],
) -> Vec<Diagnosis<'a>> {
    let latest_with = |key: &KeyFile| attempts.iter().find(|attempt| key.made(attempt));
    let mut found = Vec::new();
    for failure in current_attempts(attempts).filter_map(|attempt| failure(attempt, key)) {
        if found.iter().all(|earlier: &Diagnosis<'_>| earlier.name() != failure.name()) {
            found.push(failure);
        }
    }
    let is_other = |denied: &&KeyFile| key.is_none_or(|key| key.fingerprint != denied.fingerprint);
    found.extend(
        denied.filter(is_other).map(|denied| Diagnosis::Denied(denied, latest_with(denied))),
    );
    let clones = key.map(|key| key.summary(attempts).clones).unwrap_or_default();
    found.extend((!clones.is_empty()).then_some(Diagnosis::LikelyClone(clones)));
    found.extend(match key.map(|key| (key.folder, key.fingerprint, latest_with(key))) {
        Some((Folder::Rejected, ..)) => Some(Diagnosis::Rejected(attempts.first())),
        Some((_, None, _)) => Some(Diagnosis::DamagedKey),
        Some((Folder::Pending, _, latest)) => Some(Diagnosis::Pending(latest)),
        Some((.., Some(latest))) if latest.is_admitted() => Some(Diagnosis::SignedIn(latest)),
        _ if !found.is_empty() => None,
        Some(_) => Some(Diagnosis::Accepted),
        None => (!attempts.is_empty()).then_some(Diagnosis::Deleted),
    });
    found.extend(attempts.is_empty().then_some(Diagnosis::NeverSeen));
    found
}

/// The latest sign-in from each address, unless the minion has long been getting in elsewhere.
fn current_attempts(attempts: &[Attempt]) -> impl Iterator<Item = &Attempt> {
    let sign_ins = || attempts.iter().filter(|attempt| attempt.outcome != REQUEST);
    let got_in =
        attempts.iter().find(|attempt| attempt.is_admitted()).map_or(0, |latest| latest.last);
    sign_ins().filter(move |attempt| {
        got_in.saturating_sub(attempt.last) < SUPERSEDED_AFTER
            && !sign_ins()
                .any(|later| later.address == attempt.address && later.last > attempt.last)
    })
}

fn failure<'a>(attempt: &'a Attempt, key: Option<&KeyFile>) -> Option<Diagnosis<'a>> {
    let outcome = Outcome::ALL.into_iter().find(|&outcome| attempt.was(outcome))?;
    // A stock master's refusal gives no reason, but its files do.
    let files_say_why = attempt.reason.is_none() && key.is_some();
    Some(match outcome {
        Outcome::BadToken => Diagnosis::OutdatedMasterKey(attempt),
        Outcome::TooOld => Diagnosis::TooOld(attempt),
        Outcome::Shed(_) if attempt.reason.as_deref() == Some(MASTER_SILENT) => {
            Diagnosis::MasterSilent(attempt)
        }
        Outcome::Shed(_) => Diagnosis::Shed(attempt),
        Outcome::Full => Diagnosis::Full(attempt),
        Outcome::Refused if files_say_why => return None,
        Outcome::Refused | Outcome::Malformed | Outcome::Passed => Diagnosis::Refused(attempt),
        Outcome::Retry | Outcome::Failed => Diagnosis::Fault(attempt),
        Outcome::Accepted | Outcome::Pending | Outcome::Rejected | Outcome::Denied => return None,
    })
}
