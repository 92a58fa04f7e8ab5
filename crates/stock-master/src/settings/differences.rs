//! Whether the running master was started with the settings that its files hold now.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use saltgate_proto::wire::framing::Transport;
use serde_json::{Map, Value as Json};

use super::obstacles::UNSUPPORTED;
use super::read::{DEFAULT_AUTOSIGN_MINUTES, stub_lifetime};
use super::value::Value;
use super::{MasterSettings, tls};

impl MasterSettings {
    /// The names of the settings that matter and that the running master has otherwise.
    ///
    /// `running` is the `settings` of the engine's first line.
    pub fn differences(&self, running: &Map<String, Json>) -> Vec<String> {
        let get = |name: &str| running.get(name).unwrap_or(&Json::Null);
        let autosign = &self.autosign;
        let mut differing = Vec::new();
        let mut compare = |name: &str, same: &dyn Fn(&Json) -> bool| {
            if !same(get(name)) {
                differing.push(name.to_owned());
            }
        };
        for (name, ours) in [
            ("pki_dir", Some(&self.pki_dir)),
            ("cachedir", Some(&self.cachedir)),
            ("sock_dir", Some(&self.sock_dir)),
            ("autosign_file", autosign.autosign_file.as_ref()),
            ("autoreject_file", autosign.autoreject_file.as_ref()),
            ("autosign_grains_dir", autosign.grains_dir.as_ref()),
        ] {
            compare(name, &|theirs| path(theirs) == ours.map(PathBuf::as_path));
        }
        for (name, ours) in [("ret_port", self.ret_port), ("publish_port", self.publish_port)] {
            compare(name, &|theirs| *theirs == ours || theirs.as_str() == Some(&ours.to_string()));
        }
        for (name, ours) in [
            ("user", Json::from(self.user.as_str())),
            ("transport", self.transport.name().into()),
            ("open_mode", self.open_mode.into()),
            ("auto_accept", autosign.auto_accept.into()),
            ("permissive_pki_access", autosign.group_writable.into()),
            ("publish_session", self.publish_session.into()),
            ("rotate_aes_key", self.rotate_aes_key.into()),
            ("auth_events", self.auth_events.into()),
            ("preserve_minion_cache", self.preserve_minion_cache.into()),
            ("key_pass", self.key_pass.is_some().into()),
            ("signing_key_pass", self.signing_key_pass.is_some().into()),
            ("master_sign_pubkey", self.master_sign_pubkey.into()),
            ("master_sign_key_name", self.master_sign_key_name.as_str().into()),
            ("master_use_pubkey_signature", self.master_use_pubkey_signature.into()),
        ] {
            compare(name, &|theirs| *theirs == ours);
        }
        // Older releases do not have it.
        compare("minimum_auth_version", &|theirs| {
            theirs.is_null() || *theirs == self.minimum_auth_version
        });
        compare("interface", &|theirs| {
            theirs.as_str().is_some_and(|theirs| address(theirs) == address(&self.interface))
        });
        compare("autosign_timeout", &|theirs| {
            let minutes = theirs.as_i64().or(theirs.is_null().then_some(DEFAULT_AUTOSIGN_MINUTES));
            minutes.map(stub_lifetime) == Some(autosign.stub_lifetime)
        });
        compare("master_pubkey_signature", &|theirs| match &self.master_pubkey_signature {
            Some(ours) => theirs == ours,
            None => theirs.is_null() || theirs == "master_pubkey_signature",
        });
        compare("ssl", &|theirs| self.transport == Transport::ZeroMq || self.same_tls(theirs));
        for setting in &UNSUPPORTED {
            let theirs = running.get(setting.name).map(scalar);
            let ours = |obstacle: &String| obstacle.split(' ').next() == Some(setting.name);
            let in_use = theirs.is_some_and(|value| !(setting.harmless)(&value));
            compare(setting.name, &|_| in_use == self.obstacles.iter().any(ours));
        }
        differing
    }

    fn same_tls(&self, theirs: &Json) -> bool {
        let Some(ours) = &self.tls else { return theirs.is_null() };
        let (certfile, ca_certs) = (path(&theirs["certfile"]), path(&theirs["ca_certs"]));
        certfile == Some(&ours.certfile)
            && path(&theirs["keyfile"]).or(certfile) == Some(&ours.keyfile)
            && ca_certs == ours.ca_certs.as_deref()
            && tls::client_certificates(theirs["cert_reqs"].as_str(), ca_certs.is_some())
                == Some(ours.client_certificates)
    }
}

fn path(value: &Json) -> Option<&Path> {
    value.as_str().map(Path::new)
}

/// A running master has put an IPv6 address in brackets.
fn address(interface: &str) -> Result<IpAddr, &str> {
    interface.trim_matches(['[', ']']).parse().map_err(|_| interface)
}

fn scalar(value: &Json) -> Value {
    match value {
        Json::String(text) => text.as_str().into(),
        other => Value::plain(&other.to_string()),
    }
}
