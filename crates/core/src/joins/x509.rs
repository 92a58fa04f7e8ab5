//! A certificate that names the minion's id. It comes from the TLS handshake, or in a grain with a
//! signature over the id and the key.

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, UnixTime};
use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};
use webpki::{
    CertRevocationList, EndEntityCert, ExpirationPolicy, KeyUsage, OwnedCertRevocationList,
    RevocationCheckDepth, RevocationOptionsBuilder, UnknownStatusPolicy, aws_lc_rs,
};
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;

use super::Vouched;
use super::refusal::{Flaw, quote};
use super::settings::X509Terms;
use super::watched_file::WatchedFile;
use crate::tls::{self, BadCertificate, ClientChain};
use crate::tokens::signed_text;

pub(super) const PREFIX: &[u8] = b"x509.";
const MAX_CERTIFICATES: usize = 5;
const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
const GRAIN_SIGNATURES: [&dyn rustls::pki_types::SignatureVerificationAlgorithm; 5] = [
    aws_lc_rs::RSA_PKCS1_2048_8192_SHA256,
    aws_lc_rs::ECDSA_P256_SHA256,
    aws_lc_rs::ECDSA_P384_SHA256,
    aws_lc_rs::ECDSA_P384_SHA384,
    aws_lc_rs::ED25519,
];

pub(super) struct Proof {
    chain: ClientChain,
    /// A handshake has shown that the sender has the certificate's key, and needs none.
    signature: Option<Vec<u8>>,
}

pub(super) struct Authority {
    roots: WatchedFile<RootCertStore>,
    lists: Option<WatchedFile<Vec<CertRevocationList<'static>>>>,
}

impl Proof {
    pub(super) fn of_handshake(chain: &ClientChain) -> Self {
        Self { chain: chain.iter().take(MAX_CERTIFICATES).cloned().collect(), signature: None }
    }

    /// `x509.SIGNATURE.CERTIFICATE`, and any intermediates, each in base64url.
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let parts = text.strip_prefix(PREFIX)?.split(|&byte| byte == b'.');
        let mut parts = parts.map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
        let signature = Some(parts.next()??);
        let chain: ClientChain = parts.map(|der| der.map(Into::into)).collect::<Option<_>>()?;
        (1..=MAX_CERTIFICATES).contains(&chain.len()).then_some(Self { chain, signature })
    }
}

fn revocation_lists(file: &[u8]) -> anyhow::Result<Vec<CertRevocationList<'static>>> {
    let ders = tls::revocation_lists_in(file)?;
    let parse = |der: &[u8]| OwnedCertRevocationList::from_der(der).map(Into::into);
    let lists: Vec<CertRevocationList<'_>> = ders
        .iter()
        .map(|der| parse(der))
        .collect::<Result<_, _>>()
        .context("it is no revocation list of version 2")?;
    // Only the first list of an authority would be looked at.
    let issuers = std::collections::HashSet::<_>::from_iter(lists.iter().map(|it| it.issuer()));
    ensure!(issuers.len() == lists.len(), "it has two lists of one authority; keep the newer");
    Ok(lists)
}

impl Authority {
    pub(super) fn new(terms: &X509Terms, owner: u32) -> Self {
        let roots = |file: &[u8]| tls::authorities(file, BadCertificate::Fail);
        let lists = |path| WatchedFile::new(("crl_file", path), owner, revocation_lists);
        Self {
            roots: WatchedFile::new(("ca_certs", &terms.ca_certs), owner, roots),
            lists: terms.crl_file.as_deref().map(lists),
        }
    }

    pub(super) fn check_files(&self) -> Result<(), String> {
        self.roots.get()?;
        self.lists.iter().try_for_each(|lists| lists.get().map(drop))
    }

    pub(super) fn check(
        &self,
        proof: &Proof,
        id: &MinionId,
        audience: &str,
    ) -> Result<Vouched, Flaw> {
        let roots = self.roots.get().map_err(Flaw::NoKeys)?;
        let lists = self.lists.as_ref().map(WatchedFile::get).transpose().map_err(Flaw::NoKeys)?;
        let lists = Vec::from_iter(lists.iter().flat_map(|lists| lists.iter()));
        let (der, between) = proof.chain.split_first().ok_or(Flaw::Signature)?;
        let own = EndEntityCert::try_from(der).map_err(flaw)?;
        let verify = |depth, if_unlisted| {
            let options = RevocationOptionsBuilder::new(&lists).ok().map(|options| {
                let options = options.with_depth(depth).with_status_policy(if_unlisted);
                options.with_expiration_policy(ExpirationPolicy::Enforce).build()
            });
            let (algorithms, usage) = (webpki::ALL_VERIFICATION_ALGS, KeyUsage::client_auth());
            own.verify_for_usage(
                algorithms,
                &roots.roots,
                between,
                UnixTime::now(),
                usage,
                options,
                None,
            )
        };
        // The certificate's own issuer must have a list. Those above it need not.
        let path =
            verify(RevocationCheckDepth::EndEntity, UnknownStatusPolicy::Deny).map_err(flaw)?;
        if !lists.is_empty() && !between.is_empty() {
            verify(RevocationCheckDepth::Chain, UnknownStatusPolicy::Allow).map_err(flaw)?;
        }
        if let Some(signature) = &proof.signature {
            let text = signed_text("x509", id, audience);
            let holds =
                |algorithm| own.verify_signature(algorithm, text.as_bytes(), signature).is_ok();
            GRAIN_SIGNATURES.into_iter().any(holds).then_some(()).ok_or(Flaw::Signature)?;
        }
        let fields = fields(der)?;
        let mut names = Vec::from_iter(own.valid_dns_names().map(str::as_bytes));
        // An authority's limits on names do not reach the common name.
        let is_unlimited = path.intermediate_certificates().next().is_none()
            && path.anchor().name_constraints.is_none();
        if names.is_empty() && is_unlimited {
            let parts = fields.subject.0.iter().flat_map(|part| part.0.iter());
            names.extend(parts.filter(|it| it.oid == COMMON_NAME).map(|it| it.value.value()));
        }
        // A wildcard names no id.
        if !names.contains(&id.as_str().as_bytes()) || id.as_str().contains('*') {
            return Err(Flaw::OtherId(quote(&String::from_utf8_lossy(&names.join(&b' ')))));
        }
        Ok(Vouched {
            issuer: format!("x509 {}", hex::encode(Sha256::digest(own.issuer()))),
            // A renewal keeps the key.
            instance: format!(
                "key {}",
                hex::encode(&Sha256::digest(own.subject_public_key_info())[..16])
            ),
            issued: fields.validity.not_before.to_unix_duration().as_secs().try_into().ok(),
        })
    }
}

fn fields(der: &CertificateDer<'_>) -> Result<x509_cert::TbsCertificate, Flaw> {
    let parsed = x509_cert::Certificate::from_der(der).map_err(|it| Flaw::Chain(it.to_string()))?;
    Ok(parsed.tbs_certificate)
}

fn flaw(error: webpki::Error) -> Flaw {
    use webpki::Error::*;
    match error {
        CertExpired { .. } => Flaw::Expired,
        CertNotValidYet { .. } => Flaw::Early,
        CertRevoked => Flaw::CertificateRevoked,
        CrlExpired { .. } => Flaw::NoKeys("the list in crl_file has expired; renew it".into()),
        UnknownRevocationStatus => Flaw::NoKeys("crl_file has no list of its issuer".into()),
        other => Flaw::Chain(quote(&other.to_string())),
    }
}
