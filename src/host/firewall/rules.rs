//! Whether listed rules are sure to close a port. Whatever is not understood counts as open.

use std::collections::BTreeSet;

use serde_json::{Value, json};

/// The tables, chains, sets and rules that `nft --json list` printed, in their order.
#[derive(Default)]
pub struct Rules(Vec<Value>);

impl Rules {
    pub(super) fn parse(listing: &[u8]) -> Self {
        let listing: Value = serde_json::from_slice(listing).unwrap_or_default();
        Self(listing["nftables"].as_array().cloned().unwrap_or_default())
    }

    fn each<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |item| item.get(kind))
    }

    /// The single TCP ports that the rules name.
    pub fn ports(&self) -> BTreeSet<u16> {
        let tests = self.each("rule").flat_map(parts).map(|part| &part["match"]);
        let ports = tests.filter(|test| is_port(test, "tcp"));
        ports.filter_map(|test| test["right"].as_u64()?.try_into().ok()).collect()
    }

    /// Whether some set holds an element.
    pub fn has_elements(&self) -> bool {
        self.each("set").any(|set| set["elem"].is_array())
    }

    /// Whether some rule rejects a packet.
    pub fn rejects(&self) -> bool {
        self.each("rule").flat_map(parts).any(|part| part.get("reject").is_some())
    }

    /// Whether no other host can connect to `port`, by IPv4, and by IPv6 if that is asked.
    pub fn closes(&self, port: u16, ipv6_too: bool) -> bool {
        let closes = |family: &str| {
            // One chain's drop is final, whatever the others accept.
            self.each("chain").any(|chain| {
                chain["hook"] == "input"
                    && chain["type"] == "filter"
                    && (chain["family"] == "inet" || chain["family"] == family)
                    && self.is_awake(chain)
                    && self.chain_closes(chain, port)
            })
        };
        closes("ip") && (!ipv6_too || closes("ip6"))
    }

    fn is_awake(&self, chain: &Value) -> bool {
        self.each("table").any(|table| {
            (&table["family"], &table["name"]) == (&chain["family"], &chain["table"])
                && table.get("flags").is_none()
        })
    }

    fn chain_closes(&self, chain: &Value, port: u16) -> bool {
        let is_its = |rule: &&Value| {
            (&rule["family"], &rule["table"], &rule["chain"])
                == (&chain["family"], &chain["table"], &chain["name"])
        };
        for rule in self.each("rule").filter(is_its).map(parts) {
            let tests = || rule.iter().filter_map(|part| part.get("match"));
            if tests().any(|test| applies(test, port) == Some(false)) {
                continue;
            }
            let is = |part: &Value, kinds: &[&str]| kinds.iter().any(|it| part.get(it).is_some());
            let mut effects = rule.iter().filter(|part| !is(part, &["match", "counter", "log"]));
            match effects.next() {
                None => {}
                Some(effect) if !is(effect, &["drop", "reject"]) => return false,
                Some(_) if tests().all(|test| applies(test, port) == Some(true)) => return true,
                Some(_) => {}
            }
        }
        chain["policy"] == "drop"
    }
}

fn parts(rule: &Value) -> &[Value] {
    rule["expr"].as_array().map_or(&[], Vec::as_slice)
}

fn is_port(test: &Value, protocol: &str) -> bool {
    test["left"] == json!({"payload": {"protocol": protocol, "field": "dport"}})
}

/// Whether a test holds for every new connection from another host to `port`, or for none.
fn applies(test: &Value, port: u16) -> Option<bool> {
    let (left, right) = (&test["left"], &test["right"]);
    let listed = right.get("set").unwrap_or(right);
    let items = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
    let only = |words: &[&str]| items.iter().all(|item| words.iter().any(|word| item == word));
    let is_protocol = left["meta"]["key"] == "l4proto" || left["payload"]["field"] == "protocol";
    let is_equal = if is_port(test, "tcp") {
        let holds = |item: &Value| {
            let (low, high) = item.get("range").map_or((item, item), |it| (&it[0], &it[1]));
            Some((low.as_u64()?..=high.as_u64()?).contains(&port.into()))
        };
        items.iter().map(holds).collect::<Option<Vec<_>>>()?.contains(&true)
    } else if ["udp", "icmp", "icmpv6"].iter().any(|it| left["payload"]["protocol"] == *it) {
        return Some(false);
    } else if ["iif", "iifname"].iter().any(|key| left["meta"]["key"] == *key) && only(&["lo"])
        || left["ct"]["key"] == "state" && only(&["established", "related"])
        || is_protocol && only(&["udp", "icmp", "ipv6-icmp"])
    {
        false
    } else {
        return None;
    };
    match test["op"].as_str()? {
        "==" | "in" => Some(is_equal),
        "!=" => Some(!is_equal),
        _ => None,
    }
}
