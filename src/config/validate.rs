//! What the types alone cannot check.

use std::collections::BTreeSet;

use saltgate_core::joins::MAX_JOINS;
use saltgate_core::tls::ClientCertificates;
use saltgate_proto::crypto::{PRIVATE_KEY_BITS, PUBLIC_KEY_BITS};
use saltgate_proto::policy::ordered::MAX_ORDERED_RULES;
use saltgate_proto::wire::request::{MAX_SIGN_IN_BYTES, NEWEST_VERSION};

use super::Config;

const MAX_THREADS: usize = 1024;
const MAX_COUNT: usize = 10_000_000;
pub(super) const UPSTREAM: &str =
    "write the master's HOST:PORT with no scheme, such as \"127.0.0.1:4516\"";

impl Config {
    /// The first setting whose value cannot be used, and the remedy.
    pub(super) fn first_fault(&self) -> Option<(&'static str, &'static str)> {
        const ADDRESS: &str = "write HOST:PORT, such as \"0.0.0.0:4506\" or \"[::]:4506\"";
        const COUNT: &str = "use 1 to 10000000";
        const THREADS: &str = "use 1 to 1024, or 0 to follow the number of cores";
        let limits = &self.limits;
        let is_count = |count| (1..=MAX_COUNT).contains(&count);
        let asks_certificates = self.tls.as_ref().map(|tls| {
            (tls.client_certificates != ClientCertificates::None, tls.ca_certs.is_some())
        });
        let checks = [
            ("listen", self.listen.iter().all(|each| is_address(each)), ADDRESS),
            ("metrics_listen", self.metrics_listen.as_deref().is_none_or(is_address), ADDRESS),
            ("upstream", self.upstream.as_deref().is_none_or(is_upstream), UPSTREAM),
            ("publish_port", self.publish_port > 0, "use 1 to 65535"),
            ("minimum_auth_version", self.minimum_auth_version <= NEWEST_VERSION, "use 0, 2 or 3"),
            (
                "open_mode",
                !self.open_mode || (self.rule.is_empty() && self.hook.is_none()),
                "it would let in whomever [[rule]] and [hook] keep out; remove it, or them",
            ),
            (
                "rule",
                self.rule.len() <= MAX_ORDERED_RULES,
                "use 1000 at most; id and from take lists",
            ),
            ("join", self.join.len() <= MAX_JOINS, "use 100 at most; require takes lists"),
            (
                "join",
                BTreeSet::from_iter(self.join.iter().map(|it| &it.name)).len() == self.join.len(),
                "give each its own name",
            ),
            (
                "hook.timeout_ms",
                self.hook.iter().all(|hook| (1..=3000).contains(&hook.timeout_ms)),
                "use 1 to 3000, since a minion gives up after five seconds",
            ),
            (
                "hook.concurrency",
                self.hook.iter().all(|hook| (1..=16).contains(&hook.concurrency)),
                "use 1 to 16",
            ),
            ("max_pending_keys", is_count(self.max_pending_keys), COUNT),
            ("min_key_bits", PUBLIC_KEY_BITS.contains(&self.min_key_bits), "use 1024 to 16384"),
            ("max_key_bits", PUBLIC_KEY_BITS.contains(&self.max_key_bits), "use 1024 to 16384"),
            ("min_key_bits", self.min_key_bits <= self.max_key_bits, "keep it within max_key_bits"),
            (
                "keysize",
                PRIVATE_KEY_BITS.contains(&self.keysize) && self.keysize.is_multiple_of(128),
                "use a multiple of 128 from 2048 to 8192",
            ),
            (
                "master_use_pubkey_signature",
                !(self.master_use_pubkey_signature && self.master_sign_pubkey == Some(false)),
                "it has no effect while master_sign_pubkey is false; remove one of them",
            ),
            ("publish_session", self.publish_session > 0, "use 1 or more seconds"),
            (
                "rsa_backend",
                self.rsa_backend.is_available(),
                "this processor lacks it; use \"auto\"",
            ),
            #[cfg(feature = "server")]
            (
                "backup_recipients",
                super::recipients::encryptor(&self.backup_recipients).is_ok(),
                super::recipients::RECIPIENTS_REMEDY,
            ),
            ("rsa_threads", self.rsa_threads <= MAX_THREADS, THREADS),
            ("io_threads", self.io_threads <= MAX_THREADS, THREADS),
            (
                "tls.client_certificates",
                asks_certificates != Some((true, false)),
                "name the authority that signs them in ca_certs",
            ),
            (
                "tls.ca_certs",
                asks_certificates != Some((false, true)),
                "no certificate would be checked; set client_certificates to \"required\" or \
                 \"optional\", or remove it",
            ),
            ("limits.connections", is_count(limits.connections), COUNT),
            ("limits.queue", is_count(limits.queue), COUNT),
            (
                "limits.message_bytes",
                (MAX_SIGN_IN_BYTES..=1 << 30).contains(&self.message_bytes()),
                "use 65536 to 1073741824",
            ),
            (
                "limits.buffered_bytes",
                self.buffered_bytes() >= self.message_bytes(),
                "make it at least message_bytes",
            ),
            ("limits.sign_in_wait_seconds", limits.sign_in_wait_seconds > 0, "use 1 or more"),
            ("limits.stall_seconds", limits.stall_seconds > 0, "use 1 or more"),
            (
                "relay.window",
                self.relay.window <= MAX_THREADS,
                "use 1 to 1024, or 0 to follow the master's worker_threads",
            ),
            ("relay.queued_bytes", self.relay.queued_bytes >= 1 << 20, "use 1048576 or more"),
            (
                "relay.certfile",
                self.relay.certfile.is_some() == self.relay.keyfile.is_some(),
                "set certfile and keyfile together",
            ),
        ];
        checks.into_iter().find_map(|(name, holds, remedy)| (!holds).then_some((name, remedy)))
    }
}

/// No scheme is allowed, because ZeroMQ's `tcp://` could be mistaken for Salt's TCP transport.
pub(super) fn is_upstream(text: &str) -> bool {
    is_address(text) && !text.contains('/') && !text.ends_with(":0")
}

fn is_address(text: &str) -> bool {
    text.rsplit_once(':')
        .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
}
