//! An issuer's public keys, from a file or from its web server. No sign-in waits for a fetch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use saltgate_proto::text;
use serde::Deserialize;
use serde_json::Value;

use super::fetch;
use super::settings::JwtTerms;
use super::watched_file::WatchedFile;
use crate::tls::certificates_in;

const REFRESH: Duration = Duration::from_secs(600);
/// After any fetch, however many proofs name unknown keys.
const REST: Duration = Duration::from_secs(10);
/// While the issuer is out of reach, its last keys are used for this long.
const LONGEST_USE: Duration = Duration::from_secs(86_400);
const MAX_KEYS: usize = 1000;

pub(super) struct IssuerKey {
    pub name: Option<String>,
    /// The only one that it is for, if the issuer says so.
    pub algorithm: Option<String>,
    pub key: DecodingKey,
}

pub(super) type Keys = Vec<IssuerKey>;

pub(super) enum KeySet {
    File(WatchedFile<Keys>),
    Fetched(Arc<Fetched>),
}

pub(super) struct Fetched {
    issuer: String,
    url: Option<String>,
    roots: Option<WatchedFile<Vec<CertificateDer<'static>>>>,
    state: Mutex<FetchState>,
}

#[derive(Default)]
struct FetchState {
    keys: Option<(Instant, Arc<Keys>)>,
    failure: Option<String>,
    tried: Option<Instant>,
    is_fetching: bool,
    /// A proof has named a key that is not among these.
    lacks_key: bool,
}

/// Keys of a kind that is unknown or symmetric, or that are not for signatures, are passed over.
fn parse(file: &[u8]) -> anyhow::Result<Keys> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<Value>,
    }
    let text = text::decode_strictly(file)?;
    let json = Vec::from_iter(text.lines().filter(|line| !line.trim_start().starts_with('#')));
    let set: Set = serde_json::from_str(&json.join("\n")).context("it is not a JWK set")?;
    ensure!(set.keys.len() <= MAX_KEYS, "it has more than {MAX_KEYS} keys");
    let usable = |entry: &Value| {
        let key = DecodingKey::from_jwk(&Jwk::deserialize(entry).ok()?).ok()?;
        let field = |name: &str| entry[name].as_str().map(String::from);
        let signs =
            key.family() != AlgorithmFamily::Hmac && field("use").is_none_or(|it| it == "sig");
        signs.then(|| IssuerKey { name: field("kid"), algorithm: field("alg"), key })
    };
    Ok(set.keys.iter().filter_map(usable).collect())
}

impl KeySet {
    pub(super) fn new(terms: &JwtTerms, owner: u32) -> Self {
        if let Some(path) = &terms.jwks_file {
            return Self::File(WatchedFile::new(("jwks_file", path), owner, |file| {
                Some(parse(file)?)
                    .filter(|it| !it.is_empty())
                    .context("it has no public signing key")
            }));
        }
        let roots = |path| WatchedFile::new(("ca_certs", path), owner, certificates_in);
        Self::Fetched(Arc::new(Fetched {
            issuer: terms.issuer.clone(),
            url: terms.jwks_url.clone(),
            roots: terms.ca_certs.as_deref().map(roots),
            state: Mutex::default(),
        }))
    }

    pub(super) fn get(&self) -> Result<Arc<Keys>, String> {
        let state = match self {
            Self::File(file) => return file.get(),
            Self::Fetched(fetched) => fetched.state.lock(),
        };
        let keys = state.keys.clone().filter(|(at, _)| at.elapsed() < LONGEST_USE);
        keys.map(|(_, keys)| keys).ok_or_else(|| match &state.failure {
            Some(failure) => format!("cannot fetch the issuer's keys: {failure}"),
            None => "the issuer's keys are not fetched yet".into(),
        })
    }

    pub(super) fn check_files(&self) -> Result<(), String> {
        match self {
            Self::File(file) => file.get().map(drop),
            Self::Fetched(fetched) => fetched.roots.iter().try_for_each(|it| it.get().map(drop)),
        }
    }

    pub(super) fn fault(&self) -> Option<String> {
        let is_untried = matches!(self, Self::Fetched(it) if it.state.lock().failure.is_none());
        self.get().err().filter(|_| !is_untried)
    }

    /// The issuer may have a new key.
    pub(super) fn note_unknown_key(&self) {
        if let Self::Fetched(fetched) = self {
            fetched.state.lock().lacks_key = true;
        }
        self.keep_up();
    }

    pub(super) fn keep_up(&self) {
        let Self::Fetched(fetched) = self else { return };
        let mut state = fetched.state.lock();
        let is_stale = state.keys.as_ref().is_none_or(|(at, _)| at.elapsed() >= REFRESH);
        let has_rested = !state.is_fetching && state.tried.is_none_or(|at| at.elapsed() >= REST);
        if (is_stale || state.lacks_key) && has_rested {
            let (fetched, thread) = (Arc::clone(fetched), std::thread::Builder::new());
            state.is_fetching =
                thread.name("key-set".into()).spawn(move || fetched.fetch()).is_ok();
            (state.tried, state.lacks_key) = (Some(Instant::now()), false);
        }
    }

    pub(super) fn fetch_now(&self) {
        if let Self::Fetched(fetched) = self {
            fetched.fetch();
        }
    }
}

impl Fetched {
    fn fetch(&self) {
        let fetch = || {
            let roots = self.roots.as_ref().map(WatchedFile::get).transpose();
            let roots = roots.map_err(anyhow::Error::msg)?;
            parse(&fetch::key_set(
                &self.issuer,
                self.url.as_deref(),
                roots.as_deref().map(|it| &it[..]),
            )?)
        };
        let (fetched, mut state) = (fetch(), self.state.lock());
        let failure = fetched.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(error) = failure.as_ref().filter(|_| state.failure.is_none()) {
            tracing::warn!(issuer = self.issuer, error, "cannot fetch an issuer's keys");
        }
        state.keys = fetched.ok().map(|keys| (Instant::now(), keys.into())).or(state.keys.take());
        (state.failure, state.is_fetching) = (failure, false);
    }
}
