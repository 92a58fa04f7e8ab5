//! salt-key's flags, and the few that saltgate adds.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::builder::BoolishValueParser;
use clap::error::ErrorKind;
use clap::{ArgAction, Args, ValueEnum};
use saltgate_core::audit::Origins;
use saltgate_core::state::Folder;
use saltgate_core::store::{Selection, Store, Verb};
use saltgate_proto::subnet::Subnet;
use saltgate_proto::text::Escaped;

use super::finger::{AnyFingerprint, HashType};
use super::output;
use super::salt_flags::SaltFlags;
use crate::cli::{Location, note};
use crate::deployment::Deployment;

// As salt-key does, it takes the start of a long flag, and the last of a repeated one.
#[derive(Args)]
#[command(infer_long_args = true, args_override_self = true)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    location: Location,
    /// The same as --salt-config [default: $SALT_CONFIG_DIR, without --state-dir and --store]
    #[arg(short, long, value_name = "ETC", conflicts_with = "salt_config")]
    config_dir: Option<PathBuf>,
    /// Do not ask before a change
    #[arg(short, long)]
    pub(super) yes: bool,
    /// With -y, print only what goes wrong with a change
    #[arg(short, long)]
    pub(super) quiet: bool,
    /// Have the daemon make a new publish key after a key is deleted, rejected or replaced
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) rotate_aes_key: bool,
    /// Keep the master's cached grains, pillar and mine of a deleted minion
    #[arg(long, value_name = "BOOL", default_value_t = false, action = ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub(super) preserve_minions: bool,
    /// The hash of fingerprints [default: the master's hash_type, or else sha256]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    hash_type: Option<HashType>,
    #[command(flatten)]
    actions: Actions,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    pub(super) generation: Generation,
    #[command(flatten)]
    pub(super) output: output::Options,
    #[command(flatten)]
    pub(super) salt_flags: SaltFlags,
    /// Caught, so that the error can name the flag that was meant.
    #[arg(hide = true)]
    stray: Vec<String>,
}

