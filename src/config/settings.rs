//! Builds each part's own settings. No part reads the `Config`.

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use saltgate_core::autosign::AutosignSettings;
use saltgate_core::joins::Joins;
use saltgate_core::limits::QueueLimits;
use saltgate_core::net::PortLimits;
use saltgate_core::os::files;
use saltgate_core::secrets::RotationSettings;
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::sign_in::{AuthSettings, Rules};
use saltgate_core::store::Caps;
use saltgate_proto::policy::NewKeyRule;

use super::Config;

const SYSTEM_STATE_DIR: &str = "/var/lib/saltgate";
/// Descriptors that are kept from minions, for key files, listeners and operators' connections.
pub const RESERVED_DESCRIPTORS: usize = 128;

impl Config {
    /// The state folder: the one set, or the system's, or for an ordinary user their own.
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| {
            let system = PathBuf::from(SYSTEM_STATE_DIR);
            let is_system = system.exists() || rustix::process::geteuid().is_root();
            let home = std::env::home_dir().filter(|_| !is_system);
            home.map_or(system, |home| home.join(".local/state/saltgate"))
        })
    }

    /// How the master's keys are made and opened.
    pub fn master_key(&self) -> MasterKeySettings {
        MasterKeySettings {
            bits: self.keysize,
            backend: self.rsa_backend,
            passphrase_file: self.key_pass_file.clone(),
            signing_passphrase_file: self.signing_key_pass_file.clone(),
            sign_pubkey: self.master_sign_pubkey,
            use_signature_file: self.master_use_pubkey_signature,
        }
    }

    /// The settings of sign-ins that only a restart changes.
    pub fn auth(&self) -> AuthSettings {
        // A waiting connection cannot be closed to make room, so unknown keys may not take all.
        let for_strangers = (self.port().connections * 3).div_ceil(4);
        AuthSettings {
            state_dir: self.state_dir(),
            master_key: self.master_key(),
            rsa_threads: nonzero(self.rsa_threads).unwrap_or_else(cores),
            queue: QueueLimits {
                known: self.limits.queue,
                other: self.limits.queue.min(for_strangers),
            },
            cached_keys: self.limits.cached_keys,
        }
    }

    /// The settings of sign-ins that a reload can change.
    pub fn rules(&self) -> Rules {
        Rules {
            algorithms: None,
            minimum_version: self.minimum_auth_version,
            open_mode: self.open_mode,
            autosign: AutosignSettings {
                auto_accept: self.auto_accept,
                autosign_file: self.autosign_file.clone(),
                autoreject_file: self.autoreject_file.clone(),
                grains_dir: self.autosign_grains_dir.clone(),
                stub_lifetime: (self.autosign_timeout > 0)
                    .then(|| seconds(self.autosign_timeout) * 60),
                group_writable: self.permissive_pki_access,
                are_salts_files: false,
            },
            ordered: self.rule.clone(),
            joins: self.joins(),
            #[cfg(feature = "server")]
            hook: self.hook.as_ref().map(|hook| hook.policy_hook()),
            #[cfg(not(feature = "server"))]
            hook: None,
            new_keys: NewKeyRule {
                bits: self.min_key_bits..=self.max_key_bits,
                any_exponent: self.any_key_exponent,
            },
            caps: Caps {
                accepted: nonzero(self.max_accepted_keys),
                waiting: self.max_pending_keys,
            },
            publish_port: self.publish_port,
            rotation: RotationSettings {
                lifetime: seconds(self.publish_session),
                after_revocation: self.rotate_aes_key,
                merge_window: seconds(self.rotation_merge_seconds),
            },
            sign_in_wait: seconds(self.limits.sign_in_wait_seconds),
            sign_ins_per_second: self.limits.sign_ins_per_second,
            new_keys_per_second: self.limits.new_keys_per_second,
        }
    }

    pub fn joins(&self) -> Arc<Joins> {
        Joins::new(&self.join, files::owner_of(&self.state_dir()))
    }

    fn relays(&self) -> bool {
        self.salt_config.is_some() || self.upstream.is_some()
    }

    /// In front of a master, requests and replies carry files, pillar and job returns.
    pub(super) fn message_bytes(&self) -> usize {
        self.limits.message_bytes.unwrap_or(if self.relays() {
            self.buffered_bytes().min(512 << 20)
        } else {
            1 << 20
        })
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        self.limits.buffered_bytes.unwrap_or(if self.relays() { 1 << 30 } else { 32 << 20 })
    }

    /// What connections may cost, within the process's limit on descriptors.
    pub fn port(&self) -> PortLimits {
        let descriptors = getrlimit(Resource::Nofile).current;
        let descriptors = descriptors.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        let spare = descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2);
        PortLimits {
            connections: self.limits.connections.min(spare),
            message_bytes: self.message_bytes(),
            buffered_bytes: self.buffered_bytes(),
            waits_for_room: self.relays(),
            stall: seconds(self.limits.stall_seconds),
            silence_is_idle: self.relays(),
            tls_handshakes_per_second: self.limits.tls_handshakes_per_second,
        }
    }
}

pub(super) fn nonzero(count: usize) -> Option<usize> {
    NonZero::new(count).map(NonZero::get)
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

pub(super) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}
