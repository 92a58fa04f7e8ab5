//! Runs a script through `nft`, on its standard input.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const DEADLINE: Duration = Duration::from_secs(30);

/// Applies all of `script`, or none of it.
pub(super) async fn run(script: &str) -> anyhow::Result<()> {
    let mut child = Command::new("nft")
        .args(["-f", "-"])
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        // Out of reach of a Ctrl-C, which must not cut the table's removal short.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .context("cannot run nft; install nftables, and have it on PATH")?;
    let mut input = child.stdin.take().context("nft has no standard input")?;
    // If it stops reading, its own message says why.
    let feed = async move { input.write_all(script.as_bytes()).await };
    let finished = async { tokio::join!(feed, child.wait_with_output()) };
    let (fed, output) = tokio::time::timeout(DEADLINE, finished).await.context("nft hangs")?;
    let output = output.context("cannot wait for nft")?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let remedy = match said.contains("not permitted") {
            true => "; run this as root, or with CAP_NET_ADMIN",
            false => "",
        };
        bail!(
            "nft failed ({}): {}{remedy}",
            output.status,
            said.lines().next().unwrap_or_default()
        );
    }
    fed.context("cannot write to nft")
}
