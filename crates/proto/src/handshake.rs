//! Turns verdicts into the bytes of replies. All of a sign-in's RSA work happens here.
//!
//! Several replies are built together, step by step, so that their operations can share vectors.

use std::sync::Arc;

use rand::CryptoRng;

use crate::crypto::{
    Hash, KeyString, MasterKey, Plaintext, PublicKey, PublishKey, RsaError, Signing,
};
use crate::wire::pack::Dialect;
use crate::wire::reply::{self, Acceptance, Ret};
use crate::wire::request::SignIn;

/// The values of `enc_algo` and `sig_algo` that a stock master takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Algorithms {
    /// For `enc_algo`.
    pub encryption: Vec<String>,
    /// For `sig_algo`.
    pub signing: Vec<String>,
    /// Whether the master refuses any other at once. On an older one, it can stop a worker.
    pub are_checked: bool,
}

impl Algorithms {
    /// What the master answers if `request` names another algorithm, and why.
    pub fn refusal(&self, request: &SignIn<'_>) -> Option<(Ret, String)> {
        let refuse = |ret, setting: &str, named: &[u8], taken: &[String]| {
            taken.iter().all(|name| name.as_bytes() != named).then(|| {
                let taken = taken.join(" or ");
                (ret, format!("the master takes only {taken} as the minion's {setting}"))
            })
        };
        let signing = request.sig_algo.unwrap_or(Hash::default().signature_name().as_bytes());
        let encryption = request.enc_algo.unwrap_or(Hash::default().encryption_name().as_bytes());
        refuse(Ret::BadSigAlgo, "signing_algorithm", signing, &self.signing).or_else(|| {
            refuse(Ret::BadEncAlgo, "encryption_algorithm", encryption, &self.encryption)
        })
    }

    /// Whether minions have keys that are not RSA. Salt ties the kind of key to the signatures.
    pub fn take_other_keys(&self) -> bool {
        self.signing.iter().any(|name| Signing::named(Some(name.as_bytes())).is_none())
    }
}

/// The parts of a request that shape its reply.
#[derive(Debug)]
pub struct Challenge {
    nonce: Option<Box<[u8]>>,
    token: Option<Box<[u8]>>,
    encryption: Hash,
    signing: Signing,
    dialect: Dialect,
}

/// What an accepted minion is given.
#[derive(Debug)]
pub struct Grant {
    /// The key that the secrets are encrypted to.
    pub minion_key: PublicKey,
    /// The fleet-wide key.
    pub publish_key: Arc<PublishKey>,
    /// The minion's own key.
    pub session_key: KeyString,
    pub publish_port: u16,
}

/// A request, and the keys that it gets or what it is told instead.
pub type Order<'a> = (&'a Challenge, Result<&'a Grant, Ret>);

/// A reply, or its load before that is signed.
#[derive(Debug)]
pub struct Built {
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
            signing: Signing::named(request.sig_algo).ok_or(Ret::BadSigAlgo)?,
            dialect,
        })
    }

    /// A load that carries no keys.
    fn decline(&self, ret: Ret) -> Built {
        let bytes =
            self.nonce.as_deref().map_or_else(|| ret.plain(), |nonce| ret.load(Some(nonce)));
        Built { bytes, bad_token: false }
    }

    /// The load that lets a minion in, from its encrypted secrets and token.
    fn accept(&self, master: &MasterKey, grant: &Grant, sealed: Sealed) -> Result<Built, RsaError> {
        let mut sealed = sealed.into_iter();
        let mut next = || sealed.next().unwrap_or(Err(RsaError));
        let (aes, session, token) = (next()?, next()?, next().ok());
        let acceptance = Acceptance {
            pub_key: &master.pub_key,
            pub_sig: master.pub_sig.as_ref().map(|pub_sig| pub_sig.text(self.signing)),
            publish_port: grant.publish_port,
            token: token.as_deref(),
            aes: &aes,
            session: &session,
            sig: &grant.publish_key.signature,
        };
        let dialect = if self.nonce.is_some() { Dialect::Raw } else { self.dialect };
        let bytes = acceptance.load(dialect, self.nonce.as_deref());
        Ok(Built { bytes, bad_token: self.token.is_some() && token.is_none() })
    }
}

type Sealed = Vec<Result<Vec<u8>, RsaError>>;

/// One reply for each order. What is wrong with one changes nothing for the others.
pub fn replies(
    master: &MasterKey,
    orders: &[Order<'_>],
    rng: &mut impl CryptoRng,
) -> Vec<Result<Built, RsaError>> {
    let tokens = for_some(
        orders,
        |(challenge, grant)| {
            Some((challenge.encryption, grant.ok().and(challenge.token.as_deref())?))
        },
        |tokens| master.key.decrypt_all(tokens),
    );
    let sealed = for_some(
        orders.iter().zip(&tokens),
        |((challenge, grant), token)| {
            let grant = grant.ok()?;
            let mut messages = vec![grant.publish_key.secret.expose(), grant.session_key.expose()];
            // After a fault there is no letter, and so no reply.
            let token = token.as_ref().map(Result::as_ref).transpose().ok()?;
            messages.extend(token.and_then(Option::as_ref).map(|token| &token[..]));
            Some(Plaintext { to: &grant.minion_key, hash: challenge.encryption, messages })
        },
        |letters| Plaintext::encrypt_all(letters, master.key.backend(), rng),
    );
    let load = |(&(challenge, grant), sealed): (&Order<'_>, Option<Sealed>)| match grant {
        Ok(grant) => challenge.accept(master, grant, sealed.ok_or(RsaError)?),
        Err(ret) => Ok(challenge.decline(ret)),
    };
    let loads: Vec<_> = orders.iter().zip(sealed).map(load).collect();
    let signatures = for_some(
        orders.iter().zip(&loads),
        |((challenge, _), load)| {
            challenge.nonce.as_ref().and(Some((challenge.signing, &load.as_ref().ok()?.bytes[..])))
        },
        |loads| master.key.sign_all(loads),
    );
    let signed = orders.iter().zip(loads).zip(signatures).map(|((order, load), signature)| {
        let mut built = load?;
        if let Some(signature) = signature {
            built.bytes = reply::signed(order.0.dialect, &built.bytes, &signature?);
        }
        Ok(built)
    });
    signed.collect()
}

/// Does `work` once, on the inputs of those items that have one, and gives each item its output.
fn for_some<Item, Input, Output>(
    items: impl IntoIterator<Item = Item>,
    input: impl Fn(Item) -> Option<Input>,
    work: impl FnOnce(&[Input]) -> Vec<Output>,
) -> Vec<Option<Output>> {
    let inputs: Vec<_> = items.into_iter().map(input).collect();
    let present: Vec<_> = inputs.iter().map(Option::is_some).collect();
    let mut outputs = work(&inputs.into_iter().flatten().collect::<Vec<_>>()).into_iter();
    present.into_iter().map(|present| present.then(|| outputs.next()).flatten()).collect()
}
