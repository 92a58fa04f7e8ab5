//! `saltgate rekey`.

mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand};
use saltgate_core::audit::Actor;
use saltgate_core::rekey::{ChangeRecords, NewKey, Record, Side};
use saltgate_core::secrets::key_files::{self, KeyFiles};
use saltgate_core::store::Store;
use saltgate_proto::crypto::{PRIVATE_KEY_BITS, PrivateKey};
use saltgate_proto::text::Escaped;
use saltgate_stock_master::user::become_master_user;

use super::print::confirmed;
use super::{Common, Location, note, say};
use crate::daemon::admin::control;
use crate::deployment::Deployment;
use crate::ops::rekey::{self, KnownPins};

/// In this time every running node of a database hears of a step, or stops serving.
const SPREADING: Duration = Duration::from_millis(1500);
/// And in this time it has written down the pins that it has learned.
const SHARING: Duration = Duration::from_millis(600);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make a new master key, and answer each minion under the key that it pins
    Start(Start),
    /// Show how many minions pin each key, and who is left
    Status(Common),
    /// Retire the key that minions no longer pin, and delete its private key
    Finish {
        #[command(flatten)]
        step: Step,
        /// Continue although some minions still pin the other key. They are locked out
        #[arg(long)]
        force: bool,
    },
    /// Take every minion back to the old key
    Abort(Step),
}

#[derive(Args)]
pub(super) struct Step {
    #[command(flatten)]
    location: Location,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
}

#[derive(Args)]
pub(super) struct Start {
    #[command(flatten)]
    step: Step,
    /// The size of the new key [default: that of the old key, or keysize if that is larger]
    #[arg(long, value_name = "N")]
    bits: Option<usize>,
    /// Use the private key in this PEM file, and make none
    #[arg(long, value_name = "FILE", conflicts_with = "bits")]
    key: Option<PathBuf>,
    /// That key's signature, for a master whose signing key is on another host
    #[arg(long, value_name = "FILE", requires = "key")]
    signature: Option<PathBuf>,
}

/// One host's master key, and the minions that pin it.
struct Host {
    deployment: Deployment,
    keys: Store,
    /// The place of the audit log.
    state: Store,
    has_master: bool,
    /// For the commands that are printed.
    flags: String,
}

pub(super) fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Start(arguments) => Host::open(&arguments.step.location)?.start(arguments),
        Command::Status(common) => Host::open(&common.location)?.status(common.json),
        Command::Finish { step, force } => Host::open(&step.location)?.finish(step, *force),
        Command::Abort(step) => Host::open(&step.location)?.abort(step),
    }
}

impl Step {
    fn confirm(&self, what: impl std::fmt::Display) -> anyhow::Result<()> {
        if !self.yes {
            say(what);
            ensure!(confirmed()?, "nothing was changed");
        }
        Ok(())
    }
}

impl Host {
    fn open(location: &Location) -> anyhow::Result<Self> {
        let deployment = location.resolve()?;
        let (keys, state) = (deployment.open_keys()?, deployment.open_state()?);
        let has_master = deployment.master()?.is_some();
        Ok(Self { deployment, keys, state, has_master, flags: location.flags() })
    }

    /// In front of a master, this process becomes its user, as the daemon does.
    fn records(&self) -> anyhow::Result<(ChangeRecords, Option<Record>, Actor)> {
        let actor = Actor::this_user("rekey");
        self.deployment.master()?.iter().try_for_each(|it| become_master_user(&it.user))?;
        let records = rekey::records(&self.deployment, &self.state)?;
        records.mend()?;
        let latest = records.latest()?;
        Ok((records, latest, actor))
    }

    fn start(&self, arguments: &Start) -> anyhow::Result<()> {
        let read = |path: &Option<PathBuf>| path.as_deref().map(key_files::read).transpose();
        let (given, signature) = (read(&arguments.key)?, read(&arguments.signature)?);
        let (records, latest, actor) = self.records()?;
        let files = records.home.key_files()?;
        let given =
            given.map(|pem| KeyFiles::plain(&pem, files.passphrase.as_deref(), files.backend));
        let given = given.transpose().context("cannot use --key")?;
        let record = match latest.filter(|record| !record.is_finished) {
            Some(record) => {
                let new = record.half(Side::New).key().context("the new key is damaged")?;
                let is_other = |(key, _): &(PrivateKey, _)| *key.public() != new;
                ensure!(
                    arguments.bits.is_none_or(|it| it == new.bits()) && !given.iter().any(is_other),
                    "a change to another key, of {} bits, is under way; finish that first, after \
                     `saltgate rekey abort` if you do not want it",
                    new.bits()
                );
                self.turn(&records, record, Side::New, (&arguments.step, &actor))?
            }
            None => {
                let own = files.load()?.key.public().bits();
                let bits =
                    arguments.bits.unwrap_or(own.max(self.deployment.config.master_key().bits));
                ensure!(
                    given.is_some()
                        || (PRIVATE_KEY_BITS.contains(&bits) && bits.is_multiple_of(128)),
                    "--bits must be a multiple of 128 from 2048 to 8192, such as 4096"
                );
                if let Some(table) = &records.table {
                    ensure!(!table.masters_have_own_keys()?, OWN_KEYS);
                    note(THROUGH_DATABASE);
                }
                self.survey()?;
                arguments.step.confirm("This gives the master a new key.")?;
                let pem = match given {
                    Some((_, pem)) => pem,
                    None => PrivateKey::generate_pem(bits, None)?,
                };
                let record = records
                    .start(NewKey { pem, signature: signature.map(|it| it.to_vec()) }, &actor)?;
                self.let_spread();
                record
            }
        };
        self.install(&records, &record)
    }

