//! msgpack, requests, and the way from a request's bytes to a verdict.

use rand::RngExt;
use rand::rngs::StdRng;
use rmpv::Value;
use saltgate_proto::wire::request::{MAX_NONCE_BYTES, MAX_SIGN_IN_BYTES, Other};
use saltgate_proto::wire::value::MAX_MAP_ENTRIES;

use super::checks::decision::FrozenGate;
use super::checks::{framing, msgpack, request};
use super::generate::{assert_mixed, captured_streams, damaged, for_seeds, pick, value};
use crate::support::{pack, pem_with};

type Entries = Vec<(Value, Value)>;

/// A real sign-in, taken apart.
#[derive(Clone)]
struct Draft {
    envelope: Entries,
    load: Entries,
}

impl Draft {
    fn captured() -> Self {
        let streams = captured_streams();
        let (_, stream) = streams.iter().find(|(name, _)| name == "zeromq-3008.6.bin").unwrap();
        let body = &framing::check(stream).messages[0].body;
        let whole = rmpv::decode::read_value(&mut &body[..]).unwrap();
        let mut envelope = whole.as_map().unwrap().clone();
        envelope.retain(|(name, _)| name.as_str() != Some("load"));
        Self { envelope, load: whole["load"].as_map().unwrap().clone() }
    }

    fn set(&mut self, name: &str, value: impl Into<Value>) -> &mut Self {
        let entries = self.entries(name);
        entries.retain(|(key, _)| key.as_str() != Some(name));
        entries.push((name.into(), value.into()));
        self
    }

    fn entries(&mut self, name: &str) -> &mut Entries {
        if ["enc", "version"].contains(&name) { &mut self.envelope } else { &mut self.load }
    }

    fn bytes(&self) -> Vec<u8> {
        let load = ("load".into(), Value::Map(self.load.clone()));
        pack(&Value::Map(self.envelope.iter().cloned().chain([load]).collect()))
    }

    /// With other values in some fields, and at times with a field lost, repeated or ill-typed.
    fn varied(mut self, rng: &mut StdRng) -> Vec<u8> {
        let ids = ["web1", "web1", "web2", "web3", "web4", "Web1", "new1", "new2", "newx", "webx"];
        let odd_ids = ["", ".", "..", ".web1", "../web1", "web1\0", "web1\n", "a\\b", "web1/"];
        let id = if rng.random_ratio(1, 8) { pick(rng, &odd_ids) } else { pick(rng, &ids) };
        self.set("id", id);
        if rng.random_ratio(1, 3) {
            let (exponent, size) = pick(rng, &[(65537, 256), (65537, 256), (65537, 128), (3, 256)]);
            self.set("pub", pem_with(exponent, size));
        }
        if rng.random_ratio(1, 3) {
            let grain = (pick(rng, &["role", "os"]).into(), pick(rng, &["db", "dbx"]).into());
            self.set("autosign_grains", vec![grain]);
        }
        let names = "enc version cmd id pub nonce enc_algo sig_algo token autosign_grains";
        let name = pick(rng, &names.split(' ').collect::<Vec<_>>());
        let entries = self.entries(name);
        match rng.random_range(0..16) {
            0 => entries.retain(|(key, _)| key.as_str() != Some(name)),
            1 => entries.push((name.as_bytes().into(), "_auth".into())),
            2 | 3 => _ = self.set(name, value(rng, 1)),
            4 => _ = self.set(name, pick(rng, &["aes", "publish", "OAEP-SHA224"])),
            5 => _ = self.set("version", rng.random_range(-1..5)),
            6 | 7 => return damaged(rng, &self.bytes()),
            _ => {}
        }
        self.bytes()
    }
}

#[test]
fn msgpack_reads_as_it_does_to_rmpv() {
    assert_mixed(&for_seeds(3000, |rng| {
        let packed = pack(&value(rng, 3));
        assert!(msgpack::check(&packed));
        msgpack::check(&damaged(rng, &packed))
    }));
}

#[test]
fn every_marker_reads_as_it_does_to_rmpv() {
    for marker in 0..=u8::MAX {
        // Whatever the width of its length, some of these make that length 1.
        let found = (0..4).map(|zeros| {
            msgpack::check(&[&[marker][..], &vec![0; zeros], &[1], &[0; 40]].concat())
        });
        assert_eq!(found.filter(|&found| found).count() > 0, marker != 0xc1, "{marker:x}");
    }
}

#[test]
fn requests_read_as_they_do_through_rmpv() {
    let draft = Draft::captured();
    assert_mixed(&for_seeds(2000, |rng| request::check(&draft.clone().varied(rng))));
}

#[test]
fn encrypted_requests_read_as_they_do_through_rmpv() {
    assert_mixed(&for_seeds(2000, |rng| {
        let version = rng.random_range(-1..5).into();
        let usual =
            [("load", b"sealed".to_vec().into()), ("id", "web1".into()), ("version", version)];
        let mut envelope: Entries = vec![("enc".into(), "aes".into())];
        for (name, usual) in usual {
            match rng.random_range(0..6) {
                0 => {}
                1 => envelope.push((name.into(), value(rng, 1))),
                _ => envelope.push((name.into(), usual)),
            }
        }
        let bytes = pack(&Value::Map(envelope));
        assert!(!request::check(&bytes));
        Other::parse(&bytes).is_ok()
    }));
}

#[test]
fn a_request_at_each_limit_is_read_and_one_past_it_is_not() {
    let draft = Draft::captured();
    let with = |name, value: Value| draft.clone().set(name, value).bytes();
    let padded = |size| with("padding", vec![0_u8; size].into());
    let room = MAX_SIGN_IN_BYTES - (padded(1000).len() - 1000);
    for past in [0, 1] {
        let grains = (0..MAX_MAP_ENTRIES + past).map(|n| (n.to_string().into(), Value::Nil));
        let requests = [
            with("nonce", "n".repeat(MAX_NONCE_BYTES + past).into()),
            with("autosign_grains", Value::Map(grains.collect())),
            padded(room + past),
        ];
        assert_eq!(requests.map(|bytes| request::check(&bytes)), [past == 0; 3]);
    }
}

#[test]
fn a_gate_accepts_and_writes_only_what_the_rules_call_for() {
    let (gate, draft) = (FrozenGate::start(), Draft::captured());
    let intents = for_seeds(400, |rng| gate.check(&draft.clone().varied(rng)));
    assert_mixed(&intents.iter().map(|intent| intent.accepts.is_some()).collect::<Vec<_>>());
    for folder in ["/accepted/", "/pending/", "/rejected/", "/denied/"] {
        let mut written = intents.iter().filter_map(|intent| intent.writes.as_ref());
        assert!(written.any(|file| file.contains(folder)), "no input led to {folder}");
    }
}
