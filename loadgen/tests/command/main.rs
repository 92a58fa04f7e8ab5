//! The `loadgen` command, run as a user runs it.

#![allow(clippy::unwrap_used)] // The helpers are test code too.

mod cleanup;
mod flags;
mod support;
mod target;
mod throwaway;
