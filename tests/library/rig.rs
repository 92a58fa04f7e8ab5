//! A host that calls its gate without sockets, and the minion's side of what follows a sign-in.

use std::ops::Deref;
use std::time::UNIX_EPOCH;

use aws_lc_rs::cipher::{AES_192, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmpv::Value;
use saltgate::{Builder, Event, Events, Gate, MinionId, Outcome, Peer, Received, Refusal};
use saltgate::{Request, Transport};
use tokio::runtime::Runtime;

use crate::front::mock::{encrypt, token};
use crate::support::{self, Database, Grant, Minion, PATIENCE, Reply, State, pack};

pub struct Host {
    pub gate: Gate,
    pub runtime: Runtime,
    pub state: State,
}

impl Host {
    /// One that accepts every key.
    pub fn open() -> Self {
        Self::with(|builder| builder.auto_accept(true))
    }

    pub fn with(adjust: impl FnOnce(Builder) -> Builder) -> Self {
        Self::on(State::new(""), adjust)
    }

    pub fn on(state: State, adjust: impl FnOnce(Builder) -> Builder) -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let store = state.database().map(Database::url).into_iter();
        let builder = store.fold(Gate::builder(state.dir()), Builder::store);
        let gate = runtime.block_on(adjust(builder).build()).unwrap();
        Self { gate, runtime, state }
    }

    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(PATIENCE, future).await.unwrap() })
    }

    #[track_caller]
    pub fn send(&self, request: &support::Request<'_>) -> (Outcome, Reply) {
        let (outcome, reply) = self.answer(&request.bytes());
        (outcome, request.read(&unpack(&reply.unwrap())))
    }

    #[track_caller]
    pub fn outcome(&self, minion: &Minion<'_>) -> Outcome {
        self.send(&minion.request()).0
    }

    #[track_caller]
    pub fn admit<'a>(&self, minion: Minion<'a>) -> Session<'a> {
        Session::new(self.send(&minion.request()).1.grant(), minion)
    }

    #[track_caller]
    pub fn answer(&self, bytes: &[u8]) -> (Outcome, Option<Vec<u8>>) {
        match self.wait(self.receive(bytes, peer())) {
            Received::Answered(answer) => (answer.outcome(), answer.into_reply()),
            Received::Request(request) => panic!("it was believed: {request:?}"),
        }
    }

    #[track_caller]
    pub fn opened(&self, bytes: &[u8]) -> Request {
        match self.wait(self.receive(bytes, peer())) {
            Received::Request(request) => request,
            Received::Answered(answer) => panic!("it was not believed: {answer:?}"),
        }
    }

    /// The outcome, and the reply that makes an honest minion sign in again.
    #[track_caller]
    pub fn assert_refuses(&self, bytes: &[u8], refusal: Refusal) {
        let bad_load = pack(&"bad load".into());
        assert_eq!(self.answer(bytes), (Outcome::Unopened(refusal), Some(bad_load)));
    }

    /// The next event that `pick` wants.
    pub fn next<T>(&self, events: &mut Events, pick: impl Fn(Event) -> Option<T>) -> T {
        std::iter::repeat_with(|| self.wait(events.next()).unwrap()).find_map(pick).unwrap()
    }
}

impl Deref for Host {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.gate
    }
}

/// A minion that has signed in.
#[derive(Clone)]
pub struct Session<'a> {
    pub minion: Minion<'a>,
    pub grant: Grant,
    pub token: Vec<u8>,
}

/// A request, which a test may tamper with.
#[derive(Clone)]
pub struct Ask {
    pub key: Vec<u8>,
    pub nonce: String,
    pub envelope: Vec<(Value, Value)>,
    pub load: Vec<(Value, Value)>,
}

impl<'a> Session<'a> {
    pub fn new(grant: Grant, minion: Minion<'a>) -> Self {
        Self { token: token(minion.key), minion, grant }
    }

    pub fn ask(&self, command: &str) -> Ask {
        let (id, nonce) = (&*self.minion.id, format!("{:032x}", rand::random::<u128>()));
        let hash = if self.minion.sha224 { "SHA224" } else { "SHA1" };
        Ask {
            key: self.grant.session.clone(),
            nonce: nonce.clone(),
            envelope: vec![],
            load: vec![],
        }
        .outside("enc", "aes")
        .outside("version", 3)
        .outside("id", id)
        .outside("enc_algo", format!("OAEP-{hash}"))
        .outside("sig_algo", format!("PKCS1v15-{hash}"))
        .set("cmd", command)
        .set("id", id)
        .set("nonce", nonce)
        .set("ts", now())
        .set("tok", self.token.clone())
    }
}

impl Ask {
    pub fn set(self, name: &str, value: impl Into<Value>) -> Self {
        let mut ask = self.without(name);
        ask.load.push((name.into(), value.into()));
        ask
    }

    pub fn without(mut self, name: &str) -> Self {
        self.load.retain(|(field, _)| field.as_str() != Some(name));
        self
    }

    /// Sets a field of the envelope.
    pub fn outside(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.envelope.retain(|(field, _)| field.as_str() != Some(name));
        self.envelope.push((name.into(), value.into()));
        self
    }

    /// Encrypted anew at each call.
    pub fn bytes(&self) -> Vec<u8> {
        self.around(self.ciphertext())
    }

    pub fn ciphertext(&self) -> Vec<u8> {
        encrypt(&self.key, &pack(&Value::Map(self.load.clone())))
    }

    pub fn around(&self, load: impl Into<Value>) -> Vec<u8> {
        pack(&Value::Map(self.clone().outside("load", load).envelope))
    }

    /// The answer in a reply to this very request.
    #[track_caller]
    pub fn read(&self, reply: &Value) -> Value {
        let plain = decrypt(&self.key, reply).expect("a reply under the session key");
        unpack(plain.strip_prefix(self.nonce.as_bytes()).expect("the nonce"))
    }
}

/// `None` if it is under another key.
pub fn decrypt(key: &[u8], blob: &Value) -> Option<Vec<u8>> {
    let key = BASE64_STANDARD.decode(key).unwrap();
    let (body, tag) = blob.as_slice().unwrap().split_last_chunk::<32>().unwrap();
    hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, &key[24..]), body, tag).ok()?;
    let (iv, text) = body.split_first_chunk::<16>().unwrap();
    let cipher = UnboundCipherKey::new(&AES_192, &key[..24]).unwrap();
    let (cipher, mut text) = (PaddedBlockDecryptingKey::cbc_pkcs7(cipher).unwrap(), text.to_vec());
    let plain = cipher.decrypt(&mut text, DecryptionContext::Iv128(iv.into())).unwrap();
    Some(plain.strip_prefix(b"pickle::").unwrap().into())
}

#[track_caller]
pub fn unpack(mut bytes: &[u8]) -> Value {
    let value = rmpv::decode::read_value(&mut bytes).unwrap();
    assert_eq!(bytes, b"");
    value
}

pub fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.map(|(name, value)| (name.into(), value)).into())
}

pub fn id(text: &str) -> MinionId {
    text.parse().unwrap()
}

pub fn peer() -> Peer {
    Peer::new([127, 0, 0, 7].into(), Transport::ZeroMq)
}

pub fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs().try_into().unwrap()
}
