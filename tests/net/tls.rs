//! TCP and WebSocket under TLS, on the port that also serves them plain.

use std::io;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::support::{Client, Daemon, Minion, State, Wire, saved_forms};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self) -> (rcgen::Certificate, KeyPair) {
        let (params, key) =
            (CertificateParams::new(["127.0.0.1".into()]).unwrap(), KeyPair::generate().unwrap());
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    /// A daemon with a certificate from this authority.
    fn state(&self, tls_settings: &str) -> State {
        let files = "certfile = 'server.crt'\nkeyfile = 'server.key'";
        let state = State::new(&format!("auto_accept = true\n[tls]\n{files}\n{tls_settings}"));
        let (certificate, key) = self.issue();
        state.write("server.crt", certificate.pem());
        state.write("server.key", key.serialize_pem());
        state.write("ca.crt", self.0.pem());
        state
    }

    /// Whether a minion that trusts this authority gets in, with a certificate from `issuer`.
    fn admits(&self, daemon: &Daemon, wire: Wire, issuer: Option<&Self>) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(roots);
        let config = match issuer.map(Self::issue) {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
                builder.with_client_auth_cert(vec![certificate.into()], key).unwrap()
            }
        };
        let session = ClientConnection::new(Arc::new(config), daemon.address.ip().into()).unwrap();
        gets_in(StreamOwned::new(session, Client::socket(daemon.address).unwrap()), wire)
    }
}

fn gets_in(stream: impl io::Read + io::Write, wire: Wire) -> bool {
    let request = Minion::new("web1").request();
    let reply = Client::over(stream, wire).and_then(|mut client| {
        client.send(&request.bytes())?;
        client.receive()
    });
    reply.is_ok_and(|reply| request.read(&reply).is_accepted())
}

#[test]
fn each_setting_admits_the_right_clients() {
    let (ours, foreign) = (Authority::new(), Authority::new());
    let asking = |how: &str| format!("ca_certs = 'ca.crt'\nclient_certificates = '{how}'");
    // No certificate, ours, a foreign one, and no TLS at all.
    let table = [
        (String::new(), [true, true, true, true]),
        ("allow_plain = false".into(), [true, true, true, false]),
        (asking("optional"), [true, true, false, true]),
        (asking("required"), [false, true, false, false]),
        (asking("required") + "\nallow_plain = true", [false, true, false, true]),
    ];
    for (settings, [none, valid, invalid, plain]) in table {
        let state = ours.state(&settings);
        let daemon = Daemon::start(&state);
        for wire in [Wire::Tcp, Wire::WebSocket] {
            let admitted =
                [None, Some(&ours), Some(&foreign)].map(|by| ours.admits(&daemon, wire, by));
            assert_eq!(admitted, [none, valid, invalid], "{settings} {wire:?}");
        }
        for wire in Wire::ALL {
            assert_eq!(gets_in(Client::socket(daemon.address).unwrap(), wire), plain, "{settings}");
        }
    }
}

#[test]
fn certificates_load_however_they_are_saved() {
    let authority = Authority::new();
    let (state, (certificate, key)) = (authority.state(""), authority.issue());
    for ((name, certificate), (_, key)) in
        saved_forms(&certificate.pem()).into_iter().zip(saved_forms(&key.serialize_pem()))
    {
        state.write("server.crt", certificate);
        state.write("server.key", key);
        assert!(authority.admits(&Daemon::start(&state), Wire::Tcp, None), "{name}");
    }
}

#[test]
fn a_wrong_file_is_named() {
    let authority = Authority::new();
    let state = authority.state("");
    state.write("server.key", authority.issue().1.serialize_pem());
    assert!(Daemon::refusal(&state).contains("do not make a usable pair"));
    state.write("server.key", "junk");
    assert!(Daemon::refusal(&state).contains("server.key holds no unencrypted PEM private key"));
    state.write("server.crt", "junk");
    assert!(Daemon::refusal(&state).contains("server.crt is not a file of PEM certificates"));
}
