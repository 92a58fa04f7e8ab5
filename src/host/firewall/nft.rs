//! Runs `nft`.

use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const DEADLINE: Duration = Duration::from_secs(30);

/// Applies all of `script`, or none of it.
pub async fn run(script: &str) -> anyhow::Result<()> {
    check(&output(&["-f", "-"], script).await?)
}

/// The JSON that a `list` command prints, or `None` if there is no such thing.
pub(super) async fn list(words: &[&str]) -> anyhow::Result<Option<Vec<u8>>> {
    let output = output(&[&["--json"], words].concat(), "").await?;
    if String::from_utf8_lossy(&output.stderr).starts_with("Error: No such file") {
        return Ok(None);
    }
    // nft 1.0 can crash halfway through a table that has flags. What it printed proves nothing.
    if output.stdout.is_empty() {
        check(&output)?;
    }
    Ok(Some(output.stdout))
}

async fn output(arguments: &[&str], script: &str) -> anyhow::Result<Output> {
    let mut child = Command::new("nft")
        .args(arguments)
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        // Out of reach of a Ctrl-C, which must not cut a table's removal short.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .context("cannot run nft; install nftables, and have it on PATH")?;
    let mut input = child.stdin.take().context("nft has no standard input")?;
    let feed = async move { input.write_all(script.as_bytes()).await };
    let finished = async { tokio::join!(feed, child.wait_with_output()) };
    let (fed, output) = tokio::time::timeout(DEADLINE, finished).await.context("nft hangs")?;
    let output = output.context("cannot wait for nft")?;
    // If it stopped reading and failed, its own message says why.
    if output.status.success() {
        fed.context("cannot write to nft")?;
    }
    Ok(output)
}

fn check(output: &Output) -> anyhow::Result<()> {
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let remedy = match said.contains("not permitted") {
        true => "; run this as root, or with CAP_NET_ADMIN",
        false => "",
    };
    bail!("nft failed ({}): {}{remedy}", output.status, said.lines().next().unwrap_or_default())
}
