//! Finding claims by their dotted names, and filling them into a template.

use serde_json::{Map, Value};

use super::refusal::Flaw;

pub(super) type Claims = Map<String, Value>;

/// A text with claims in braces, such as `{instance.name}.example`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(pub(super) String);

const BASENAME: &str = "|basename";

/// A name may hold dots itself, as `kubernetes.io` does. A path that can be read in two ways finds
/// nothing, so that no claim can stand in for a nested one.
pub(super) fn find<'a>(claims: &'a Claims, path: &str) -> Result<&'a Value, Flaw> {
    match readings(claims, path)[..] {
        [value] => Ok(value),
        _ => Err(Flaw::NoClaim(path.into())),
    }
}

fn readings<'a>(claims: &'a Claims, path: &str) -> Vec<&'a Value> {
    let nested = path.match_indices('.').filter_map(|(dot, _)| {
        Some(readings(claims.get(&path[..dot])?.as_object()?, &path[dot + 1..]))
    });
    claims.get(path).into_iter().chain(nested.flatten()).collect()
}

pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) => Some(value.to_string()),
        // A larger number has lost digits.
        Value::Number(number) => (!number.is_f64()).then(|| number.to_string()),
        _ => None,
    }
}

impl Template {
    pub(super) fn parse(text: String) -> Result<Self, &'static str> {
        let mut pieces = text.split('{');
        let is_closed = |piece: &str| {
            piece
                .split_once('}')
                .is_some_and(|(claim, rest)| !claim.is_empty() && !rest.contains('}'))
        };
        let is_sound = pieces.next().is_some_and(|it| !it.contains('}')) && pieces.all(is_closed);
        (is_sound && !text.is_empty()).then_some(Self(text)).ok_or(
            "write text with the names of claims in braces, such as \"{instance.name}.example\"",
        )
    }

    pub(super) fn has_claims(&self) -> bool {
        self.0.contains('{')
    }

    pub(super) fn fill(&self, claims: &Claims) -> Result<String, Flaw> {
        let mut pieces = self.0.split('{');
        let mut filled = pieces.next().unwrap_or_default().to_owned();
        for (claim, rest) in pieces.filter_map(|piece| piece.split_once('}')) {
            let path = claim.strip_suffix(BASENAME).unwrap_or(claim);
            let value = text(find(claims, path)?).unwrap_or_default();
            let part = if path == claim { &value } else { value.rsplit('/').next().unwrap_or("") };
            if part.is_empty() {
                return Err(Flaw::NoClaim(path.into()));
            }
            filled.extend([part, rest]);
        }
        Ok(filled)
    }
}
