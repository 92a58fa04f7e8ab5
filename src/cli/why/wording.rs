//! Each diagnosis in plain words, with the commands that fix it.

use saltgate_core::history::Attempt;
use saltgate_core::os::clock::Time;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::ShedCause;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::request::NEWEST_VERSION;
use serde::Serialize;

use crate::cli::print::{ago, cell, timestamp};
use crate::cli::shell_word;
use crate::history::{Diagnosis, KeyFile};

const RESTART: &str = "systemctl restart salt-minion";
const MINION_PKI: &str = "/etc/salt/pki/minion";

const SEVERAL_WAYS: &str = "\n  note: one host looks the same if it reaches the nodes by several \
    routes, or through balancers that are not in proxy_protocol_from";

pub(super) struct Case<'a> {
    pub id: &'a MinionId,
    pub key: Option<&'a KeyFile>,
    /// The flags that lead another command to the same keys, each after a space.
    pub flags: String,
    pub has_master: bool,
    pub has_nodes: bool,
    pub watching_since: Option<Time>,
    pub similar: &'a [MinionId],
}

#[derive(Serialize)]
pub(super) struct Finding {
    diagnosis: &'static str,
    pub explanation: String,
    pub remedies: Vec<Remedy>,
}

#[derive(Serialize)]
pub(super) struct Remedy {
    pub purpose: &'static str,
    pub command: String,
}

