//! Closing the master's moved port to other hosts, and keeping it closed.

use std::collections::BTreeSet;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use saltgate_stock_master::settings::paths::{self, is_set_up};
use sha2::{Digest, Sha256};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

use super::record::Record;
use super::{Ports, drop_in};
use crate::host::firewall::{self, Changes, Rules, Table};
use crate::host::sockets::PortUse;

/// How often the master's files are read again, if the firewall does not change.
const ROUND: Duration = Duration::from_secs(5);
/// The least time between two rounds, however often it does.
const PAUSE: Duration = Duration::from_millis(250);

/// The firewall table of one master.
pub struct PortCloser {
    pub(super) etc: PathBuf,
    /// What sets this master's table and unit apart from another's. `/etc/salt` has none.
    pub(super) tag: Option<String>,
    pub table: Table,
}

impl PortCloser {
    pub fn of(etc: &Path) -> anyhow::Result<Self> {
        let etc = paths::absolute(etc)?;
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let tag = (real(&etc) != real("/etc/salt".as_ref()))
            .then(|| hex::encode(&Sha256::digest(real(&etc).as_os_str().as_bytes())[..4]));
        let suffix = tag.as_ref().map(|tag| format!("_{tag}")).unwrap_or_default();
        Ok(Self { etc, tag, table: Table::named(format!("saltgate_closed{suffix}")) })
    }

    /// Makes the table agree with the master's files, and gives the ports that it then closes.
    pub async fn close(&self) -> anyhow::Result<BTreeSet<u16>> {
        Ok(self.bring_up_to_date().await?.0)
    }

    /// The same, and whether that took a change.
    async fn bring_up_to_date(&self) -> anyhow::Result<(BTreeSet<u16>, bool)> {
        let rules = self.table.rules().await?;
        let closed = rules.as_ref().map(Rules::ports).unwrap_or_default();
        let wanted = self.wanted(&closed)?;
        let is_right = rules.map_or(wanted.is_empty(), |rules| {
            closed == wanted && wanted.iter().all(|port| rules.closes(*port, true))
        });
        if !is_right {
            self.table.close(&wanted).await?;
        }
        Ok((wanted, !is_right))
    }

    fn wanted(&self, closed: &BTreeSet<u16>) -> anyhow::Result<BTreeSet<u16>> {
        let ports = match Ports::read(&self.etc) {
            Ok(ports) => ports,
            // Salt starts on some files that saltgate refuses, and then obeys the drop-in.
            Err(error) => {
                let Some(record) = Record::read(&self.etc)? else { return Ok(BTreeSet::new()) };
                let moved = drop_in::moved_port(&record.drop_in).ok_or(error)?;
                let is_ours = record.firewalled_port != Some(moved);
                return Ok(closed.iter().copied().chain([moved]).filter(|_| is_ours).collect());
            }
        };
        let of_minions = ports.of_minions();
        let mut wanted = BTreeSet::from_iter(ports.to_close());
        // A master keeps its port until it is restarted, whatever its files say by now.
        if is_set_up(&self.etc) && !ports.has_own_firewall {
            for port in closed.difference(&of_minions) {
                if PortUse::of(*port)?.listeners.iter().any(|address| !address.is_loopback()) {
                    wanted.insert(*port);
                }
            }
        }
        Ok(wanted)
    }

    /// Closes the port again whenever it has been opened, as by `nft flush ruleset`.
    pub async fn keep_closed(&self) -> ! {
        let changes = Changes::subscribe().inspect_err(|error| {
            tracing::warn!(%error, "cannot follow the firewall, so it is checked each {ROUND:?}");
        });
        let (mut signs, mut reported) = (Vec::new(), None);
        loop {
            let closed = match self.bring_up_to_date().await {
                Ok((ports, changed)) => {
                    if changed {
                        tracing::info!(
                            ?ports,
                            "set the ports that are closed to other hosts again"
                        );
                    }
                    reported = None;
                    ports
                }
                Err(error) => {
                    let error = format!("{error:#}");
                    if reported.as_ref() != Some(&error) {
                        tracing::error!(error, "cannot keep the master's port closed");
                    }
                    reported = Some(error);
                    BTreeSet::new()
                }
            };
            show_signs(&mut signs, &closed);
            sleep(PAUSE).await;
            match &changes {
                Ok(changes) => _ = tokio::time::timeout(ROUND, changes.next()).await,
                Err(_) => sleep(ROUND).await,
            }
        }
    }

    /// What closes `port`, or `None` if no rule is sure to. It fails if the rules cannot be read.
    pub async fn closed_by(&self, port: u16, ipv6_too: bool) -> anyhow::Result<Option<String>> {
        match self.table.rules().await {
            Ok(Some(rules)) if rules.closes(port, ipv6_too) => Ok(Some(self.table.to_string())),
            Ok(_) => {
                let is_closed = firewall::all_rules().await?.closes(port, ipv6_too);
                Ok(is_closed.then(|| "a rule of your own".into()))
            }
            Err(_) if has_sign(port).await => Ok(Some("`saltgate close-port --keep`".into())),
            Err(error) => Err(error),
        }
    }
}

/// Only root can read the rules, so a socket tells other users that `port` is kept closed. Like
/// the table, its name belongs to the network namespace, and it goes when its process does.
fn sign(port: u16) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("saltgate-closed-{port}"))
}

/// A sign that another process has up already is tried again in the next round.
fn show_signs(signs: &mut Vec<(u16, tokio::task::JoinHandle<()>)>, closed: &BTreeSet<u16>) {
    signs.extract_if(.., |(port, _)| !closed.contains(port)).for_each(|(_, task)| task.abort());
    for &port in closed {
        let bind = || {
            let listener = std::os::unix::net::UnixListener::bind_addr(&sign(port)?)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        if let Ok(listener) = bind() {
            let answer = async move {
                loop {
                    drop(listener.accept().await);
                    sleep(Duration::from_millis(10)).await;
                }
            };
            signs.push((port, tokio::spawn(answer)));
        }
    }
}

/// Anyone can take the name, so only root's sign counts.
async fn has_sign(port: u16) -> bool {
    let Ok(sign) = sign(port) else { return false };
    let name = [b"\0", sign.as_abstract_name().unwrap_or_default()].concat();
    let stream = UnixStream::connect(std::ffi::OsStr::from_bytes(&name)).await;
    stream.and_then(|stream| stream.peer_cred()).is_ok_and(|peer| peer.uid() == 0)
}
