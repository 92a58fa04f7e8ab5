//! From an envelope's bytes to the verdict of a real gate, against the rules written out again.
//!
//! Hooks stop each sign-in just short of its RSA work and each change just short of its rename.
//! So the store never changes, and a verdict depends on the input alone.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use saltgate::internal::Config;
use saltgate_core::answering::Received;
use saltgate_core::node::Node;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Step;
use saltgate_core::store::{Action, Change};
use saltgate_core::telemetry::metrics::Metrics;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState::{Accepted, Pending, Rejected};
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;
use sha2::{Digest, Sha256};

use super::request::{Reading, second_opinion};

/// A real minion's sign-in as `web1`. Its key is the one that the store holds.
const CAPTURED: &[u8] = include_bytes!("../../fixtures/wire/zeromq-3008.6.bin");
/// A loaded machine can make a sign-in miss its deadline.
const ATTEMPTS: usize = 10;

/// What a gate set out to do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intent {
    /// The id that would have been given the keys.
    pub accepts: Option<String>,
    /// The key file that would have been written.
    pub writes: Option<String>,
}

#[derive(Default)]
struct Observer {
    intent: Mutex<Intent>,
    frozen: AtomicBool,
    decided: AtomicBool,
}

/// `web1` is accepted, `web2` and `new2` pending and `web3` rejected, all with one key. Ids that
/// start with `new` are autosigned, as is the grain `role: db`; those ending in `x` are rejected.
pub struct FrozenGate {
    node: Node,
    key: PublicKey,
    observer: Arc<Observer>,
    runtime: tokio::runtime::Runtime,
    _folder: tempfile::TempDir,
}

impl FrozenGate {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::create_dir(path("grains")).unwrap();
        for (name, rule) in [("sign", "new**"), ("reject", "*x"), ("grains/role", "db")] {
            fs::write(path(name), rule).unwrap();
            fs::set_permissions(path(name), Permissions::from_mode(0o600)).unwrap();
        }
        let mut config = Config {
            state_dir: Some(path("state")),
            autosign_file: Some(path("sign")),
            autoreject_file: Some(path("reject")),
            autosign_grains_dir: Some(path("grains")),
            rsa_threads: 1,
            ..Config::default()
        };
        config.limits.new_keys_per_second = 0;
        let observer = Arc::<Observer>::default();
        let metrics = Arc::new(Metrics::register(&mut Default::default()));
        let gate = config.start_auth(None, metrics, observer.hooks()).unwrap();

        let envelope = &super::framing::check(CAPTURED).messages[0].body;
        let Some(Reading::SignIn(fields)) = second_opinion(envelope) else { unreachable!() };
        let stored = [("web1", Accepted), ("web2", Pending), ("new2", Pending), ("web3", Rejected)];
        let changes = stored.map(|(id, state)| Change {
            id: MinionId::offered(id.as_bytes()).unwrap(),
            action: Action::Create(state, fields.public_key.clone()),
        });
        assert!(gate.store().apply(&changes).iter().all(Result::is_ok));
        observer.frozen.store(true, Ordering::SeqCst);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let key = PublicKey::from_pem(&fields.public_key).unwrap();
        Self { node: Node::alone(gate), key, observer, runtime, _folder: folder }
    }

    /// The gate accepts and writes what the rules call for, and nothing else.
    pub fn check(&self, envelope: &[u8]) -> Intent {
        let intent = (0..ATTEMPTS).find_map(|_| self.observe(envelope)).expect("no verdict");
        if let Some(reading) = second_opinion(envelope) {
            assert_eq!(intent, self.expected(reading).unwrap_or_default());
        }
        intent
    }

    fn observe(&self, envelope: &[u8]) -> Option<Intent> {
        let peer = Peer { address: Ipv4Addr::LOCALHOST.into(), transport: Transport::ZeroMq };
        let decided = self.runtime.block_on(async {
            let received = self.node.take(envelope.into(), peer).decided().await;
            if let Received::SignIn(answering) = received {
                answering.await;
                return self.observer.decided.swap(false, Ordering::SeqCst);
            }
            true
        });
        decided.then(|| std::mem::take(&mut *self.observer.intent.lock().unwrap()))
    }

    fn expected(&self, reading: Reading) -> Option<Intent> {
        let Reading::SignIn(request) = reading else {
            return None;
        };
        let is_known = |name: &Option<Vec<u8>>, scheme: &str| {
            let known = ["SHA1", "SHA224"].map(|hash| format!("{scheme}-{hash}").into_bytes());
            name.as_ref().is_none_or(|name| known.contains(name))
        };
        let id = str::from_utf8(&request.id).ok()?;
        let key = PublicKey::from_pem(&request.public_key).ok()?;
        if request.version < 3
            || !(is_known(&request.enc_algo, "OAEP") && is_known(&request.sig_algo, "PKCS1v15"))
            || !(1..=255).contains(&id.len())
            || id.starts_with('.')
            || id.contains(['/', '\\', '\0'])
        {
            return None;
        }
        let fit = (2048..=8192).contains(&key.bits()) && key.exponent() == 65537;
        let vouched = request.grains.contains(&(b"role".into(), Some(b"db".into())));
        let signed = vouched || id.starts_with("new");
        let folder = match (id, key == self.key) {
            ("web1", true) => return Some(Intent { accepts: Some(id.into()), writes: None }),
            ("web3", _) => return None,
            ("web2" | "new2", true) => signed.then_some("accepted")?,
            _ if !fit => return None,
            ("web1" | "web2" | "new2", false) => "denied",
            _ if id.ends_with('x') => "rejected",
            _ if signed => "accepted",
            _ => "pending",
        };
        let file = format!("keys/{:02x}/{folder}/{id}", Sha256::digest(id)[0]);
        Some(Intent { accepts: None, writes: Some(file) })
    }
}

impl Observer {
    fn hooks(self: &Arc<Self>) -> TestHooks {
        let (on_disk, at_work) = (Arc::clone(self), Arc::clone(self));
        TestHooks {
            disk: Some(Arc::new(move |step| match step {
                Step::Rename(_, to) if on_disk.frozen.load(Ordering::SeqCst) => {
                    on_disk.intent.lock().unwrap().writes = Some(to.into());
                    Err(std::io::Error::other("the store is frozen"))
                }
                _ => Ok(()),
            })),
            work: Some(Arc::new(move |id| {
                at_work.intent.lock().unwrap().accepts = id.map(|id| id.as_str().into());
                at_work.decided.store(true, Ordering::SeqCst);
                // Unlike a panic, this prints nothing and does not stop a fuzzer.
                std::panic::resume_unwind(Box::new(()));
            })),
            ..TestHooks::default()
        }
    }
}
