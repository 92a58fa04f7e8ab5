//! The last minute's sign-ins, in tables that no number of minions can grow.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use serde::{Deserialize, Serialize};

use crate::limits::{FixedTable, source};

/// How many whole seconds are remembered.
const SECONDS: usize = 60;
/// Rates and latencies are taken over this many.
pub const RECENT_SECONDS: usize = 10;
/// Sources are counted over the current period of this many seconds, and the one before it.
const PERIOD: usize = 30;
const SOURCE_SLOTS: usize = 2048;
const WAITING_SLOTS: usize = 4096;
const BUCKETS: usize = 80;

/// The upper end of each bucket of latencies: four to a doubling, from 0.1 ms to over a minute.
static BOUNDS: LazyLock<[Duration; BUCKETS]> = LazyLock::new(|| {
    std::array::from_fn(|at| Duration::from_micros(100).mul_f64((at as f64 / 4.0).exp2()))
});

pub struct Activity {
    started: Instant,
    tables: Mutex<Tables>,
    /// Keyed at random, so that nobody can aim at another's slot.
    hasher: RandomState,
    waiting: FixedTable<IpAddr>,
}

#[derive(Clone)]
struct Tables {
    seconds: Vec<Second>,
    /// For even periods and for odd ones.
    sources: Vec<[Option<Contender>; 2]>,
}

#[derive(Clone)]
struct Second {
    number: usize,
    outcomes: [u32; Outcome::ALL.len()],
    latencies: [u32; BUCKETS],
}

/// Holds a slot until other sources have come there as often as it has.
#[derive(Clone, Copy)]
struct Contender {
    period: usize,
    lead: u32,
    source: Source,
}

/// An address, or an IPv6 /64, that has signed in often. The counts are lower bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub address: IpAddr,
    pub sign_ins: u32,
    /// Those that saltgate neither accepted nor passed to a master.
    pub unaccepted: u32,
}

/// Times from a request to its reply, each rounded up by at most a fifth.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

pub struct Reading {
    now: usize,
    tables: Tables,
}

impl Second {
    fn empty(number: usize) -> Self {
        Self { number, outcomes: [0; Outcome::ALL.len()], latencies: [0; BUCKETS] }
    }
}

impl Activity {
    pub fn new(started: Instant) -> Self {
        let seconds = vec![Second::empty(0); SECONDS + 1];
        let tables = Tables { seconds, sources: vec![[None; 2]; SOURCE_SLOTS] }.into();
        let waiting = FixedTable::new(WAITING_SLOTS);
        Self { started, tables, hasher: RandomState::new(), waiting }
    }

    /// Counts a sign-in that ended at `now`. Only one that got a signed reply has a latency.
    pub fn count(&self, now: Instant, from: IpAddr, outcome: Outcome, latency: Option<Duration>) {
        let (number, address) = (self.second(now), source(from));
        let bucket = latency.map(|it| BOUNDS.partition_point(|&end| end < it).min(BUCKETS - 1));
        let slot = usize::try_from(self.hasher.hash_one(address) % SOURCE_SLOTS as u64);
        let mut tables = self.tables.lock();

        let second = &mut tables.seconds[number % (SECONDS + 1)];
        if second.number < number {
            *second = Second::empty(number);
        }
        second.outcomes[outcome.index()] += 1;
        bucket.into_iter().for_each(|bucket| second.latencies[bucket] += 1);

        let period = number / PERIOD;
        let slot = &mut tables.sources[slot.unwrap_or_default()][period % 2];
        slot.take_if(|it| it.period < period || (it.lead == 0 && it.source.address != address));
        let source = Source { address, sign_ins: 0, unaccepted: 0 };
        let holder = slot.get_or_insert(Contender { period, lead: 0, source });
        if holder.source.address == address {
            holder.lead += 1;
            holder.source.sign_ins += 1;
            holder.source.unaccepted +=
                u32::from(!matches!(outcome, Outcome::Accepted | Outcome::Passed));
        } else {
            holder.lead -= 1;
        }
    }

    pub fn note_waiting(&self, id: &MinionId, from: IpAddr) {
        self.waiting.with(id, |last| *last = Some(from));
    }

    /// Where a pending key was last offered from, unless another id has pushed that out.
    pub fn waiting_at(&self, id: &MinionId) -> Option<IpAddr> {
        self.waiting.with(id, |last| *last)
    }

    /// Sign-ins wait only while the tables are copied.
    pub fn read(&self, now: Instant) -> Reading {
        Reading { now: self.second(now), tables: self.tables.lock().clone() }
    }

    fn second(&self, now: Instant) -> usize {
        now.saturating_duration_since(self.started).as_secs().try_into().unwrap_or(usize::MAX)
    }
}

