//! Every way to reach the request port.

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use crate::support::{Client, SelfSigned, Wire};

pub trait Stream: Read + Write {}
impl<S: Read + Write> Stream for S {}

pub type AnyClient = Client<Box<dyn Stream>>;

#[derive(Clone, Copy, Debug)]
pub struct Link {
    wire: Wire,
    tls: bool,
}

impl Link {
    pub const ALL: [Self; 5] = [
        Self { wire: Wire::ZeroMq, tls: false },
        Self { wire: Wire::Tcp, tls: false },
        Self { wire: Wire::WebSocket, tls: false },
        Self { wire: Wire::Tcp, tls: true },
        Self { wire: Wire::WebSocket, tls: true },
    ];

    pub fn open(self, address: SocketAddr, certificate: &SelfSigned) -> io::Result<AnyClient> {
        let stream: Box<dyn Stream> = match self.tls {
            true => Box::new(certificate.connect(address)?),
            false => Box::new(Client::socket(address)?),
        };
        Client::over(stream, self.wire)
    }
}

/// Announces a message of 4,096 bytes, and sends half of it.
pub fn send_half(client: &mut AnyClient) -> io::Result<()> {
    let header: &[u8] = match client {
        Client::ZeroMq(_) => b"\x01\0\x02\0\0\0\0\0\0\x10\0",
        Client::Tcp(..) => b"\x82\xa4head\x80\xa4body\xc5\x10\0",
        Client::WebSocket(_) => b"\x82\xfe\x10\0mask",
    };
    client.stream().write_all(&[header, &[0; 2048]].concat())?;
    client.stream().flush()
}
