//! A minion built on rmpv and the `rsa` crate's own padding. It checks all that a real one does.

use std::io::{Read, Write};
use std::net::SocketAddr;

use rmpv::Value;
use rsa::traits::PublicKeyParts;
use rsa::{BoxedUint, Oaep, Pkcs1v15Sign, PublicKey};
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256};

use super::{Client, Key, Wire};

pub fn pack(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, value).unwrap();
    bytes
}

#[derive(Clone)]
pub struct Minion<'a> {
    pub id: String,
    pub key: &'a Key,
    /// The master key that replies must be signed with.
    pub master: PublicKey,
    pub version: u8,
    pub sha224: bool,
    pub with_token: bool,
}

/// One sign-in attempt, which a test may tamper with before it is sent.
pub struct Request<'a> {
    minion: Minion<'a>,
    pub envelope: Vec<(Value, Value)>,
    load: Vec<(Value, Value)>,
    nonce: String,
    token: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Accepted(Grant),
    /// `ret: true`.
    Pending,
    /// `ret: false`.
    Refused,
    /// Any other `ret`, such as `full`.
    Ret(String),
    /// A bare str, such as `bad load`.
    Text(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub aes: Vec<u8>,
    pub session: Vec<u8>,
    pub token_returned: bool,
    pub pub_key: String,
    pub pub_sig: Option<String>,
    pub publish_port: u64,
}

impl Reply {
    pub fn bad_load() -> Self {
        Self::Text("bad load".into())
    }

    pub fn is_accepted(&self) -> bool {
        matches!(self, Self::Accepted(_))
    }

    #[track_caller]
    pub fn grant(self) -> Grant {
        let Self::Accepted(grant) = self else { panic!("not accepted: {self:?}") };
        grant
    }
}

impl<'a> Minion<'a> {
    /// A current minion with the first shared key, which knows the shared master key.
    pub fn new(id: &str) -> Self {
        Self::with_key(id, Key::nth(0))
    }

    pub fn with_key(id: &str, key: &'a Key) -> Self {
        let master = Key::master().public();
        Self { id: id.into(), key, master, version: 3, sha224: false, with_token: true }
    }

    pub fn request(&self) -> Request<'a> {
        let nonce = format!("{:032x}", rand::random::<u128>());
        let token = format!("{:076x}", rand::random::<u128>());
        let mut request =
            Request { minion: self.clone(), envelope: Vec::new(), load: Vec::new(), nonce, token };
        request.envelope.push(("enc".into(), "clear".into()));
        request =
            request.set("cmd", "_auth").set("id", &*self.id).set("pub", self.key.public_pem.trim());
        if self.version > 0 {
            request.envelope.push(("version".into(), self.version.into()));
            request.load.push(("nonce".into(), request.nonce.clone().into()));
        }
        if self.sha224 {
            request = request.set("enc_algo", "OAEP-SHA224").set("sig_algo", "PKCS1v15-SHA224");
        }
        if self.with_token {
            let (rng, token) = (&mut rand::rng(), request.token.as_bytes());
            let sealed = match self.sha224 {
                true => self.master.encrypt(rng, Oaep::<Sha224>::new(), token),
                false => self.master.encrypt(rng, Oaep::<Sha1>::new(), token),
            };
            request = request.set("token", sealed.unwrap());
        }
        request
    }

    /// Signs in over ZeroMQ.
    #[track_caller]
    pub fn sign_in(&self, address: SocketAddr) -> Reply {
        self.request().send_to(address)
    }

    pub fn decrypt(&self, field: &Value) -> Vec<u8> {
        let sealed = field.as_slice().unwrap();
        let opened = match self.sha224 {
            true => self.key.private.decrypt(Oaep::<Sha224>::new(), sealed),
            false => self.key.private.decrypt(Oaep::<Sha1>::new(), sealed),
        };
        opened.unwrap()
    }

    /// Checks a PKCS#1 v1.5 signature in this minion's algorithm.
    pub fn verifies(&self, signer: &PublicKey, message: &[u8], signature: &[u8]) -> bool {
        let checked = match self.sha224 {
            true => {
                signer.verify(Pkcs1v15Sign::new::<Sha224>(), &Sha224::digest(message), signature)
            }
            false => signer.verify(Pkcs1v15Sign::new::<Sha1>(), &Sha1::digest(message), signature),
        };
        checked.is_ok()
    }

    fn check_x931(&self, aes: &[u8], signature: &[u8]) {
        let (n, size) = (self.master.n().as_ref(), self.master.size());
        let number = |bytes: &[u8]| BoxedUint::from_be_slice(bytes, n.bits_precision()).unwrap();
        let digest = hex::encode(Sha256::digest(aes));
        let block =
            [&[0x6b][..], &vec![0xbb; size - 67], &[0xba], digest.as_bytes(), &[0xcc]].concat();
        let signature = number(signature);
        assert!(signature < n.wrapping_sub(&signature), "Salt sends the smaller root");
        let recovered = rsa::hazmat::rsa_encrypt(&self.master, &signature).unwrap();
        assert!([n.wrapping_sub(&recovered), recovered].contains(&number(&block)), "the inner sig");
    }
}

