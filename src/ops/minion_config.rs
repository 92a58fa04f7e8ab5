//! The settings and the grain module with which a new minion joins.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_core::rekey::Record;
use saltgate_core::secrets::master_files::{MASTER, MAX_FILE_BYTES};
use saltgate_core::state::{Disk, Layout};
use saltgate_core::tokens::PROOF_GRAIN;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::wire::framing::Transport;
use serde_json::{Value, json};

use crate::deployment::Deployment;

const MODULE: &str = include_str!("../../config/minion/saltgate_proof.py");
/// The end of the module's line that gets the settings.
const NO_SETTINGS: &str = "Any]\" = {}\n";
/// Both are below the minion's folder of settings.
const MODULE_FILE: &str = "saltgate/grains/saltgate_proof.py";
const SETTINGS_FILE: &str = "minion.d/saltgate.conf";

pub struct MinionConfig {
    settings: Vec<(&'static str, Value)>,
    /// The minion's folder of settings.
    etc: PathBuf,
}

impl MinionConfig {
    /// Each of `masters` is `HOST[:PORT]`. With none, it is this host.
    pub fn new(
        deployment: &Deployment,
        masters: &[String],
        id: Option<&str>,
        etc: &Path,
    ) -> anyhow::Result<Self> {
        ensure!(etc.is_absolute(), "--minion-etc must start with /");
        let mut masters = Vec::from_iter(masters.iter().map(|name| name.trim().to_owned()));
        if masters.is_empty() {
            let own_name = std::fs::read_to_string("/proc/sys/kernel/hostname");
            masters.push(own_name.context("name this host with --master")?.trim().into());
        }
        ensure!(masters.iter().all(|name| !name.is_empty()), "--master has an empty name");
        let master = if let [only] = &masters[..] { json!(only) } else { json!(masters) };
        let mut settings = vec![("master", master), ("master_finger", json!(finger(deployment)?))];
        let transport = deployment.master()?.map(|it| it.transport);
        let transport = transport.filter(|it| *it != Transport::ZeroMq);
        settings.extend(transport.map(|transport| ("transport", transport.name().into())));
        settings.extend(id.map(|id| ("id", id.into())));
        settings.push(("autosign_grains", json!([PROOF_GRAIN])));
        settings.push(("grains_dirs", json!([files::parent(&etc.join(MODULE_FILE))])));
        Ok(Self { settings, etc: etc.into() })
    }

    /// `source` says how the module gets a proof. It may hold a join token.
    pub fn cloud_init(&self, source: &Value) -> String {
        let indent = |text: String, spaces: &str| -> String {
            text.lines()
                .map(|line| format!("{spaces}{line}").trim_end().to_owned() + "\n")
                .collect()
        };
        format!(
            "#cloud-config\nsalt_minion:\n  conf:\n{}write_files:\n  - path: {}\n    permissions: \
             \"0600\"\n    content: |\n{}",
            indent(self.yaml(), "    "),
            flow(&json!(self.etc.join(MODULE_FILE))),
            indent(module(source), "      ").trim_end()
        )
    }

    /// Each with its path below the minion's folder of settings.
    pub fn files(&self, source: &Value) -> [(&'static str, String); 2] {
        [(SETTINGS_FILE, self.yaml()), (MODULE_FILE, module(source))]
    }

    fn yaml(&self) -> String {
        self.settings.iter().map(|(name, value)| format!("{name}: {}\n", flow(value))).collect()
    }
}

/// Of the key that a minion with no pin gets.
fn finger(deployment: &Deployment) -> anyhow::Result<Fingerprint> {
    let state = Disk::open_as_it_is(&deployment.state_dir(), Layout::Hashed).ok();
    let record = state.as_ref().map(Record::in_folder).transpose()?.flatten();
    if let Some(record) = record.filter(|record| !record.is_finished) {
        return record.half(record.wanted).fingerprint().context("the new master key is damaged");
    }
    let path = match deployment.master()?.map(|it| (&it.pki_dir, &it.cluster)) {
        Some((_, Some(cluster))) => cluster.pki_dir.join("cluster.pub"),
        Some((pki_dir, None)) => pki_dir.join(MASTER.public),
        None => deployment.state_dir().join(MASTER.public),
    };
    let file = files::read(&path, MAX_FILE_BYTES).ok();
    file.and_then(|file| Fingerprint::of_file(&file.bytes)).with_context(|| {
        format!("no master_finger: cannot read {}; start the server once", path.display())
    })
}

fn module(source: &Value) -> String {
    MODULE.replacen(NO_SETTINGS, &NO_SETTINGS.replace("{}", &flow(source)), 1)
}

/// Texts, and lists and maps of those, as both YAML and Python read them. All is printable ASCII.
fn flow(value: &Value) -> String {
    let quoted = |text: &str| {
        let spell = |c: char| match c {
            ' '..='~' if c != '"' && c != '\\' => c.to_string(),
            _ => format!("\\U{:08x}", u32::from(c)),
        };
        format!("\"{}\"", text.chars().map(spell).collect::<String>())
    };
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(flow)).join(", ")),
        Value::Object(entries) => {
            let entries =
                entries.iter().map(|(name, it)| format!("{}: {}", quoted(name), flow(it)));
            format!("{{{}}}", Vec::from_iter(entries).join(", "))
        }
        other => quoted(other.as_str().unwrap_or_default()),
    }
}
