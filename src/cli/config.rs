//! `saltgate config`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use clap::Subcommand;
use saltgate_core::autosign::Autosign;
use saltgate_core::secrets::master_files::{MASTER, SIGNING};
use saltgate_core::tls::Tls;

use crate::config::{Config, DEFAULT_FILE};
use crate::deployment::Deployment;

/// The commented example, which lists every setting with its default.
const EXAMPLE: &str = include_str!("../../config/saltgate.toml");

#[derive(Subcommand)]
pub(super) enum Command {
    /// Check the settings, and the rule files and certificates that they name
    Check {
        /// The settings file [default: /etc/saltgate/saltgate.toml]
        #[arg(value_name = "FILE", conflicts_with = "config")]
        file: Option<PathBuf>,
        /// The same, spelled as for `serve`
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The folder with the Salt master's settings, if you give it to `serve` too
        #[arg(long, value_name = "DIR")]
        salt_config: Option<PathBuf>,
    },
    /// Print a commented example with every setting
    Example,
}

pub(super) fn run(command: &Command) -> anyhow::Result<()> {
    let mut out = std::io::stdout();
    let Command::Check { file, config, salt_config } = command else {
        return Ok(out.write_all(EXAMPLE.as_bytes())?);
    };
    let path = Config::locate(file.as_deref().or(config.as_deref()))
        .with_context(|| format!("there is no {DEFAULT_FILE}; name the file to check"))?;
    let mut settings = Config::load(Some(path))?;
    settings.salt_config = salt_config.clone().or(settings.salt_config);
    let deployment = Deployment::resolve(settings);
    deployment.and_then(|it| check_named_files(&it)).with_context(|| path.display().to_string())?;
    Ok(writeln!(out, "{}: ok", path.display())?)
}

fn check_named_files(deployment: &Deployment) -> anyhow::Result<()> {
    let config = &deployment.config;
    config.check_role()?;
    config.check_admission()?;
    let state_dir = config.state_dir();
    let (rules, keys) = match deployment.master()? {
        Some(master) => (master.autosign.clone(), master.minion_key_dir()),
        None => (config.rules().autosign, &state_dir),
    };
    Autosign::new(&rules, saltgate_core::os::files::owner_of(keys), &state_dir).check()?;
    config.tls.as_ref().map(Tls::load).transpose()?;
    MASTER.passphrase(config.key_pass_file.as_deref())?;
    SIGNING.passphrase(config.signing_key_pass_file.as_deref()).map(drop)
}
