//! One connection's life: find its protocol, run the request loop, and count how it ended.

use std::future::poll_fn;
use std::io::{self, Cursor};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use saltgate_proto::wire::framing::{TLS_FIRST_BYTE, Transport};
use saltgate_proto::wire::proxy::Header;
use saltgate_proto::wire::{Malformed, Peer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use super::request_loop::RequestLoop;
use super::{Port, probe};
use crate::limits::{ConnectionSlot, FREE_BYTES};
use crate::os::thread::OnPanic;
use crate::tls::Tls;

pub(super) const READ_BYTES: usize = 16 * 1024;

#[derive(Debug, thiserror::Error)]
pub(super) enum End {
    #[error("the peer left")]
    Left,
    #[error("its descriptor was needed")]
    Dismissed,
    #[error("it took too long to open, to send a message or to take a reply")]
    Slow,
    #[error("it sent a large message at under 1 MiB/s while others waited for room")]
    InTheWay,
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("its message is too large; limits.message_bytes allows {0} bytes")]
    TooLarge(usize),
    #[error("unfinished messages fill limits.buffered_bytes")]
    OverBudget,
    #[error("TLS: {0}")]
    Tls(io::Error),
    #[error("PROXY protocol: {0}")]
    Proxy(Malformed),
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Left
    }
}

impl From<tokio::time::error::Elapsed> for End {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Slow
    }
}

pub(super) async fn serve(
    stream: TcpStream,
    mut address: IpAddr,
    slot: ConnectionSlot,
    port: Arc<Port>,
) {
    let metrics = &port.node.telemetry().metrics;
    // tokio confines a panic to this connection's task.
    let _panics = OnPanic(|| _ = metrics.connection_panics.inc());
    let Err(end) = tokio::select! {
        biased;
        () = slot.dismissed() => Err(End::Dismissed),
        result = open(stream, &mut address, &slot, &port) => result,
    };
    let counter = match end {
        End::Left => return,
        End::Dismissed if slot.is_draining() => return,
        End::Dismissed => &metrics.closed_idle,
        End::Slow | End::InTheWay => &metrics.closed_slow,
        End::Malformed(_) | End::TooLarge(_) => &metrics.closed_malformed,
        End::OverBudget => &metrics.closed_over_budget,
        End::Tls(_) => &metrics.closed_tls,
        End::Proxy(_) => &metrics.closed_proxy,
    };
    counter.inc();
    if port.complaints.take().is_ok() {
        tracing::warn!(%address, reason = end.to_string(), "closed a connection");
    }
}

/// A connection only ever ends.
pub(super) type Served = Result<std::convert::Infallible, End>;

/// A load balancer's `address` is replaced by its client's.
async fn open(
    mut stream: TcpStream,
    address: &mut IpAddr,
    slot: &ConnectionSlot,
    port: &Port,
) -> Served {
    let mut deadline = Instant::now() + port.limits.stall;
    let mut input = first_words(&mut stream, port, &mut deadline).await?;
    if let Some(answer) = probe::answer(&input, &stream, port) {
        timeout_at(deadline, stream.write_all(&answer)).await??;
        return Err(End::Left);
    }
    if port.balancers.read().iter().any(|subnet| subnet.contains(*address)) {
        timeout_at(deadline, take_header(&mut stream, &mut input, address)).await??;
        if input.is_empty() {
            input = first_words(&mut stream, port, &mut deadline).await?;
        }
    } else if Header::may_start(&input) {
        return Err(End::Proxy(Malformed("the peer is not in proxy_protocol_from")));
    }
    let (address, tls) = (*address, port.tls.read().clone());
    let refuse = |problem| Err(End::Tls(io::Error::other(problem)));
    match (input.first() == Some(&TLS_FIRST_BYTE), tls) {
        // Boxed, so that connections without TLS do not pay for its size.
        (true, Some(tls)) => {
            Box::pin(open_tls(stream, input, tls, address, slot, port, deadline)).await
        }
        (true, None) => refuse("the peer asks for TLS, but the settings have no [tls] table"),
        (false, Some(tls)) if !tls.allow_plain => {
            refuse("the peer does not use TLS; see allow_plain")
        }
        (false, _) => {
            let peer = Peer { address, transport: detect(&input)? };
            RequestLoop::new(stream, input, (peer, None), None, slot, port).run(deadline).await
        }
    }
}

async fn take_header(
    stream: &mut TcpStream,
    input: &mut Vec<u8>,
    address: &mut IpAddr,
) -> Result<(), End> {
    let header = loop {
        match Header::read(input).map_err(End::Proxy)? {
            Some(header) => break header,
            None => read_more(stream, input, FREE_BYTES).await?,
        }
    };
    *address = header.source.unwrap_or(*address);
    *input = input.split_off(header.size);
    Ok(())
}

async fn open_tls(
    stream: TcpStream,
    first_bytes: Vec<u8>,
    tls: Tls,
    address: IpAddr,
    slot: &ConnectionSlot,
    port: &Port,
    mut deadline: Instant,
) -> Served {
    let mut charge = port.budget.charge();
    if !charge.hold(first_bytes.len()) {
        return Err(End::OverBudget);
    }
    if !port.tls_handshakes.turn_before(deadline).await {
        return Err(End::Slow);
    }
    let (reader, writer) = stream.into_split();
    let replayed = tokio::io::join(Cursor::new(first_bytes).chain(reader), writer);
    let mut stream =
        timeout_at(deadline, tls.acceptor.accept(replayed)).await?.map_err(End::Tls)?;
    let input = first_words(&mut stream, port, &mut deadline).await?;
    let peer = Peer { address, transport: detect(&input)? };
    let chain = stream.get_ref().1.peer_certificates().map(Into::into);
    RequestLoop::new(stream, input, (peer, chain), tls.terms, slot, port).run(deadline).await
}

/// Waits for the peer to speak. Where silence is idle, the time to open starts only then.
async fn first_words(
    stream: &mut (impl AsyncRead + Unpin),
    port: &Port,
    deadline: &mut Instant,
) -> Result<Vec<u8>, End> {
    let mut input = Vec::new();
    if port.limits.silence_is_idle {
        read_more(stream, &mut input, FREE_BYTES).await?;
        *deadline = Instant::now() + port.limits.stall;
    } else {
        timeout_at(*deadline, read_more(stream, &mut input, FREE_BYTES)).await??;
    }
    Ok(input)
}

fn detect(input: &[u8]) -> Result<Transport, Malformed> {
    let transport = input.first().copied().and_then(Transport::detect);
    transport.ok_or(Malformed("the peer speaks none of Salt's transports"))
}

/// Appends from one to `most` bytes to `input`. It reads through the stack, so that a connection
/// holds no buffer while it waits.
pub(super) async fn read_more(
    stream: &mut (impl AsyncRead + Unpin),
    input: &mut Vec<u8>,
    most: usize,
) -> Result<(), End> {
    poll_fn(|context| {
        let mut space = [MaybeUninit::uninit(); READ_BYTES];
        let mut buffer = ReadBuf::uninit(&mut space[..most.min(READ_BYTES)]);
        ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer))?;
        input.extend_from_slice(buffer.filled());
        Poll::Ready(if buffer.filled().is_empty() { Err(End::Left) } else { Ok(()) })
    })
    .await
}
