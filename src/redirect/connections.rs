//! Ends another process's TCP connections, as `ss --kill` does. Both ends are told at once.
//!
//! The layouts are those of linux/netlink.h, linux/inet_diag.h and linux/tcp.h.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::netlink::SOCK_DIAG;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// So many are ended in one call, which paces the minions' new connections.
const MAX_ENDED: usize = 1000;
const DEADLINE: Duration = Duration::from_secs(1);
const MAX_DATAGRAM_BYTES: usize = 32 << 10;

/// A minion that has been quiet for this long is not in the middle of a job's requests.
const QUIET_MS: u32 = 2000;
/// Salt's `request_channel_timeout`. After that, a minion no longer waits for its reply.
const GIVEN_UP_MS: u32 = 60_000;
/// More than ZeroMQ's greeting, and less than a request with a key or a token in it.
const GREETING_BYTES: u64 = 360;

const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: u32 = 72;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const NLM_F_REQUEST: u16 = 1;
const NLM_F_ACK: u16 = 4;
const NLM_F_DUMP: u16 = 0x300;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const IPPROTO_TCP: u8 = 6;
const ESTABLISHED: u32 = 1 << 1;
const INET_DIAG_INFO: u16 = 2;

/// `inet_diag_sockid`. Its cookie keeps a later connection from being taken for this one.
type SocketId = [u8; 48];

pub(super) struct Connection {
    pub local: IpAddr,
    pub peer: IpAddr,
    /// Whether it can be ended without the loss of a request or its reply.
    pub is_idle: bool,
    id: SocketId,
}

/// Ends the `chosen` connections to this host's `port`, and counts them.
pub(super) fn end(port: u16, chosen: impl Fn(&Connection) -> bool) -> io::Result<usize> {
    let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(SOCK_DIAG))?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(DEADLINE))?;
    let (mut on_port, mut ended) = ([0; 48], 0);
    on_port[..2].copy_from_slice(&port.to_be_bytes());
    for family in [AF_INET, AF_INET6] {
        let mut found = Vec::new();
        let list = request(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, family, &on_port);
        exchange(&socket, &list, |message| {
            let has_room = ended + found.len() < MAX_ENDED;
            found.extend(Connection::parse(message).filter(|it| has_room && chosen(it)));
        })?;
        for Connection { id, .. } in found {
            match exchange(&socket, &request(SOCK_DESTROY, NLM_F_ACK, family, &id), |_| {}) {
                Ok(()) => ended += 1,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(ended)
}

/// A header and an `inet_diag_req_v2`.
fn request(kind: u16, flags: u16, family: u8, id: &SocketId) -> Vec<u8> {
    let asked = [family, IPPROTO_TCP, 1 << (INET_DIAG_INFO - 1), 0];
    let body = [&asked[..], &ESTABLISHED.to_ne_bytes(), id].concat();
    let (length, flags) = (REQUEST_BYTES, flags | NLM_F_REQUEST);
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

fn exchange(socket: &OwnedFd, request: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
    rustix::net::send(socket, request, SendFlags::empty())?;
    let mut buffer = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let (length, _) = rustix::net::recv(socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let (kind, body) = take_message(&mut rest).ok_or(io::ErrorKind::InvalidData)?;
            match (kind, bytes(body, 0).map_or(0, i32::from_ne_bytes)) {
                (NLMSG_DONE | NLMSG_ERROR, 0..) => return Ok(()),
                (NLMSG_DONE | NLMSG_ERROR, code) => {
                    return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                }
                _ => each(body),
            }
        }
    }
}

fn take_message<'a>(rest: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let length = u32::from_ne_bytes(bytes(rest, 0)?) as usize;
    let message = (u16::from_ne_bytes(bytes(rest, 4)?), rest.get(HEADER_BYTES..length)?);
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(message)
}

fn bytes<const N: usize>(data: &[u8], at: usize) -> Option<[u8; N]> {
    data.get(at..)?.first_chunk().copied()
}

impl Connection {
    /// An `inet_diag_msg`, and its attributes.
    fn parse(message: &[u8]) -> Option<Self> {
        let address = |at| match *message.first()? {
            AF_INET => bytes::<4>(message, at).map(IpAddr::from),
            _ => bytes::<16>(message, at).map(|it| IpAddr::from(it).to_canonical()),
        };
        let are_queues_empty = bytes(message, 56)? == [0; 8];
        let is_idle = are_queues_empty && tcp_info(message.get(72..)?).and_then(is_idle)?;
        Some(Self { local: address(8)?, peer: address(24)?, is_idle, id: bytes(message, 4)? })
    }
}

fn tcp_info(mut attributes: &[u8]) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16::from_ne_bytes(bytes(attributes, 0)?));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes(bytes(attributes, 2)?) == INET_DIAG_INFO {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// A minion that spoke last is waiting for its reply, such as a slow pillar.
fn is_idle(info: &[u8]) -> Option<bool> {
    let since_sent = u32::from_ne_bytes(bytes(info, 44)?);
    let since_received = u32::from_ne_bytes(bytes(info, 52)?);
    let has_asked = u64::from_ne_bytes(bytes(info, 128)?) > GREETING_BYTES;
    let is_waiting = has_asked && since_received <= since_sent && since_received < GIVEN_UP_MS;
    Some(!is_waiting && since_sent.min(since_received) >= QUIET_MS)
}
