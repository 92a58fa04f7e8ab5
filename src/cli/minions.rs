//! `saltgate minions`.

use std::net::IpAddr;
use std::time::Duration;

use clap::Args;
use clap::builder::PossibleValuesParser;
use saltgate_core::os::clock;
use saltgate_core::state::Folder;
use saltgate_core::store::Selection;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::subnet::Subnet;
use saltgate_proto::text::Escaped;
use serde::Serialize;

use super::Common;
use super::fleet::Fleet;
use super::print::{cell, print_json, print_table_with, timestamp};
use crate::history::{KeyFile, MinionSummary, key_files, map_attempts};
use crate::ops::rekey::pin_name;

#[derive(Args)]
pub(super) struct Arguments {
    /// Only these ids: a glob, or a comma-separated list
    #[arg(default_value = "*", hide_default_value = true)]
    glob: String,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    filters: Filters,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
struct Filters {
    /// Only keys in these states
    #[arg(long, value_delimiter = ',', value_parser = Folder::ALL.map(Folder::name))]
    state: Vec<String>,
    /// Only the key with this fingerprint
    #[arg(long, value_name = "FINGERPRINT")]
    with_finger: Option<Fingerprint>,
    /// Only minions last seen at this address, or in this subnet
    #[arg(long, value_name = "SUBNET")]
    address: Option<Subnet>,
    /// Only minions last seen on this transport
    #[arg(long, value_parser = ["zeromq", "tcp", "ws"])]
    transport: Option<String>,
    /// Only minions that this minimum_auth_version would lock out
    #[arg(long, value_name = "VERSION")]
    protocol_below: Option<u8>,
    /// Only minions seen in this time, such as 1h
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    seen_within: Option<Duration>,
    /// Only minions not seen in this time, such as 30d, or never
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    unseen: Option<Duration>,
    /// Only minions that were never seen
    #[arg(long)]
    never_seen: bool,
    /// Only minions whose latest sign-in had one of these outcomes
    #[arg(long, value_delimiter = ',', value_parser = outcome_names())]
    outcome: Vec<String>,
    /// Only minions whose key is accepted, but that still cannot get in
    #[arg(long)]
    locked_out: bool,
    /// Only likely clones
    #[arg(long)]
    clones: bool,
}

#[derive(Serialize)]
struct Minion {
    id: MinionId,
    state: Folder,
    fingerprint: Option<Fingerprint>,
    first_seen: Option<String>,
    last_seen: Option<String>,
    address: Option<IpAddr>,
    transport: Option<String>,
    version: Option<u8>,
    likely_clone: bool,
    last_outcome: Option<String>,
    locked_out: bool,
    master: Option<String>,
    /// Only during a change of the master key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pin: Option<&'static str>,
}

fn outcome_names() -> PossibleValuesParser {
    let mut names = Vec::from(Outcome::ALL.map(Outcome::name));
    names.dedup();
    names.into()
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (fleet, filters) = (Fleet::open(&arguments.common.location)?, &arguments.filters);
    let mut folders = Vec::from(Folder::ALL);
    let states = &filters.state;
    folders.retain(|it| states.is_empty() || states.iter().any(|name| name == it.name()));
    let keys = key_files(&fleet.store, &Selection::patterns(&arguments.glob), &folders)?;
    let summaries = map_attempts(&*fleet.history_at_hand(), &keys, KeyFile::summary)?;
    let chosen =
        keys.into_iter().zip(summaries).filter(|((_, key), known)| filters.admit(key, known));
    let pins = fleet.pins();
    let minions = chosen.map(|((id, key), known)| Minion {
        pin: pins
            .as_ref()
            .filter(|_| key.folder == Folder::Accepted)
            .map(|it| pin_name(it.of(&id).0)),
        id,
        state: key.folder,
        fingerprint: key.fingerprint,
        first_seen: known.first_seen.map(timestamp),
        last_seen: known.last_seen.map(timestamp),
        address: known.address,
        transport: known.transport,
        version: known.version,
        likely_clone: !known.clones.is_empty(),
        last_outcome: known.outcome,
        locked_out: known.is_locked_out,
        master: known.master,
    });
    if arguments.common.json {
        return print_json(&Vec::from_iter(minions));
    }
    let headings = [
        "ID",
        "STATE",
        "FIRST SEEN",
        "LAST SEEN",
        "ADDRESS",
        "TRANSPORT",
        "PROTOCOL",
        "FINGERPRINT",
        "LAST OUTCOME",
    ];
    let rows = minions
        .map(|mut minion| ([minion.master.take(), minion.pin.map(String::from)], minion.row()));
    Ok(print_table_with(headings, ["MASTER", "PIN"], rows.map(|(more, row)| (row, more)))?)
}

impl Filters {
    fn admit(&self, key: &KeyFile, known: &MinionSummary) -> bool {
        let age = known.last_seen.map(|last| clock::now().saturating_sub(last));
        let seen_within = |time| age.is_some_and(|age| age <= clock::micros(time));
        self.with_finger.is_none_or(|wanted| key.fingerprint == Some(wanted))
            && self.address.is_none_or(|subnet| known.address.is_some_and(|at| subnet.contains(at)))
            && (self.transport.is_none() || self.transport == known.transport)
            && self.protocol_below.is_none_or(|least| known.version.is_some_and(|its| its < least))
            && self.seen_within.is_none_or(seen_within)
            && !self.unseen.is_some_and(seen_within)
            && (!self.never_seen || known.last_seen.is_none())
            && (self.outcome.is_empty()
                || known.outcome.as_ref().is_some_and(|its| self.outcome.contains(its)))
            && (!self.locked_out || known.is_locked_out)
            && (!self.clones || !known.clones.is_empty())
    }
}

impl Minion {
    fn row(self) -> [String; 9] {
        let outcome = cell(self.last_outcome.as_ref().map(|name| Escaped(name.as_bytes())));
        [
            self.id.to_string(),
            self.state.name().into(),
            cell(self.first_seen),
            cell(self.last_seen),
            cell(self.address),
            cell(self.transport.as_ref().map(|name| Escaped(name.as_bytes()))),
            cell(self.version),
            cell(self.fingerprint),
            outcome + if self.locked_out { " (locked out)" } else { "" },
        ]
    }
}
