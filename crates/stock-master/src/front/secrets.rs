//! The secrets of a node in front of a stock master, which are the master's own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use saltgate_core::os::files;
use saltgate_core::relay::Relay;
use saltgate_core::secrets::master_files::{MASTER, MAX_FILE_BYTES, SIGNATURE_FILE};
use saltgate_core::secrets::{KeyResult, PublishTerms, RotationCause, SecretError, Secrets};
use saltgate_core::store::NodeStore;
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{
    Backend, KeyString, MasterKey, PrivateKey, PubSig, PublicKey, PublishKey, pub_key_text,
};
use saltgate_proto::id::MinionId;
use zeroize::Zeroizing;

use crate::engine::{Engine, Hello};
use crate::session_holders::SessionHolders;
use crate::sessions::SessionFiles;
use crate::settings::{MasterSettings, Passphrase};

pub(super) struct MasterSecrets {
    pub engine: Arc<Engine>,
    pub keys: Arc<dyn NodeStore>,
    pub sessions: Arc<SessionFiles>,
    pub holders: Option<SessionHolders>,
    pub relay: Arc<Relay>,
    pub telemetry: Arc<Telemetry>,
    /// Saves signing the same key again. The key itself always comes from the engine.
    pub signed: Mutex<Option<Arc<PublishKey>>>,
}

impl Secrets for MasterSecrets {
    fn publish_key(&self, terms: PublishTerms<'_>, asked: Instant) -> KeyResult {
        let mut signed = self.signed.lock();
        let secret = self.engine.publish_key(asked);
        let secret = secret.map_err(|error| {
            SecretError::Unavailable(format!("no publish key from the engine: {error}"))
        })?;
        match &*signed {
            Some(signed) if signed.secret.expose() == secret.expose() => {
                return Ok(Arc::clone(signed));
            }
            Some(_) => self.telemetry.rotated(RotationCause::Master.name()),
            None => {}
        }
        Ok(Arc::clone(signed.insert(PublishKey::sign(secret, terms.master)?.into())))
    }

    fn session_key(
        &self,
        id: &MinionId,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<KeyString, SecretError> {
        let current = || {
            self.sessions
                .current(id, self.keys.store(), lifetime, |it| self.relay.while_idle(id, it))
        };
        match &self.holders {
            Some(holders) => holders.hand_to(id, key, current),
            None => current(),
        }
    }
}

/// What the master that said `hello` presents to minions. No file is ever made or changed here.
pub(super) fn load_master_key(
    settings: &MasterSettings,
    hello: &Hello,
    backend: Backend,
) -> anyhow::Result<MasterKey> {
    let read = |name: &str| {
        let path = settings.pki_dir.join(name);
        let file = files::read(&path, MAX_FILE_BYTES).with_context(|| path.display().to_string());
        file.map(|file| Zeroizing::new(file.bytes))
    };
    let private = |name: &str, passphrase: &Option<Passphrase>| {
        let passphrase = passphrase.as_ref().map(|passphrase| passphrase.0.as_bytes());
        PrivateKey::from_pem(&read(name)?, passphrase, backend).with_context(|| name.to_owned())
    };
    // From 3008 the files are named for the master, and the old names are only links.
    let stem = hello.id.strip_suffix("_master").unwrap_or(&hello.id);
    let own = match hello.is_3008() {
        true => ["pem", "pub"].map(|end| format!("{stem}.{end}")),
        false => [MASTER.private, MASTER.public].map(String::from),
    };
    // All members of a cluster present one key. Its path is absolute, and so replaces `pki_dir`.
    let ([pem, public], passphrase) = match &settings.cluster {
        Some(cluster) => {
            let path = |name| cluster.pki_dir.join(name).to_string_lossy().into_owned();
            (["cluster.pem", "cluster.pub"].map(path), &cluster.key_pass)
        }
        None => (own, &settings.key_pass),
    };
    let (key, public_file) = (private(&pem, passphrase)?, read(&public)?);
    let key = key.fit_for_master().with_context(|| pem.clone())?;
    ensure!(
        PublicKey::from_pem(&public_file).as_ref() == Ok(key.public()),
        "{public} is not the public half of {pem}"
    );
    let pub_key = pub_key_text(&public_file).context("the public key is not PEM")?;

    let signer = &settings.master_sign_key_name;
    let pub_sig = match (settings.master_sign_pubkey, settings.master_use_pubkey_signature) {
        (false, _) => None,
        (true, false) => {
            let signer = private(&format!("{signer}.pem"), &settings.signing_key_pass)?;
            Some(PubSig::sign(&signer, &pub_key)?)
        }
        (true, true) => {
            let name = match &settings.master_pubkey_signature {
                Some(name) => name.clone(),
                None if hello.is_3008() => {
                    let name = format!("{}_pubkey_signature", hello.id);
                    settings.minion_key_dir().join(name).to_string_lossy().into_owned()
                }
                None => SIGNATURE_FILE.into(),
            };
            let signer = PublicKey::from_pem(&read(&format!("{signer}.pub"))?)?.ready(backend)?;
            let checked = PubSig::precomputed(&read(&name)?, &signer, &pub_key);
            let mismatch = || format!("{name} does not match the public key as it is sent");
            Some(checked.with_context(mismatch)?)
        }
    };
    Ok(MasterKey { key, pub_key, pub_sig })
}
