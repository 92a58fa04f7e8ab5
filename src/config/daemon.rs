//! The settings that only the daemon has, and the checks that they suit the way it is run.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, bail, ensure};
use saltgate_core::node::UpstreamSettings;
use saltgate_core::relay::RelayLimits;
use saltgate_proto::wire::framing::Transport;
use saltgate_stock_master::front::FrontSettings;

use super::settings::{cores, nonzero};
use super::validate::{UPSTREAM, is_upstream};
use super::{Config, UpstreamTransport};
use crate::hook::call::Hook;

/// One I/O thread keeps about this many cores supplied with RSA work.
const CORES_PER_IO_THREAD: usize = 8;

impl Config {
    /// How many threads serve connections.
    pub fn io_threads(&self) -> usize {
        nonzero(self.io_threads).unwrap_or_else(|| cores().div_ceil(CORES_PER_IO_THREAD))
    }

    /// The settings of a daemon that listens on `addresses`, if it is in front of a stock master.
    pub fn front(&self, addresses: &[SocketAddr]) -> Option<FrontSettings> {
        let relay = &self.relay;
        Some(FrontSettings {
            etc: self.salt_config.clone()?,
            mode: self.mode,
            auth: self.auth(),
            rules: self.rules(),
            relay: self.relay_limits(),
            relay_identity: relay.certfile.clone().zip(relay.keyfile.clone()),
            addresses: addresses.into(),
        })
    }

    /// Where a daemon with keys of its own relays to, if it does.
    pub fn upstream(&self) -> Option<UpstreamSettings> {
        Some(UpstreamSettings {
            address: self.upstream.clone()?,
            transport: match self.upstream_transport {
                UpstreamTransport::Zeromq => Transport::ZeroMq,
                UpstreamTransport::Tcp => Transport::Tcp,
                UpstreamTransport::Ws => Transport::WebSocket,
            },
            relay: self.relay_limits(),
        })
    }

    fn relay_limits(&self) -> RelayLimits {
        RelayLimits {
            window: self.relay.window,
            queued_bytes: self.relay.queued_bytes,
            message_bytes: self.message_bytes(),
        }
    }

    /// Checks that each setting belongs to the way that the daemon is run.
    pub fn check_role(&self) -> anyhow::Result<()> {
        let usual = Self::default();
        if let Some(address) = &self.upstream {
            ensure!(is_upstream(address), "upstream: {UPSTREAM}");
            ensure!(
                self.salt_config.is_none(),
                "upstream and salt_config exclude each other: keep salt_config for a stock master, \
                 or upstream for one that takes its keys from saltgate"
            );
            ensure!(
                self.mode == usual.mode && self.relay.certfile.is_none(),
                "mode, relay.certfile and relay.keyfile are for a stock master, not for upstream"
            );
            return Ok(());
        }
        ensure!(
            self.upstream_transport == usual.upstream_transport,
            "upstream_transport needs a master; name its address with --upstream"
        );
        if self.salt_config.is_none() {
            let for_front = self.mode != usual.mode || self.relay != usual.relay;
            ensure!(
                !for_front,
                "mode and [relay] need a master; name its settings with salt_config or --salt-config"
            );
            return Ok(());
        }
        let masters = [
            ("publish_port", self.publish_port != usual.publish_port),
            ("minimum_auth_version", self.minimum_auth_version != usual.minimum_auth_version),
            ("open_mode", self.open_mode),
            ("autosign_file", self.autosign_file.is_some()),
            ("autoreject_file", self.autoreject_file.is_some()),
            ("autosign_grains_dir", self.autosign_grains_dir.is_some()),
            ("autosign_timeout", self.autosign_timeout != usual.autosign_timeout),
            ("permissive_pki_access", self.permissive_pki_access),
            ("key_pass_file", self.key_pass_file.is_some()),
            ("signing_key_pass_file", self.signing_key_pass_file.is_some()),
            ("master_sign_pubkey", self.master_sign_pubkey.is_some()),
            ("master_use_pubkey_signature", self.master_use_pubkey_signature),
            ("publish_session", self.publish_session != usual.publish_session),
            ("rotate_aes_key", !self.rotate_aes_key),
            ("[tls]", self.tls.is_some()),
        ];
        match masters.into_iter().find(|(_, is_set)| *is_set) {
            Some((setting, _)) => bail!(
                "{setting}: in front of a master, saltgate uses the master's setting; set it there, and remove it here"
            ),
            None => Ok(()),
        }
    }

    /// Checks the hook and the joins, and the files that they name.
    pub fn check_admission(&self) -> anyhow::Result<()> {
        self.joins().check_files()?;
        let state_owner = saltgate_core::os::files::owner_of(&self.state_dir());
        let check = |hook| Hook::new(hook, state_owner);
        self.hook.as_ref().map(check).transpose().map(drop)
    }
}

/// A name's first address. IPv4 comes first, because minions use it unless told otherwise.
pub fn listen_address(text: &str) -> anyhow::Result<SocketAddr> {
    let context = || format!("cannot listen on {text:?}; write HOST:PORT, such as 0.0.0.0:4506");
    let found = text.to_socket_addrs().with_context(context)?;
    found.min_by_key(SocketAddr::is_ipv6).with_context(context)
}
