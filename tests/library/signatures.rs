//! Uses each name of docs/public-api.txt with its full signature. It holds if this compiles.
//!
//! Write each method and variant with its type in front, since `surface.rs` looks for that.

#![expect(dead_code, reason = "it is compiled, and never run")]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use saltgate::prometheus_client::registry::Registry;
use saltgate::{
    Admission, Answer, Applicant, Builder, Error, ErrorKind, Event, Events, Gate, Key, KeyChange,
    KeyState, MinionId, Outcome, Peer, Publication, Received, Refusal, Reply, Request, Transport,
};

/// Checks a future's output, and that it can move to another thread.
fn gives<T>(_: impl Future<Output = T> + Send) {}

fn traits() {
    fn shared<T: Debug + Send + Sync + 'static>() {}
    fn cloned<T: Clone>() {}
    fn copied<T: Copy>() {}
    fn compared<T: Clone + Eq>() {}
    fn plain<T: Copy + Eq + Hash>() {}
    fn error<T: std::error::Error>() {}
    fn serialized<T: serde::Serialize>() {}
    fn name<T: Clone + Ord + Hash + Display + FromStr<Err = Error>>() {}

    shared::<(Admission, Answer, Applicant, Builder, Error, ErrorKind, Event, Events, Gate, Key)>();
    shared::<(KeyState, MinionId, Outcome, Peer, Publication, Received, Refusal, Reply)>();
    shared::<(Request, Transport)>();
    cloned::<(Gate, Publication)>();
    copied::<Peer>();
    compared::<(Event, Key)>();
    plain::<(Admission, ErrorKind, KeyState, Outcome, Refusal, Transport)>();
    error::<Error>();
    error::<Refusal>();
    serialized::<Refusal>();
    name::<MinionId>();
}

fn building(builder: Builder, folder: impl Into<PathBuf>, text: impl Into<String> + Copy) {
    let _: Builder = Gate::builder(folder);
    let builder: Builder = Builder::store(builder, text);
    let builder: Builder = Builder::settings(builder, text);
    let _: fn(Builder, u16) -> Builder = Builder::publish_port;
    let _: fn(Builder, bool) -> Builder = Builder::auto_accept;
    let _: fn(Builder, Duration) -> Builder = Builder::max_request_age;
    let _: fn(Builder, &mut Registry) -> Builder = Builder::metrics;
    gives::<Result<Gate, Error>>(Builder::build(builder));
}

fn admitting<F, A>(builder: Builder, rule: F) -> Builder
where
    F: Fn(Applicant) -> A + Send + Sync + 'static,
    A: Future<Output = Admission> + Send + 'static,
{
    let _: fn(&Applicant) -> &MinionId = Applicant::id;
    let _: fn(&Applicant) -> IpAddr = Applicant::address;
    let _: [fn(&Applicant) -> &str; 2] = [Applicant::pem, Applicant::fingerprint];
    let _: for<'a> fn(&'a Applicant, &str) -> Option<&'a str> = Applicant::grain;
    Builder::admission(builder, rule)
}

fn serving<H, R>(gate: &Gate, listener: TcpListener, handler: H)
where
    H: Fn(Request) -> R + Send + Sync + 'static,
    R: Future<Output = Option<Reply>> + Send + 'static,
{
    gives::<Result<(), Error>>(Gate::serve(gate, listener, handler));
}

fn the_gate(gate: Gate, events: &mut Events) {
    let _: fn(&Gate) -> String = Gate::master_fingerprint;
    let _: fn(&Gate) -> Events = Gate::events;
    let _: fn(&Error) -> ErrorKind = Error::kind;
    gives::<Option<Event>>(Events::next(events));
    gives::<Result<(), Error>>(Gate::adopt_policy(&gate));
    gives::<()>(Gate::close(gate));
}

fn keys(gate: &Gate, id: &MinionId, state: KeyState, key: &Key, pem: &str) {
    gives::<Result<Vec<MinionId>, Error>>(Gate::list_keys(gate, state));
    gives::<Result<Option<Key>, Error>>(Gate::key(gate, id, state));
    gives::<Result<(), Error>>(Gate::accept_key(gate, key));
    gives::<Result<(), Error>>(Gate::add_key(gate, id, pem));
    gives::<Result<(), Error>>(Gate::reject_key(gate, id));
    gives::<Result<(), Error>>(Gate::delete_key(gate, id));
    let _: fn(&Key) -> &MinionId = Key::id;
    let _: fn(&Key) -> KeyState = Key::state;
    let _: [fn(&Key) -> &str; 2] = [Key::pem, Key::fingerprint];
    let _: fn(&MinionId) -> &str = MinionId::as_str;
}

