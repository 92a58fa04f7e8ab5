//! Reading certificates and keys from PEM files.

use std::path::Path;

use anyhow::{Context, ensure};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use saltgate_proto::text;
use zeroize::Zeroizing;

use crate::os::files;

/// The largest certificate or key file. A system's whole bundle is a quarter of this.
pub const MAX_PEM_FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum BadCertificate {
    Fail,
    /// Use the others. An indented certificate is skipped too.
    Skip,
}

/// The certificate authorities in the content of a PEM file. There is at least one.
pub fn authorities(file: &[u8], bad: BadCertificate) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match bad {
        BadCertificate::Fail => {
            for certificate in CertificateDer::pem_slice_iter(unindented(file).as_bytes()) {
                // The parser's own error may quote the file, which may hold a key too.
                roots.add(certificate.ok().context("it is not a file of PEM certificates")?)?;
            }
        }
        BadCertificate::Skip => {
            let pem = text::decode(file);
            let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten();
            roots.add_parsable_certificates(certificates);
        }
    }
    ensure!(!roots.is_empty(), "it holds no PEM certificate");
    Ok(roots)
}

pub fn private_key(path: &Path, setting: &str) -> anyhow::Result<PrivateKeyDer<'static>> {
    // The parser's own error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(unindented(&read(path, setting)?).as_bytes()).ok();
    key.with_context(|| named(setting, path) + " holds no unencrypted PEM private key")
}

/// The certificates in the file that `setting` names. There is at least one.
pub fn certificates(path: &Path, setting: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all = certificates_in(&read(path, setting)?);
    all.map_err(|_| anyhow::anyhow!("{} is not a file of PEM certificates", named(setting, path)))
}

/// The same for a file's content.
pub fn certificates_in(file: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(unindented(file).as_bytes()).collect();
    all.ok().filter(|all| !all.is_empty()).context("it is not a file of PEM certificates")
}

/// The revocation lists in a PEM file. Any other file is taken to be one list in DER.
pub fn revocation_lists_in(
    file: &[u8],
) -> anyhow::Result<Vec<CertificateRevocationListDer<'static>>> {
    let all: Result<Vec<_>, _> = PemObject::pem_slice_iter(unindented(file).as_bytes()).collect();
    let all = all.ok().context("it is not a file of PEM revocation lists")?;
    Ok(if all.is_empty() { vec![file.to_vec().into()] } else { all })
}

pub(super) fn read(path: &Path, setting: &str) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    let file = files::read(path, MAX_PEM_FILE_BYTES).with_context(|| named(setting, path))?;
    Ok(Zeroizing::new(file.bytes))
}

/// The PEM parser does not accept indented lines.
fn unindented(file: &[u8]) -> Zeroizing<String> {
    Zeroizing::new(text::decode(file).lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

pub(super) fn named(setting: &str, path: &Path) -> String {
    format!("{setting} {}", path.display())
}