impl Case<'_> {
    pub(super) fn explain(&self, diagnosis: &Diagnosis<'_>) -> Finding {
        let remedies = self.remedies(diagnosis).into_iter();
        Finding {
            diagnosis: diagnosis.name(),
            explanation: self.explanation(diagnosis),
            remedies: remedies.map(|(purpose, command)| Remedy { purpose, command }).collect(),
        }
    }

    fn explanation(&self, diagnosis: &Diagnosis<'_>) -> String {
        let (id, stored) = (self.id, cell(self.key.and_then(|key| key.fingerprint)));
        let came = |attempt: &Attempt| {
            let master =
                attempt.master.as_ref().map(|name| format!(" on {}", Escaped(name.as_bytes())));
            format!("from {}{}, {}", attempt.address, master.unwrap_or_default(), ago(attempt.last))
        };
        let tried = |attempt: Option<&Attempt>| {
            attempt.map(|attempt| format!(" It last tried {}.", came(attempt))).unwrap_or_default()
        };
        let reason = |attempt: &Attempt| {
            Escaped(attempt.reason.as_deref().unwrap_or("the master gave no reason").as_bytes())
                .to_string()
        };
        // Such as why a token or the policy hook did not let it in.
        let remark = |attempt: Option<&Attempt>| {
            let remarked = attempt.filter(|attempt| attempt.reason.is_some());
            remarked.map(|attempt| format!("\n  note: {}", reason(attempt))).unwrap_or_default()
        };
        match *diagnosis {
            Diagnosis::SignedIn(latest) => {
                format!("{id} is accepted, and last got in {}.", came(latest))
            }
            Diagnosis::Accepted => {
                format!("{id} is accepted, and will get in when it next signs in.")
            }
            Diagnosis::Pending(latest) => format!(
                "{id} is pending: its key waits for an operator.{}{}\n  fingerprint: {stored}",
                tried(latest),
                remark(latest)
            ),
            Diagnosis::Rejected(latest) => format!(
                "{id} is rejected, whatever key it offers, and a rejected minion exits.{}\n  fingerprint: {stored}",
                tried(latest)
            ),
            Diagnosis::DamagedKey => {
                format!("The stored file of {id} is no key, so nobody can sign in under this id.")
            }
            Diagnosis::Denied(denied, latest) => format!(
                "{id} was denied: it offered another key than the stored one, as a re-imaged host or an \
                 impostor would. A denied minion exits, so it must be started again.{}{}\n  stored key:  {stored}\n  offered key: {}",
                tried(latest),
                remark(latest),
                cell(denied.fingerprint)
            ),
            Diagnosis::OutdatedMasterKey(latest) => format!(
                "{id} has an outdated master key, and is locked out: it signed in {}, and expected \
                 another master key than this one.",
                came(latest)
            ),
            Diagnosis::TooOld(latest) => format!(
                "{id} speaks protocol version {}, which is too old. It tried {}: {}.",
                cell(latest.version),
                came(latest),
                reason(latest)
            ),
            Diagnosis::Shed(latest) => format!(
                "{id} was shed under load: it tried {}, and got no reply because {}. A minion tries again by itself.",
                came(latest),
                shed_cause(latest)
            ),
            Diagnosis::MasterSilent(latest) => format!(
                "{id} tried {}. saltgate passed its sign-in to the master, which did not answer: the \
                 master was down, starting or too busy. A minion tries again by itself.",
                came(latest)
            ),
            Diagnosis::Full(latest) => {
                format!("{id} tried {}, and was told that the master is full.", came(latest))
            }
            Diagnosis::Refused(latest) => {
                format!("{id} tried {}, and was refused: {}.", came(latest), reason(latest))
            }
            Diagnosis::Fault(latest) => format!(
                "{id} tried {}, and saltgate could not serve it: {}.",
                came(latest),
                reason(latest)
            ),
            Diagnosis::LikelyClone(ref addresses) => format!(
                "{id} is a likely clone: one id and key are in use at {}. Each such host gets all of its jobs.{}",
                Vec::from_iter(addresses.iter().map(ToString::to_string)).join(" and "),
                if self.has_nodes { SEVERAL_WAYS } else { "" }
            ),
            Diagnosis::Deleted => format!(
                "{id} has been here, but has no key now. Its next sign-in counts as its first."
            ),
            Diagnosis::NeverSeen => self.never_seen(),
        }
    }

    fn never_seen(&self) -> String {
        let id = self.id;
        let mut text = match self.watching_since.map(timestamp) {
            Some(start) => format!("{id} was never seen; the history goes back to {start}."),
            None => format!(
                "{id} was never seen, but there is no history yet. The daemon keeps one, and a \
                 program built on the library keeps none."
            ),
        };
        if self.has_master {
            text += " It may be reaching the master directly.";
        }
        if !self.similar.is_empty() {
            text += "\nSimilar ids:";
            text.extend(self.similar.iter().map(|id| format!("\n  {id}")));
        }
        text
    }

    fn remedies(&self, diagnosis: &Diagnosis<'_>) -> Vec<(&'static str, String)> {
        let saltgate = |command: &str| format!("saltgate {command}{}", self.flags);
        // The fingerprint pins the command to the key that was shown.
        let key = |action: &str, key: Option<&KeyFile>| {
            let finger = key.and_then(|key| key.fingerprint);
            let finger = finger.map(|finger| format!(" --with-finger {finger}"));
            let id = shell_word(&self.id.to_string());
            format!("{} --literal {action}={id}{}", saltgate("key"), finger.unwrap_or_default())
        };
        let compare = (
            "To see the minion's own fingerprint, run there",
            "salt-call --local key.finger hash_type=sha256".into(),
        );
        let restart = ("Then, on the minion", RESTART.into());
        match *diagnosis {
            Diagnosis::SignedIn(_) | Diagnosis::Accepted | Diagnosis::Deleted => vec![],
            Diagnosis::Pending(_) => vec![compare, ("To accept this key", key("--accept", self.key))],
            Diagnosis::Rejected(_) => vec![
                ("To accept this key after all", key("--include-rejected --accept", self.key)),
                ("Or, to let the id start afresh", key("--delete", None)),
                restart,
            ],
            Diagnosis::DamagedKey => vec![("To let the id start afresh", key("--delete", None))],
            Diagnosis::Denied(denied, _) => vec![
                compare,
                ("If the host was re-imaged, to put its new key in place", key("--include-denied --accept", Some(denied))),
                ("If not, to drop the denied key", key("--delete", Some(denied))),
                ("Once its new key is accepted, on the minion", RESTART.into()),
            ],
            Diagnosis::OutdatedMasterKey(_) => vec![
                ("To see the fingerprint that its master_finger must have", saltgate("key -f master.pub")),
                ("If this master is the right one, on the minion", format!("rm {MINION_PKI}/minion_master.pub && {RESTART}")),
            ],
            Diagnosis::TooOld(_) => vec![(
                "Upgrade Salt on the minion, or lower minimum_auth_version. To list all such minions",
                saltgate(&format!("minions --protocol-below {NEWEST_VERSION}")),
            )],
            Diagnosis::Shed(_) if self.has_nodes => vec![(
                "If it goes on, add a node, or raise rsa_threads or [limits]. To watch the load, on each node",
                "saltgate events".into(),
            )],
            Diagnosis::Shed(_) => vec![(
                "If it goes on, raise rsa_threads, or the queue and rates under [limits]. To watch the load",
                saltgate("events"),
            )],
            Diagnosis::MasterSilent(_) => vec![
                ("To see whether the master is running", "systemctl status salt-master".into()),
                ("To see whether saltgate reaches it", saltgate("status")),
            ],
            Diagnosis::Full(_) => vec![("Raise max_accepted_keys, or make room", saltgate("prune --unseen 90d"))],
            Diagnosis::Fault(_) if self.has_nodes => vec![("To check the database", saltgate("fsck"))],
            Diagnosis::Fault(_) if !self.has_master => vec![("To check the state folder", saltgate("fsck"))],
            Diagnosis::Refused(_) | Diagnosis::Fault(_) => {
                vec![("To see the minion's side of it, run there", "salt-call -l debug test.ping".into())]
            }
            Diagnosis::LikelyClone(_) => vec![(
                "On each host but one, after giving it a host name of its own",
                format!("rm -f /etc/salt/minion_id {MINION_PKI}/minion.pem {MINION_PKI}/minion.pub && {RESTART}"),
            )],
            Diagnosis::NeverSeen => vec![(
                "To see which id it uses and where it connects, on the minion",
                "salt-call --local config.items --out=yaml | grep -E -A1 '^  (id|master|master_port):'".into(),
            )],
        }
    }
}

fn shed_cause(attempt: &Attempt) -> &'static str {
    let was = |cause: ShedCause| attempt.reason.as_deref() == Some(cause.name());
    match () {
        () if was(ShedCause::QueueFull) => "the queue was full",
        () if was(ShedCause::RateLimited) => "a rate limit was reached",
        () if was(ShedCause::Abandoned) => "it hung up or resent before its turn",
        () => "its turn would have come too late",
    }
}
