//! One file of Salt's YAML. No error quotes the file, which may hold secrets.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, bail, ensure};
use granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::value::Value;

const MAX_DEPTH: usize = 64;
/// Roughly the memory that the wanted settings of one file may take, with aliases expanded.
const MAX_WEIGHT: usize = 4 << 20;
/// The most entries that `<<` may copy, and the most bytes of keys that are compared.
const MAX_MERGED: usize = 1_000_000;
const MAX_KEY_BYTES: usize = 64 << 20;

/// A setting's name, its value, and the name's line.
pub(super) type Entry = (String, Value, usize);

/// Why a file gives no settings.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub(super) struct Unread {
    line: usize,
    problem: anyhow::Error,
    /// Whether Salt is sure to refuse it too. Its parser takes some YAML that this one does not.
    pub salt_agrees: bool,
}

/// The entries of the file's one map whose names are `wanted`. All others are only checked.
pub(super) fn parse(text: &str, wanted: fn(&str) -> bool) -> Result<Vec<Entry>, Unread> {
    let mut reader = Reader {
        events: Parser::new_from_str(text),
        wanted,
        nodes: vec![Node::Scalar(Value::Null), Node::List(vec![ENDLESS])],
        anchors: HashMap::new(),
        hasher: RandomState::new(),
        line: 1,
        weight: 0,
        merged: 0,
        key_bytes: 0,
        salt_agrees: false,
    };
    let entries = reader.document();
    entries.map_err(|problem| Unread {
        line: reader.line,
        problem,
        salt_agrees: reader.salt_agrees,
    })
}

/// A place in [`Reader::nodes`]. An alias is only its anchor's place, so it costs nothing.
type Place = usize;
/// A key, its value, and the key's line.
type Pair = (Place, Place, usize);
/// The line of each key of a map, by the key's mark.
type KeyLines = HashMap<u64, usize>;

/// Stands for a node that nobody will ask for.
const FORGOTTEN: Place = 0;
/// Stands for an alias within its own anchor.
const ENDLESS: Place = 1;

enum Node {
    Scalar(Value),
    List(Vec<Place>),
    Map(Vec<Pair>),
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    wanted: fn(&str) -> bool,
    nodes: Vec<Node>,
    anchors: HashMap<usize, Place>,
    hasher: RandomState,
    line: usize,
    weight: usize,
    merged: usize,
    key_bytes: usize,
    salt_agrees: bool,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> anyhow::Result<Event<'a>> {
        match self.events.next().context("the file ends too soon")? {
            Ok((event, span)) => {
                self.line = span.start.line();
                Ok(event)
            }
            Err(error) => {
                self.line = error.marker().line();
                bail!("this is not valid YAML, at column {}", error.marker().col() + 1)
            }
        }
    }

    /// An error that Salt's loader raises too.
    fn refuse<T>(&mut self, problem: impl ToString) -> anyhow::Result<T> {
        self.salt_agrees = true;
        bail!(problem.to_string())
    }

    fn document(&mut self) -> anyhow::Result<Vec<Entry>> {
        let (mut pairs, mut started) = (Vec::new(), false);
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => break,
                Event::StreamStart { .. } | Event::DocumentEnd { .. } => {}
                Event::DocumentStart { .. } if started => {
                    return self.refuse("a second document starts here");
                }
                Event::DocumentStart { .. } => started = true,
                Event::MappingStart { .. } => pairs = self.pairs(1, false)?,
                other => {
                    let place = self.node(other, 0, true)?;
                    let value = expand(&self.nodes, place, 0, &mut self.weight);
                    if !value.is_ok_and(|value| value.is_blank()) {
                        return self.refuse("expected `name: value` lines");
                    }
                }
            }
        }
        let mut entries = Vec::new();
        for (key, value, line) in pairs {
            if let Some(name) = self.wanted_name(key).map(String::from) {
                self.line = line;
                entries.push((name, expand(&self.nodes, value, 1, &mut self.weight)?, line));
            }
        }
        Ok(entries)
    }

    fn wanted_name(&self, key: Place) -> Option<&str> {
        let Node::Scalar(key) = &self.nodes[key] else { return None };
        key.text().filter(|name| (self.wanted)(name))
    }

    /// Reads a node. It takes memory only if it `is_kept`, or has an anchor.
    fn node(&mut self, event: Event<'a>, depth: usize, is_kept: bool) -> anyhow::Result<Place> {
        ensure!(depth <= MAX_DEPTH, "values are nested more than {MAX_DEPTH} deep");
        let (node, anchor) = match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                (Node::Scalar(scalar(&value, style, tag.as_deref())?), anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => {
                let (mut items, is_kept) = (Vec::new(), is_kept || anchor_id != 0);
                loop {
                    let item = match self.next()? {
                        Event::SequenceEnd { .. } => break (Node::List(items), anchor_id),
                        event => self.node(event, depth + 1, is_kept)?,
                    };
                    items.extend(is_kept.then_some(item));
                }
            }
            Event::MappingStart { anchor_id, .. } => {
                (Node::Map(self.pairs(depth + 1, is_kept || anchor_id != 0)?), anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                return Ok(self.anchors.get(&anchor_id).copied().unwrap_or(ENDLESS));
            }
            _ => bail!("expected a value"),
        };
        if !is_kept && anchor == 0 {
            return Ok(FORGOTTEN);
        }
        self.anchors.extend((anchor != 0).then_some((anchor, self.nodes.len())));
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// A map's entries, after those that `<<` brings in and the map does not set itself.
    fn pairs(&mut self, depth: usize, is_kept: bool) -> anyhow::Result<Vec<Pair>> {
        let (mut own, mut merged, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
        loop {
            let event = self.next()?;
            let line = self.line;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            if matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. }))) {
                let event = self.next()?;
                let sources = self.node(event, depth, true)?;
                merged.extend(self.merge(sources)?.into_iter().map(|(key, it, _)| (key, it, line)));
                continue;
            }
            let is_shared = !matches!(event, Event::Scalar { anchor_id: 0, .. });
            let key = self.node(event, depth, true)?;
            let mark = self.mark(key)?;
            self.note(&mut seen, mark, line)?;
            let is_kept = is_kept || (depth == 1 && self.wanted_name(key).is_some());
            if !is_kept && !is_shared {
                self.nodes.pop();
            }
            let event = self.next()?;
            let value = self.node(event, depth, is_kept)?;
            own.extend(is_kept.then_some((key, value, line)));
        }
        if merged.is_empty() {
            return Ok(own);
        }
        let (overridden, mut all): (HashSet<_>, _) = (seen.keys().copied().collect(), Vec::new());
        for pair in merged {
            let mark = self.mark(pair.0)?;
            if !overridden.contains(&mark) {
                self.note(&mut seen, mark, pair.2)?;
                all.push(pair);
            }
        }
        all.append(&mut own);
        Ok(all)
    }

    /// The entries of the map, or of the maps, that follow a `<<`.
    fn merge(&mut self, sources: Place) -> anyhow::Result<Vec<Pair>> {
        ensure!(sources != ENDLESS, "this alias contains itself");
        let sources = match &self.nodes[sources] {
            Node::List(sources) => sources.clone(),
            _ => vec![sources],
        };
        let mut pairs = Vec::new();
        for source in sources.into_iter().rev() {
            ensure!(source != ENDLESS, "this alias contains itself");
            let Node::Map(more) = &self.nodes[source] else {
                return self.refuse("`<<` takes only maps");
            };
            self.merged += 1 + more.len();
            ensure!(self.merged <= MAX_MERGED, "`<<` brings in more than {MAX_MERGED} entries");
            pairs.extend(more);
        }
        Ok(pairs)
    }

    /// What tells a key from the others, in less memory than the key.
    fn mark(&mut self, key: Place) -> anyhow::Result<u64> {
        let Node::Scalar(key) = &self.nodes[key] else {
            return self.refuse("a key cannot be a list or a map");
        };
        self.key_bytes += text_bytes(key);
        ensure!(self.key_bytes <= MAX_KEY_BYTES, "the keys are too long once aliases are expanded");
        Ok(self.hasher.hash_one(key))
    }

    fn note(&mut self, seen: &mut KeyLines, key: u64, line: usize) -> anyhow::Result<()> {
        let Some(first) = seen.insert(key, line) else { return Ok(()) };
        self.line = line;
        self.refuse(format_args!("this key is also set on line {first}, which Salt does not allow"))
    }
}

