//! From what the files say to what the master does.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use saltgate_core::autosign::AutosignSettings;
use saltgate_core::tls::TlsSettings;
use saltgate_proto::wire::framing::Transport;

use super::obstacles::{KEY_DRIVER, UNSUPPORTED};
use super::sources::Sources;
use super::value::Value;
use super::{Cluster, MasterSettings, OtherTransport, Passphrase, paths, tls};
use crate::user;

/// As for `relay.window`.
const MOST_WORKERS: usize = 1024;
pub(super) const DEFAULT_AUTOSIGN_MINUTES: i64 = 120;
const DEFAULT_CACHEDIR: &str = "/var/cache/salt/master";
pub(super) const ISOLATED: &str = "cluster_isolated_filesystem";
const ANY_INTERFACE: &str = "0.0.0.0";

impl MasterSettings {
    /// Reads `etc/master`, which may be missing, and all that it includes.
    ///
    /// A setting without which the master cannot even be found or relayed to is an error if it
    /// cannot be used. Any other becomes one of the `obstacles`. Where the files are in doubt and
    /// the master is running, what it has loaded counts.
    pub fn load(etc: &Path) -> anyhow::Result<Self> {
        Ok(Self::with_sources(etc, None)?.0)
    }

    /// What can be made out of files that `load` refuses. Good only for the port and the accepts.
    pub fn guess(etc: &Path) -> anyhow::Result<(Self, Sources)> {
        let mut sources = Sources::guess(etc, None)?;
        for name in ["interface", "publish_port", "ssl", "transport", "transport_opts", "user"] {
            sources.forget(name);
        }
        Ok((Self::from_sources(&sources)?, sources))
    }

    pub fn from_sources(sources: &Sources) -> anyhow::Result<Self> {
        let mut read = Reader::new(sources);
        let plain_key_files = read.unsupported();
        let (root_dir, sock_dir) = read.root_and_sock_dir()?;
        let cachedir = read.essential_text("cachedir", DEFAULT_CACHEDIR)?;
        let pki_dir = read.essential_text("pki_dir", "/etc/salt/pki/master")?;
        let transport = read.transport()?;
        let workers = read.integer("worker_threads", 1..=65_535).unwrap_or(5);
        let has_peers = sources.value("peer").is_some_and(|peer| !peer.is_blank());
        let pki_dir = read.under_root(&root_dir, "pki_dir", &pki_dir)?;
        let main = Self {
            cluster: read.cluster(&pki_dir),
            pki_dir,
            cachedir: read.under_root(&root_dir, "cachedir", &cachedir)?,
            sock_dir,
            user: read.essential_text("user", &user::current_name())?,
            id: read.id(),
            interface: read.interface()?,
            ret_port: read.essential("ret_port", "a port", port)?.unwrap_or(4506),
            publish_port: read.essential("publish_port", "a port", port)?.unwrap_or(4505),
            transport,
            other_transports: Vec::new(),
            tls: read.tls(transport)?,
            pool_workers: pool_workers(sources),
            worker_threads: if has_peers { workers.max(3) } else { workers },
            minimum_auth_version: read.integer("minimum_auth_version", 0..=3).unwrap_or(3),
            crypto: super::CryptoSettings::read(sources),
            open_mode: read.is_true("open_mode"),
            autosign: read.autosign(&root_dir)?,
            auth_reactor: super::AuthReactor::read(sources),
            publish_session: read.integer("publish_session", 1..=u32::MAX.into()).unwrap_or(86_400),
            rotate_aes_key: read.flag("rotate_aes_key", true),
            auth_events: read.flag("auth_events", true),
            preserve_minion_cache: read.flag("preserve_minion_cache", false),
            hash_type: sources.value("hash_type").and_then(Value::text).map(String::from),
            key_pass: read.text("key_pass").and_then(passphrase),
            signing_key_pass: read.text("signing_key_pass").and_then(passphrase),
            master_sign_pubkey: read.flag("master_sign_pubkey", false),
            master_sign_key_name: read.text("master_sign_key_name").unwrap_or("master_sign".into()),
            master_use_pubkey_signature: read.flag("master_use_pubkey_signature", false),
            master_pubkey_signature: read.text("master_pubkey_signature"),
            root_dir,
            plain_key_files,
            obstacles: read.obstacles,
            unread: sources.unread.clone(),
        };
        let other_transports = OtherTransport::all(sources.value("transport_opts"), &main);
        Ok(Self { other_transports, ..main })
    }
}

