//! Tests of what users see, one folder for each subject.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod support;

mod contract;
mod daemon;
mod enrolment;
mod front;
mod history;
mod joins;
mod keys;
mod library;
mod masters;
mod net;
mod nodes;
mod ops;
mod project;
mod properties;
mod rekey;
mod sign_in;
mod upstream;
