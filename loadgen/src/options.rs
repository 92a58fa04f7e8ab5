//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, ValueEnum, value_parser};
use saltgate_proto::crypto::Hash;
use saltgate_proto::wire::framing::Transport;

use crate::backoff::Retry;
use crate::client::dialer::TlsFiles;
use crate::plan::{Plan, Schedule};
use crate::seed::Seed;

const DEFAULT_MINIONS: u32 = 1000;
const MAX_MINIONS: u32 = 1_000_000;
/// The share of minions that decrypt their replies, and the fewest that do.
const USUAL_SHARE: f64 = 0.01;
const LEAST_SAMPLE: f64 = 100.0;
const DEFAULT_DURATION: f64 = 10.0;
/// A week, which keeps all arithmetic on times far from overflow.
const MAX_SECONDS: f64 = 604_800.0;
const BASE_TIMEOUT: Duration = Duration::from_secs(60);
const TIMEOUT_PER_SIGN_IN: Duration = Duration::from_millis(10);
const TIMEOUT_PER_PILLAR: Duration = Duration::from_millis(250);
const TRANSPORTS: &[(&str, Transport)] =
    &[("zeromq", Transport::ZeroMq), ("tcp", Transport::Tcp), ("ws", Transport::WebSocket)];
const HASHES: &[(&str, Hash)] = &[("sha1", Hash::Sha1), ("sha224", Hash::Sha224)];

/// Signs a fleet of simulated Salt minions in, and reports how it went
///
/// With no --target, it starts a throwaway saltgate on loopback and removes it afterwards.
#[derive(Debug, Parser)]
#[command(name = "loadgen", version, max_term_width = 100)]
pub struct Options {
    /// How many minions, each with its own key and connection [default: 1000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_MINIONS.into()))]
    minions: Option<u32>,
    /// A running saltgate or salt-master
    #[arg(long, value_name = "H:P", value_parser = host_and_port)]
    pub target: Option<String>,
    /// Print the report as JSON, and nothing else on standard output
    #[arg(long)]
    pub json: bool,
    /// Say on standard error when the measured pass starts, for a script that measures beside it
    #[arg(long)]
    announce: bool,
    /// Stop after this long [default: the schedule, plus 60 s, plus 10 ms a sign-in and
    /// 250 ms a pillar]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<f64>,
    /// Decides ids, keys, jitter and the verified sample [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Who arrives when
    #[arg(long, value_enum, default_value_t = Scenario::FirstContact, help_heading = "Load")]
    pub scenario: Scenario,
    /// Minions a second: throughout for steady, at the end for ramp
    #[arg(long, value_name = "N", value_parser = positive, help_heading = "Load")]
    rate: Option<f64>,
    /// How long arrivals go on, for steady and ramp [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Load")]
    duration: Option<f64>,
    /// The most requests under way at once [default: no cap]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(help_heading = "Load")]
    in_flight: Option<u32>,
    /// Arrive in this many waves, each when the one before is through [default: as few as
    /// descriptors and ports allow]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(conflicts_with = "in_flight", help_heading = "Load")]
    waves: Option<u32>,
    /// Get the keys accepted in an unmeasured pass first, as rotation does
    #[arg(long, help_heading = "Load")]
    enrol: bool,
    /// Skip that pass: an earlier run with this seed got the keys accepted
    #[arg(long, requires_all = ["target", "seed"], conflicts_with = "enrol", help_heading = "Load")]
    pub enrolled: bool,

    /// Salt's transport
    #[arg(long, default_value = "zeromq", value_parser = one_of(TRANSPORTS))]
    #[arg(help_heading = "Minions")]
    transport: Transport,
    /// What a minion does after a failure
    #[arg(long, value_enum, default_value_t = Retry::Backoff, help_heading = "Minions")]
    retry: Retry,
    /// The share of minions, 0 to 1, that decrypt their replies. All check the signature and the
    /// nonce [default: 0.01, but at least 100 minions]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    #[arg(help_heading = "Minions")]
    verify: Option<f64>,
    /// The hash in enc_algo and sig_algo
    #[arg(long, default_value = "sha1", value_parser = one_of(HASHES), help_heading = "Minions")]
    hash: Hash,
    /// What every id starts with
    #[arg(long, default_value = "loadgen-", value_parser = prefix, help_heading = "Minions")]
    pub prefix: String,
    /// The master's public key, for minions to have cached from the start
    #[arg(long, value_name = "FILE", requires = "target", help_heading = "Minions")]
    pub master_pub: Option<PathBuf>,

    /// Use TLS, under tcp or ws; a throwaway server gets a self-made certificate
    #[arg(long, help_heading = "TLS")]
    tls: bool,
    /// The authority that signed the target's certificate; implies --tls
    #[arg(long, value_name = "FILE", requires = "target", help_heading = "TLS")]
    tls_ca: Option<PathBuf>,
    /// A client certificate for the minions to present
    #[arg(long, value_name = "FILE", requires_all = ["tls_ca", "tls_key"], help_heading = "TLS")]
    tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "TLS")]
    tls_key: Option<PathBuf>,

    /// The size of its master key
    #[arg(long, value_name = "BITS", default_value_t = 2048, conflicts_with = "target")]
    #[arg(value_parser = value_parser!(u32).range(2048..=8192), help_heading = "Throwaway server")]
    pub keysize: u32,
    /// Have it demand a client certificate, also self-made; implies --tls
    #[arg(long, conflicts_with = "target", help_heading = "Throwaway server")]
    pub mutual_tls: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// All at once, with keys that the server has not seen
    FirstContact,
    /// All at once, with accepted keys, a cached master key and a token
    Rotation,
    /// As rotation, and then each fetches its pillar; needs a salt-master as --target
    ColdStart,
    /// At a rate that climbs from zero
    Ramp,
    /// At a constant rate
    Steady,
}

