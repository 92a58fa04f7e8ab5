//! The daemon as a process: its settings, its life, and what it reports.

pub mod config;
pub mod deployment;
pub mod events;
pub mod lifecycle;
pub mod metrics;
pub mod notify;
pub mod process;
pub mod reload;
