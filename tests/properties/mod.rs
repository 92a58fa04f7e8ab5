//! Seeded random inputs for each parser, and random histories for the key store.

mod checks;
mod front;
mod generate;

mod crypto;
mod framing;
mod key_states;
mod proofs;
mod pss;
mod requests;
mod settings;