#[derive(Args)]
#[group(multiple = false)]
#[command(next_help_heading = "Actions")]
struct Actions {
    /// List the keys in one state: acc, pre (or un), rej, den or all
    #[arg(short, long, value_name = "STATE", value_parser = folders_named)]
    list: Option<&'static [Folder]>,
    /// List all keys (the default)
    #[arg(short = 'L', long)]
    list_all: bool,
    /// Accept pending keys. GLOB may be a comma-separated list
    #[arg(short, long, value_name = "GLOB")]
    accept: Option<String>,
    /// Accept all pending keys
    #[arg(short = 'A', long)]
    accept_all: bool,
    /// Reject pending keys
    #[arg(short, long, value_name = "GLOB")]
    reject: Option<String>,
    /// Reject all pending keys
    #[arg(short = 'R', long)]
    reject_all: bool,
    /// Delete keys, in every state
    #[arg(short, long, value_name = "GLOB")]
    delete: Option<String>,
    /// Delete all keys
    #[arg(short = 'D', long)]
    delete_all: bool,
    /// Print public keys
    #[arg(short, long, value_name = "GLOB")]
    print: Option<String>,
    /// Print all public keys
    #[arg(short = 'P', long)]
    print_all: bool,
    /// Print fingerprints
    #[arg(short, long, value_name = "GLOB")]
    finger: Option<String>,
    /// Print all fingerprints, the master's among them
    #[arg(short = 'F', long)]
    finger_all: bool,
    /// Make the key pair NAME.pem and NAME.pub
    #[arg(long, value_name = "NAME")]
    gen_keys: Option<String>,
    /// Sign the master's public key, and write master_pubkey_signature
    #[arg(long)]
    gen_signature: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Choosing keys")]
struct Choice {
    /// Also reject accepted keys
    #[arg(long)]
    include_accepted: bool,
    /// Also accept rejected keys
    #[arg(long)]
    include_rejected: bool,
    /// Also accept or reject denied keys
    #[arg(long)]
    include_denied: bool,
    /// Both --include-accepted and --include-rejected
    #[arg(long)]
    include_all: bool,
    /// Take GLOB as one id, with no wildcards and no list
    #[arg(long)]
    literal: bool,
    /// Choose only keys with this fingerprint
    #[arg(long, value_name = "FINGERPRINT", conflicts_with_all = ["gen_keys", "gen_signature"])]
    #[arg(value_parser = AnyFingerprint::parse)]
    with_finger: Option<AnyFingerprint>,
    /// With -d or -D: only pending keys that came from this address or range, such as 10.1.0.0/16
    #[arg(long, value_name = "RANGE")]
    pending_from: Option<Subnet>,
    /// With -d or -D: only pending keys that have waited longer than this, such as 2h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pending_older_than: Option<Duration>,
}

#[derive(Args)]
#[command(next_help_heading = "Making keys")]
pub(super) struct Generation {
    /// Where --gen-keys writes
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub gen_keys_dir: PathBuf,
    /// The size of a new key, 2048 to 8192 [default: 2048; for a signing key, the keysize setting]
    #[arg(long, value_name = "BITS", value_parser = clap::value_parser!(u16).range(2048..=8192))]
    pub keysize: Option<u16>,
    /// The key that signs [default: master_sign.pem in the state folder]
    #[arg(long = "priv", value_name = "FILE")]
    pub private: Option<PathBuf>,
    /// The key to sign [default: master.pub in the state folder]
    #[arg(long = "pub", value_name = "FILE")]
    pub public: Option<PathBuf>,
    /// The folder for the signature [default: the state folder]
    #[arg(long, value_name = "DIR")]
    pub signature_path: Option<PathBuf>,
    /// Make the signing key if the state folder has none
    #[arg(long)]
    pub auto_create: bool,
    /// The minions' signing_algorithm
    #[arg(long, value_name = "NAME", default_value = "PKCS1v15-SHA1", ignore_case = true)]
    pub signing_algorithm: SigningAlgorithm,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum SigningAlgorithm {
    #[value(name = "PKCS1v15-SHA1", alias = "sha1")]
    Sha1,
    #[value(name = "PKCS1v15-SHA224", alias = "sha224")]
    Sha224,
}

/// The one thing that the flags ask for. No pattern means every key.
pub(super) enum Task<'a> {
    List(&'static [Folder]),
    Print(Option<&'a str>),
    Finger(Option<&'a str>),
    Change(Verb, Option<&'a str>),
    GenerateKeys(&'a str),
    GenerateSignature,
    Version,
}

impl Arguments {
    pub(super) fn task(&self) -> Result<Task<'_>, clap::Error> {
        self.salt_flags.refuse_unsupported()?;
        let a = &self.actions;
        let [accept, reject, delete, print, finger] =
            [&a.accept, &a.reject, &a.delete, &a.print, &a.finger].map(Option::as_deref);
        let with_pattern = [
            ('a', accept, a.accept_all, Task::Change(Verb::Accept, accept)),
            ('r', reject, a.reject_all, Task::Change(Verb::Reject, reject)),
            ('d', delete, a.delete_all, Task::Change(Verb::Delete, delete)),
            ('p', print, a.print_all, Task::Print(print)),
            ('f', finger, a.finger_all, Task::Finger(finger)),
        ];
        let chosen = with_pattern.into_iter().find(|(_, glob, all, _)| glob.is_some() || *all);
        let stray = self.stray.first().map(|stray| Escaped(stray.as_bytes()));
        // Salt's own manual has `salt-key -F master`.
        if let Some(stray) =
            stray.filter(|_| a.finger_all || a.print_all || a.list_all || a.list.is_some())
        {
            note(format!("saltgate: '{stray}' is ignored, as it is by salt-key"));
        } else if let Some(stray) = stray {
            let problem = match chosen {
                Some((flag, _, true, _)) => format!(
                    "-{} means every key and takes no name; did you mean `-{flag} {stray}`?",
                    flag.to_ascii_uppercase()
                ),
                _ => {
                    format!("unexpected argument '{stray}'; quote globs, and join ids with commas")
                }
            };
            return Err(clap::Error::raw(ErrorKind::UnknownArgument, problem + "\n"));
        }
        if self.takes_only_pending() && delete.is_none() && !a.delete_all {
            let problem = "--pending-from and --pending-older-than go with -d or -D\n";
            return Err(clap::Error::raw(ErrorKind::ArgumentConflict, problem));
        }
        Ok(match (chosen, &a.gen_keys) {
            _ if self.salt_flags.version => Task::Version,
            (Some((.., task)), _) => task,
            (_, Some(name)) => Task::GenerateKeys(name),
            _ if a.gen_signature => Task::GenerateSignature,
            _ => Task::List(a.list.unwrap_or(&Folder::ALL)),
        })
    }

    pub(super) fn location(&self) -> Location {
        let Location { salt_config, state_dir, store, .. } = &self.location;
        // As for salt-key. Otherwise a script would change the keys of another master.
        let inherited = std::env::var_os("SALT_CONFIG_DIR")
            .filter(|etc| !etc.is_empty() && state_dir.is_none() && store.is_none());
        let salt_config =
            self.config_dir.clone().or(salt_config.clone()).or(inherited.map(PathBuf::from));
        Location { salt_config, ..self.location.clone() }
    }

    pub(super) fn hash_type(&self, deployment: &Deployment) -> anyhow::Result<HashType> {
        self.hash_type.map_or_else(|| HashType::of(deployment), Ok)
    }

    /// The keys that `pattern` and the flags choose.
    pub(super) fn selection(
        &self,
        pattern: Option<&str>,
        store: &Store,
    ) -> anyhow::Result<Selection> {
        let selection = match pattern {
            Some(name) if self.choice.literal => Selection::literal(name),
            _ => Selection::patterns(pattern.unwrap_or("*")),
        };
        let selection = self.narrow(selection, store)?;
        match &self.choice.with_finger {
            Some(fingerprint) => fingerprint.narrow(selection, store),
            None => Ok(selection),
        }
    }

    fn takes_only_pending(&self) -> bool {
        self.choice.pending_from.is_some() || self.choice.pending_older_than.is_some()
    }

    /// The part of `selection` that has the address and the age that are asked for, if any are.
    fn narrow(&self, selection: Selection, store: &Store) -> anyhow::Result<Selection> {
        if !self.takes_only_pending() {
            return Ok(selection);
        }
        let Choice { pending_from, pending_older_than, .. } = self.choice;
        let files = selection.files(store, Folder::Pending)?.into_iter();
        let old = files
            .filter(|(_, seen)| pending_older_than.is_none_or(|age| seen.identity.age() > age));
        let mut ids = BTreeSet::from_iter(old.map(|(id, _)| id));
        if let Some(range) = pending_from {
            let audit = store.audit().context("without an audit log, no key's address is known")?;
            let origins = Origins::default().of(audit, &ids)?.into_iter();
            ids = origins
                .filter(|(from, ..)| Subnet::allow(&[range], *from))
                .map(|(.., id)| id)
                .collect();
        }
        Ok(Selection::of(ids))
    }

    /// The folders that `verb` takes keys from, in the order in which salt-key names them.
    pub(super) fn folders(&self, verb: Verb) -> Vec<Folder> {
        let choice = &self.choice;
        let opposite = match verb {
            Verb::Accept => (Folder::Rejected, choice.include_rejected || choice.include_all),
            Verb::Reject => (Folder::Accepted, choice.include_accepted || choice.include_all),
            Verb::Delete if self.takes_only_pending() => return vec![Folder::Pending],
            Verb::Delete => {
                return vec![Folder::Accepted, Folder::Pending, Folder::Rejected, Folder::Denied];
            }
        };
        let folders = [(Folder::Pending, true), opposite, (Folder::Denied, choice.include_denied)];
        folders.into_iter().filter_map(|(folder, included)| included.then_some(folder)).collect()
    }
}

fn folders_named(state: &str) -> Result<&'static [Folder], &'static str> {
    let prefixes: [(&str, &[Folder]); 6] = [
        ("acc", &[Folder::Accepted]),
        ("pre", &[Folder::Pending]),
        ("un", &[Folder::Pending]),
        ("rej", &[Folder::Rejected]),
        ("den", &[Folder::Denied]),
        ("all", &Folder::ALL),
    ];
    let found = prefixes.into_iter().find(|(prefix, _)| state.starts_with(prefix));
    found.map(|(_, folders)| folders).ok_or("use acc, pre, un, rej, den or all")
}
