//! Turns verdicts into the bytes of replies. All of a sign-in's RSA work happens here.
//!
//! Several replies are built together, in rounds, so that their operations can share vectors. A
//! round has one private operation for each: it opens a token, or signs a reply.

use std::sync::Arc;

use rand::CryptoRng;
use zeroize::Zeroizing;

use crate::crypto::{
    Hash, KeyString, MasterKey, PRIVATE_KEY_BITS, Plaintext, PrivateJob, PublicKey, PublishKey,
    RsaError, Signing,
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

/// A sign-in whose reply is being built.
pub struct Order<'a> {
    pub challenge: &'a Challenge,
    /// The keys that it gets, or what it is told instead.
    pub content: Result<&'a Grant, Ret>,
    /// From the round before, if there was one.
    pub token: Option<&'a OpenedToken>,
    /// Open the token even if no keys are given, to learn which master key the minion pins.
    pub opens_token: bool,
}

/// A request's token in clear, if it did decrypt.
pub struct OpenedToken(Option<Zeroizing<Vec<u8>>>);

impl OpenedToken {
    pub fn did_decrypt(&self) -> bool {
        self.0.is_some()
    }
}

/// Where a round has brought an order.
pub enum Progress {
    /// It needs one more round.
    Opened(OpenedToken),
    Built(Built),
}

/// A reply, or its load before that is signed.
#[derive(Debug)]
pub struct Built {
    pub bytes: Vec<u8>,
    /// The request had a token that could not be returned, so the minion will not go on.
    pub bad_token: bool,
}

impl Challenge {
    /// Copies what the reply needs. An unknown algorithm gives the `ret` to send unsigned.
    pub fn new(request: &SignIn<'_>, dialect: Dialect) -> Result<Self, Ret> {
        // A longer token cannot decrypt, so its bytes need not wait in the queue.
        let size = PRIVATE_KEY_BITS.end() / 8;
        let keep = |token: &[u8]| if token.len() <= size { token.into() } else { Box::default() };
        Ok(Self {
            nonce: request.nonce.map(Box::from),
            token: request.token.map(keep),
            encryption: Hash::named(request.enc_algo, Hash::encryption_name)
                .ok_or(Ret::BadEncAlgo)?,
            signing: Signing::named(request.sig_algo).ok_or(Ret::BadSigAlgo)?,
            dialect,
        })
    }

    /// Whether there is a token, and it has the size of one for `master`.
    pub fn token_fits(&self, master: &MasterKey) -> bool {
        self.token.as_ref().is_some_and(|token| token.len() == master.key.public().modulus().len())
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
            sig: &grant.publish_key.signature(&master.key)?,
        };
        let dialect = if self.nonce.is_some() { Dialect::Raw } else { self.dialect };
        let bytes = acceptance.load(dialect, self.nonce.as_deref());
        Ok(Built { bytes, bad_token: self.token.is_some() && token.is_none() })
    }
}

type Sealed = Vec<Result<Vec<u8>, RsaError>>;

impl Order<'_> {
    /// The token that must be opened before a load can be made.
    fn closed_token(&self) -> Option<&[u8]> {
        let is_needed = self.content.is_ok() || self.opens_token;
        self.challenge.token.as_deref().filter(|_| is_needed && self.token.is_none())
    }

    fn letter(&self) -> Option<Plaintext<'_>> {
        let grant = self.content.ok().filter(|_| self.closed_token().is_none())?;
        let mut messages = vec![grant.publish_key.secret.expose(), grant.session_key.expose()];
        messages.extend(self.token.and_then(|token| Some(&token.0.as_ref()?[..])));
        Some(Plaintext { to: &grant.minion_key, hash: self.challenge.encryption, messages })
    }
}

/// Takes each order through one round. What is wrong with one changes nothing for the others.
pub fn advance(
    master: &MasterKey,
    orders: &[Order<'_>],
    rng: &mut impl CryptoRng,
) -> Vec<Result<Progress, RsaError>> {
    let encrypt = |letters: &[_]| Plaintext::encrypt_all(letters, master.key.backend(), rng);
    let sealed = for_some(orders, Order::letter, encrypt);
    let load = |(order, sealed): (&Order<'_>, Option<Sealed>)| match order.content {
        Ok(grant) => sealed.map(|sealed| order.challenge.accept(master, grant, sealed)),
        Err(ret) => order.closed_token().is_none().then(|| Ok(order.challenge.decline(ret))),
    };
    let loads: Vec<_> = orders.iter().zip(sealed).map(load).collect();
    let outputs = for_some(
        orders.iter().zip(&loads),
        |(order, load)| {
            let Challenge { nonce, encryption, signing, .. } = order.challenge;
            Some(match load {
                None => PrivateJob::Decrypt(*encryption, order.closed_token()?),
                Some(load) => {
                    PrivateJob::Sign(*signing, &nonce.as_ref().and(load.as_ref().ok())?.bytes)
                }
            })
        },
        |jobs| master.key.do_all(jobs),
    );
    let progress = orders.iter().zip(loads).zip(outputs).map(|((order, load), output)| {
        let output = output.transpose()?.flatten();
        let Some(mut built) = load.transpose()? else {
            return Ok(Progress::Opened(OpenedToken(output)));
        };
        if let Some(signature) = output {
            built.bytes = reply::signed(order.challenge.dialect, &built.bytes, &signature);
        }
        Ok(Progress::Built(built))
    });
    progress.collect()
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
