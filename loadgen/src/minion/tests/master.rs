//! A master that does as its script says, and notes what it is sent.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use saltgate_proto::crypto::{Backend, Hash, KeyString, PrivateKey, PublicKey};
use saltgate_proto::wire::framing::{Step, Transport};
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::reply::{self, Ret};
use saltgate_proto::wire::request::{Request, SignIn};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::{Instant, sleep};

use super::pillar;
use crate::client::{Dial, Socket};
use crate::failure::Failure;
use crate::fleet::tests::FLEET;

pub static MASTER: LazyLock<PrivateKey> = LazyLock::new(|| FLEET.private_key(5).unwrap());

#[derive(Clone, Copy, Debug)]
pub enum Act {
    Accept,
    AcceptAfter(u64),
    Spoil(Flaw),
    Answer(Ret),
    BadLoad,
    Silence,
    HangUp,
}

/// One mistake in an otherwise good acceptance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// The field is left out.
    No(&'static str),
    /// The field is well made, but of the wrong content.
    Wrong(&'static str),
    /// The field is of the right size, and noise.
    Garbled(&'static str),
    Signature,
}

/// A request for pillar has no token.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    pub at: Duration,
    pub connection: usize,
    pub id: Vec<u8>,
    pub nonce: Vec<u8>,
    pub token: Vec<u8>,
    pub route: Vec<u8>,
}

#[derive(Clone)]
pub struct Master {
    transport: Transport,
    started: Instant,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    script: VecDeque<Act>,
    connections: usize,
    seen: Vec<Seen>,
}

impl Master {
    pub fn new(transport: Transport, script: &[Act]) -> Self {
        let state = State { script: script.iter().copied().collect(), ..State::default() };
        Self { transport, started: Instant::now(), state: Arc::new(Mutex::new(state)) }
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.lock().seen.clone()
    }

    async fn serve(self, mut stream: DuplexStream, connection: usize) -> Option<()> {
        let mut framing = self.transport.framing(1 << 16);
        let (mut input, mut output) = (Vec::new(), Vec::new());
        loop {
            let message = match framing.step(&input, &mut output).unwrap() {
                Step::Closed => return None,
                Step::Incomplete => {
                    // In small pieces, so that the minion's codec sees every partial message.
                    for piece in std::mem::take(&mut output).chunks(7) {
                        stream.write_all(piece).await.ok()?;
                        tokio::task::yield_now().await;
                    }
                    stream.read_buf(&mut input).await.ok().filter(|&read| read > 0)?;
                    continue;
                }
                Step::Used(size) => {
                    input.drain(..size);
                    continue;
                }
                Step::Message(size, message) => {
                    input.drain(..size);
                    message
                }
            };
            if let Some(nonce) = pillar::nonce_in(&message.body) {
                let seen = Seen { nonce: nonce.clone(), ..self.blank(&message.route, connection) };
                let reply = match self.next_act(seen) {
                    Act::Accept => pillar::reply(&nonce, None),
                    Act::Spoil(flaw) => pillar::reply(&nonce, Some(flaw)),
                    Act::BadLoad => reply::BAD_LOAD.into(),
                    Act::Silence => continue,
                    other => panic!("{other:?} is no answer to a request for pillar"),
                };
                framing.reply(&message.route, &reply, &mut output);
                continue;
            }
            let request = sign_in(&message.body);
            let reply = match self.note(&request, &message.route, connection) {
                Act::Accept => acceptance(&request, None),
                Act::AcceptAfter(seconds) => {
                    sleep(Duration::from_secs(seconds)).await;
                    acceptance(&request, None)
                }
                Act::Spoil(flaw) => acceptance(&request, Some(flaw)),
                Act::Answer(ret) => signed(&request, &ret.load(request.nonce)),
                Act::BadLoad => reply::BAD_LOAD.into(),
                Act::Silence => continue,
                Act::HangUp => return None,
            };
            framing.reply(&message.route, &reply, &mut output);
        }
    }

    fn note(&self, request: &SignIn<'_>, route: &[u8], connection: usize) -> Act {
        self.next_act(Seen {
            id: request.id.into(),
            nonce: request.nonce.unwrap().into(),
            token: request.token.unwrap().into(),
            ..self.blank(route, connection)
        })
    }

    fn blank(&self, route: &[u8], connection: usize) -> Seen {
        Seen { at: self.started.elapsed(), connection, route: route.into(), ..Seen::default() }
    }

    fn next_act(&self, seen: Seen) -> Act {
        let mut state = self.state.lock();
        state.seen.push(seen);
        state.script.pop_front().unwrap_or(Act::Accept)
    }
}

impl Dial for Master {
    async fn dial(&self) -> Result<Socket, Failure> {
        let (minion, master) = tokio::io::duplex(1 << 16);
        let mut state = self.state.lock();
        tokio::spawn(self.clone().serve(master, state.connections));
        state.connections += 1;
        Ok(Socket { stream: Box::new(minion), _even_port: None })
    }
}

pub fn sign_in(envelope: &[u8]) -> SignIn<'_> {
    match Request::parse(envelope).unwrap() {
        Request::SignIn(request) => request,
        Request::Other => panic!("not a sign-in"),
    }
}

pub fn signed(request: &SignIn<'_>, load: &[u8]) -> Vec<u8> {
    let hash = Hash::named(request.sig_algo, Hash::signature_name).unwrap();
    reply::signed(Dialect::Raw, load, &MASTER.sign(hash, load).unwrap())
}

pub fn acceptance(request: &SignIn<'_>, flaw: Option<Flaw>) -> Vec<u8> {
    let hash = Hash::named(request.enc_algo, Hash::encryption_name).unwrap();
    let minion = PublicKey::from_pem(request.public_key).unwrap();
    let minion = minion.ready(Backend::default()).unwrap();
    let seal = |secret: &[u8]| minion.encrypt(hash, secret, &mut rand::rng()).unwrap();
    let content = |name, right: &[u8]| match flaw {
        Some(Flaw::Wrong(field)) if field == name => b"something else".to_vec(),
        _ => right.to_vec(),
    };
    let aes = KeyString::new(&[7; 56]);
    let digest = KeyString::signed_digest(aes.expose());
    let pub_key = match flaw {
        Some(Flaw::Wrong("pub_key")) => FLEET.public_pem(4).unwrap(),
        _ => MASTER.public().to_pem().unwrap(),
    };
    let mut fields = vec![
        ("pub_key", pub_key.into_bytes()),
        ("nonce", content("nonce", request.nonce.unwrap())),
        ("aes", seal(&content("aes", aes.expose()))),
        ("sig", MASTER.sign_x931(&content("sig", digest.as_bytes())).unwrap()),
        ("session", seal(pillar::session().expose())),
    ];
    let token = request.token.map(|token| MASTER.decrypt(hash, token).unwrap());
    fields.extend(token.map(|token| ("token", seal(&content("token", &token)))));
    fields.retain(|(name, _)| flaw != Some(Flaw::No(name)));

    let mut load = Packer::new(Dialect::Raw);
    load.map(fields.len() + 1).text("publish_port").uint(4505);
    for (name, mut value) in fields {
        if flaw == Some(Flaw::Garbled(name)) {
            value.fill(1);
        }
        load.text(name).binary(&value);
    }
    let mut reply = signed(request, &load.finish());
    *reply.last_mut().unwrap() ^= u8::from(flaw == Some(Flaw::Signature));
    reply
}
