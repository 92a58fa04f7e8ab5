//! Tests of what users see, one file for each behaviour.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod support;

mod activation;
mod autosign;
mod bad_input;
mod batches;
mod config;
mod crashes;
mod deployment;
mod disk_faults;
mod enrolment;
mod events;
mod flood;
mod front;
mod fsck;
mod history;
mod import;
mod import_master_key;
mod key_changes;
mod key_command;
mod key_generation;
mod key_states;
mod layers;
mod library;
mod lifecycle;
mod manual;
mod master_key;
mod metrics;
#[cfg(feature = "postgres")]
mod nodes;
mod notify;
mod operating;
mod overload;
mod process;
mod properties;
mod proxy_protocol;
mod redirect;
mod reload;
mod revocation;
mod rotation;
mod salt_settings;
mod salt_setup;
mod sign_in;
mod store_races;
mod stored_formats;
mod threat_model;
mod tls;
mod upstream;