fn expand(nodes: &[Node], place: Place, depth: usize, weight: &mut usize) -> anyhow::Result<Value> {
    ensure!(place != ENDLESS, "this alias contains itself");
    ensure!(depth <= MAX_DEPTH, "values are nested more than {MAX_DEPTH} deep");
    *weight += size_of::<Value>();
    *weight += if let Node::Scalar(value) = &nodes[place] { text_bytes(value) } else { 0 };
    ensure!(*weight <= MAX_WEIGHT, "this setting is over 4 MiB, once any aliases are expanded");
    let mut inner = |place| expand(nodes, place, depth + 1, weight);
    Ok(match &nodes[place] {
        Node::Scalar(value) => value.clone(),
        Node::List(items) => {
            Value::List(items.iter().map(|&item| inner(item)).collect::<Result<_, _>>()?)
        }
        Node::Map(pairs) => {
            let pairs = pairs.iter().map(|&(key, value, _)| Ok((inner(key)?, inner(value)?)));
            Value::Map(pairs.collect::<anyhow::Result<_>>()?)
        }
    })
}

fn text_bytes(scalar: &Value) -> usize {
    if let Value::Text(text) | Value::Other(text) = scalar { text.len() } else { 0 }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> anyhow::Result<Value> {
    let Some(tag) = tag else {
        let plain = matches!(style, ScalarStyle::Plain { .. });
        return Ok(if plain { Value::plain(text) } else { text.into() });
    };
    let kind = tag.suffix_in_namespace("tag:yaml.org,2002:");
    Ok(match (kind.as_deref(), Value::plain(text)) {
        (Some("str" | "python/unicode" | "timestamp"), _) => text.into(),
        (Some("null"), _) => Value::Null,
        (Some("bool"), value @ Value::Bool(_)) | (Some("int"), value @ Value::Integer(_)) => value,
        (Some(kind @ ("binary" | "bool" | "float" | "int")), _) => {
            Value::Other(format!("!!{kind} {}", Value::from(text)))
        }
        _ => bail!("Salt does not know this tag; quote a value that starts with `!`"),
    })
}
