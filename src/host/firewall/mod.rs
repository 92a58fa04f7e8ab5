//! The host's nftables: a table that closes ports to other hosts, and what the rules in force do.

mod changes;
pub mod nft;
mod rules;

use std::collections::BTreeSet;

pub use changes::Changes;
pub use rules::Rules;

/// A table of the `inet` family, which covers IPv4 and IPv6.
pub struct Table {
    name: String,
}

impl Table {
    /// `name` goes into scripts, so it must be made of fixed words and numbers.
    pub fn named(name: String) -> Self {
        Self { name }
    }

    /// Its rules, or `None` if there is no such table.
    pub async fn rules(&self) -> anyhow::Result<Option<Rules>> {
        Ok(nft::list(&["list", "table", "inet", &self.name]).await?.as_deref().map(Rules::parse))
    }

    /// The script that removes it. It adds the table first, so that a missing one is no error.
    pub fn removal(&self) -> String {
        format!("add {self}\ndelete {self}\n")
    }

    /// Makes it close exactly `ports`, in one step. With none, it is removed.
    pub async fn close(&self, ports: &BTreeSet<u16>) -> anyhow::Result<()> {
        let mut script = self.removal();
        let table = format!("inet {}", self.name);
        if !ports.is_empty() {
            let hook = "type filter hook input priority -10; policy accept;";
            script += &format!("add {self}\nadd chain {table} input {{ {hook} }}\n");
        }
        for port in ports {
            // The rule ignores connection state, so it also ends open connections.
            script += &format!(
                "add rule {table} input iifname != \"lo\" tcp dport {port} counter \
                 reject with tcp reset\n"
            );
        }
        nft::run(&script).await
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "table inet {}", self.name)
    }
}

/// The rules of every table.
pub async fn all_rules() -> anyhow::Result<Rules> {
    Ok(Rules::parse(&nft::list(&["--terse", "list", "ruleset"]).await?.unwrap_or_default()))
}
