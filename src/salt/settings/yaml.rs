//! One file of Salt's YAML. No error quotes the file, which may hold secrets.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, anyhow, bail, ensure};
use granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::value::Value;

const MAX_DEPTH: usize = 64;
/// Roughly the memory that one file may take, with its aliases expanded.
const MAX_WEIGHT: usize = 128 << 20;
const NODE_WEIGHT: usize = size_of::<Value>();

/// A key, its value, and the key's line.
pub(super) type Entry = (Value, Value, usize);

/// The entries of the file's one map.
pub(super) fn parse(text: &str) -> anyhow::Result<Vec<Entry>> {
    let mut reader = Reader {
        events: Parser::new_from_str(text),
        anchors: HashMap::new(),
        line: 1,
        weight: 0,
        deepest: 0,
    };
    reader.document().map_err(|error| anyhow!("line {}: {error}", reader.line))
}

struct Anchored {
    value: Value,
    weight: usize,
    height: usize,
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    line: usize,
    weight: usize,
    /// The greatest depth within the node being read.
    deepest: usize,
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

    fn document(&mut self) -> anyhow::Result<Vec<Entry>> {
        let (mut entries, mut started) = (Vec::new(), false);
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(entries),
                Event::StreamStart { .. } | Event::DocumentEnd { .. } => {}
                Event::DocumentStart { .. } if started => bail!("a second document starts here"),
                Event::DocumentStart { .. } => started = true,
                Event::MappingStart { .. } => entries = self.entries(1)?,
                other => ensure!(self.node(other, 0)?.is_blank(), "expected `name: value` lines"),
            }
        }
    }

    fn node(&mut self, event: Event<'a>, depth: usize) -> anyhow::Result<Value> {
        let (weight_before, deepest_before) = (self.weight, self.deepest);
        self.deepest = 0;
        self.charge(NODE_WEIGHT, depth)?;
        let (value, anchor) = match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                self.charge(value.len(), depth)?;
                (scalar(&value, style, tag.as_deref())?, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => {
                let mut items = Vec::new();
                loop {
                    match self.next()? {
                        Event::SequenceEnd { .. } => break (Value::List(items), anchor_id),
                        event => items.push(self.node(event, depth + 1)?),
                    }
                }
            }
            Event::MappingStart { anchor_id, .. } => {
                let entries = self.entries(depth + 1)?.into_iter();
                (Value::Map(entries.map(|(key, value, _)| (key, value)).collect()), anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let known = self.anchors.get(&anchor_id).context("this alias contains itself")?;
                let (value, weight, height) = (known.value.clone(), known.weight, known.height);
                self.charge(weight, depth + height)?;
                (value, 0)
            }
            _ => bail!("expected a value"),
        };
        if anchor != 0 {
            let (weight, height) = (self.weight - weight_before, self.deepest - depth);
            self.charge(weight, depth)?;
            self.anchors.insert(anchor, Anchored { value: value.clone(), weight, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(value)
    }

    fn charge(&mut self, weight: usize, depth: usize) -> anyhow::Result<()> {
        self.weight += weight;
        self.deepest = self.deepest.max(depth);
        ensure!(depth <= MAX_DEPTH, "values are nested more than {MAX_DEPTH} deep");
        ensure!(self.weight <= MAX_WEIGHT, "the file is too large once its aliases are expanded");
        Ok(())
    }

    /// A map's entries, after those that `<<` brings in and the map does not set itself.
    fn entries(&mut self, depth: usize) -> anyhow::Result<Vec<Entry>> {
        let (mut own, mut merged) = (Vec::new(), Vec::new());
        loop {
            let event = self.next()?;
            let line = self.line;
            if matches!(event, Event::MappingEnd { .. }) {
                break;
            }
            let merges = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = self.node(event, depth)?;
            let event = self.next()?;
            let sources = match self.node(event, depth)? {
                value if !merges => {
                    own.push((key, value, line));
                    continue;
                }
                Value::List(sources) => sources,
                source => vec![source],
            };
            for source in sources.into_iter().rev() {
                let Value::Map(entries) = source else { bail!("`<<` takes only maps") };
                merged.extend(entries.into_iter().map(|(key, value)| (key, value, line)));
            }
        }
        let overridden: HashSet<_> = own.iter().map(|(key, ..)| key).collect();
        merged.retain(|(key, ..)| !overridden.contains(key));
        merged.append(&mut own);
        let mut seen = HashMap::new();
        for (key, _, line) in &merged {
            if let Some(first) = seen.insert(key, line) {
                self.line = *line;
                bail!("this key is also set on line {first}, which Salt does not allow");
            }
        }
        Ok(merged)
    }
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
