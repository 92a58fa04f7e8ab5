//! The master's `ssl` setting holds on saltgate's port.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};
use serde_json::{Value as Json, json};

use super::mock::{Rig, Site, clear};
use crate::support::{Client, Minion, Wire};

/// An authority, and one certificate from it for the master and minions alike.
struct Pki {
    roots: Arc<RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Pki {
    fn install(site: &Site) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (params, key) =
            (CertificateParams::new(["127.0.0.1".into()]), KeyPair::generate().unwrap());
        let certificate = params.unwrap().signed_by(&key, &authority).unwrap();
        site.state.write("ca.crt", authority.pem());
        site.state.write("master.crt", certificate.pem());
        site.state.write("master.key", key.serialize_pem());
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone()).unwrap();
        let key = key.serialize_der().try_into().unwrap();
        Self { roots: roots.into(), chain: vec![certificate.into()], key }
    }

    /// Sets the master up for its next start, and gives its `ssl` setting.
    fn apply(&self, site: &mut Site, cert_reqs: &str) -> Json {
        let provider = Arc::new(default_provider());
        let verifier = match cert_reqs {
            "CERT_NONE" => WebPkiClientVerifier::no_client_auth(),
            _ => WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider.clone())
                .build()
                .unwrap(),
        };
        let builder =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_client_cert_verifier(verifier);
        let config = builder.with_single_cert(self.chain.clone(), self.key.clone_key());
        site.master.tls = Some(config.unwrap().into());
        let ssl = json!({
            "certfile": site.path("master.crt"), "keyfile": site.path("master.key"),
            "ca_certs": site.path("ca.crt"), "cert_reqs": cert_reqs,
        });
        site.set(json!({"ssl": ssl}));
        ssl
    }

    fn connect(
        &self,
        rig: &Rig,
        certified: bool,
    ) -> io::Result<Client<StreamOwned<ClientConnection, TcpStream>>> {
        let builder = ClientConfig::builder_with_provider(default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let builder = builder.with_root_certificates(self.roots.clone());
        let config = match certified {
            true => {
                builder.with_client_auth_cert(self.chain.clone(), self.key.clone_key()).unwrap()
            }
            false => builder.with_no_client_auth(),
        };
        let session = ClientConnection::new(config.into(), rig.address().ip().into()).unwrap();
        Client::over(StreamOwned::new(session, Client::socket(rig.address())?), rig.site.wire)
    }
}

fn is_answered(client: &mut Client<impl Read + Write>) -> bool {
    client.send(&Minion::new("web1").request().bytes()).and_then(|()| client.receive()).is_ok()
}

#[test]
fn a_required_certificate_is_required_of_minions_and_shown_to_the_master() {
    for wire in [Wire::Tcp, Wire::WebSocket] {
        let mut site = Site::new(wire, json!({}));
        let pki = Pki::install(&site);
        pki.apply(&mut site, "CERT_REQUIRED");
        let rig = site.run("");
        assert!(!pki.connect(&rig, false).is_ok_and(|mut client| is_answered(&mut client)));
        assert!(!is_answered(&mut Client::connect(rig.address(), Wire::Tcp)));
        let (mut client, ping) = (pki.connect(&rig, true).unwrap(), clear("ping"));
        assert!(Minion::new("web1").request().send_on(&mut client).is_accepted());
        client.send(&ping).unwrap();
        rig.next().expect(&ping).answer("pong");
        assert_eq!(client.receive().unwrap(), "pong".into());
    }
}

#[test]
fn open_connections_end_when_the_master_comes_back_with_stricter_terms() {
    let mut site = Site::new(Wire::Tcp, json!({}));
    let pki = Pki::install(&site);
    pki.apply(&mut site, "CERT_NONE");
    let mut rig = site.run("");
    let mut client = pki.connect(&rig, false).unwrap();
    rig.reload("");
    assert!(is_answered(&mut client));
    rig.stop_master();
    rig.await_metric("answering", 0);
    pki.apply(&mut rig.site, "CERT_REQUIRED");
    rig.start_master();
    rig.await_metric("answering", 1);
    assert!(!is_answered(&mut client));
    assert!(is_answered(&mut pki.connect(&rig, true).unwrap()));
}

#[test]
fn the_relay_does_not_vouch_for_minions_of_whom_it_asked_less_than_the_master_would() {
    for name in ["cert_reqs", "ca_certs"] {
        let mut site = Site::new(Wire::Tcp, json!({}));
        let pki = Pki::install(&site);
        let mut ssl = pki.apply(&mut site, "CERT_REQUIRED");
        let engine = site.engine("3007.17");
        let other = site.state.write("other-ca.crt", std::fs::read(site.path("ca.crt")).unwrap());
        ssl[name] = if name == "ca_certs" { json!(other) } else { json!("CERT_NONE") };
        site.set(json!({"ssl": ssl}));
        let rig = site.run_with(Some(engine), "");
        let mut client = pki.connect(&rig, true).unwrap();
        client.send(&clear("ping")).unwrap();
        rig.await_metric("relay_dropped_total{cause=unanswered}", 1);
        assert!(rig.site.master.try_next().is_none(), "{name}");
    }
}
