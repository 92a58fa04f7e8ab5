//! `kind = "x509"`.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertificateRevocationListParams,
    CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyIdMethod, KeyPair,
    RevokedCertParams, SigningKey, date_time_ymd,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::issuer::encode;
use super::{assert_pending, audience, with_proof};
use crate::support::{Client, Daemon, Minion, Reply, SelfSigned, State, Wire};

const JOIN: &str = "[[join]]\nname = 'pki'\nkind = 'x509'\nca_certs = 'ca.crt'\n";

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str, above: Option<&Authority>) -> Authority {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    match above {
        Some(above) => CertifiedIssuer::signed_by(params, key, above).unwrap(),
        None => CertifiedIssuer::self_signed(params, key).unwrap(),
    }
}

struct Machine(Certificate, KeyPair);

fn machine(by: &Authority, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> Machine {
    let (mut params, key) =
        (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
    adjust(&mut params);
    Machine(params.signed_by(&key, by).unwrap(), key)
}

fn by_common_name(name: &'static str) -> impl FnOnce(&mut CertificateParams) {
    move |params| {
        params.subject_alt_names.clear();
        params.distinguished_name.push(DnType::CommonName, name);
    }
}

impl Machine {
    fn proof(&self, id: &str, key: usize) -> String {
        let signature = self.1.sign(format!("saltgate x509\n{id}\n{}", audience(key)).as_bytes());
        format!("x509.{}.{}", encode(signature.unwrap()), encode(self.0.der()))
    }
}

fn serving(ca: &Authority, settings: &str) -> (State, Daemon) {
    let state = State::in_memory(settings);
    state.write("ca.crt", ca.pem());
    state.write("crl.pem", revocation_list(ca, 2999));
    SelfSigned::install(&state);
    let daemon = Daemon::start(&state);
    (state, daemon)
}

/// It lists the serial number 7.
fn revocation_list(by: &Authority, until: i32) -> String {
    let this_update = date_time_ymd(2001, 1, 1);
    let revoked = RevokedCertParams {
        serial_number: 7.into(),
        revocation_time: this_update,
        reason_code: None,
        invalidity_date: None,
    };
    let params = CertificateRevocationListParams {
        this_update,
        next_update: date_time_ymd(until, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: vec![revoked],
        key_identifier_method: KeyIdMethod::Sha256,
    };
    params.signed_by(by).unwrap().pem().unwrap()
}

#[test]
fn a_certificate_admits_the_id_that_it_names_with_the_key_that_it_signs() {
    let ca = authority("ca", None);
    let (between, (state, daemon)) = (authority("between", Some(&ca)), serving(&ca, JOIN));
    let chained = |proof: String| format!("{proof}.{}", encode(between.der()));
    let good = machine(&ca, "web1", |_| {});
    let for_servers = |it: &mut CertificateParams| {
        it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
    };
    let named_twice =
        |it: &mut CertificateParams| it.distinguished_name.push(DnType::CommonName, "web1");
    for (id, proof, cause) in [
        ("web1", good.proof("web1", 1), "signature is wrong"),
        ("db1", good.proof("db1", 0), "for another id: web1"),
        ("web1", machine(&ca, "db1", named_twice).proof("web1", 0), "for another id: db1"),
        (
            "a.lab.example",
            machine(&ca, "*.lab.example", |_| {}).proof("a.lab.example", 0),
            "for another id",
        ),
        (
            "web1",
            machine(&authority("ca", None), "web1", |_| {}).proof("web1", 0),
            "does not chain",
        ),
        (
            "web1",
            machine(&ca, "web1", |it| it.not_after = date_time_ymd(2001, 1, 1)).proof("web1", 0),
            "has expired",
        ),
        ("web1", machine(&ca, "web1", for_servers).proof("web1", 0), "does not chain"),
        (
            "web1",
            chained(machine(&between, "x", by_common_name("web1")).proof("web1", 0)),
            "for another id",
        ),
        ("web1", "x509.AAAA".into(), "malformed"),
    ] {
        assert_pending(&state, daemon.address, (id, 0, &proof), cause);
    }
    for (id, proof) in [
        ("web1", good.proof("web1", 0)),
        ("web2", machine(&ca, "x", by_common_name("web2")).proof("web2", 0)),
        ("web3", chained(machine(&between, "web3", |_| {}).proof("web3", 0))),
    ] {
        assert!(with_proof(id, 0, &proof).send_to(daemon.address).is_accepted(), "{id}");
    }
}

#[test]
fn a_revocation_list_is_honoured_and_one_that_is_of_no_use_admits_nobody() {
    let ca = authority("ca", None);
    let (state, daemon) = serving(&ca, &format!("{JOIN}crl_file = 'crl.pem'"));
    let revoked = machine(&ca, "web1", |it| it.serial_number = Some(7.into())).proof("web1", 0);
    assert_pending(&state, daemon.address, ("web1", 0, &revoked), "certificate is revoked");
    let good = machine(&ca, "web1", |_| {}).proof("web1", 0);
    for (list, cause) in [
        (revocation_list(&ca, 2002), "has expired; renew it"),
        (revocation_list(&authority("other", None), 2999), "no list of its issuer"),
        (String::new(), "no revocation list"),
    ] {
        state.write("crl.pem", list);
        assert_pending(&state, daemon.address, ("web1", 0, &good), cause);
    }
    state.write("crl.pem", revocation_list(&ca, 2999));
    assert!(with_proof("web1", 0, &good).send_to(daemon.address).is_accepted());
}

#[test]
fn the_certificate_of_a_tls_client_is_a_proof() {
    let ca = authority("ca", None);
    let tls = "ca_certs = 'ca.crt'\nclient_certificates = 'optional'";
    let (state, daemon) = serving(&ca, &format!("{JOIN}{}\n{tls}", SelfSigned::TABLE));
    let Machine(certificate, key) = machine(&ca, "web1", |_| {});
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(state.path("server.crt")).unwrap()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
    let config = builder
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate.into()], key);
    let session =
        ClientConnection::new(config.unwrap().into(), daemon.address.ip().into()).unwrap();
    let stream = StreamOwned::new(session, Client::socket(daemon.address).unwrap());
    let mut client = Client::over(stream, Wire::Tcp).unwrap();
    assert_eq!(Minion::new("web1").sign_in(daemon.address), Reply::Pending);
    assert_eq!(Minion::new("db1").request().send_on(&mut client), Reply::Pending);
    assert!(Minion::new("web1").request().send_on(&mut client).is_accepted());
}
