//! Admits a machine on the signed word of its platform, or of a certificate authority.
//!
//! A proof travels in clear, so it names the minion's key: a copy is of no use to anyone else.

mod claims;
mod fetch;
mod jwt;
mod key_set;
mod refusal;
mod settings;
mod watched_file;
mod x509;

use std::sync::Arc;

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::value::Map;

pub use refusal::JoinRefusal;
pub use settings::{Join, JoinKind, MAX_JOINS};

use crate::instances::{InstanceStore, Joined, Name, Question, holder_of, name_of};
use crate::state::StoreError;
use crate::tls::ClientChain;
use crate::tokens::{PROOF_GRAIN, TokenOffer, marks};

/// A token of AWS with many tags, or a chain of three certificates, takes under half of this.
pub const MAX_PROOF_BYTES: usize = 16 * 1024;

/// A proof that is not checked yet.
pub enum Evidence {
    Grain(Vec<u8>),
    TooLarge,
    /// The minion could not get one.
    Empty,
    Handshake(ClientChain),
}

/// What a sound proof says.
#[derive(Clone, Debug)]
pub struct Attested {
    pub join: String,
    pub instance: String,
    /// Who vouches. Instances of two issuers have nothing to do with each other.
    issuer: String,
    /// All that gives `instance` its meaning, and says whose machine it is.
    scope: Name,
    /// In seconds since 1970.
    issued: Option<i64>,
    may_replace: bool,
}

enum Checker {
    Jwt(jwt::Issuer),
    X509(x509::Authority),
}

/// All `[[join]]` tables, with the keys that their proofs are checked with.
#[derive(Default)]
pub struct Joins(Vec<(Join, Checker)>);

