//! Turns a verdict into the bytes of a reply. All of a sign-in's RSA work happens here.

use rand::CryptoRng;

use crate::crypto::{Hash, KeyString, MasterKey, PublicKey, PublishKey, RsaError};
use crate::wire::pack::Dialect;
use crate::wire::reply::{self, Acceptance, Ret};
use crate::wire::request::SignIn;

/// The parts of a request that shape its reply.
#[derive(Debug)]
pub struct Challenge {
    nonce: Option<Box<[u8]>>,
    token: Option<Box<[u8]>>,
    encryption: Hash,
    signing: Hash,
    dialect: Dialect,
}

/// What an accepted minion is given.
#[derive(Debug)]
pub struct Grant<'a> {
    /// The key that the secrets are encrypted to.
    pub minion_key: &'a PublicKey,
    /// The fleet-wide key.
    pub publish_key: &'a PublishKey,
    /// The minion's own key.
    pub session_key: &'a KeyString,
    /// Where the master publishes jobs.
    pub publish_port: u16,
}

/// An accepting reply.
#[derive(Debug)]
pub struct Accepted {
    /// The reply.
    pub bytes: Vec<u8>,
    /// The request had a token that could not be returned, so the minion will not go on.
    pub bad_token: bool,
}

impl Challenge {
    /// Copies what the reply needs. An unknown algorithm gives the `ret` to send unsigned.
    pub fn new(request: &SignIn<'_>, dialect: Dialect, master: &MasterKey) -> Result<Self, Ret> {
        // A token of another length cannot decrypt, so its bytes need not wait in the queue.
        let size = master.key.public().modulus().len();
        let keep = |token: &[u8]| if token.len() == size { token.into() } else { Box::default() };
        Ok(Self {
            nonce: request.nonce.map(Box::from),
            token: request.token.map(keep),
            encryption: Hash::named(request.enc_algo, Hash::encryption_name)
                .ok_or(Ret::BadEncAlgo)?,
            signing: Hash::named(request.sig_algo, Hash::signature_name).ok_or(Ret::BadSigAlgo)?,
            dialect,
        })
    }

    /// A reply that carries no keys.
    pub fn decline(&self, master: &MasterKey, ret: Ret) -> Result<Vec<u8>, RsaError> {
        match self.nonce.as_deref() {
            Some(nonce) => self.sign(master, &ret.load(Some(nonce))),
            None => Ok(ret.plain()),
        }
    }

    /// The reply that lets a minion in.
    pub fn accept(
        &self,
        master: &MasterKey,
        grant: &Grant<'_>,
        rng: &mut impl CryptoRng,
    ) -> Result<Accepted, RsaError> {
        let minion = grant.minion_key.ready(master.key.backend())?;
        let mut encrypt = |secret: &[u8]| minion.encrypt(self.encryption, secret, rng);
        let aes = encrypt(grant.publish_key.secret.expose())?;
        let session = encrypt(grant.session_key.expose())?;
        let token =
            self.token.as_ref().and_then(|token| master.key.decrypt(self.encryption, token));
        let token = token.and_then(|token| encrypt(&token).ok());
        let acceptance = Acceptance {
            pub_key: &master.pub_key,
            pub_sig: master.pub_sig.as_ref().map(|pub_sig| pub_sig.text(self.signing)),
            publish_port: grant.publish_port,
            token: token.as_deref(),
            aes: &aes,
            session: &session,
            sig: &grant.publish_key.signature,
        };
        let bytes = match self.nonce.as_deref() {
            Some(nonce) => self.sign(master, &acceptance.load(Dialect::Raw, Some(nonce)))?,
            None => acceptance.load(self.dialect, None),
        };
        Ok(Accepted { bytes, bad_token: self.token.is_some() && token.is_none() })
    }

    fn sign(&self, master: &MasterKey, load: &[u8]) -> Result<Vec<u8>, RsaError> {
        Ok(reply::signed(self.dialect, load, &master.key.sign(self.signing, load)?))
    }
}
