//! Encryption to several keys at once.

use rand::CryptoRng;

use super::{Backend, Hash, PublicKey, RsaError, oaep};

/// Messages for one key.
pub struct Plaintext<'a> {
    /// Who can read them.
    pub to: &'a PublicKey,
    /// OAEP's hash.
    pub hash: Hash,
    /// Each is encrypted on its own.
    pub messages: Vec<&'a [u8]>,
}

impl Plaintext<'_> {
    /// Each letter's ciphertexts. They end before the first message that is too long for the key.
    pub fn encrypt_all(
        letters: &[Self],
        backend: Backend,
        rng: &mut impl CryptoRng,
    ) -> Vec<Vec<Result<Vec<u8>, RsaError>>> {
        let pad = |letter: &Self| {
            let pad =
                |text: &&[u8]| oaep::encode(letter.hash, text, letter.to.modulus().len(), rng);
            letter.messages.iter().map(pad).map_while(Result::ok).collect()
        };
        let blocks: Vec<Vec<_>> = letters.iter().map(pad).collect();
        let work = letters.iter().zip(&blocks).map(|(letter, blocks)| (letter.to, &blocks[..]));
        backend.public_all(&work.collect::<Vec<_>>())
    }
}
