//! What a line of a rule file is compiled to, whether it is a glob or a regular expression.
//!
//! An id has at most 255 bytes, so a match can follow the set of places that it has reached. That
//! needs no automaton: `\w{20}` stays two nodes, where a regex library builds half a megabyte.

use std::sync::LazyLock;

use regex_syntax::hir::{self, HirKind};

use crate::id::MAX_ID_BYTES;

/// What the allocator adds to each block, at most.
const BLOCK_BYTES: usize = 32;

/// A part of a pattern.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Node {
    Text(String),
    /// One character that is among the members, or that is not.
    Set {
        negated: bool,
        members: Box<[Member]>,
    },
    Start,
    End,
    /// The end, or a newline that ends the id.
    LineEnd,
    Sequence(Box<[Node]>),
    Either(Box<[Node]>),
    Repeat {
        node: Box<Node>,
        least: u16,
        most: Option<u16>,
    },
    Ahead {
        node: Box<Node>,
        negated: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Member {
    Range(char, char),
    Class { class: Class, negated: bool },
}

/// Python's `\d`, `\w` and `\s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Digit,
    Word,
    Space,
}

/// The work that is left for one id.
pub(super) struct Steps(pub usize);

impl Steps {
    pub(super) fn take(&mut self, count: usize) -> Option<()> {
        let left = self.0.checked_sub(count);
        self.0 = left.unwrap_or(0);
        left.map(drop)
    }
}

impl Node {
    /// Any one character.
    pub(super) fn any() -> Self {
        Self::Set { negated: true, members: Box::default() }
    }

    /// Any number of any characters.
    pub(super) fn anything() -> Self {
        Self::Repeat { node: Self::any().into(), least: 0, most: None }
    }

    /// One node after another, with neighbouring texts joined.
    pub(super) fn sequence(nodes: impl IntoIterator<Item = Self>) -> Self {
        let mut joined = Vec::new();
        for node in nodes {
            match (joined.last_mut(), node) {
                (Some(Self::Text(text)), Self::Text(more)) => *text += &more,
                (_, node) => joined.push(node),
            }
        }
        Self::Sequence(joined.into())
    }

    pub(super) fn either(branches: Vec<Self>) -> Self {
        <[Self; 1]>::try_from(branches).map_or_else(|all| Self::Either(all.into()), |[one]| one)
    }

    /// The memory that it takes, at most.
    pub(super) fn bytes(&self) -> usize {
        let inner = match self {
            Self::Text(text) => text.capacity(),
            Self::Set { members, .. } => size_of_val(&**members),
            Self::Start | Self::End | Self::LineEnd => 0,
            Self::Sequence(nodes) | Self::Either(nodes) => nodes.iter().map(Self::bytes).sum(),
            Self::Repeat { node, .. } | Self::Ahead { node, .. } => node.bytes(),
        };
        size_of::<Self>() + BLOCK_BYTES + inner
    }

    /// Whether the whole of `id` matches, or `None` if the steps run out.
    pub(super) fn matches(&self, id: &str, steps: &mut Steps) -> Option<bool> {
        if id.len() > MAX_ID_BYTES {
            return None;
        }
        if self.lacks_text(id) {
            return Some(false);
        }
        Some(self.ends(id, Places::only(0), steps)?.has(id.len()))
    }

    /// Rules out most lines of a long file at the cost of a comparison or two.
    fn lacks_text(&self, id: &str) -> bool {
        let Self::Sequence(nodes) = self else { return false };
        matches!(&nodes[..], [Self::Text(text), ..] | [Self::Start, Self::Text(text), ..] if !id.starts_with(text))
            || matches!(&nodes[..], [.., Self::Text(text)] if !id.ends_with(text))
            || nodes.iter().any(|node| matches!(node, Self::Text(text) if !id.contains(text)))
    }

