//! Turns the file's text into a `Config`, or into a line number and a remedy.

use anyhow::bail;
use saltgate_proto::text::Escaped;
use serde::{Deserialize, Deserializer};
use toml::de::DeTable;

use super::{Config, Limits};

/// More than the file has boolean settings.
const MAX_RESPELLINGS: usize = 32;

/// Salt's settings that go by another name here, because they mean something else.
const SALT_NAMES: [(&str, &str); 8] = [
    ("max_minions", "use max_accepted_keys, which counts keys and not connections"),
    ("interface", "use listen = \"HOST:PORT\""),
    ("ret_port", "use listen = \"HOST:PORT\""),
    ("pki_dir", "use state_dir, and fill it with `saltgate import`"),
    ("key_pass", "put the passphrase in a file, and name that in key_pass_file"),
    ("signing_key_pass", "put the passphrase in a file, and name that in signing_key_pass_file"),
    ("worker_threads", "use rsa_threads"),
    ("log_level", "use level, under [log]"),
];

/// A mistake in the file. It never quotes the line, which may hold a secret.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub(super) struct Mistake {
    line: usize,
    problem: String,
}

pub(super) fn parse(text: &str) -> Result<Config, Mistake> {
    let text = respell_booleans(text);
    let mistake = |offset: usize, problem| Mistake {
        line: 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count(),
        problem,
    };
    let start = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
    let document = DeTable::parse(&text).map_err(|error| {
        let remedy = "write `name = value`, each name once, with text in quotes";
        mistake(start(&error), format!("{}; this is TOML: {remedy}", error.message()))
    })?;
    let config: Config =
        toml::from_str(&text).map_err(|error| mistake(start(&error), explain(error.message())))?;
    match config.first_fault() {
        None => Ok(config),
        Some((setting, remedy)) => {
            Err(mistake(offset_of(document.get_ref(), setting), format!("{setting}: {remedy}")))
        }
    }
}

/// Salt's files say `True`. TOML refuses that, but the meaning is clear, so it becomes `true`.
fn respell_booleans(text: &str) -> String {
    let mut text = text.to_owned();
    for _ in 0..MAX_RESPELLINGS {
        let span = DeTable::parse(&text).err().and_then(|error| error.span());
        match span.and_then(|span| text.get_mut(span)) {
            Some(word) if ["true", "false"].iter().any(|each| each.eq_ignore_ascii_case(word)) => {
                word.make_ascii_lowercase();
            }
            _ => break,
        }
    }
    text
}

/// Adds a remedy to serde's message for an unknown name. Its other messages hold one already.
fn explain(message: &str) -> String {
    let Some(rest) = message.strip_prefix("unknown field `") else {
        return message
            .replace("u8", "a small whole number")
            .replace("u16", "a port number")
            .replace("u32", "a whole number")
            .replace("u64", "a whole number")
            .replace("usize", "a whole number")
            .replace("a sequence", "a list, in [brackets]")
            .replace("a boolean", "true or false, without quotes");
    };
    let mut names = rest.split('`').step_by(2).filter(|name| !name.is_empty());
    let unknown = names.next().unwrap_or_default();
    let likeness = |name: &&str| strsim::normalized_damerau_levenshtein(unknown, name);
    let nearest = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let salts = SALT_NAMES.iter().find(|(name, _)| *name == unknown);
    let remedy = match (salts, nearest.filter(|name| likeness(name) >= 0.6)) {
        (Some((_, remedy)), _) => (*remedy).to_owned(),
        (_, Some(name)) => format!("did you mean `{name}`?"),
        _ => "remove it, or move it: a setting belongs to the [table] above it".to_owned(),
    };
    format!("unknown setting `{}`; {remedy}", Escaped(unknown.as_bytes()))
}

/// Where a dotted setting stands, or else its table, or else the start.
fn offset_of(document: &DeTable<'_>, setting: &str) -> usize {
    let (mut table, mut offset) = (Some(document), 0);
    for name in setting.split('.') {
        if let Some((key, value)) = table.and_then(|table| table.get_key_value(name)) {
            (table, offset) = (value.get_ref().as_table(), key.span().start);
        }
    }
    offset
}

pub(super) fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected \"HOST:PORT\" in quotes, or a list of those")]
    enum Addresses {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Addresses::deserialize(input)? {
        Addresses::One(address) => vec![address],
        Addresses::Many(addresses) => addresses,
    })
}

/// Settings for work that a host program does itself.
const DAEMONS_OWN: [&str; 12] = [
    "state_dir",
    "listen",
    "metrics_listen",
    "io_threads",
    "log",
    "history",
    "hook",
    "salt_config",
    "mode",
    "relay",
    "upstream",
    "upstream_transport",
];

impl Config {
    /// Reads the settings of saltgate as a library, with the defaults that suit a master.
    pub fn for_host(text: &str) -> anyhow::Result<Self> {
        let mut config = parse(text)?;
        let text = respell_booleans(text);
        let is_set =
            |name: &&str| DeTable::parse(&text).is_ok_and(|it| it.get_ref().contains_key(*name));
        if let Some(setting) = DAEMONS_OWN.into_iter().find(is_set) {
            bail!("{setting}: only the daemon has this setting; remove it");
        }
        // The host needs a descriptor for each minion too, on its publish port.
        let unlimited = Limits { connections: usize::MAX, ..Limits::default() };
        let descriptors = Self { limits: unlimited, ..Self::default() }.port().connections;
        let limits = &mut config.limits;
        limits.connections = limits.connections.min(descriptors.div_ceil(2));
        // Requests and replies carry files, pillar and job returns.
        let buffered = *limits.buffered_bytes.get_or_insert(1 << 30);
        limits.message_bytes.get_or_insert(buffered.min(512 << 20));
        Ok(config)
    }
}