fn passphrase(text: String) -> Option<Passphrase> {
    (!text.is_empty()).then(|| Passphrase(text.into()))
}

pub(super) fn port(value: &Value) -> Option<u16> {
    let port = match value {
        Value::Integer(number) => u16::try_from(*number).ok(),
        other => other.text()?.parse().ok(),
    };
    port.filter(|&port| port != 0)
}

pub(super) fn stub_lifetime(minutes: i64) -> Option<Duration> {
    (minutes > 0).then(|| Duration::from_secs(minutes.unsigned_abs().saturating_mul(60)))
}

pub(super) struct Reader<'a> {
    sources: &'a Sources,
    obstacles: Vec<String>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(sources: &'a Sources) -> Self {
        Self { sources, obstacles: Vec::new() }
    }

    pub(super) fn root_and_sock_dir(&self) -> anyhow::Result<(PathBuf, PathBuf)> {
        let root_dir = paths::absolute(self.essential_text("root_dir", "/")?.as_ref())?;
        let cachedir = self.essential_text("cachedir", DEFAULT_CACHEDIR)?;
        let mut sock_dir = self.essential_text("sock_dir", "/var/run/salt/master")?;
        // Salt's guard against socket paths that are too long.
        if sock_dir.chars().count() > cachedir.chars().count() + 10 {
            sock_dir = Path::new(&cachedir).join(".salt-unix").to_string_lossy().into();
        }
        let sock_dir = self.under_root(&root_dir, "sock_dir", &sock_dir)?;
        Ok((root_dir, sock_dir))
    }

    fn interface(&self) -> anyhow::Result<String> {
        match self.sources.value("interface") {
            Some(Value::Null) => Ok(ANY_INTERFACE.into()),
            _ => self.essential_text("interface", ANY_INTERFACE),
        }
    }

    /// A sentence that starts with the setting's name and never holds its value.
    fn sentence(&self, name: &str, rest: &str) -> String {
        match self.sources.get(name) {
            Some(setting) => format!("{name} ({}) {rest}", setting.place()),
            None => format!("{name} {rest}"),
        }
    }

    fn essential<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> anyhow::Result<Option<T>> {
        let Some(value) = self.sources.value(name) else { return Ok(None) };
        if value.text().is_some_and(|text| text.starts_with("sdb://")) {
            bail!(self.sentence(name, "comes from sdb, which saltgate cannot query"));
        }
        let converted = convert(value).map(Some);
        converted.with_context(|| self.sentence(name, &format!("is not {expected}")))
    }

    fn essential_text(&self, name: &str, default: &str) -> anyhow::Result<String> {
        let text = self.essential(name, "text", |value| value.text().map(String::from))?;
        Ok(text.unwrap_or_else(|| default.into()))
    }

    fn policy<T>(
        &mut self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Option<T> {
        self.essential(name, expected, convert).unwrap_or_else(|obstacle| {
            self.obstacles.push(obstacle.to_string());
            None
        })
    }

    fn text(&mut self, name: &str) -> Option<String> {
        self.sources.value(name).filter(|value| **value != Value::Null)?;
        self.policy(name, "text", |value| value.text().map(String::from))
    }

    fn flag(&mut self, name: &str, default: bool) -> bool {
        let flag = self.policy(name, "True or False", |value| match value {
            Value::Bool(flag) => Some(*flag),
            _ => None,
        });
        flag.unwrap_or(default)
    }

    /// For the two settings that Salt takes for off unless they are the boolean true.
    fn is_true(&self, name: &str) -> bool {
        self.sources.value(name) == Some(&Value::Bool(true))
    }

    fn integer<T: TryFrom<i64>>(&mut self, name: &str, range: RangeInclusive<i64>) -> Option<T> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.policy(name, &expected, |value| match value {
            Value::Integer(number) if range.contains(number) => T::try_from(*number).ok(),
            _ => None,
        })
    }

    fn under_root(&self, root: &Path, name: &str, path: &str) -> anyhow::Result<PathBuf> {
        let problem = "has a leading .. or a backslash, which Salt's releases read differently";
        paths::under_root(root, path).with_context(|| self.sentence(name, problem))
    }

    /// Notes what saltgate does not implement, and says whether the keys are still plain files.
    fn unsupported(&mut self) -> bool {
        let mut plain_key_files = true;
        for setting in &UNSUPPORTED {
            if self.sources.value(setting.name).is_some_and(|value| !(setting.harmless)(value)) {
                self.obstacles.push(self.sentence(setting.name, setting.effect));
                plain_key_files &= setting.name != KEY_DRIVER;
            }
        }
        plain_key_files
    }

    fn cluster(&mut self, own_pki_dir: &Path) -> Option<Cluster> {
        self.sources.value("cluster_id").filter(|id| **id != Value::Null)?;
        // Salt does not put `root_dir` in front of this one.
        let named = self.text("cluster_pki_dir").filter(|path| !path.is_empty());
        let pki_dir = named.map_or_else(|| own_pki_dir.into(), PathBuf::from);
        if pki_dir.is_relative() {
            self.obstacles.push(self.sentence("cluster_pki_dir", "is not an absolute path"));
        }
        let is_isolated = self.sources.value(ISOLATED).is_some_and(|value| !value.is_blank());
        if is_isolated {
            let effect = "is set, so the members copy keys to each other in Salt's own way";
            self.obstacles.push(self.sentence(ISOLATED, effect));
        }
        let key_pass = self.text("cluster_key_pass").and_then(passphrase);
        Some(Cluster { pki_dir, key_pass, is_isolated })
    }

    fn id(&mut self) -> Option<String> {
        // Salt passes any id through Python's `str`.
        let id = self.policy("id", "text", |value| match value {
            Value::Null => Some("None".into()),
            Value::Bool(flag) => Some(if *flag { "True" } else { "False" }.into()),
            Value::Integer(number) => Some(number.to_string()),
            other => other.text().map(String::from),
        });
        let id = id.filter(|id| !id.is_empty())?;
        Some(match self.text("append_domain") {
            Some(domain) if !id.ends_with(&domain) && !id.ends_with('.') => {
                format!("{id}.{domain}")
            }
            _ => id,
        })
    }

    fn transport(&self) -> anyhow::Result<Transport> {
        let all = [Transport::ZeroMq, Transport::Tcp, Transport::WebSocket];
        let named = |value: &Value| match value.text()? {
            // salt-key works with this spelling, although the master does not start.
            "zmq" => Some(Transport::ZeroMq),
            name => all.into_iter().find(|one| name == one.name()),
        };
        let transport = self.essential("transport", "zeromq, tcp or ws", named)?;
        let transport = transport.unwrap_or(Transport::ZeroMq);
        let own = self.sources.value("transport_opts").and_then(|all| all.get(transport.name()));
        if own.is_some_and(|overrides| !overrides.is_blank()) {
            let problem = "has settings for the main transport; move them to the top level";
            bail!(self.sentence("transport_opts", problem));
        }
        Ok(transport)
    }

    fn tls(&self, transport: Transport) -> anyhow::Result<Option<TlsSettings>> {
        match self.sources.get("ssl") {
            Some(ssl) if transport != Transport::ZeroMq => {
                tls::read(&ssl.value).map_err(|error| anyhow!("{}: {error}", ssl.place()))
            }
            _ => Ok(None),
        }
    }

    fn autosign(&mut self, root: &Path) -> anyhow::Result<AutosignSettings> {
        let mut path =
            |name| self.text(name).map(|path| self.under_root(root, name, &path)).transpose();
        let (autosign_file, autoreject_file) = (path("autosign_file")?, path("autoreject_file")?);
        let grains_dir = path("autosign_grains_dir")?;
        let minutes = self.integer("autosign_timeout", i32::MIN.into()..=i32::MAX.into());
        Ok(AutosignSettings {
            auto_accept: self.is_true("auto_accept"),
            autosign_file,
            autoreject_file,
            grains_dir,
            stub_lifetime: stub_lifetime(minutes.unwrap_or(DEFAULT_AUTOSIGN_MINUTES)),
            group_writable: self.flag("permissive_pki_access", false),
            are_salts_files: true,
        })
    }
}

/// Salt 3008's `worker_pools` only size the relay's window, so no form of them is an error.
fn pool_workers(sources: &Sources) -> usize {
    let is_off = sources.value("worker_pools_enabled").is_some_and(Value::is_blank);
    let Some(Value::Map(pools)) = sources.value("worker_pools").filter(|_| !is_off) else {
        return 0;
    };
    let count = |(_, pool): &(Value, Value)| match pool.get("worker_count") {
        Some(&Value::Integer(count)) => usize::try_from(count).unwrap_or(0),
        _ => 0,
    };
    pools.iter().map(count).fold(0, usize::saturating_add).min(MOST_WORKERS)
}