fn changing_the_master_key(gate: &Gate, change: &KeyChange) {
    gives::<Result<Option<KeyChange>, Error>>(Gate::key_change(gate));
    let _: fn(&KeyChange) -> &str = KeyChange::public_key;
    let _: fn(&KeyChange) -> &[MinionId] = KeyChange::minions_left;
    let _: Option<Vec<u8>> = KeyChange::jobs(change, String::new).next();
}

fn requests(gate: &Gate, bytes: &[u8], peer: Peer, request: Request) {
    let _: fn(IpAddr, Transport) -> Peer = Peer::new;
    gives::<Received>(Gate::receive(gate, bytes, peer));
    let _: fn(&Answer) -> Outcome = Answer::outcome;
    let _: fn(&Answer) -> Option<&MinionId> = Answer::id;
    let _: fn(Answer) -> Option<Vec<u8>> = Answer::into_reply;
    let _: fn(&Request) -> &MinionId = Request::id;
    let _: fn(&Request) -> IpAddr = Request::address;
    let _: fn(&Request) -> &str = Request::command;
    let _: fn(&Request) -> &[u8] = Request::load;
    gives::<Result<Reply, Error>>(Request::reply(request, bytes));
    let _: fn(Reply) -> Vec<u8> = Reply::into_bytes;
}

fn jobs(gate: &Gate, bytes: &[u8]) {
    gives::<Result<Publication, Error>>(Gate::publication(gate, bytes));
    gives::<Result<MinionId, Refusal>>(Gate::check_greeting(gate, bytes));
    gives::<Result<(), Error>>(Gate::rotate(gate));
    let _: fn(&Publication) -> u64 = Publication::serial;
    let _: fn(&Publication, Transport) -> Vec<u8> = Publication::to_bytes;
}

fn variants(received: Received, event: Event) {
    let _ = [Admission::Accept, Admission::Hold, Admission::Reject, Admission::Abstain];
    let _ = [ErrorKind::Invalid, ErrorKind::NotFound, ErrorKind::Conflict, ErrorKind::Unavailable];
    let _ = [KeyState::Accepted, KeyState::Pending, KeyState::Rejected, KeyState::Denied];
    let _ = [Transport::ZeroMq, Transport::Tcp, Transport::WebSocket];
    let _ = [Outcome::Accepted, Outcome::BadToken, Outcome::Pending, Outcome::Rejected];
    let _ = [Outcome::Denied, Outcome::Full, Outcome::Refused, Outcome::TooOld, Outcome::Ping];
    let _ = [Outcome::Malformed, Outcome::Retry, Outcome::Shed, Outcome::Failed];
    let _: fn(Refusal) -> Outcome = Outcome::Unopened;
    let _ = [Refusal::Malformed, Refusal::ClearText, Refusal::OldProtocol, Refusal::NotAccepted];
    let _ = [Refusal::WrongKey, Refusal::IdMismatch, Refusal::WrongTok, Refusal::Stale];
    let _ = [Refusal::Replayed, Refusal::Unavailable];
    // A host may match this one with no arm for others.
    let _: Result<Request, Answer> = match received {
        Received::Request(request) => Ok(request),
        Received::Answered(answer) => Err(answer),
    };
    fn is<T>(_: T) {}
    match event {
        Event::SignIn { outcome, id, address, held, .. } => {
            is::<(Outcome, Option<MinionId>, IpAddr, bool)>((outcome, id, address, held));
        }
        Event::Unopened { refusal, address, .. } => is::<(Refusal, IpAddr)>((refusal, address)),
        Event::Key { id, state, .. } => is::<(MinionId, KeyState)>((id, state)),
        Event::Revocation { id, .. } => is::<MinionId>(id),
        Event::Rotation { .. } => {}
        Event::Missed { count, .. } => is::<u64>(count),
        _ => {}
    }
}
