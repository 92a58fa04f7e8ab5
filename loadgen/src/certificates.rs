//! A certificate authority for one run, with a certificate for the server and one for minions.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// PEM files. Each pair is a certificate and its key.
pub struct Certificates {
    pub authority: PathBuf,
    pub server: (PathBuf, PathBuf),
    pub client: (PathBuf, PathBuf),
}

pub fn make(folder: &Path) -> Result<Certificates> {
    let write = |name: String, pem: String| -> Result<PathBuf> {
        let path = folder.join(name);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
        file.write_all(pem.as_bytes())?;
        Ok(path)
    };
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "loadgen authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let issue = |file: &str, name: &str| -> Result<_> {
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new([name.into()])?.signed_by(&key, &authority)?;
        let certificate = write(format!("{file}.crt"), certificate.pem())?;
        Ok((certificate, write(format!("{file}.key"), key.serialize_pem())?))
    };
    Ok(Certificates {
        server: issue("server", "127.0.0.1")?,
        client: issue("client", "minion")?,
        authority: write("authority.crt".into(), authority.pem())?,
    })
}
