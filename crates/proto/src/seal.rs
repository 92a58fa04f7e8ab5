//! Makes the messages that a master sends after a sign-in: replies, pillar and publications.

use crate::crypto::{Hash, KeyString, PrivateKey, PublicKey, RsaError, Signing};
use crate::wire::pack::{Dialect, Packer};
use crate::wire::sealed::Nonce;

/// A publication names its scheme, so every minion can check the stronger one.
const PUBLICATION_HASH: Hash = Hash::Sha224;

/// The parts of a request that shape its reply.
#[derive(Clone, Copy, Debug)]
pub struct ReplyTerms {
    pub nonce: Nonce,
    pub encryption: Hash,
    pub signing: Signing,
    pub dialect: Dialect,
}

impl ReplyTerms {
    /// An ordinary reply.
    pub fn reply(&self, session: &KeyString, answer: &[u8]) -> Option<Vec<u8>> {
        let sealed = session.seal(&[&self.nonce, answer].concat())?;
        Some(Packer::new(self.dialect).binary(&sealed).finish())
    }

    /// Pillar, signed, under a key `once` that only the holder of `minion` can learn.
    pub fn pillar(
        &self,
        master: &PrivateKey,
        minion: &PublicKey,
        once: &KeyString,
        pillar: &[u8],
    ) -> Result<Vec<u8>, RsaError> {
        let minion = minion.ready(master.backend())?;
        let key = minion.encrypt(self.encryption, once.expose(), &mut rand::rng())?;
        // The random key comes first, so nobody can choose how the signed text starts.
        let mut data = Packer::new(Dialect::Raw);
        data.map(3).text("key").binary(&key).text("pillar").raw(pillar);
        let data = data.text("nonce").text(self.nonce).finish();
        let signature = master.sign(self.signing, &data)?;
        let mut signed = Packer::new(Dialect::Raw);
        signed.map(2).text("data").binary(&data).text("sig").binary(&signature);
        let sealed = once.seal(&signed.finish()).ok_or(RsaError)?;
        let mut reply = Packer::new(self.dialect);
        Ok(reply.map(2).text("key").binary(&key).text("pillar").binary(&sealed).finish())
    }
}

/// A job, encrypted for the fleet and signed.
pub fn publication(master: &PrivateKey, key: &KeyString, job: &[u8]) -> Result<Vec<u8>, RsaError> {
    let sealed = key.seal(job).ok_or(RsaError)?;
    let mut payload = Packer::new(Dialect::Raw);
    payload.map(4).text("enc").text("aes").text("load").binary(&sealed);
    payload.text("sig_algo").text(PUBLICATION_HASH.signature_name());
    Ok(payload.text("sig").binary(&master.sign(PUBLICATION_HASH, &sealed)?).finish())
}
