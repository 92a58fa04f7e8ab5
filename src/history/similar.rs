//! Ids that an operator may have meant, found at a cost that does not grow with the fleet.

use std::collections::BTreeSet;

use saltgate_core::history::History;
use saltgate_core::state::Folder;
use saltgate_core::store::Store;
use saltgate_postgres::InDatabase;
use saltgate_proto::id::MinionId;

const MOST_SUGGESTED: usize = 5;
/// So many names of the store are read. In a larger one, only guesses are looked up.
const MOST_LISTED: usize = 1000;
const NEIGHBOURS: u32 = 20;
/// Only so much of an id is searched for a typing mistake.
const MOST_EDITED_CHARS: usize = 48;
const ALPHABET: &str = "abcdefghijklmnopqrstuvwxyz0123456789-_.";

/// Stored or seen ids that are like `id`, the closest first.
pub fn similar_ids(
    id: &MinionId,
    store: &Store,
    history: &dyn History,
) -> anyhow::Result<Vec<MinionId>> {
    let lower = id.as_str().to_lowercase();
    let mut known = BTreeSet::new();
    for near in [id.as_str(), &lower, &format!("{lower}.")] {
        known.extend(history.neighbours(near, NEIGHBOURS)?);
    }
    let guesses =
        typos(&lower).into_iter().chain([host(&lower).into(), lower.to_uppercase(), lower.clone()]);
    let guesses = guesses.filter_map(|guess| MinionId::stored(guess.as_bytes()).ok());
    known.extend(stored_ids(store, &Vec::from_iter(guesses))?);

    let most_edits = (lower.chars().count() / 4).clamp(1, 3);
    let distance = |other: &MinionId| {
        let other = other.as_str().to_lowercase();
        if host(&other) == host(&lower) { 0 } else { strsim::osa_distance(&other, &lower) }
    };
    let mut ranked = Vec::from_iter(known.into_iter().map(|other| (distance(&other), other)));
    ranked.retain(|(edits, other)| *edits <= most_edits && other != id);
    ranked.sort();
    Ok(ranked.into_iter().take(MOST_SUGGESTED).map(|(_, other)| other).collect())
}

/// A minion's id is often its host name, with or without the domain.
fn host(id: &str) -> &str {
    id.split('.').next().unwrap_or(id)
}

/// The first ids of the store, and the guesses that are accepted.
fn stored_ids(store: &Store, guesses: &[MinionId]) -> anyhow::Result<Vec<MinionId>> {
    if let Some(database) = store.database() {
        return database.some_ids(MOST_LISTED, guesses);
    }
    let is_accepted =
        |guess: &&MinionId| matches!(store.seen(Folder::Accepted, guess), Ok(Some(_)));
    Ok(first_names(store).chain(guesses.iter().filter(is_accepted).cloned()).collect())
}

fn first_names(store: &Store) -> impl Iterator<Item = MinionId> {
    let shards = store.disk().layout().shards().into_iter();
    let folders =
        shards.flat_map(|shard| [Folder::Pending, Folder::Accepted].map(|f| shard.folder(f)));
    let entries = folders.flat_map(|folder| store.disk().short_path(&folder).read_dir()).flatten();
    let names = entries.map_while(Result::ok).take(MOST_LISTED).map(|entry| entry.file_name());
    names.filter_map(|name| MinionId::stored(name.as_encoded_bytes()).ok())
}

/// Each text that is one missing, extra, wrong or swapped character away.
fn typos(id: &str) -> Vec<String> {
    let mut typos = Vec::new();
    let places = id.char_indices().map(|(place, _)| place).chain([id.len()]);
    for (start, end) in places.take(MOST_EDITED_CHARS).map(|place| id.split_at(place)) {
        typos.extend(ALPHABET.chars().map(|extra| format!("{start}{extra}{end}")));
        let mut rest = end.chars();
        let Some(first) = rest.next() else { continue };
        typos.push(format!("{start}{}", rest.as_str()));
        typos.extend(ALPHABET.chars().map(|other| format!("{start}{other}{}", rest.as_str())));
        typos.extend(rest.next().map(|second| format!("{start}{second}{first}{}", rest.as_str())));
    }
    typos
}
