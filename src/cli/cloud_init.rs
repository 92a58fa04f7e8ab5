//! User data that has cloud-init set a minion up with a join token.

use anyhow::Context;
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{MASTER, MAX_FILE_BYTES};
use saltgate_core::tokens::TOKEN_GRAIN;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::framing::Transport;

use crate::deployment::Deployment;

/// All that a minion needs besides its token.
pub(super) struct MinionConfig(Vec<(&'static str, String)>);

impl MinionConfig {
    pub(super) fn new(
        deployment: &Deployment,
        master: Option<String>,
        id: Option<MinionId>,
    ) -> anyhow::Result<Self> {
        let stock = deployment.master()?;
        let folder = stock.map_or_else(|| deployment.state_dir(), |it| it.pki_dir.clone());
        let path = folder.join(MASTER.public);
        let file = files::read(&path, MAX_FILE_BYTES).ok();
        let finger =
            file.and_then(|file| Fingerprint::of_file(&file.bytes)).with_context(|| {
                format!("no master_finger: cannot read {}; start the server once", path.display())
            })?;
        let own_name = || std::fs::read_to_string("/proc/sys/kernel/hostname");
        let master = master.map_or_else(own_name, Ok).context("name this host with --master")?;
        let mut settings =
            vec![("master", master.trim().into()), ("master_finger", finger.to_string())];
        let transport = stock.map(|it| it.transport).filter(|it| *it != Transport::ZeroMq);
        settings.extend(transport.map(|transport| ("transport", transport.name().into())));
        settings.extend(id.map(|id| ("id", id.as_str().into())));
        Ok(Self(settings))
    }

    pub(super) fn user_data(&self, token: &str) -> String {
        let settings =
            self.0.iter().map(|(name, value)| format!("    {name}: {}\n", quoted(value)));
        let settings: String = settings.collect();
        format!(
            "#cloud-config\nsalt_minion:\n  conf:\n{settings}    autosign_grains: [{TOKEN_GRAIN}]\n    \
             grains:\n      {TOKEN_GRAIN}: {token}"
        )
    }
}

/// A YAML string in printable ASCII. YAML would not join JSON's surrogate pairs.
fn quoted(text: &str) -> String {
    let spell = |c: char| match c {
        ' '..='~' if c != '"' && c != '\\' => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}
