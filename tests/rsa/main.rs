//! The RSA back ends on their own. The slow tests here want a release build, and this one is small.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod arithmetic;
mod keys;
mod timing;