impl Request<'_> {
    /// Sets a field of the load.
    pub fn set(self, name: &str, value: impl Into<Value>) -> Self {
        self.without(name).repeat(name, value)
    }

    /// Adds a field to the load, even if it is there.
    pub fn repeat(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.load.push((name.into(), value.into()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.load.retain(|(key, _)| key.as_str() != Some(name));
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let load = ("load".into(), Value::Map(self.load.clone()));
        pack(&Value::Map(self.envelope.iter().cloned().chain([load]).collect()))
    }

    /// Sends it on a new ZeroMQ connection.
    #[track_caller]
    pub fn send_to(&self, address: SocketAddr) -> Reply {
        self.send_on(&mut Client::connect(address, Wire::ZeroMq))
    }

    #[track_caller]
    pub fn send_on(&self, client: &mut Client<impl Read + Write>) -> Reply {
        self.read(&client.exchange(&self.bytes()))
    }

    /// Reads the reply to this request, and panics at whatever would trouble a real minion.
    #[track_caller]
    pub fn read(&self, reply: &Value) -> Reply {
        let minion = &self.minion;
        if let Some(text) = reply.as_str() {
            return Reply::Text(text.into());
        }
        if let Some(ret) = reply["load"]["ret"].as_str().filter(|ret| ret.starts_with("bad ")) {
            return Reply::Ret(ret.into());
        }
        let load = if minion.version >= 2 {
            let (signed, signature) =
                (reply["load"].as_slice().unwrap(), reply["sig"].as_slice().unwrap());
            assert!(minion.verifies(&minion.master, signed, signature), "the outer sig");
            let load = rmpv::decode::read_value(&mut { signed }).unwrap();
            assert_eq!(load["nonce"].as_str(), Some(&*self.nonce));
            load
        } else if reply["load"].is_map() {
            reply["load"].clone()
        } else {
            reply.clone()
        };
        match &load["ret"] {
            Value::Nil => Reply::Accepted(self.grant(&load)),
            Value::Boolean(true) => Reply::Pending,
            Value::Boolean(false) => Reply::Refused,
            other => Reply::Ret(other.as_str().unwrap().into()),
        }
    }

    fn grant(&self, load: &Value) -> Grant {
        let minion = &self.minion;
        assert_eq!(load["enc"].as_str(), Some("pub"));
        let (aes, session) = (minion.decrypt(&load["aes"]), minion.decrypt(&load["session"]));
        assert_eq!((aes.len(), session.len()), (76, 76));
        minion.check_x931(&aes, load["sig"].as_slice().unwrap());
        let token_returned = !load["token"].is_nil();
        assert!(!token_returned || minion.decrypt(&load["token"]) == self.token.as_bytes());
        Grant {
            aes,
            session,
            token_returned,
            pub_key: load["pub_key"].as_str().unwrap().into(),
            pub_sig: load["pub_sig"].as_str().map(Into::into),
            publish_port: load["publish_port"].as_u64().unwrap(),
        }
    }
}
