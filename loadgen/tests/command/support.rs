//! Runs loadgen, and servers for it to aim at.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_loadgen");

pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let status = output.status.code();
        Self { status, stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    /// The whole of standard output, from a run that ended with `status`.
    pub fn json(&self, status: i32) -> Value {
        assert_eq!(self.status, Some(status), "{}\n{}", self.stdout, self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split_whitespace()).env_remove("CLICOLOR_FORCE");
    command
}

pub fn loadgen(arguments: &str) -> Ran {
    command(arguments).output().unwrap().into()
}

/// Polls for up to two minutes.
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    for _ in 0..2400 {
        if let Some(found) = look() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    panic!("waited in vain for {what}");
}

/// A saltgate on loopback. Cargo gives these tests only their own binary, which has one inside.
pub struct Server {
    pub address: String,
    child: Child,
    folder: TempDir,
}

fn saltgate(folder: &Path, arguments: &str) -> Command {
    let mut command = command(arguments);
    command.args(["--state-dir", "state"]).current_dir(folder);
    command.env("LOADGEN_PRIVATE_PARENT", std::process::id().to_string());
    command
}

impl Server {
    pub fn start(flags: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let log = folder.path().join("log");
        fs::write(folder.path().join("config.toml"), "[log]\nformat = \"json\"\n").unwrap();
        let arguments = format!("serve --listen 127.0.0.1:0 --config config.toml {flags}");
        let mut command = saltgate(folder.path(), &arguments);
        let child = command.stdout(Stdio::null()).stderr(File::create(&log).unwrap()).spawn();
        let mut server = Self { address: String::new(), child: child.unwrap(), folder };
        server.address = eventually("the server to listen", || {
            let log = fs::read_to_string(&log).unwrap();
            assert!(server.child.try_wait().unwrap().is_none(), "{log}");
            let mut entries = log.lines().flat_map(serde_json::from_str::<Value>);
            let listening = entries.find(|entry| entry["message"] == "listening")?;
            listening["address"].as_str().map(String::from)
        });
        server
    }

    pub fn load(&self, arguments: &str) -> Ran {
        loadgen(&format!("--target {} --json {arguments}", self.address))
    }

    /// Runs `saltgate key`, and gives its output.
    pub fn key(&self, arguments: &str) -> String {
        let output = saltgate(self.folder.path(), &format!("key {arguments}")).output();
        let ran = Ran::from(output.unwrap());
        assert_eq!(ran.status, Some(0), "{}", ran.stderr);
        ran.stdout
    }

    pub fn accepted_keys(&self) -> usize {
        let listing: Value = serde_json::from_str(&self.key("-L --out=json")).unwrap();
        listing["minions"].as_array().unwrap().len()
    }

    pub fn master_pub(&self) -> String {
        self.folder.path().join("state/master.pub").display().to_string()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
