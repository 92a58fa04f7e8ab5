//! A server certificate, and a TLS client that trusts nothing else.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{Client, State};

pub struct SelfSigned(Arc<ClientConfig>);

impl SelfSigned {
    /// The settings that name the files.
    pub const TABLE: &str = "[tls]\ncertfile = 'server.crt'\nkeyfile = 'server.key'";

    /// Writes a new certificate and its key, over any older ones.
    pub fn install(state: &State) -> Self {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        state.write("server.crt", made.cert.pem());
        state.write("server.key", made.signing_key.serialize_pem());
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        Self(builder.with_root_certificates(roots).with_no_client_auth().into())
    }

    /// Connects and finishes the handshake.
    pub fn connect(&self, to: SocketAddr) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        self.handshake(Client::socket(to)?)
    }

    /// The same, on a connection that is open.
    pub fn handshake(
        &self,
        mut socket: TcpStream,
    ) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let name = socket.peer_addr()?.ip().into();
        let mut session = ClientConnection::new(Arc::clone(&self.0), name).unwrap();
        session.complete_io(&mut socket)?;
        Ok(StreamOwned::new(session, socket))
    }
}
