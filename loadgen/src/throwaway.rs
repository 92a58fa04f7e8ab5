//! A saltgate that lives for one run: this binary, started again as a separate process.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Error, Result, anyhow};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};
use saltgate_proto::text::Escaped;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::client::dialer::TlsFiles;
use crate::options::Options;

/// Holds loadgen's process id, and tells the new process to be the server.
const PARENT_VARIABLE: &str = "LOADGEN_PRIVATE_PARENT";
const FOLDER_PREFIX: &str = "loadgen-";
/// An 8192-bit master key can take minutes to find.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const KEPT_LOG_LINES: usize = 5;

/// Runs the server, if this process was started to be one.
pub fn serve_if_asked() -> Option<ExitCode> {
    let parent = Pid::from_raw(env::var(PARENT_VARIABLE).ok()?.parse().ok()?)?;
    let _cleaner = FolderCleaner(parent);
    let tied = set_parent_process_death_signal(Some(Signal::TERM)).is_ok();
    // The parent may have died before the signal was asked for.
    Some(if tied && getppid() == Some(parent) { saltgate::internal::main() } else { 1.into() })
}

/// Has the server remove its folder when it ends by itself, as it does if loadgen is killed.
struct FolderCleaner(Pid);

impl Drop for FolderCleaner {
    fn drop(&mut self) {
        let Ok(folder) = env::current_dir() else { return };
        let mark = format!("{FOLDER_PREFIX}{}-", self.0.as_raw_nonzero());
        let ours = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&mark));
        if ours {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

pub struct Throwaway {
    pub pid: u32,
    /// What minions need to trust it, and to be trusted.
    pub tls: Option<TlsFiles>,
    child: Child,
    address: oneshot::Receiver<String>,
    log: JoinHandle<VecDeque<Vec<u8>>>,
    folder: TempDir,
}

impl Throwaway {
    /// Call this on the main thread: the death signal comes when the spawning thread ends.
    pub fn spawn(options: &Options) -> Result<Self> {
        let prefix = format!("{FOLDER_PREFIX}{}-", std::process::id());
        let folder = TempDir::with_prefix(prefix).context("cannot make a temporary folder")?;
        let tls = configure(folder.path(), options).context("cannot set up the server's folder")?;
        let mut child = Command::new(env::current_exe()?)
            .arg0("saltgate")
            .args(["serve", "--listen", "127.0.0.1:0", "--auto-accept"])
            .arg("--state-dir")
            .arg(folder.path().join("state"))
            .arg("--config")
            .arg(folder.path().join("saltgate.toml"))
            .current_dir(folder.path())
            .env(PARENT_VARIABLE, std::process::id().to_string())
            // Ctrl-C is for loadgen, which reads the server's figures before it stops it.
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start the throwaway server")?;
        let (pid, stderr) = child.id().zip(child.stderr.take()).context("the server is gone")?;
        let (listening, address) = oneshot::channel();
        Ok(Self { pid, tls, child, address, log: tokio::spawn(drain(stderr, listening)), folder })
    }

    /// Waits until it listens.
    pub async fn address(&mut self) -> Result<String> {
        let address = timeout(START_TIMEOUT, &mut self.address).await;
        match address.context("the throwaway server did not start in ten minutes")? {
            Ok(address) => Ok(address),
            Err(_) => Err(self.death().await),
        }
    }

    /// Waits for it to end by itself, which it never should.
    pub async fn death(&mut self) -> Error {
        let status = match self.child.wait().await {
            Ok(status) => status.to_string(),
            Err(error) => error.to_string(),
        };
        let lines = (&mut self.log).await.unwrap_or_default();
        let log: String = lines.iter().map(|line| format!("\n  {}", Escaped(line))).collect();
        anyhow!("the throwaway server ended ({status}){log}")
    }

    /// Kills it, since it holds nothing that is worth a clean stop.
    pub async fn remove(mut self) -> Result<()> {
        // This fails only if it has ended already.
        let _ = self.child.kill().await;
        match self.folder.close() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.context("cannot remove the throwaway server's folder"),
        }
    }
}

fn configure(folder: &Path, options: &Options) -> Result<Option<TlsFiles>> {
    let mut config = format!("keysize = {}\n\n[log]\nformat = \"json\"\n", options.keysize);
    let client = options.uses_tls().then(|| set_up_tls(folder, options.mutual_tls, &mut config));
    let client = client.transpose()?;
    fs::write(folder.join("saltgate.toml"), config)?;
    Ok(client)
}

/// Makes an authority for this run, with a certificate for the server and one for minions.
fn set_up_tls(folder: &Path, is_mutual: bool, config: &mut String) -> Result<TlsFiles> {
    let write = |name: String, pem: String| -> Result<PathBuf> {
        let path = folder.join(name);
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        file.write_all(pem.as_bytes())?;
        Ok(path)
    };
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "loadgen authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let issue = |file: &str, name: &str| -> Result<_> {
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new([name.into()])?.signed_by(&key, &authority)?;
        let certificate = write(format!("{file}.crt"), certificate.pem())?;
        Ok((certificate, write(format!("{file}.key"), key.serialize_pem())?))
    };
    let (server, client) = (issue("server", "127.0.0.1")?, issue("client", "minion")?);
    let authority = write("authority.crt".into(), authority.pem())?;
    // A JSON string is a valid TOML one.
    let quoted = serde_json::to_string::<Path>;
    let (certificate, key) = (quoted(&server.0)?, quoted(&server.1)?);
    *config += &format!("\n[tls]\ncertfile = {certificate}\nkeyfile = {key}\n");
    if is_mutual {
        let authority = quoted(&authority)?;
        *config += &format!("ca_certs = {authority}\nclient_certificates = \"required\"\n");
    }
    Ok(TlsFiles { authority, identity: is_mutual.then_some(client) })
}

/// Reads the log to its end, so that the server never waits on the pipe. Gives the last lines.
async fn drain(stderr: ChildStderr, listening: oneshot::Sender<String>) -> VecDeque<Vec<u8>> {
    let mut listening = Some(listening);
    let mut lines = BufReader::new(stderr).split(b'\n');
    let mut last = VecDeque::new();
    while let Ok(Some(line)) = lines.next_segment().await {
        if let Some(address) = listening.as_ref().and_then(|_| listening_address(&line)) {
            listening.take().map(|sender| sender.send(address));
        }
        if last.len() == KEPT_LOG_LINES {
            last.pop_front();
        }
        last.push_back(line);
    }
    last
}

fn listening_address(line: &[u8]) -> Option<String> {
    let entry: serde_json::Value = serde_json::from_slice(line).ok()?;
    entry["address"].as_str().filter(|_| entry["message"] == "listening").map(String::from)
}
