//! A hook that is a program: the question on its standard input, the answer on its output.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{MASTER, SIGNING};
use saltgate_proto::text::Escaped;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use super::call::{MAX_ANSWER_BYTES, within};

/// So much of a failing program's standard error goes in the log.
const COMPLAINT_BYTES: usize = 200;
const MAX_ERROR_BYTES: usize = 64 * 1024;

pub(super) struct Program {
    path: PathBuf,
    arguments: Vec<String>,
}

/// The program and all that it has started. Dropping this kills them.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // The group is gone already if nothing was left in it.
        let _ = self.0.map(|leader| kill_process_group(leader, Signal::KILL));
    }
}

impl Program {
    pub(super) fn new(path: &Path, arguments: &[String], state_owner: u32) -> anyhow::Result<Self> {
        let file = path.metadata().context("name a program by its path, with no arguments")?;
        ensure!(file.is_file() && file.mode() & 0o111 != 0, "it is not executable; chmod it");
        // Whoever can change it runs as the daemon's user.
        files::check_trust(file.uid(), file.mode() & 0o7777, 0o022, state_owner)?;
        // A bare name would be looked for in PATH.
        Ok(Self { path: std::path::absolute(path)?, arguments: arguments.into() })
    }

    pub(super) async fn call(&self, input: &[u8], deadline: Duration) -> anyhow::Result<Vec<u8>> {
        let mut command = Command::new(&self.path);
        command.args(&self.arguments).env_remove(MASTER.variable).env_remove(SIGNING.variable);
        command.env_remove(saltgate_postgres::PASSWORD_VARIABLE);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.process_group(0).kill_on_drop(true);
        // Starting a program blocks until it is loaded, which no I/O thread may wait for.
        let started = tokio::task::spawn_blocking(move || command.spawn()).await?;
        let mut child = started.context("cannot start it")?;
        let answer = within(deadline, converse(&mut child, input)).await;
        // It counts as a call for as long as it exists.
        let _ = child.kill().await;
        answer
    }
}

async fn converse(child: &mut Child, input: &[u8]) -> anyhow::Result<Vec<u8>> {
    let group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.context("it has no pipes")?;
    let ask = async move {
        // A program that needs no question may have left already.
        let _ = stdin.write_all(input).await;
        Ok(())
    };
    let end = async move {
        // What it leaves running would hold the pipes open.
        let _group = group;
        anyhow::Ok(child.wait().await?)
    };
    let ((), status, answer, complaint) =
        tokio::try_join!(ask, end, read(stdout, MAX_ANSWER_BYTES), read(stderr, MAX_ERROR_BYTES))?;
    let complaint = complaint.trim_ascii();
    let last_words = Escaped(&complaint[complaint.len().saturating_sub(COMPLAINT_BYTES)..]);
    ensure!(status.success(), "it ended with {status}, saying '{last_words}'");
    Ok(answer)
}

async fn read(pipe: impl AsyncRead + Unpin, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = pipe.take(limit as u64 + 1).read_to_end(&mut bytes).await?;
    ensure!(length <= limit, "it wrote over {limit} bytes");
    Ok(bytes)
}
