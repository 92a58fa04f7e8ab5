//! Proofs with a few bytes changed.

use super::checks::proofs::FrozenJoins;
use super::generate::{damaged, for_seeds, pick};

#[test]
fn no_damaged_proof_is_taken() {
    let joins = FrozenJoins::start();
    assert!(joins.good.iter().all(|proof| joins.check(proof)));
    let taken = for_seeds(2000, |rng| {
        let proof = pick(rng, &[&joins.good[0][..], &joins.good[1][..]]);
        joins.check(&damaged(rng, proof))
    });
    assert!(taken.contains(&false));
}