impl Options {
    /// The measured pass. Flags that contradict each other are refused here.
    pub fn plan(&self) -> Result<Plan> {
        ensure!(
            !self.uses_tls() || self.transport != Transport::ZeroMq,
            "Salt has no TLS on ZeroMQ; add --transport tcp or --transport ws"
        );
        ensure!(
            !(self.tls && self.target.is_some() && self.tls_ca.is_none()),
            "TLS to a target needs --tls-ca, to check its certificate by"
        );
        ensure!(
            self.scenario != Scenario::FirstContact || !(self.enrol || self.enrolled),
            "enrolled minions make no first contact; add --scenario rotation, ramp or steady"
        );
        let fetches_pillar = self.scenario == Scenario::ColdStart;
        ensure!(
            !fetches_pillar || self.target.is_some(),
            "a cold start fetches pillar, which takes a salt-master; give its address, or that of \
             a saltgate in front of it, as --target"
        );
        let (minions, schedule) = self.arrivals()?;
        let mut plan = Plan {
            minions,
            schedule,
            in_flight: self.in_flight.unwrap_or(minions).min(minions) as usize,
            in_waves: false,
            transport: self.transport,
            retry: self.retry,
            hash: self.hash,
            verify: self
                .verify
                .unwrap_or((LEAST_SAMPLE / f64::from(minions)).clamp(USUAL_SHARE, 1.0)),
            seed: self.seed.map_or_else(Seed::random, Seed),
            fetches_pillar,
            announces: self.announce,
        };
        if let Some(waves) = self.waves {
            ensure!(schedule == Schedule::AllAtOnce, "steady and ramp have no waves; drop --waves");
            plan.divide(waves as usize);
        }
        Ok(plan)
    }

    pub fn enrols(&self) -> bool {
        self.enrol
            || (matches!(self.scenario, Scenario::Rotation | Scenario::ColdStart) && !self.enrolled)
    }

    pub fn uses_tls(&self) -> bool {
        self.tls || self.mutual_tls || self.tls_ca.is_some()
    }

    pub fn tls_files(&self) -> Option<TlsFiles> {
        let identity = self.tls_cert.clone().zip(self.tls_key.clone());
        self.tls_ca.clone().map(|authority| TlsFiles { authority, identity })
    }

    /// For all passes together.
    pub fn timeout(&self, plan: &Plan) -> Duration {
        let sign_ins = plan.minions * (1 + u32::from(self.enrols()));
        let pillars = plan.minions * u32::from(plan.fetches_pillar);
        let work = TIMEOUT_PER_SIGN_IN * sign_ins + TIMEOUT_PER_PILLAR * pillars;
        let default = plan.schedule.length() + BASE_TIMEOUT + work;
        self.timeout.map_or(default, Duration::from_secs_f64)
    }

    /// Any two of fleet size, rate and duration give the third.
    fn arrivals(&self) -> Result<(u32, Schedule)> {
        let minions = self.minions.unwrap_or(DEFAULT_MINIONS);
        let (shape, mean_of_rate): (fn(_) -> _, _) = match self.scenario {
            Scenario::Steady => (Schedule::Steady, 1.0),
            Scenario::Ramp => (Schedule::Ramp, 0.5),
            _ if self.rate.or(self.duration).is_none() => {
                return Ok((minions, Schedule::AllAtOnce));
            }
            _ => bail!("--rate and --duration need --scenario steady or --scenario ramp"),
        };
        let (minions, length) = match (self.rate.map(|rate| rate * mean_of_rate), self.duration) {
            (None, length) => (minions, length.unwrap_or(DEFAULT_DURATION)),
            (Some(rate), None) => (minions, f64::from(minions) / rate),
            (Some(rate), Some(length)) => {
                ensure!(self.minions.is_none(), "give two of --minions, --rate and --duration");
                #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)] // Saturates.
                let minions = (rate * length).round() as u32;
                ensure!(
                    (1..=MAX_MINIONS).contains(&minions),
                    "--rate and --duration must come to between 1 and 1,000,000 minions"
                );
                (minions, length)
            }
        };
        ensure!(length <= MAX_SECONDS, "at this --rate, arrivals would take more than a week");
        Ok((minions, shape(Duration::from_secs_f64(length))))
    }
}

fn one_of<T: Copy + Send + Sync>(all: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    let find = |name: String| all.iter().find(|it| it.0 == name).map(|it| it.1).ok_or("unknown");
    PossibleValuesParser::new(all.iter().map(|(name, _)| *name)).try_map(find)
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("expected a number above 0")
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = positive(text).ok().filter(|&seconds| seconds <= MAX_SECONDS);
    seconds.ok_or("expected a number of seconds above 0, and at most a week")
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("expected a number from 0 to 1, such as 0.05")
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let usable = text.rsplit_once(':').is_some_and(|(host, port)| {
        let printable = host.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/');
        !host.is_empty() && printable && port.parse::<u16>().is_ok_and(|port| port > 0)
    });
    usable.then(|| text.into()).ok_or("expected a host and a port, such as 127.0.0.1:4506")
}

/// The prefix ends up in a glob in a shell command, so it holds nothing special to either.
fn prefix(text: &str) -> Result<String, &'static str> {
    let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let usable = plain && text.len() <= 200 && text.starts_with(char::is_alphanumeric);
    let expected = "expected a letter or digit, then up to 199 letters, digits, '.', '_' or '-'";
    usable.then(|| text.into()).ok_or(expected)
}
