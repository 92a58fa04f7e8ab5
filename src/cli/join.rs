//! `saltgate join`.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use saltgate_core::joins::JoinKind;
use saltgate_core::os::files;
use serde_json::{Value, json};

use super::print::joined;
use super::{Location, note, say};
use crate::ops::minion_config::MinionConfig;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Print cloud-init user data, or write plain files, with which a minion joins by a [[join]]
    MinionConfig(Arguments),
}

/// Where a machine gets its signed token.
#[derive(Clone, Copy, ValueEnum)]
enum Source {
    Gcp,
    Aws,
    Kubernetes,
    Github,
    Program,
}

#[derive(Args)]
pub(super) struct Arguments {
    /// The name of the [[join]]
    name: String,
    #[command(flatten)]
    location: Location,
    /// Where minions reach saltgate; several are separated by commas [default: this host's name]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    master: Vec<String>,
    /// Write plain files into this folder, to be copied to the minion's folder of settings
    #[arg(long, value_name = "DIR")]
    files: Option<PathBuf>,
    /// The minion's folder of settings
    #[arg(long, value_name = "DIR", default_value = "/etc/salt")]
    minion_etc: PathBuf,
    /// For kind = "jwt": who gives the machine its token [default: known from the issuer, or else program]
    #[arg(long)]
    source: Option<Source>,
    /// A program on the minion that is given the audience, and prints the token
    #[arg(long, value_name = "PATH", conflicts_with = "source")]
    program: Option<PathBuf>,
    /// For kind = "x509": the file on the minion with its certificate, and any intermediates
    #[arg(long, value_name = "PATH", requires = "certificate_key")]
    certificate: Option<PathBuf>,
    /// The file on the minion with that certificate's private key
    #[arg(long, value_name = "PATH", requires = "certificate")]
    certificate_key: Option<PathBuf>,
}

pub(super) fn run(Command::MinionConfig(arguments): &Command) -> anyhow::Result<()> {
    let deployment = arguments.location.resolve()?;
    let joins = &deployment.config.join;
    let Some(join) = joins.iter().find(|join| join.name == arguments.name) else {
        anyhow::ensure!(!joins.is_empty(), "the settings have no [[join]]; add one first");
        bail!(
            "the settings have no [[join]] of that name; they have: {}",
            joined(joins.iter().map(|it| &it.name))
        );
    };
    let config = MinionConfig::new(&deployment, &arguments.master, None, &arguments.minion_etc)?;
    let source = arguments.source(&join.kind)?;
    let Some(folder) = &arguments.files else {
        return Ok(writeln!(io::stdout(), "{}", config.cloud_init(&source))?);
    };
    for (name, text) in config.files(&source) {
        let path = folder.join(name);
        write(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        say(path.display());
    }
    Ok(())
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(files::parent(path))?;
    let mut options = fs::File::options();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o644)
        .open(path)?
        .write_all(text.as_bytes())
}

impl Arguments {
    fn source(&self, kind: &JoinKind) -> anyhow::Result<Value> {
        let on_minion = |given: &Option<PathBuf>, name: &str, what: &str| {
            given.clone().unwrap_or_else(|| {
                let path = self.minion_etc.join("saltgate").join(name);
                note(format!("Each minion needs {}: {what}.", path.display()));
                path
            })
        };
        let JoinKind::Jwt(terms) = kind else {
            ensure!(
                self.source.is_none() && self.program.is_none(),
                "that join takes a certificate"
            );
            let certificate = on_minion(&self.certificate, "certificate.pem", "its certificate");
            let key = on_minion(&self.certificate_key, "key.pem", "the key of that certificate");
            return Ok(json!({ "source": "certificate", "certificate": certificate, "key": key }));
        };
        ensure!(self.certificate.is_none(), "that join takes a token, and no certificate");
        let known = match terms.issuer.trim_end_matches('/') {
            _ if self.program.is_some() => Source::Program,
            "https://accounts.google.com" => Source::Gcp,
            "https://token.actions.githubusercontent.com" => Source::Github,
            issuer if issuer.ends_with(".tokens.sts.global.api.aws") => Source::Aws,
            issuer if issuer.starts_with("https://kubernetes.default.svc") => Source::Kubernetes,
            _ => Source::Program,
        };
        Ok(match self.source.unwrap_or(known) {
            Source::Gcp => json!({ "source": "gcp" }),
            Source::Aws => json!({ "source": "aws" }),
            Source::Github => json!({ "source": "github" }),
            Source::Kubernetes => {
                json!({ "source": "kubernetes", "service_account": SERVICE_ACCOUNT })
            }
            Source::Program => {
                let what = "a program that is given the audience, and prints the token";
                json!({ "source": "program", "program": on_minion(&self.program, "get-proof", what) })
            }
        })
    }
}
