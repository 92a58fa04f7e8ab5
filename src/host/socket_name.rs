//! Names of abstract Unix sockets, by which a process tells others that it is running.
//!
//! Like a firewall table, a name belongs to the network namespace. Unlike a file, it goes when its
//! process ends. Any user can take any name.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::Uid;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinHandle;

/// The wait after each client, so that no local user can keep the process busy.
const PAUSE: Duration = Duration::from_millis(10);

pub struct SocketName(String);

impl SocketName {
    pub fn new(purpose: &str, port: u16) -> Self {
        Self(format!("saltgate-{purpose}-{port}"))
    }

    /// Holds the name until the socket is dropped. It fails if another process holds it.
    pub fn claim(&self) -> io::Result<UnixDatagram> {
        UnixDatagram::bind_addr(&self.address()?)
    }

    /// Whether a process holds the name through [`SocketName::claim`].
    pub fn is_claimed(&self) -> bool {
        self.address().and_then(|name| UnixDatagram::unbound()?.connect_addr(&name)).is_ok()
    }

    /// Starts a task that gives each client an `answer`, and then hangs up.
    pub fn serve(
        &self,
        answer: impl Fn() -> Vec<u8> + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let listener = UnixListener::bind_addr(&self.address()?)?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        Ok(tokio::spawn(async move {
            loop {
                if let Ok((mut stream, _)) = listener.accept().await {
                    let bytes = answer();
                    _ = stream.write_all(&bytes).await;
                }
                tokio::time::sleep(PAUSE).await;
            }
        }))
    }

    /// Connects to [`SocketName::serve`]. The caller must check the user who serves.
    pub fn connect(&self) -> io::Result<(UnixStream, Uid)> {
        // Not blocking, or a stopped process with a full backlog would hold this call for ever.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.0.as_bytes())?)?;
        let owner = sockopt::socket_peercred(&socket)?.uid;
        Ok((socket.into(), owner))
    }

    fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(&self.0)
    }
}
