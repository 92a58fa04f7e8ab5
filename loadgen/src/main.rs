//! Simulated Salt minions.

fn main() {}
