//! Tests of what users see, one file for each behaviour.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod support;

mod sign_in;
