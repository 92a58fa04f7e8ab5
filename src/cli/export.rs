//! `saltgate export`.

use std::path::PathBuf;

use clap::Args;
use saltgate_core::secrets::master_files::{SIGNATURE_FILE, SIGNING};

use super::print::counts;
use super::{Common, note, print_json, say};
use crate::ops::export::export;
use crate::ops::import::note_shared_master_key;

#[derive(Args)]
pub(super) struct Arguments {
    /// A new or empty folder, to be the Salt master's pki_dir
    pki_dir: PathBuf,
    #[command(flatten)]
    common: Common,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let deployment = arguments.common.location.resolve()?;
    let config = &deployment.config;
    let store = deployment.open_key_files()?;
    let exported = export(&store, &config.master_key(), &arguments.pki_dir)?;
    // Keys must be able to leave a disk that takes no more writes.
    if config.salt_config.is_none()
        && let Err(error) = note_shared_master_key(&store)
    {
        note(format!("warning: prune will not know of the new master: {error}"));
    }
    if arguments.common.json {
        return print_json(&exported);
    }
    exported.warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
    say(format!("Exported keys: {}.", counts(&exported.keys)));
    say(format!("The master's fingerprint: {}", exported.master_finger));
    say(format!(
        "Give {} to the master's user, and name it as pki_dir.",
        arguments.pki_dir.display()
    ));
    if config.salt_config.is_none() {
        say("Settings, rules and join tokens are not carried. A passphrase goes in key_pass.");
        let has = |name| exported.master_files.iter().any(|file| file == name);
        if has(SIGNING.private) || has(SIGNATURE_FILE) {
            say("If minions verify the master's signature, set master_sign_pubkey: True.");
        }
        if has(SIGNATURE_FILE) && !has(SIGNING.private) {
            say(format!(
                "Then also set master_use_pubkey_signature: True and master_pubkey_signature: \
                 {SIGNATURE_FILE}."
            ));
        }
    }
    Ok(())
}
