//! The Ed25519 key that signs a state folder's backups. It is in none of them.

use std::io;

use anyhow::{Context, bail, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use saltgate_core::secrets::master_files::NOT_PRIVATE;
use saltgate_core::state::Disk;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::text;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::ops::state_files::SIGNING_KEY;

const FORMAT: &str = "saltgate backup key 1";
/// Stands in front of the seal in what is signed.
const PURPOSE: &[u8] = b"saltgate backup 2\n";

type Seed = Zeroizing<[u8; 32]>;

pub(super) struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// The folder's key, if it has one.
    pub(super) fn load(state: &Disk) -> anyhow::Result<Option<Self>> {
        let Some(file) = state.read(SIGNING_KEY, 4096)? else { return Ok(None) };
        let trust = file.check_trust(NOT_PRIVATE, state.owner());
        let text = Zeroizing::new(text::decode(&Zeroizing::new(file.bytes)).into_owned());
        trust.map_err(|cause| state.error(SIGNING_KEY, cause))?;
        let lines = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
        let mut seed = Seed::default();
        match Vec::from_iter(lines)[..] {
            [FORMAT, digits] if hex::decode_to_slice(digits, &mut *seed).is_ok() => {
                Self::from_seed(&seed).map(Some)
            }
            _ => bail!(
                "{} is damaged, or from a newer saltgate; delete it to get a new key",
                state.path().join(SIGNING_KEY).display()
            ),
        }
    }

    /// The folder's key, which is made at first use.
    pub(super) fn of_folder(state: &Disk) -> anyhow::Result<Self> {
        if state.stat(SIGNING_KEY)?.is_none() {
            let digits = Zeroizing::new(hex::encode(new_seed()?.as_slice()));
            let text = Zeroizing::new([FORMAT, "\n", &digits, "\n"].concat());
            match state.add_file(SIGNING_KEY, text.as_bytes()) {
                // Another backup has just made one.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => result?,
            }
        }
        Self::load(state)?.with_context(|| format!("{SIGNING_KEY} was removed meanwhile"))
    }

    /// A key that is kept nowhere.
    pub(super) fn for_one_backup() -> anyhow::Result<Self> {
        Self::from_seed(&new_seed()?)
    }

    fn from_seed(seed: &Seed) -> anyhow::Result<Self> {
        Ok(Self(Ed25519KeyPair::from_seed_unchecked(seed.as_slice())?))
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        fingerprint(self.0.public_key().as_ref())
    }

    /// The public key and the signature of `seal`, each in hex on a line.
    pub(super) fn sign(&self, seal: &[u8]) -> String {
        let signature = self.0.sign(&[PURPOSE, seal].concat());
        format!("{}\n{}\n", hex::encode(self.0.public_key()), hex::encode(signature))
    }
}

/// Checks what [`SigningKey::sign`] gave, which must be from the key of `signer`.
pub(super) fn verify(signed: &[u8], seal: &[u8], signer: Fingerprint) -> anyhow::Result<()> {
    let mut lines =
        signed.split(|&byte| byte == b'\n').map(|it| hex::decode(it).unwrap_or_default());
    let (key, signature) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());
    let checked =
        UnparsedPublicKey::new(&ED25519, &key).verify(&[PURPOSE, seal].concat(), &signature);
    ensure!(
        checked.is_ok() && fingerprint(&key) == signer,
        "its signature is wrong, so it was changed after it was taken"
    );
    Ok(())
}

/// Fails unless a backup's `signer` is the key that the operator has `named`, or else the folder's
/// own. Says whether it is the folder's own.
pub(super) fn check_signer(
    state: &Disk,
    signer: Option<Fingerprint>,
    named: Option<Fingerprint>,
) -> anyhow::Result<bool> {
    const REMEDY: &str = "give --signed-by with the fingerprint that `saltgate backup` printed";
    let own = SigningKey::load(state).map(|key| key.map(|key| key.fingerprint()));
    let is_own = signer.is_some() && own.as_ref().is_ok_and(|own| *own == signer);
    match (signer, named, own) {
        (None, Some(_), _) => bail!(
            "it is unsigned, though --signed-by names a key; someone may have taken its signature off"
        ),
        (Some(_), Some(_), _) if signer != named => {
            bail!("it is not signed by the key that --signed-by names; someone may have changed it")
        }
        (Some(_), None, Err(error)) => bail!("{error:#}; or {REMEDY}"),
        (Some(_), None, Ok(None)) => {
            bail!("this state folder has no key to check its signature with; {REMEDY}")
        }
        (Some(_), None, _) if !is_own => bail!(
            "it is not signed by this state folder's key; someone may have changed it. If it was \
             taken on another host, {REMEDY}"
        ),
        _ => Ok(is_own),
    }
}

fn fingerprint(public_key: &[u8]) -> Fingerprint {
    <[u8; 32]>::from(Sha256::digest(public_key)).into()
}

fn new_seed() -> anyhow::Result<Seed> {
    let mut seed = Seed::default();
    aws_lc_rs::rand::fill(seed.as_mut_slice()).ok().context("there are no random numbers")?;
    Ok(seed)
}
