//! A blocking client for each transport.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use rmpv::Value;
use rustix::net::{AddressFamily, SocketType};
use tungstenite::WebSocket;

use super::{PATIENCE, pack};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    ZeroMq,
    Tcp,
    WebSocket,
}

impl Wire {
    pub const ALL: [Self; 3] = [Self::ZeroMq, Self::Tcp, Self::WebSocket];
}

pub enum Client<S = TcpStream> {
    ZeroMq(S),
    /// With the last `mid` that was sent.
    Tcp(S, u64),
    WebSocket(Box<WebSocket<S>>),
}

impl Client {
    pub fn connect(address: SocketAddr, wire: Wire) -> Self {
        Self::over(Self::socket(address).unwrap(), wire).unwrap()
    }

    /// Connects from another IPv4 loopback address.
    pub fn connect_from(source: IpAddr, address: SocketAddr, wire: Wire) -> Self {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC).unwrap();
        rustix::net::bind(&socket, &SocketAddr::new(source, 0)).unwrap();
        rustix::net::connect(&socket, &address).unwrap();
        Self::over(bounded(socket.into()).unwrap(), wire).unwrap()
    }

    /// A bare connection on which no read or write waits for ever.
    pub fn socket(address: SocketAddr) -> io::Result<TcpStream> {
        bounded(TcpStream::connect(address)?)
    }
}

fn bounded(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

impl<S: Read + Write> Client<S> {
    /// Does the transport's opening exchange.
    pub fn over(mut stream: S, wire: Wire) -> io::Result<Self> {
        match wire {
            Wire::Tcp => Ok(Self::Tcp(stream, 0)),
            Wire::WebSocket => match tungstenite::client("ws://localhost/", stream) {
                Ok((socket, _)) => Ok(Self::WebSocket(socket.into())),
                Err(error) => Err(io::Error::other(error.to_string())),
            },
            Wire::ZeroMq => {
                // Like libzmq, it stalls after ten bytes.
                stream.write_all(b"\xff\0\0\0\0\0\0\0\x01\x7f")?;
                stream.read_exact(&mut [0; 64])?;
                let ready = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03REQ";
                stream.write_all(&[&b"\x03\x01NULL"[..], &[0; 48], ready].concat())?;
                assert!(zmtp_frame(&mut stream)?.1.starts_with(b"\x05READY"));
                Ok(Self::ZeroMq(stream))
            }
        }
    }

    /// The stream below the framing.
    pub fn stream(&mut self) -> &mut S {
        match self {
            Self::ZeroMq(stream) | Self::Tcp(stream, _) => stream,
            Self::WebSocket(socket) => socket.get_mut(),
        }
    }

    pub fn send(&mut self, body: &[u8]) -> io::Result<()> {
        match self {
            Self::ZeroMq(stream) => stream.write_all(
                &[&b"\x01\0\x02"[..], &(body.len() as u64).to_be_bytes(), body].concat(),
            ),
            Self::Tcp(stream, mid) => {
                *mid += 1;
                let head = pack(&Value::Map(vec![("mid".into(), (*mid).into())]));
                stream.write_all(&[&b"\x82\xa4head"[..], &head, b"\xa4body", body].concat())
            }
            Self::WebSocket(socket) => socket.send(body.to_vec().into()).map_err(io::Error::other),
        }
    }

    /// The next reply. On TCP it must be for the last request.
    pub fn receive(&mut self) -> io::Result<Value> {
        let body = match self {
            Self::ZeroMq(stream) => {
                assert_eq!(zmtp_frame(stream)?, (1, Vec::new()), "the delimiter");
                zmtp_frame(stream)?.1
            }
            Self::Tcp(stream, mid) => {
                let frame = rmpv::decode::read_value(stream)?;
                assert_eq!(frame["head"]["mid"].as_u64(), Some(*mid));
                return Ok(frame["body"].clone());
            }
            Self::WebSocket(socket) => socket.read().map_err(io::Error::other)?.into_data().into(),
        };
        Ok(rmpv::decode::read_value(&mut &body[..])?)
    }

    #[track_caller]
    pub fn exchange(&mut self, body: &[u8]) -> Value {
        self.send(body).unwrap();
        self.receive().unwrap()
    }
}

/// One ZeroMQ frame's flags and body.
pub fn zmtp_frame(stream: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let (mut flags, mut length) = ([0], [0; 8]);
    stream.read_exact(&mut flags)?;
    stream.read_exact(&mut length[if flags[0] & 2 == 0 { 7 } else { 0 }..])?;
    let mut body = vec![0; u64::from_be_bytes(length).try_into().unwrap()];
    stream.read_exact(&mut body)?;
    Ok((flags[0], body))
}
