//! What an operator does to a whole installation.

pub mod backup;
pub mod doctor;
pub mod export;
pub mod fsck;
pub mod import;
pub mod masters;
pub mod minion_config;
pub mod moving;
pub mod proof_trial;
pub mod rekey;
mod state_files;
