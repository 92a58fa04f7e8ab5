//! What saltgate itself asks of the master during a change, through the relay.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use saltgate_core::rekey::{PinJob, Record, Side};
use saltgate_core::relay::{Class, QueuedRequest, Relay};
use saltgate_proto::crypto::Signing;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::sealed;
use tokio::runtime::Runtime;
use tokio::sync::watch;

use crate::front::master_run::MasterRun;
use crate::local_client;

/// A stock 3008 master lists all keys for each job.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct MasterLink {
    relay: Arc<Relay>,
    runtime: Runtime,
    /// Its sender is dropped when the daemon stops.
    running: watch::Receiver<()>,
}

impl MasterLink {
    pub(super) fn new(relay: Arc<Relay>, running: watch::Receiver<()>) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        Ok(Self { relay, runtime, running })
    }

    /// Says whether the daemon still runs.
    pub(super) fn rest(&mut self, time: Duration) -> bool {
        let stop = self.running.changed();
        self.runtime.block_on(async { tokio::time::timeout(time, stop).await.is_err() })
    }

    /// As the `salt` command does, in the name of the master's user.
    pub(super) fn publish(&mut self, run: &MasterRun, job: &PinJob<'_>) -> anyhow::Result<()> {
        let key = local_client::user_key(&run.settings).context("cannot read the user's key")?;
        let user = run.settings.user.as_bytes();
        let load = job.packed(&[("cmd", b"publish"), ("key", &key), ("user", user)]);
        let reply = self.ask(&load)?;
        let load = sealed::map(&reply).and_then(|reply| reply.get("load")?.map().ok()?);
        match load.and_then(|load| load.bytes("jid")) {
            Some(_) => Ok(()),
            None => bail!("the master answers {}", Escaped(&reply[..reply.len().min(300)])),
        }
    }

    /// Salt signs its refusal of a bad id with the key that it signs pillar with. 3006 and 3007 read
    /// that from its file each time, and 3008 once at its start.
    pub(super) fn signing_side(
        &mut self,
        run: &MasterRun,
        record: &Record,
    ) -> anyhow::Result<Side> {
        let (encryption, signing) = run.terms.strongest_algorithms();
        let nonce = format!("{:032x}", rand::random::<u128>());
        let fields = [
            ("cmd", "_auth"),
            ("id", "../saltgate-asks-for-the-key"),
            ("nonce", &nonce),
            ("pub", ""),
            ("enc_algo", encryption),
            ("sig_algo", signing),
        ];
        let mut load = Packer::new(Dialect::Typed);
        load.map(fields.len());
        fields.iter().for_each(|(name, value)| _ = load.text(name).text(value));
        let reply = self.ask(&load.finish())?;
        let signs = |&side: &Side| {
            let (reply, scheme) = (sealed::map(&reply)?, Signing::named(Some(signing.as_bytes()))?);
            let key = record.half(side).key()?.ready(run.backend).ok()?;
            Some(key.verifies(scheme, reply.bytes("load")?, reply.bytes("sig")?))
        };
        let side = Side::ALL.into_iter().find(|side| signs(side) == Some(true));
        side.context("the master signs with neither key")
    }

    fn ask(&mut self, load: &[u8]) -> anyhow::Result<Vec<u8>> {
        let mut body = Packer::new(Dialect::Typed);
        body.map(3).text("enc").text("clear").text("version").uint(3).text("load").raw(load);
        let (sender, body) = (self.relay.sender("saltgate"), body.finish());
        let request =
            QueuedRequest { class: Class::Ordinary, sender, minion: None, content: None, body };
        let reply = self.runtime.block_on(async {
            let receipt = self.relay.submit(request)?;
            tokio::select! {
                reply = tokio::time::timeout(PATIENCE, receipt.reply(None)) => reply.ok()?,
                _ = self.running.changed() => None,
            }
        });
        reply.context("the master does not answer")
    }
}

/// The time in twenty digits, as Salt names its jobs.
pub(super) fn new_jid() -> String {
    let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    time.chars().filter(char::is_ascii_digit).collect()
}
