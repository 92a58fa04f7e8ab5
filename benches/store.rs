//! Whether a lookup's cost grows with the store, and what a durable write costs.

mod support;

use std::time::Instant;

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use saltgate_core::file_store::FileCache;
use saltgate_core::state::Disk;
use saltgate_core::store::{Action, Change, NodeStore, Store};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;
use tempfile::TempDir;

use support::{median, microseconds, new_key, row};

const LOOKUPS: usize = 1000;
const ROUNDS: usize = 31;

struct Fleet {
    folder: TempDir,
    ids: Vec<MinionId>,
}

impl Fleet {
    /// Stores `size` keys in groups, and prints what each cost.
    fn store(size: usize, group: usize, pem: &str) -> Result<Self> {
        let ids = (0..size).map(|n| MinionId::offered(format!("web{n}.example.com").as_bytes()));
        let fleet = Self { folder: TempDir::new()?, ids: ids.collect::<Result<_, _>>()? };
        let (store, start) = (fleet.open()?, Instant::now());
        for ids in fleet.ids.chunks(group) {
            let action = Action::Create(KeyState::Accepted, pem.into());
            let changes: Vec<_> =
                ids.iter().map(|id| Change { id: id.clone(), action: action.clone() }).collect();
            store.apply(&changes).into_iter().try_for_each(|result| result.map(drop))?;
        }
        let each = start.elapsed().as_secs_f64() * 1e6 / size as f64;
        row(&format!("store {size} keys, synced in groups of {group}"), each);
        Ok(fleet)
    }

    fn open(&self) -> Result<Store> {
        Ok(Store::in_files(Disk::create_state(self.folder.path(), None)?))
    }

    fn cache(&self) -> Result<FileCache> {
        Ok(FileCache::new(self.open()?, 200_000, Default::default(), Default::default()))
    }

    /// The cost of looking up distinct random ids with an empty LRU. The page cache is warm.
    fn cold_lookup(&self, rng: &mut StdRng) -> Result<f64> {
        let (cache, ids) = (self.cache()?, self.ids.sample(rng, LOOKUPS).collect::<Vec<_>>());
        let start = Instant::now();
        for id in ids {
            ensure!(cache.lookup(id)?.is_some(), "{id} is missing");
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / LOOKUPS as f64)
    }
}

fn main() -> Result<()> {
    let pem = new_key(2048)?.public().to_pem()?;
    let (small, large) = (Fleet::store(1000, 1, &pem)?, Fleet::store(100_000, 512, &pem)?);
    let rng = &mut StdRng::seed_from_u64(1);
    // The two take turns, so that both meet the same noise.
    let rounds = (0..ROUNDS).map(|_| Ok([small.cold_lookup(rng)?, large.cold_lookup(rng)?]));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    let [few, many] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side])));
    let cache = small.cache()?;
    row("look up with a warm LRU", microseconds(|| cache.lookup(&small.ids[0])));
    row("look up among 1000 with a cold LRU", few);
    row("look up among 100000 with a cold LRU", many);
    println!("100000 against 1000: {:.2} times (target: at most 2)", many / few);
    Ok(())
}