impl Reading {
    pub fn uptime_seconds(&self) -> usize {
        self.now
    }

    /// Sign-ins in each whole second of the last minute, the oldest first.
    pub fn last_minute(&self) -> Vec<u32> {
        let total = |second: &Second| second.outcomes.iter().sum();
        (1..=SECONDS).rev().map(|ago| self.ago(ago).map_or(0, total)).collect()
    }

    /// Sign-ins a second with this outcome, over the last whole seconds.
    pub fn rate(&self, outcome: Outcome) -> f64 {
        let seconds = (1..=RECENT_SECONDS).filter_map(|ago| self.ago(ago));
        let count: u32 = seconds.map(|second| second.outcomes[outcome.index()]).sum();
        f64::from(count) / self.now.clamp(1, RECENT_SECONDS) as f64
    }

    /// Over the same seconds, and the one under way.
    pub fn latency(&self) -> Option<Latency> {
        let seconds: Vec<_> = (0..=RECENT_SECONDS).filter_map(|ago| self.ago(ago)).collect();
        let mut total = 0;
        let cumulative: [u64; BUCKETS] = std::array::from_fn(|bucket| {
            total += seconds.iter().map(|it| u64::from(it.latencies[bucket])).sum::<u64>();
            total
        });
        let [p50, p90, p99, max] = [50, 90, 99, 100].map(|percent| {
            BOUNDS[cumulative.partition_point(|count| count * 100 < total * percent)].as_secs_f64()
        });
        (total > 0).then_some(Latency { p50, p90, p99, max })
    }

    /// At most `count` sources, the noisiest first.
    pub fn noisiest(&self, count: usize) -> Vec<Source> {
        let mut sources = HashMap::<_, Source>::new();
        let holders = self.tables.sources.iter().flatten().flatten();
        for Contender { source, .. } in holders.filter(|it| it.period + 1 >= self.now / PERIOD) {
            let add = |sum: &mut Source| {
                sum.sign_ins += source.sign_ins;
                sum.unaccepted += source.unaccepted;
            };
            sources.entry(source.address).and_modify(add).or_insert(*source);
        }
        let mut sources: Vec<_> = sources.into_values().collect();
        sources.sort_by_key(|source| (std::cmp::Reverse(source.sign_ins), source.address));
        sources.truncate(count);
        sources
    }

    fn ago(&self, seconds: usize) -> Option<&Second> {
        let number = self.now.checked_sub(seconds)?;
        Some(&self.tables.seconds[number % (SECONDS + 1)]).filter(|it| it.number == number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOUD: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    fn activity() -> (Activity, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        (Activity::new(start), move |second| start + Duration::from_secs(second))
    }

    #[test]
    fn rates_and_latencies_cover_the_last_seconds_and_then_fade() {
        let (activity, at) = activity();
        activity.count(at(44), LOUD, Outcome::Pending, Some(Duration::from_secs(3600)));
        for millis in 1..=100 {
            activity.count(at(105), LOUD, Outcome::Accepted, Some(Duration::from_millis(millis)));
        }
        activity.count(at(105), LOUD, Outcome::Malformed, None);
        let reading = activity.read(at(107));
        let rates = [Outcome::Accepted, Outcome::Pending].map(|outcome| reading.rate(outcome));
        assert_eq!(rates, [10.0, 0.0]);
        assert_eq!(reading.last_minute(), [vec![0; 58], vec![101, 0]].concat());
        let Latency { p50, p90, p99, max } = reading.latency().unwrap();
        for (shown, exact) in [(p50, 0.05), (p90, 0.09), (p99, 0.099), (max, 0.1)] {
            assert!((exact..exact * 1.2).contains(&shown), "{shown} for {exact}");
        }
        assert_eq!(reading.noisiest(5), [Source { address: LOUD, sign_ins: 101, unaccepted: 1 }]);

        let later = activity.read(at(167));
        assert!(later.latency().is_none() && later.noisiest(5).is_empty());
        assert_eq!(later.last_minute(), [0; 60]);
    }

    #[test]
    fn a_loud_source_stands_out_of_a_fleet_far_larger_than_the_table() {
        let (activity, at) = activity();
        for number in 0..100_000_u32 {
            let now = at(u64::from(number) / 2000);
            activity.count(now, number.to_be_bytes().into(), Outcome::Accepted, None);
            if number % 100 == 0 {
                activity.count(now, LOUD, Outcome::Denied, None);
            }
        }
        let [first, second] = activity.read(at(50)).noisiest(2)[..] else { panic!() };
        assert_eq!((first.address, first.unaccepted, second.sign_ins), (LOUD, first.sign_ins, 1));
        assert!((900..=1000).contains(&first.sign_ins), "{first:?}");
    }
}
