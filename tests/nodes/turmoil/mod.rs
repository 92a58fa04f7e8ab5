//! Operators and minions work on three nodes at once, while links to the database fail. What each
//! was told is recorded, and then checked against rules that hold at any speed.
//!
//! The seed decides who does what. How their steps interleave is up to the machine.

mod actors;
mod record;
mod rules;
mod scenes;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use actors::{Fleet, NODES};
use scenes::{Fault, SCENES, Scene};

#[test]
fn three_nodes_keep_the_rules_while_links_fail() {
    play(4506, SCENES.into());
}

#[test]
#[ignore = "takes minutes"]
fn they_keep_them_for_longer_and_with_other_seeds() {
    // A node takes several seconds to give up on stranded connections.
    let act =
        [&SCENES[..], &[Scene::Revocation(Fault::Strand), Scene::Token(Fault::Freeze)]].concat();
    (1..=3).for_each(|seed| play(seed, act.repeat(3)));
}

fn play(seed: u64, mut script: Vec<Scene>) {
    let (fleet, mut rng) = (&Fleet::start(), StdRng::seed_from_u64(seed));
    let is_over = &AtomicBool::new(false);
    thread::scope(|scope| {
        for node in 0..NODES {
            for step in [scenes::operate, scenes::visit] {
                let mut rng = StdRng::seed_from_u64(rng.random());
                scope.spawn(move || {
                    while !is_over.load(Ordering::Relaxed) {
                        step(fleet, node, &mut rng);
                    }
                });
            }
        }
        script.shuffle(&mut rng);
        let rng = &mut rng;
        let scenes = scope.spawn(move || {
            for (number, scene) in script.into_iter().enumerate() {
                scene.play(fleet, number, rng);
            }
        });
        // Also after a panic, or the others would never end.
        let played = scenes.join();
        is_over.store(true, Ordering::Relaxed);
        played.unwrap();
    });
    let disagreement = scenes::settle(fleet);
    let record = fleet.record.lock().unwrap();
    println!("seed {seed}: {}", record::summary(&record));
    let breaches = Vec::from_iter(rules::breaches(&record).into_iter().chain(disagreement));
    assert!(breaches.is_empty(), "seed {seed}:\n{}", breaches.join("\n\n"));
}
