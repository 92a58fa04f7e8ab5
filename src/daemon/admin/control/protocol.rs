//! What a line on the control socket says.

use std::fmt::Display;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use saltgate_proto::crypto::{Fingerprint, Signing};
use saltgate_proto::id::MinionId;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

/// The version of the protocol.
pub(super) const VERSION: u32 = 1;

/// What a client asks for.
#[derive(Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Request {
    /// The stream of events, perhaps of some kinds only.
    Events { only: Option<Vec<EventKind>> },
    /// A reply once the history holds every sign-in so far.
    FlushHistory {},
    /// A reply once a master's key folders have the database's changes, after any choice.
    CatchUpMirror { missing: Option<saltgate_core::mirror::MissingChoice> },
    /// What the minions say of their pins. With `begin`, all are asked anew.
    RekeySurvey { begin: bool },
    /// How the daemon is.
    Status {},
    /// What would happen to a minion that signed in.
    TestPolicy { id: MinionId, address: std::net::IpAddr },
    /// Something about keys or secrets.
    #[serde(skip)]
    Command(Command),
}

/// An unknown field is an error: a misspelled `fingerprint` must not accept whatever key is there.
#[derive(Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Command {
    PublishKey {},
    Rotate {},
    AdoptPolicy {},
    SessionKey { id: MinionId },
    CheckToken { id: MinionId, token: Base64 },
    Sign { algorithm: SignatureHash, digest: Base64, id: Option<MinionId> },
    List {},
    Show { id: MinionId },
    Accept(Choice),
    Reject(Choice),
    Delete(Choice),
    Add { id: MinionId, public_key: String },
}

/// An id's keys, or only those with one fingerprint.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Choice {
    pub id: MinionId,
    #[serde(default, deserialize_with = "fingerprint")]
    pub fingerprint: Option<Fingerprint>,
}

/// The reply to `catch_up_mirror`.
#[derive(Serialize, Deserialize)]
pub struct CaughtUp {
    /// How many key files had gone at once, and the first of their ids.
    pub missing: usize,
    pub ids: Vec<MinionId>,
    /// Why the key folders are not up to date yet, if they are not.
    pub lag: Option<String>,
}

impl CaughtUp {
    const NAMED: usize = 500;

    pub fn new(mut ids: Vec<MinionId>, lag: Option<String>) -> Self {
        let missing = ids.len();
        ids.truncate(Self::NAMED);
        Self { missing, ids, lag }
    }
}

/// The events that a subscriber can ask for.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum EventKind {
    SignIn,
    Disagreement,
    Key,
    Revocation,
    Rotation,
    Reload,
}

pub(super) struct Base64(pub Vec<u8>);
pub(super) struct SignatureHash(pub Signing);

impl Request {
    /// The commands that are no [`Command`].
    const KEYLESS: [&str; 6] =
        ["catch_up_mirror", "events", "flush_history", "rekey_survey", "status", "test_policy"];

    pub(super) fn parse(line: &[u8]) -> Result<Self, Failure> {
        let bad = |error| Code::BadRequest.because(error);
        let mut fields: Map<String, Value> = serde_json::from_slice(line).map_err(bad)?;
        if fields.remove("version") != Some(VERSION.into()) {
            return Err(Code::Version.because(format_args!("this daemon speaks version {VERSION}")));
        }
        let is_keyless = |name: &str| Self::KEYLESS.contains(&name);
        match fields.get("command").and_then(Value::as_str).is_some_and(is_keyless) {
            true => serde_json::from_value(fields.into()).map_err(bad),
            false => serde_json::from_value(fields.into()).map(Self::Command).map_err(bad),
        }
    }
}

fn parsed<'de, D: Deserializer<'de>, T, E: Display>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    parse(&String::deserialize(input)?).map_err(D::Error::custom)
}

/// A null is an error too, since a client may send it when it failed to find the fingerprint.
fn fingerprint<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Fingerprint>, D::Error> {
    parsed(input, str::parse).map(Some)
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let problem = "binary data is written in standard base64, with padding";
        parsed(input, |text| BASE64_STANDARD.decode(text).map(Self).or(Err(problem)))
    }
}

impl<'de> Deserialize<'de> for SignatureHash {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        parsed(input, |text| {
            let scheme = Signing::named(Some(text.as_bytes()));
            scheme.map(Self).ok_or(
                "the algorithm is one of Salt's for RSA, such as PKCS1v15-SHA224 or PSS-SHA256",
            )
        })
    }
}

/// The kind of an error, for programs.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Code {
    BadRequest,
    Version,
    Busy,
    Unsupported,
    NotAccepted,
    NotFound,
    Invalid,
    Conflict,
    Failed,
}

/// Why a request was not met.
pub(super) struct Failure(Code, String);

impl Code {
    pub(super) fn because(self, reason: impl Display) -> Failure {
        Failure(self, reason.to_string())
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Code::Failed.because(error)
    }
}

impl From<Failure> for Value {
    fn from(Failure(code, error): Failure) -> Self {
        json!({ "error": error, "code": code })
    }
}

/// The reply of a command that has nothing to tell.
pub(super) fn done() -> Value {
    json!({ "ok": true })
}

/// One line of output, in printable ASCII.
pub(super) fn line(content: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    Ok((saltgate_proto::text::inert_json(&serde_json::to_string(content)?) + "\n").into())
}
