//! The settings that the running master has loaded, as its engine reports them. They count where
//! saltgate cannot be sure what the files say, and show whether the files were edited since.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use saltgate_proto::wire::framing::Transport;
use serde_json::{Map, Value as Json};

use super::obstacles::UNSUPPORTED;
use super::read::{DEFAULT_AUTOSIGN_MINUTES, ISOLATED, Reader, stub_lifetime};
use super::sources::{Pretend, Sources};
use super::value::Value;
use super::{MasterSettings, tls};
use crate::{Engine, bus};

/// How long a master may take to start its engine.
const START: Duration = Duration::from_secs(30);
/// The engine tells only whether these are set, or only a part of them.
const NOT_TOLD_IN_FULL: [&str; 4] = ["cluster_key_pass", "key_pass", "signing_key_pass", "ssl"];

impl MasterSettings {
    /// The settings, and the files that they came from as far as those can be read.
    pub fn with_sources(
        etc: &Path,
        pretend: Option<Pretend<'_>>,
    ) -> anyhow::Result<(Self, Sources)> {
        let written = Sources::read(etc, pretend)
            .and_then(|sources| Ok((Self::from_sources(&sources)?, sources)));
        match written {
            Ok((_, ref sources)) if !sources.is_in_doubt() => written,
            _ => Self::of_running_master(etc, pretend, written.is_err()).map_or(written, Ok),
        }
    }

    fn of_running_master(
        etc: &Path,
        pretend: Option<Pretend<'_>>,
        waits: bool,
    ) -> Option<(Self, Sources)> {
        let guessed = super::paths::is_set_up(etc).then(|| Sources::guess(etc, pretend).ok())??;
        let (root_dir, sock_dir) = Reader::new(&guessed).root_and_sock_dir().ok()?;
        let hello = engine(&sock_dir, waits)?.hello;
        // A wrong guess may have led to another master on this host.
        let its_etc = Path::new(hello.settings.get("conf_file")?.as_str()?).parent()?;
        if its_etc.canonicalize().ok()? != etc.canonicalize().ok()? {
            return None;
        }
        // A pretended file asks where the master would listen, and not where it does.
        let is_asked = |name: &str| name != "ret_port" || pretend.is_none();
        let mut sources = guessed.clone();
        take_report(&mut sources, &hello.settings, is_asked);
        // What still differs is set only in a file that Salt skipped.
        let stale = Self::from_sources(&sources).ok()?.differences(&hello.settings);
        let is_unset = |name: &&String| is_asked(name) && !hello.settings.contains_key(*name);
        stale.iter().filter(is_unset).for_each(|name| sources.forget(name));
        let settings = Self::from_sources(&sources).ok()?;
        Some((Self { root_dir, sock_dir, id: Some(hello.id), ..settings }, guessed))
    }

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
        compare("cluster_id", &|theirs| theirs.is_null() == self.cluster.is_none());
        // An older engine does not report these.
        if let Some(cluster) =
            self.cluster.as_ref().filter(|_| running.contains_key("cluster_pki_dir"))
        {
            compare("cluster_pki_dir", &|theirs| path(theirs) == Some(&cluster.pki_dir));
            compare("cluster_key_pass", &|theirs| *theirs == cluster.key_pass.is_some());
            compare(ISOLATED, &|theirs| scalar(theirs).is_blank() != cluster.is_isolated);
        }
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

/// A master starts its engines a few seconds after its event bus. That is worth a wait.
fn engine(sock_dir: &Path, waits: bool) -> Option<Engine> {
    let started = sock_dir.join(bus::SOCKET).metadata().and_then(|bus| bus.modified());
    let is_starting = || started.as_ref().is_ok_and(|at| at.elapsed().is_ok_and(|age| age < START));
    loop {
        match Engine::connect(sock_dir) {
            Err(_) if waits && is_starting() => std::thread::sleep(Duration::from_millis(100)),
            engine => return engine.ok(),
        }
    }
}

fn take_report(sources: &mut Sources, report: &Map<String, Json>, is_asked: impl Fn(&str) -> bool) {
    // The reported paths have it applied already.
    sources.forget("root_dir");
    for (name, value) in report.iter().filter(|(name, _)| is_asked(name)) {
        let value = Value::from(value);
        match NOT_TOLD_IN_FULL.contains(&name.as_str()) {
            true if value.is_blank() => sources.forget(name),
            true if sources.get(name).is_some() => {}
            // It is set where saltgate cannot read it, and must not pass for unset.
            true => sources.set_as_reported(name, Value::Bool(true)),
            false => sources.set_as_reported(name, value),
        }
    }
    if !report.contains_key("ssl") {
        sources.forget("ssl");
    }
}

impl From<&Json> for Value {
    fn from(json: &Json) -> Self {
        match json {
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Json::Object(map) => {
                Self::Map(map.iter().map(|(key, it)| (key.as_str().into(), it.into())).collect())
            }
            other => Self::plain(&other.to_string()),
        }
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
