//! A JSON Web Token whose audience is the minion's key.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::glob::Glob;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Vouched;
use super::claims::{self, Claims};
use super::key_set::{IssuerKey, KeySet};
use super::refusal::{Flaw, JoinRefusal, quote};
use super::settings::JwtTerms;

const ALGORITHMS: [&str; 9] =
    ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"];
/// How far an issuer's clock may be ahead, in seconds. An expired proof gets no such grace.
const CLOCK_LEAD: i64 = 60;
/// How many keys a proof is tried against, if it names none or the issuer repeats a name.
const MOST_TRIES: usize = 8;

/// What a proof says of itself. It only chooses the key to check it with.
pub(super) struct Proof<'a> {
    text: &'a [u8],
    header: Header,
    algorithm: Algorithm,
    pub issuer: String,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<IgnoredAny>,
}

pub(super) struct Issuer {
    pub terms: JwtTerms,
    pub keys: KeySet,
    require: Vec<(String, Vec<Glob>)>,
}

impl<'a> Proof<'a> {
    pub(super) fn parse(text: &'a [u8]) -> Result<Self, JoinRefusal> {
        #[derive(Deserialize)]
        struct Issued {
            iss: String,
        }
        fn read<T: DeserializeOwned>(part: &[u8]) -> Result<T, JoinRefusal> {
            let json = BASE64_URL_SAFE_NO_PAD.decode(part).or(Err(JoinRefusal::Malformed))?;
            serde_json::from_slice(&json).or(Err(JoinRefusal::Malformed))
        }
        let [header, claims, _] = Vec::from_iter(text.splitn(4, |&byte| byte == b'.'))[..] else {
            return Err(JoinRefusal::Malformed);
        };
        let (header, Issued { iss }): (Header, _) = (read(header)?, read(claims)?);
        let algorithm = header.alg.parse().ok().filter(|_| ALGORITHMS.contains(&&*header.alg));
        let algorithm = algorithm.ok_or_else(|| JoinRefusal::Algorithm(quote(&header.alg)))?;
        // It names extensions that must be understood, and none is.
        header.crit.map_or(Ok(()), |_| Err(JoinRefusal::Malformed))?;
        Ok(Self { text, header, algorithm, issuer: iss })
    }
}

impl Issuer {
    pub(super) fn new(terms: &JwtTerms, owner: u32) -> Self {
        let globs = |globs: &Vec<String>| globs.iter().map(|it| Glob::new(it)).collect();
        let require = terms.require.iter().map(|(claim, it)| (claim.clone(), globs(it))).collect();
        Self { terms: terms.clone(), keys: KeySet::new(terms, owner), require }
    }

    pub(super) fn check(
        &self,
        proof: &Proof<'_>,
        id: &MinionId,
        audience: &str,
    ) -> Result<Vouched, Flaw> {
        let claims = self.verified(proof, audience)?;
        #[allow(
            clippy::cast_possible_truncation,
            reason = "the cast saturates, and drops only a fraction"
        )]
        let time = |name: &str| {
            let seconds =
                |value: &serde_json::Value| value.as_f64().ok_or(Flaw::NoClaim(name.into()));
            claims.get(name).map(|value| seconds(value).map(|it| it as i64)).transpose()
        };
        let (issued, start) = (time("iat")?, time("nbf")?);
        if issued.max(start) > Some(crate::os::clock::now() / 1_000_000 + CLOCK_LEAD) {
            return Err(Flaw::Early);
        }
        for (path, globs) in &self.require {
            let value = claims::find(&claims, path)?;
            let each = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let mut texts = each.iter().filter_map(claims::text);
            if !texts.any(|text| globs.iter().any(|glob| glob.matches(&text))) {
                return Err(Flaw::Mismatch(path.clone(), quote(&value.to_string())));
            }
        }
        let own_id = self.terms.id.fill(&claims)?;
        if own_id != id.as_str() {
            return Err(Flaw::OtherId(quote(&own_id)));
        }
        let instance = self.terms.instance.as_ref().map_or(Ok(own_id), |it| it.fill(&claims))?;
        Ok(Vouched { issuer: self.terms.issuer.clone(), instance, issued })
    }

    pub(super) fn instance_template(&self) -> &str {
        &self.terms.instance.as_ref().unwrap_or(&self.terms.id).0
    }

    fn verified(&self, proof: &Proof<'_>, audience: &str) -> Result<Claims, Flaw> {
        let (keys, header) = (self.keys.get().map_err(Flaw::NoKeys)?, &proof.header);
        let mut validation = Validation::new(proof.algorithm);
        validation.set_issuer(&[&self.terms.issuer]);
        validation.set_audience(&[audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.leeway = 0;
        let is_named = |key: &&IssuerKey| {
            header.kid.as_ref().zip(key.name.as_ref()).is_none_or(|(kid, name)| kid == name)
        };
        let mut flaw = Flaw::UnknownKey;
        for IssuerKey { key, algorithm, .. } in keys.iter().filter(is_named).take(MOST_TRIES) {
            flaw = Flaw::Signature;
            if key.family() != proof.algorithm.family()
                || algorithm.as_ref().is_some_and(|only| *only != header.alg)
            {
                continue;
            }
            return match jsonwebtoken::decode(proof.text, key, &validation)
                .map_err(|it| it.into_kind())
            {
                Ok(token) => Ok(token.claims),
                Err(ErrorKind::ExpiredSignature) => Err(Flaw::Expired),
                Err(ErrorKind::InvalidAudience) => Err(Flaw::Audience),
                Err(
                    ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name),
                ) => Err(Flaw::NoClaim(name)),
                Err(_) => continue,
            };
        }
        if flaw == Flaw::UnknownKey || header.kid.is_none() {
            self.keys.note_unknown_key();
        }
        Err(flaw)
    }
}
