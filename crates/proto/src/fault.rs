//! Why minions cannot sign in, enrol or return jobs. `status`, `doctor` and the alerts share these.

use serde::{Deserialize, Serialize};

/// The kind of a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// The keys cannot be read or changed.
    Store,
    /// A folder cannot be written to.
    Disk,
    /// A rule file cannot be used.
    Rules,
    /// The policy hook fails, or cannot be asked.
    Hook,
    /// This node's admission policy is not the fleet's.
    Policy,
    /// There is no room for another key.
    Full,
    /// The master cannot be reached, or does not answer.
    Master,
    /// Job returns cannot be kept on disk.
    Spool,
    /// A master that shares a database cannot use it.
    Database,
    /// Many of such a master's key files are gone, and wait for an operator's choice.
    Missing,
    /// The master's key is being changed, and saltgate does not answer under both keys.
    Rekey,
    /// A `[[join]]` has no keys to check proofs with.
    Join,
}

/// One thing that is wrong now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub cause: Cause,
    pub what: String,
}

/// The kind of thing that a stock master can use and saltgate cannot. Minions are still served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PassCause {
    /// The master's engine does not answer.
    Engine,
    /// The master's settings, its release or its own key.
    Settings,
    /// A key folder, or a file in it.
    KeyFolder,
    /// A rule in an autosign or autoreject file.
    RuleFile,
}

/// One reason why sign-ins are left to a stock master now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PassReason {
    pub cause: PassCause,
    pub what: String,
}

impl PassCause {
    pub const ALL: [Self; 4] = [Self::Engine, Self::Settings, Self::KeyFolder, Self::RuleFile];
    /// Their names in metrics, in order.
    pub const NAMES: [&str; Self::ALL.len()] = ["engine", "settings", "key_folder", "rule_file"];

    pub fn because(self, what: impl ToString) -> PassReason {
        PassReason { cause: self, what: what.to_string() }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Engine => "start the master, after `saltgate salt-setup`",
            Self::Settings => "change that, or all sign-ins stay at the master's speed",
            Self::KeyFolder => "put a plain file or folder there, and reload saltgate",
            Self::RuleFile => "simplify the rule, or those sign-ins stay at the master's speed",
        }
    }
}

impl Cause {
    /// Those that concern sign-ins, and not the relay.
    pub const OF_AUTH: [Self; 10] = [
        Self::Store,
        Self::Disk,
        Self::Rules,
        Self::Hook,
        Self::Policy,
        Self::Full,
        Self::Database,
        Self::Missing,
        Self::Rekey,
        Self::Join,
    ];
    /// Those that only a relay has.
    pub const OF_RELAY: [Self; 2] = [Self::Master, Self::Spool];
    /// Their names in metrics, in order.
    pub const NAMES: [&str; 12] = [
        "store", "disk", "rules", "hook", "policy", "full", "master", "spool", "database",
        "missing", "rekey", "join",
    ];

    pub fn because(self, what: impl ToString) -> Fault {
        Fault { cause: self, what: what.to_string() }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Store => "see the daemon's log, and run `saltgate fsck`",
            Self::Disk | Self::Spool => "free some space, or make the folder writable",
            Self::Rules => "fix the file; saltgate reads it again by itself",
            Self::Hook => "fix the hook, or start the master's engine with `saltgate salt-setup`",
            Self::Policy => {
                "give this node the others' settings, or run `saltgate policy adopt` on it"
            }
            Self::Full => "accept or delete keys with `saltgate key`, or raise the limit",
            Self::Database => "check the setting `store`, the server, and the network",
            Self::Missing => {
                "list them with `saltgate store missing`, and add --restore or --revoke"
            }
            Self::Rekey => {
                "fix that, since the master alone locks out the minions on the other key"
            }
            Self::Join => "fix the file, or the way to the issuer; saltgate tries again by itself",
            Self::Master => "start the master, or see its log",
        }
    }
}