    fn abort(&self, step: &Step) -> anyhow::Result<()> {
        let (records, latest, actor) = self.records()?;
        match latest {
            Some(record) if !record.is_finished => {
                self.install(&records, &self.turn(&records, record, Side::Old, (step, &actor))?)
            }
            Some(record) if record.wanted == Side::Old => self.status(false),
            Some(_) => bail!("the last change is finished, and its old key is gone"),
            None => bail!(NO_CHANGE),
        }
    }

    fn turn(
        &self,
        records: &ChangeRecords,
        last: Record,
        wanted: Side,
        (step, actor): (&Step, &Actor),
    ) -> anyhow::Result<Record> {
        if last.wanted == wanted {
            return Ok(last);
        }
        // Only going forward again is asked about: an abort must work in a hurry, and can be undone.
        if wanted == Side::New {
            step.confirm("This takes every minion to the new key again.")?;
        }
        records.turn(&last, wanted, actor).inspect(|_| self.let_spread())
    }

    fn install(&self, records: &ChangeRecords, record: &Record) -> anyhow::Result<()> {
        let side = record.wanted.name();
        say(format!("Minions are answered under the key that they pin, and go to the {side} key."));
        let key = record.half(record.wanted).fingerprint();
        key.iter().for_each(|it| say(format!("Its fingerprint: {it}")));
        if self.has_master && records.install(record)? {
            say(format!("The {side} key is installed for the master."));
        }
        say(self.next_step(record, None)?);
        Ok(())
    }

    /// Names the minions that a job cannot move.
    fn survey(&self) -> anyhow::Result<()> {
        if !self.has_master {
            return Ok(());
        }
        let ask = |begin| {
            let report = control::rekey_survey(self.state.disk(), begin)?;
            report.context("saltgate is not running; rekey needs it in front of the running master")
        };
        let mut report = ask(true)?;
        note(format!("Asking {} minions about their settings ...", report.accepted));
        while !report.is_done && report.failure.is_none() {
            std::thread::sleep(BETWEEN_LOOKS);
            report = ask(false)?;
        }
        if let Some(failure) = &report.failure {
            bail!("cannot send a job to the minions: {}", Escaped(failure.as_bytes()));
        }
        report::survey(&report);
        Ok(())
    }

    fn finish(&self, step: &Step, force: bool) -> anyhow::Result<()> {
        let (records, latest, actor) = self.records()?;
        let record = latest.context(NO_CHANGE)?;
        if record.is_finished {
            return self.status(false);
        }
        let (wanted, leaving) = (record.wanted.name(), record.wanted.other().name());
        let known = self.known_pins()?.filter(|known| known.record == record);
        let known = known.context("another command has just taken a step; run this again")?;
        let progress = known.progress(&self.keys)?;
        report::left(&known, &progress, usize::MAX)?;
        ensure!(
            force || progress.left.is_empty(),
            "{} accepted minions are not known to pin the {wanted} key; wait for them, delete the \
             keys of hosts that are gone, or add --force to lock them out",
            progress.left.len()
        );
        let behind = self.masters_behind(&record)?;
        ensure!(force || behind.is_none(), "{}; or add --force", behind.unwrap_or_default());
        step.confirm(format_args!("This removes the {leaving} key for good."))?;
        records.finish(&record, &actor)?;
        self.let_spread();
        say(format!("The {leaving} key is retired, and the publish key is rotated."));
        say("Next: take a new backup. Older backups hold the retired key.");
        Ok(())
    }

    /// What to do about the masters that do not run on the wanted key yet.
    fn masters_behind(&self, record: &Record) -> anyhow::Result<Option<String>> {
        let Some(master) = self.deployment.master()? else { return Ok(None) };
        let (step, flags) =
            (if record.wanted == Side::New { "start" } else { "abort" }, &self.flags);
        let home = saltgate_stock_master::MasterKeyHome::find(master, Default::default());
        if home.installed_key()? != record.half(record.wanted).key() {
            return Ok(Some(format!(
                "run `saltgate rekey {step}{flags}` here, and restart salt-master"
            )));
        }
        if !home.has_started_on_it() {
            return Ok(Some(
                "restart salt-master now; minions may have no pillar until then".into(),
            ));
        }
        let table = self.state.rekey_table();
        let names =
            table.map(|it| it.masters_behind(record.serial)).transpose()?.unwrap_or_default();
        Ok((!names.is_empty()).then(|| {
            let names = names.join(", ");
            format!(
                "on each of these masters, run `saltgate rekey {step}` and restart salt-master: {}",
                Escaped(names.as_bytes())
            )
        }))
    }

    fn known_pins(&self) -> anyhow::Result<Option<KnownPins>> {
        if self.state.is_shared() {
            std::thread::sleep(SHARING);
        }
        KnownPins::read(&self.state, self.has_master)
    }

    fn let_spread(&self) {
        if self.state.is_shared() {
            std::thread::sleep(SPREADING);
        }
    }
}

const NO_CHANGE: &str =
    "no change of the master key is under way; `saltgate rekey start` begins one";
const OWN_KEYS: &str = "rekey needs masters with one key, and these have keys of their own. Their \
    minions take any key that master_sign.pem has signed, so just replace a master's key files";
const THROUGH_DATABASE: &str = "The other hosts get the new key through the database, encrypted \
    with the old key. If the old key is stolen, first lock the thief out of the database and its backups.";
