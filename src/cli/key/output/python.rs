//! Python's `repr` and `pprint`, for lists, maps and strings.

use super::{Data, quoted};

const WIDTH: usize = 80;

pub(super) fn repr(data: &Data<'_>) -> String {
    data.inline(string)
}

fn string(text: &str) -> String {
    quoted(text, if text.contains('\'') && !text.contains('"') { '"' } else { '\'' })
}

/// The text of a value that starts at `column`, and that `trailing` characters will follow.
/// `step` is the indentation of each level.
pub(super) fn pprint(data: &Data<'_>, column: usize, trailing: usize, step: usize) -> String {
    let whole = repr(data);
    if fits(&whole, column + trailing) {
        return whole;
    }
    let inner = column + step;
    // The last item is followed by the closing bracket, and the others by a comma.
    let after = |place: usize, count: usize| if place + 1 == count { trailing + 1 } else { 1 };
    let (open, items, close): (_, Vec<_>, _) = match data {
        Data::Text(text) => {
            return pieces(text, column, trailing).join(&format!("\n{:column$}", ""));
        }
        Data::List(items) => {
            let item = |(place, it)| pprint(it, inner, after(place, items.len()), step);
            ('[', items.iter().enumerate().map(item).collect(), ']')
        }
        Data::Map(entries) => {
            let entry = |(place, (key, it)): (usize, &(&str, Data<'_>))| {
                let key = string(key) + ": ";
                let value =
                    pprint(it, inner + key.chars().count(), after(place, entries.len()), step);
                key + &value
            };
            ('{', entries.iter().enumerate().map(entry).collect(), '}')
        }
    };
    let (gap, items) = (step.saturating_sub(1), items.join(&format!(",\n{:inner$}", "")));
    format!("{open}{:gap$}{items}{close}", "")
}

/// A long string as several literals: one for each line, or for as many words as fit.
fn pieces(text: &str, column: usize, trailing: usize) -> Vec<String> {
    let (mut pieces, mut rest) = (Vec::new(), text);
    let mut piece = String::new();
    while !rest.is_empty() {
        let line = &rest[..rest.find('\n').map_or(rest.len(), |end| end + 1)];
        let space = line.find(char::is_whitespace).unwrap_or(line.len());
        let word = &line[..line.len() - line[space..].trim_start().len()];
        rest = &rest[word.len()..];
        let taken = column + if rest.is_empty() { trailing } else { 0 };
        if !piece.is_empty()
            && (piece.ends_with('\n') || !fits(&string(&[&piece, word].concat()), taken))
        {
            pieces.push(string(&std::mem::take(&mut piece)));
        }
        piece += word;
    }
    pieces.push(string(&piece));
    pieces
}

fn fits(text: &str, taken: usize) -> bool {
    text.chars().count() + taken <= WIDTH
}
