//! The `saltgate` command.

mod audit;
mod backup;
mod close_port;
mod config;
mod doctor;
mod export;
mod fleet;
mod fsck;
mod import;
mod join;
mod key;
mod logging;
mod manuals;
mod minions;
mod policy;
mod print;
mod prune;
mod redirect;
mod rekey;
mod restore;
mod salt_setup;
mod serve;
mod status;
mod store;
mod token;
mod top;
mod why;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use clap::{Args, Parser, Subcommand};
use saltgate_postgres::StoreUrl;
use saltgate_proto::crypto::Backend;
use saltgate_proto::text::shell_word;

pub use manuals::write_manuals_if_asked;
use print::{flag, note, print_json, say};

use crate::config::Config;
use crate::deployment::Deployment;

static LONG_VERSION: LazyLock<String> = LazyLock::new(|| {
    format!("{}\nRSA back end: {}", env!("CARGO_PKG_VERSION"), Backend::Auto.resolved().name())
});

/// A fast sign-in server for Salt minions.
#[derive(Parser)]
#[command(name = "saltgate", version, long_version = LONG_VERSION.as_str())]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Sign minions in
    Serve(serve::Arguments),
    /// List, accept, reject and delete minion keys, as salt-key does
    Key(Box<key::Arguments>),
    /// Make, list and revoke the tokens that admit new minions
    #[command(subcommand)]
    Token(Box<token::Command>),
    /// Set minions up to join with a signed token or a certificate
    #[command(subcommand)]
    Join(Box<join::Command>),
    /// Try the rules that accept, reject or hold new minions
    #[command(subcommand)]
    Policy(policy::Command),
    /// Show what happened at a minion's latest sign-ins, and how to fix a failure
    Why(why::Arguments),
    /// List keys with when and where their minions were seen
    Minions(minions::Arguments),
    /// Delete the keys of minions that have not been seen for a time
    Prune(prune::Arguments),
    /// Replace the master's key, without touching a minion by hand
    #[command(subcommand)]
    Rekey(rekey::Command),
    /// Print the audit log of changes to keys, tokens and the publish key
    Audit(audit::Arguments),
    /// Take over a Salt master's keys
    Import(import::Arguments),
    /// Write a key folder that a stock Salt master starts on
    Export(export::Arguments),
    /// Write all state to one file, even while the daemon serves
    Backup(backup::Arguments),
    /// Check a backup, and restore the state from it
    Restore(restore::Arguments),
    /// Move the state into a database that several masters or nodes share, or back out
    #[command(subcommand)]
    Store(store::Command),
    /// Check this host's limits, files, keys, engine and ports, and name remedies
    Doctor(Common),
    /// Find damage in the state folder, and set it aside when asked
    Fsck(fsck::Arguments),
    /// Prepare a stock salt-master for saltgate to stand in front of it
    SaltSetup(salt_setup::Arguments),
    /// Close the master's moved port to other hosts, as salt-setup and serve do by themselves
    ClosePort(close_port::Arguments),
    /// Send some subnets' minions to saltgate, with nftables, for as long as it answers
    Redirect(redirect::Arguments),
    /// Work with the settings file
    #[command(subcommand)]
    Config(config::Command),
    /// Print the running daemon's events as JSON lines
    Events(Location),
    /// Show how the running daemon is doing
    Status(Common),
    /// Watch rate, queue, latency, the noisiest sources and pending keys
    Top(top::Arguments),
}

/// The flags that tell a command which settings and state to use.
#[derive(Args, Clone)]
struct Location {
    /// The folder of the master key and the minion keys [default: /var/lib/saltgate, or
    /// ~/.local/state/saltgate for an ordinary user if that is missing]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Keys, tokens, history and audit log are in this database, which several masters or nodes share:
    /// postgres://USER@HOST:PORT/DATABASE. Put its password in SALTGATE_STORE_PASSWORD
    // Parsed later, since clap would quote a wrong one with its password.
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// The settings file [default: /etc/saltgate/saltgate.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Work with the stock Salt master whose settings are in this folder, such as /etc/salt
    /// [default: the master that the state folder has recorded]
    #[arg(long, value_name = "ETC")]
    salt_config: Option<PathBuf>,
}

impl Location {
    /// The settings file, under these flags.
    fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::load_for(self.config.as_deref(), self.state_dir.as_deref())?;
        config.salt_config = self.salt_config.clone().or(config.salt_config);
        config.store = self.store()?.or(config.store);
        Ok(config)
    }

    fn resolve(&self) -> anyhow::Result<Deployment> {
        Deployment::resolve(self.config()?)
    }

    fn store(&self) -> anyhow::Result<Option<StoreUrl>> {
        Ok(self.store.clone().map(StoreUrl::try_from).transpose()?)
    }

    /// The flags that were given, each after a space, for a command that the user may paste.
    fn flags(&self) -> String {
        let given = [
            ("state-dir", &self.state_dir),
            ("config", &self.config),
            ("salt-config", &self.salt_config),
        ];
        let store = self.store().ok().flatten();
        let store = store.map(|url| format!(" --store {}", shell_word(&url.to_string())));
        given.into_iter().map(|(name, path)| flag(name, path.as_deref())).chain(store).collect()
    }
}

/// The flags of a command that reports, as text or as JSON.
#[derive(Args)]
struct Common {
    #[command(flatten)]
    location: Location,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    if let Some(status) = write_manuals_if_asked::<Cli>() {
        return status;
    }
    // For every command, since each may have a passphrase in its environment.
    if let Err(error) = saltgate_core::os::core_dumps::forbid() {
        note(format!("saltgate: cannot turn core dumps off: {error}"));
    }
    let result = match Cli::parse().command {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Key(arguments) => key::run(&arguments),
        Command::Token(command) => token::run(&command),
        Command::Join(command) => join::run(&command),
        Command::Policy(command) => policy::run(&command),
        Command::Why(arguments) => why::run(&arguments),
        Command::Minions(arguments) => minions::run(&arguments),
        Command::Prune(arguments) => prune::run(&arguments),
        Command::Rekey(command) => rekey::run(&command),
        Command::Audit(arguments) => audit::run(&arguments),
        Command::Import(arguments) => import::run(&arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Backup(arguments) => backup::run(&arguments),
        Command::Restore(arguments) => restore::run(&arguments),
        Command::Store(command) => store::run(&command),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Fsck(arguments) => fsck::run(&arguments),
        Command::SaltSetup(arguments) => salt_setup::run(&arguments),
        Command::ClosePort(arguments) => close_port::run(&arguments),
        Command::Redirect(arguments) => redirect::run(&arguments),
        Command::Config(command) => config::run(&command),
        Command::Events(location) => status::events(&location),
        Command::Status(arguments) => status::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
    };
    // A reader such as `head` has all that it wants.
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    let failure = result.err().filter(|error| !error.downcast_ref().is_some_and(is_broken_pipe));
    logging::finish(failure.as_ref().map(|error| format!("saltgate: {error:#}")));
    if failure.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
