//! Events for a stock master's bus, in the form that its reactors expect.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use saltgate_core::store::Verb;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::wire::pack::{Dialect, Packer};

use crate::release::Release;

pub const SOCKET: &str = "master_event_pull.ipc";
const DEADLINE: Duration = Duration::from_secs(5);

/// One event, packed.
pub struct BusEvent {
    bytes: Vec<u8>,
    pub(super) id: MinionId,
    /// An accepted minion signed in. A storm is made of these.
    pub(super) is_routine: bool,
}

impl BusEvent {
    /// `salt/auth`, for the outcomes that Salt has one for.
    pub fn sign_in(
        id: &MinionId,
        key: &[u8],
        outcome: Outcome,
        is_held: bool,
        is_3008: bool,
    ) -> Option<Self> {
        let (result, act) = match outcome {
            Outcome::Accepted | Outcome::BadToken => (true, "accept"),
            // Salt has no such act. The usual reactor would answer `pend` by accepting the key.
            Outcome::Pending if is_held => (false, "hold"),
            Outcome::Pending => (true, "pend"),
            Outcome::Rejected => (false, "reject"),
            Outcome::Denied => (false, "denied"),
            Outcome::Full => (false, "full"),
            _ => return None,
        };
        Some(Self::new("salt/auth", result, act, id, Some(key), is_3008))
    }

    /// `salt/key`, as that release's `salt-key` words it.
    pub fn key_change(id: &MinionId, verb: Verb, key: Option<&[u8]>, is_3008: bool) -> Self {
        let act = match (verb, is_3008) {
            (Verb::Accept, false) => "accept",
            (Verb::Accept, true) => "accepted",
            (Verb::Reject, false) => "reject",
            (Verb::Reject, true) => "rejected",
            (Verb::Delete, _) => "delete",
        };
        Self::new("salt/key", true, act, id, key.filter(|_| is_3008), is_3008)
    }

    fn new(
        tag: &str,
        result: bool,
        act: &str,
        id: &MinionId,
        key: Option<&[u8]>,
        is_3008: bool,
    ) -> Self {
        let stamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut body = Packer::new(Dialect::Typed);
        body.raw(tag.as_bytes()).raw(b"\n\n").map(4 + usize::from(key.is_some()));
        body.text("result").boolean(result).text("act").text(act).text("id").text(id.as_str());
        body.text("_stamp").text(stamp.replace('Z', if is_3008 { "+00:00" } else { "" }));
        key.map(|key| body.text("pub").text(key));
        let mut frame = Packer::new(Dialect::Typed);
        let frame = frame.map(2).text("head").map(0).text("body").binary(&body.finish()).finish();
        let is_routine = (tag, act) == ("salt/auth", "accept");
        Self { bytes: frame, id: id.clone(), is_routine }
    }
}

/// The bus's socket. It connects when it has to.
pub struct BusSocket {
    path: PathBuf,
    stream: Option<UnixStream>,
    wants_lengths: bool,
}

impl BusSocket {
    /// For the master that uses `sock_dir`.
    pub fn new(sock_dir: &Path) -> Self {
        Self { path: sock_dir.join(SOCKET), stream: None, wants_lengths: true }
    }

    /// Frames events as that release reads them. An unknown one is taken to be current.
    pub fn for_release(self, release: Option<Release>) -> Self {
        Self { wants_lengths: release.is_none_or(Release::wants_event_lengths), ..self }
    }

    /// Writes one event. Nothing is acknowledged.
    pub fn send(&mut self, event: &BusEvent) -> io::Result<()> {
        let length = u32::try_from(event.bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
        let frame = [if self.wants_lengths { &length[..] } else { &[] }, &event.bytes].concat();
        // An old connection may have died with its reader, who then got none of this event.
        if self.stream.as_mut().is_some_and(|stream| stream.write_all(&frame).is_ok()) {
            return Ok(());
        }
        self.stream = None;
        let mut stream = UnixStream::connect(&self.path)?;
        stream.set_write_timeout(Some(DEADLINE))?;
        stream.write_all(&frame)?;
        self.stream = Some(stream);
        Ok(())
    }
}