    /// Where this node can end, if it starts at any of the places `from`.
    fn ends(&self, id: &str, from: Places, steps: &mut Steps) -> Option<Places> {
        steps.take(1)?;
        match self {
            Self::Text(text) => from.advance(|at| {
                steps.take(1)?;
                Some(id[at..].starts_with(text).then(|| at + text.len()))
            }),
            Self::Set { negated, members } => from.advance(|at| {
                steps.take(1 + members.len())?;
                let fits = |&c: &char| members.iter().any(|member| member.has(c)) != *negated;
                Some(id[at..].chars().next().filter(fits).map(|c| at + c.len_utf8()))
            }),
            Self::Start => Some(from.and(Places::only(0))),
            Self::End => Some(from.and(Places::only(id.len()))),
            Self::LineEnd => {
                let line = id.strip_suffix('\n').unwrap_or(id);
                Some(from.and(Places::only(line.len()).or(Places::only(id.len()))))
            }
            Self::Sequence(nodes) => {
                let mut reached = from;
                for node in nodes {
                    if reached == Places::NONE {
                        break;
                    }
                    reached = node.ends(id, reached, steps)?;
                }
                Some(reached)
            }
            Self::Either(nodes) => nodes
                .iter()
                .try_fold(Places::NONE, |all, node| Some(all.or(node.ends(id, from, steps)?))),
            Self::Repeat { node, least, most } => node.repeat(id, from, *least, *most, steps),
            Self::Ahead { node, negated } => from.advance(|at| {
                let found = node.ends(id, Places::only(at), steps)? != Places::NONE;
                Some((found != *negated).then_some(at))
            }),
        }
    }

    fn repeat(
        &self,
        id: &str,
        mut reached: Places,
        least: u16,
        most: Option<u16>,
        steps: &mut Steps,
    ) -> Option<Places> {
        for _ in 0..least {
            let next = self.ends(id, reached, steps)?;
            if std::mem::replace(&mut reached, next) == next {
                break;
            }
        }
        let mut new = reached;
        for _ in 0..most.map_or(u16::MAX, |most| most.saturating_sub(least)) {
            if new == Places::NONE {
                break;
            }
            new = self.ends(id, new, steps)?.without(reached);
            reached = reached.or(new);
        }
        Some(reached)
    }
}

impl Member {
    fn has(self, c: char) -> bool {
        match self {
            Self::Range(low, high) => (low..=high).contains(&c),
            Self::Class { class, negated } => class.has(c) != negated,
        }
    }
}

impl Class {
    /// Rust's own tests take marks as letters, and leave four separators out of the spaces.
    fn has(self, c: char) -> bool {
        static DIGITS: LazyLock<hir::ClassUnicode> = LazyLock::new(|| table(r"\p{Nd}"));
        static WORD: LazyLock<hir::ClassUnicode> = LazyLock::new(|| table(r"[\p{L}\p{N}]"));
        let is_in = |table: &hir::ClassUnicode| {
            let first = table.ranges().partition_point(|range| range.end() < c);
            table.ranges().get(first).is_some_and(|range| range.start() <= c)
        };
        match self {
            Self::Digit if c.is_ascii() => c.is_ascii_digit(),
            Self::Digit => is_in(&DIGITS),
            Self::Word if c.is_ascii() => c.is_ascii_alphanumeric() || c == '_',
            Self::Word => is_in(&WORD),
            Self::Space => c.is_whitespace() || ('\x1c'..='\x1f').contains(&c),
        }
    }
}

fn table(class: &str) -> hir::ClassUnicode {
    match regex_syntax::parse(class).map(hir::Hir::into_kind) {
        Ok(HirKind::Class(hir::Class::Unicode(table))) => table,
        _ => unreachable!("{class} is a class"),
    }
}

/// A set of byte offsets in an id, its end included.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Places([u128; 2]);

const _: () = assert!(MAX_ID_BYTES < 2 * 128, "an offset in an id must fit in `Places`");

impl Places {
    const NONE: Self = Self([0; 2]);

    fn only(at: usize) -> Self {
        let mut places = Self::NONE;
        places.0[at / 128] = 1 << (at % 128);
        places
    }

    fn has(self, at: usize) -> bool {
        self.and(Self::only(at)) != Self::NONE
    }

    fn and(self, other: Self) -> Self {
        Self([self.0[0] & other.0[0], self.0[1] & other.0[1]])
    }

    fn or(self, other: Self) -> Self {
        Self([self.0[0] | other.0[0], self.0[1] | other.0[1]])
    }

    fn without(self, other: Self) -> Self {
        Self([self.0[0] & !other.0[0], self.0[1] & !other.0[1]])
    }

    /// Where `step` leads from each place, if anywhere. It gives `None` to give up.
    fn advance(self, mut step: impl FnMut(usize) -> Option<Option<usize>>) -> Option<Self> {
        let mut reached = Self::NONE;
        for (base, mut bits) in [(0, self.0[0]), (128, self.0[1])] {
            while bits != 0 {
                if let Some(next) = step(base + bits.trailing_zeros() as usize)? {
                    reached = reached.or(Self::only(next));
                }
                bits &= bits - 1;
            }
        }
        Some(reached)
    }
}