impl Joins {
    /// It reads no file. Those of the user `owner` are trusted, as are root's and our own.
    pub fn new(joins: &[Join], owner: u32) -> Arc<Self> {
        let checker = |join: &Join| match &join.kind {
            JoinKind::Jwt(terms) => Checker::Jwt(jwt::Issuer::new(terms, owner)),
            JoinKind::X509(terms) => Checker::X509(x509::Authority::new(terms, owner)),
        };
        Arc::new(Self(joins.iter().map(|join| (join.clone(), checker(join))).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Nodes compare this. It leaves out where each keeps its files.
    pub fn summary(&self) -> String {
        Vec::from_iter(self.0.iter().map(|(join, _)| join.summary())).join("\n")
    }

    /// Reads every file that a join names. It blocks.
    pub fn check_files(&self) -> anyhow::Result<()> {
        self.0.iter().try_for_each(|(join, checker)| {
            let checked = match checker {
                Checker::Jwt(issuer) => issuer.keys.check_files(),
                Checker::X509(authority) => authority.check_files(),
            };
            checked.map_err(|fault| anyhow::anyhow!("join {}: {fault}", join.name))
        })
    }

    /// Why no machine can join by some table now. It blocks.
    pub fn faults(&self) -> Vec<String> {
        let fault = |(join, checker): &(Join, Checker)| {
            let fault = match checker {
                Checker::Jwt(issuer) => issuer.keys.fault(),
                Checker::X509(authority) => authority.check_files().err(),
            };
            Some(format!("join {}: {}", join.name, fault?))
        };
        self.0.iter().filter_map(fault).collect()
    }

    /// Starts to fetch the key sets that are due. It never waits.
    pub fn keep_up(&self) {
        self.issuers().for_each(|issuer| issuer.keys.keep_up());
    }

    /// For a command: fetches them, and waits.
    pub fn fetch_now(&self) {
        self.issuers().for_each(|issuer| issuer.keys.fetch_now());
    }

    fn issuers(&self) -> impl Iterator<Item = &jwt::Issuer> {
        self.0.iter().filter_map(|(_, it)| if let Checker::Jwt(it) = it { Some(it) } else { None })
    }

    /// The proof that a sign-in brings, unless that is a join token's.
    pub fn evidence(
        &self,
        grains: Option<&Map<'_>>,
        chain: Option<&ClientChain>,
    ) -> Option<Evidence> {
        let takes_chain = |_: &_| self.0.iter().any(|(_, it)| matches!(it, Checker::X509(_)));
        let handshake = chain.filter(takes_chain).cloned().map(Evidence::Handshake);
        match grains.and_then(|it| it.bytes(PROOF_GRAIN)).map(<[u8]>::trim_ascii) {
            None => handshake,
            Some([]) => handshake.or(Some(Evidence::Empty)),
            Some(proof) if TokenOffer::signed(proof).is_some() => None,
            Some(proof) => Some(Evidence::of(proof)),
        }
    }

    /// The first join that a proof satisfies for this id and key. It blocks.
    pub fn attest(
        &self,
        evidence: &Evidence,
        id: &MinionId,
        key: &PublicKey,
    ) -> Result<Attested, JoinRefusal> {
        let audience = &key.audience().map_err(|_| JoinRefusal::Malformed)?;
        let proof = match evidence {
            Evidence::Empty => return Err(JoinRefusal::Empty),
            Evidence::TooLarge => return Err(JoinRefusal::TooLarge),
            Evidence::Handshake(chain) => Parsed::X509(x509::Proof::of_handshake(chain)),
            Evidence::Grain(text) if text.starts_with(x509::PREFIX) => {
                Parsed::X509(x509::Proof::parse(text).ok_or(JoinRefusal::Malformed)?)
            }
            Evidence::Grain(text) => Parsed::Jwt(jwt::Proof::parse(text)?.into()),
        };
        let mut nearest = match &proof {
            Parsed::Jwt(proof) => JoinRefusal::OtherIssuer(refusal::quote(&proof.issuer)),
            Parsed::X509(_) => JoinRefusal::NoAuthority,
        };
        for (join, checker) in &self.0 {
            let checked = match (checker, &proof) {
                (Checker::Jwt(issuer), Parsed::Jwt(proof))
                    if issuer.terms.issuer == proof.issuer =>
                {
                    issuer.check(proof, id, audience)
                }
                (Checker::X509(authority), Parsed::X509(proof)) => {
                    authority.check(proof, id, audience)
                }
                _ => continue,
            };
            match checked {
                Ok(Vouched { issuer, instance, issued }) => {
                    let (join, may_replace) = (join.name.clone(), join.replace);
                    let template =
                        if let Checker::Jwt(it) = checker { it.instance_template() } else { "" };
                    let scope = name_of(&[&issuer, &join, template]);
                    return Ok(Attested { join, instance, issuer, scope, issued, may_replace });
                }
                Err(flaw) if nearest.is_further_than(&flaw) => {
                    nearest = JoinRefusal::Of(join.name.clone(), flaw);
                }
                Err(_) => {}
            }
        }
        Err(nearest)
    }
}

enum Parsed<'a> {
    Jwt(Box<jwt::Proof<'a>>),
    X509(x509::Proof),
}

struct Vouched {
    issuer: String,
    instance: String,
    issued: Option<i64>,
}

impl Evidence {
    pub fn of(grain: &[u8]) -> Self {
        if grain.len() > MAX_PROOF_BYTES { Self::TooLarge } else { Self::Grain(grain.into()) }
    }
}

impl Attested {
    /// The record that admits this key, if earlier joins and revocations allow. `rival` is the id's
    /// accepted key. Nothing is changed.
    pub async fn admits(
        &self,
        instances: &dyn InstanceStore,
        (id, key, text): (&MinionId, &PublicKey, &[u8]),
        rival: Option<&PublicKey>,
    ) -> Result<Result<Joined, JoinRefusal>, StoreError> {
        use refusal::Flaw::*;
        let joined = Joined {
            scope: self.scope,
            instance: name_of(&[&self.issuer, &self.instance]),
            holder: holder_of(id, key),
            issued: self.issued.unwrap_or_else(|| crate::os::clock::now() / 1_000_000),
        };
        let rival = rival.map(|key| holder_of(id, key));
        let question = Question { instance: joined.instance, rival, marks: marks(key, text) };
        let found = instances.look_up(question).await?;
        let flaw = match found.rival.filter(|it| it.scope == joined.scope) {
            _ if found.is_revoked => KeyRevoked,
            _ if found.holder.is_some_and(|it| it != joined.holder) => {
                JoinedBefore(self.instance.clone())
            }
            _ if rival.is_none() => return Ok(Ok(joined)),
            _ if !self.may_replace => NotForReplacing,
            // Its instance is unknown, so it may be this very one, with a key of one of its users.
            None => RivalDidNotJoin,
            Some(rival) if self.issued <= Some(rival.issued) => NotLater,
            Some(_) => return Ok(Ok(joined)),
        };
        Ok(Err(JoinRefusal::Of(self.join.clone(), flaw)))
    }
}
