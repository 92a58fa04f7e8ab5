//! A master that is newer than any that saltgate knows answers sign-ins itself at first. saltgate
//! takes over once it has seen that its own answers would have been the same.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::bail;
use parking_lot::Mutex;
use saltgate_core::state::Folder;
use saltgate_proto::crypto::{KeyString, MasterKey, PublicKey, Signing};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::reply::ReplyKind;
use saltgate_proto::wire::request::SignIn;
use saltgate_proto::wire::sealed;
use saltgate_proto::wire::value::Map;

use super::master_run::MasterRun;
use super::passing::sign_in;
use crate::engine::Hello;

/// How many sign-ins the master must accept just as saltgate would have.
const AGREEMENTS: usize = 3;

/// The comparison for one release and its settings. It outlasts restarts of the master.
#[derive(Default)]
pub(super) struct Trial {
    case: Mutex<Option<Case>>,
    just_ended: AtomicBool,
}

struct Case {
    release: String,
    settings: serde_json::Map<String, serde_json::Value>,
    master: PublicKey,
    pub_key: String,
    has_pub_sig: bool,
    agreements: usize,
    difference: Option<String>,
}

/// A sign-in on its way to the master, and what saltgate would have answered.
pub(super) struct Sample {
    body: Vec<u8>,
    address: IpAddr,
    foreseen: ReplyKind,
}

impl Trial {
    /// Fails, with the reason, unless saltgate may answer for this master.
    pub(super) fn allows(&self, hello: &Hello, master: &MasterKey) -> anyhow::Result<()> {
        let mut case = self.case.lock();
        let Some(known) = hello.release().and_then(|release| release.newer_than()) else {
            *case = None;
            return Ok(());
        };
        case.take_if(|case| {
            (&case.release, &case.settings, &case.pub_key)
                != (&hello.salt, &hello.settings, &master.pub_key)
        });
        let case = case.get_or_insert_with(|| Case {
            release: hello.salt.clone(),
            settings: hello.settings.clone(),
            master: master.key.public().clone(),
            pub_key: master.pub_key.clone(),
            has_pub_sig: master.pub_sig.is_some(),
            agreements: 0,
            difference: None,
        });
        let release = Escaped(hello.salt.as_bytes());
        match &case.difference {
            Some(difference) => bail!(
                "Salt {release} does not answer as saltgate would: {difference}; upgrade saltgate, \
                 or reload it to compare again"
            ),
            None if case.is_open() => bail!(
                "Salt {release} is newer than saltgate knows ({known}), so the master answers until \
                 it has accepted {AGREEMENTS} sign-ins just as saltgate would"
            ),
            None => Ok(()),
        }
    }

    /// Whether the trial has ended since the last call.
    pub(super) fn has_just_ended(&self) -> bool {
        self.just_ended.swap(false, Ordering::Relaxed)
    }

    pub(super) fn forget_failure(&self) {
        self.case.lock().take_if(|case| case.difference.is_some());
    }

    /// `None` unless the master's reply to this sign-in is to be compared.
    pub(super) fn sample(
        &self,
        run: &MasterRun,
        request: &SignIn<'_>,
        body: &[u8],
        address: IpAddr,
    ) -> Option<Sample> {
        let is_on_trial = |case: &Case| {
            let hello = run.engine.as_ref().map(|engine| &engine.hello);
            case.is_open() && hello.is_some_and(|hello| hello.salt == case.release)
        };
        self.case.lock().as_ref().filter(|case| is_on_trial(case) && run.is_live())?;
        Some(Sample { foreseen: foresee(run, request, address)?, body: body.into(), address })
    }

    pub(super) fn compare(&self, run: &MasterRun, sample: &Sample, reply: &[u8]) {
        let Some(request) = sign_in(&sample.body) else { return };
        let mut case = self.case.lock();
        let Some(case) = case.as_mut().filter(|case| case.is_open()) else { return };
        let (ours, theirs) = (sample.foreseen, ReplyKind::of(reply));
        let compared = if ours == theirs {
            case.check_reply(run, &request, theirs, reply)
        } else if foresee(run, &request, sample.address) == Some(ours) {
            let (id, ours, theirs) = (Escaped(request.id), ours.name(), theirs.name());
            Err(format!("its verdict on {id} is \"{theirs}\", and saltgate's is \"{ours}\""))
        } else {
            // The id's key has moved meanwhile, perhaps by an operator's command.
            case.agreements = 0;
            Ok(false)
        };
        match compared {
            Ok(counts) => case.agreements += usize::from(counts),
            Err(difference) => case.difference = Some(difference),
        }
        self.just_ended.fetch_or(!case.is_open(), Ordering::Relaxed);
    }
}

