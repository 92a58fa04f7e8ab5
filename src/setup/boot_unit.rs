//! The systemd unit that closes the moved port at each boot, whether saltgate starts or not.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use saltgate_core::os::files;

use super::PortCloser;
use super::change::{Access, replace};

const FOLDER: &str = "/etc/systemd/system";

pub struct BootUnit {
    pub name: String,
    etc: PathBuf,
}

impl BootUnit {
    /// `None` unless systemd runs this host, and its units would be in our network namespace.
    pub fn of(closer: &PortCloser) -> Option<Self> {
        let network = |process| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
        // Two cannot read the link of process 1: an ordinary user, who probably shares its network,
        // and the root of a user namespace, who does not.
        let is_root = rustix::process::geteuid().is_root();
        let is_apart = network("1").map_or(is_root, |first| Some(first) != network("self"));
        let suffix = closer.tag.as_ref().map(|tag| format!("-{tag}")).unwrap_or_default();
        let name = format!("saltgate-close-port{suffix}.service");
        (Path::new("/run/systemd/system").is_dir() && !is_apart)
            .then(|| Self { name, etc: closer.etc.clone() })
    }

    pub(super) fn path(&self) -> PathBuf {
        Path::new(FOLDER).join(&self.name)
    }

    /// Whether it would run at the next boot.
    pub fn is_enabled(&self) -> bool {
        let text = std::fs::read_to_string(self.path()).unwrap_or_default();
        let program = text.split("ExecStart=\"").nth(1).and_then(|rest| rest.split('"').next());
        Path::new(FOLDER).join("multi-user.target.wants").join(&self.name).exists()
            && program.is_some_and(|it| Path::new(&it.replace("%%", "%")).exists())
    }

    pub(super) fn is_up_to_date(&self) -> bool {
        let found = std::fs::read_to_string(self.path()).ok();
        self.is_enabled() && found == self.text().ok()
    }

    fn text(&self) -> anyhow::Result<String> {
        let program = std::env::current_exe().context("cannot find this program")?;
        let (program, etc) = (quoted(&program)?, quoted(&self.etc)?.replace('$', "$$"));
        Ok(format!(
            "# Written by `saltgate salt-setup`, which overwrites any change. `--undo` removes it.

[Unit]
Description=Keep the Salt master's moved request port closed to other hosts
Documentation=man:saltgate-close-port(1)
After=nftables.service
Before=salt-master.service
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={program} close-port --keep --salt-config {etc}
Restart=always
RestartSec=5
CapabilityBoundingSet=CAP_NET_ADMIN CAP_DAC_READ_SEARCH
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=read-only
PrivateDevices=yes
RestrictAddressFamilies=AF_UNIX AF_NETLINK

[Install]
WantedBy=multi-user.target salt-master.service
"
        ))
    }

    pub(super) fn install(&self) -> anyhow::Result<()> {
        let path = self.path();
        replace(&path, &self.text()?, Access::PUBLIC)
            .with_context(|| format!("cannot write {}", path.display()))?;
        systemctl(&["enable", &self.name])?;
        systemctl(&["restart", &self.name])
    }

    pub(super) fn remove(&self) -> anyhow::Result<()> {
        let path = self.path();
        if path.exists() {
            systemctl(&["stop", &self.name])?;
            systemctl(&["disable", &self.name])?;
            files::optional(std::fs::remove_file(&path))
                .with_context(|| format!("cannot remove {}", path.display()))?;
            systemctl(&["daemon-reload"])?;
        }
        Ok(())
    }
}

pub fn systemctl(words: &[&str]) -> anyhow::Result<()> {
    let mut command = Command::new("systemctl");
    let output = command.arg("--no-ask-password").args(words).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", words.join(" "), said.trim());
    Ok(())
}

/// A path as one word of a unit's command.
fn quoted(path: &Path) -> anyhow::Result<String> {
    let is_special = |c: char| c.is_control() || "\"\\".contains(c);
    let text = path.to_str().filter(|text| !text.contains(is_special));
    let text = text.with_context(|| format!("a unit cannot name the path {path:?}"))?;
    Ok(format!("\"{}\"", text.replace('%', "%%")))
}