impl Case {
    fn is_open(&self) -> bool {
        self.difference.is_none() && self.agreements < AGREEMENTS
    }

    /// Gives the difference, or else whether this was an accept that could be checked in full.
    fn check_reply(
        &self,
        run: &MasterRun,
        request: &SignIn<'_>,
        kind: ReplyKind,
        reply: &[u8],
    ) -> Result<bool, String> {
        let Some(nonce) = request.nonce.filter(|_| kind != ReplyKind::Complaint) else {
            return Ok(false);
        };
        let Ok(master) = self.master.ready(run.backend) else { return Ok(false) };
        let outer = fields(reply, &["enc", "load", "sig"], &[])?;
        let (load, signature) = (outer.bytes("load").unwrap_or_default(), outer.bytes("sig"));
        let signed = Signing::named(request.sig_algo).zip(signature);
        same("signature", signed.is_some_and(|(scheme, sig)| master.verifies(scheme, load, sig)))?;
        if kind != ReplyKind::Accepted {
            let load = fields(load, &["ret", "nonce"], &[])?;
            return same("nonce", load.bytes("nonce") == Some(nonce)).map(|()| false);
        }

        let mut names = vec!["enc", "pub_key", "publish_port", "aes", "session", "sig", "nonce"];
        names.extend(self.has_pub_sig.then_some("pub_sig"));
        // A token that does not decrypt is left out.
        let load = fields(load, &names, request.token.map(|_| "token").as_slice())?;
        same("enc", load.bytes("enc") == Some(b"pub"))?;
        same("nonce", load.bytes("nonce") == Some(nonce))?;
        same("pub_key", load.bytes("pub_key") == Some(self.pub_key.as_bytes()))?;
        let port = load.get("publish_port");
        let port = port
            .and_then(|it| it.integer().or_else(|| str::from_utf8(it.bytes()?).ok()?.parse().ok()));
        same("publish_port", port == Some(run.settings.publish_port.into()))?;
        // Only the minion can read these.
        let size = PublicKey::from_pem(request.public_key).ok().map(|key| key.modulus().len());
        for name in ["aes", "session"] {
            same(name, load.bytes(name).map(<[u8]>::len) == size)?;
        }

        // A rotation or a cleared cache can spoil these two by chance, so they fail no trial.
        let key = run.engine.as_ref().and_then(|engine| engine.last_key());
        let is_engines_key = key.zip(load.bytes("sig")).is_some_and(|(key, sig)| {
            master.verifies_x931(KeyString::signed_digest(key.expose()).as_bytes(), sig)
        });
        let session =
            || run.files.as_ref()?.1.read(&MinionId::offered(request.id).ok()?).ok()??.key;
        Ok(is_engines_key && session().is_some())
    }
}

/// saltgate's verdict, unless a rule of its own or a fault could make it differ from the master's.
fn foresee(run: &MasterRun, request: &SignIn<'_>, address: IpAddr) -> Option<ReplyKind> {
    if !run.rules.ordered.is_empty() || run.rules.autosign.auto_accept {
        let id = MinionId::offered(request.id).ok()?;
        run.files.as_ref()?.0.store().seen(Folder::Accepted, &id).ok()??;
    }
    match run.preview.foresee(request, address)? {
        Outcome::Accepted => Some(ReplyKind::Accepted),
        Outcome::Pending => Some(ReplyKind::Pending),
        Outcome::Rejected | Outcome::Denied => Some(ReplyKind::Refused),
        Outcome::TooOld | Outcome::Malformed => Some(ReplyKind::Complaint),
        _ => None,
    }
}

/// The map in `packed`, if it has all of `names`, and besides them only `optional` ones.
fn fields<'a>(packed: &'a [u8], names: &[&str], optional: &[&str]) -> Result<Map<'a>, String> {
    let map = sealed::map(packed).ok_or("its reply is not a signed map")?;
    let is_known = |name: &[u8]| names.iter().chain(optional).any(|it| it.as_bytes() == name);
    if let Some((name, _)) = map.entries().find(|(name, _)| !is_known(name)) {
        return Err(format!("its reply has the new field {}", Escaped(name)));
    }
    match names.iter().find(|name| map.get(name).is_none()) {
        Some(name) => Err(format!("its reply lacks the field {name}")),
        None => Ok(map),
    }
}

fn same(field: &str, is_same: bool) -> Result<(), String> {
    is_same.then_some(()).ok_or_else(|| format!("its reply has another {field}"))
}
