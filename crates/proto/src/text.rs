//! Text that people saved, on its way in, and text that minions sent, on its way out.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::path::Path;

/// A file that is neither UTF-8 nor marked as UTF-16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")]
pub struct NotText {
    line: usize,
}

/// Decodes a saved file: UTF-8, or the encoding that its byte-order mark names.
pub fn decode_strictly(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, _, true) => {
            let before = text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER);
            Err(NotText { line: 1 + before.filter(|&c| c == '\n').count() })
        }
    }
}

/// The same, but what is not text becomes U+FFFD. Only for PEM and other fixed ASCII forms,
/// where that can never pass for content.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Shows untrusted bytes on one line, with no effect on a terminal or a log reader.
///
/// Distinct inputs stay distinct, because a backslash is escaped too.
#[derive(Clone, Copy)]
pub struct Escaped<'a>(pub &'a [u8]);

impl<'a> Escaped<'a> {
    /// A path that may hold an id.
    pub fn path(path: &'a std::path::Path) -> Self {
        Self(path.as_os_str().as_encoded_bytes())
    }
}

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c {
                    '"' | '\'' => f.write_char(c)?,
                    _ => write!(f, "{}", c.escape_debug())?,
                }
            }
            for byte in chunk.invalid() {
                write!(f, "\\x{byte:02x}")?;
            }
        }
        Ok(())
    }
}

/// One word of a command that someone may paste into a shell. It is safe to show.
pub fn shell_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c)) {
        text.into()
    } else if text.split('\\').all(|part| Escaped(part.as_bytes()).to_string() == part) {
        format!("'{}'", text.replace('\'', r"'\''"))
    } else {
        // No quote is left inside, so a shell that lacks this form runs nothing either.
        format!("$'{}'", text.as_bytes().escape_ascii().to_string().replace(r"\'", r"\x27"))
    }
}

/// A path as such a word.
pub fn shell_path(path: &Path) -> String {
    shell_word(&path.to_string_lossy())
}

/// The same JSON in printable ASCII. JSON's own escaping lets C1 controls and direction marks
/// through to a terminal.
pub fn inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\x7f' {
            inert.push(c);
        } else {
            for unit in c.encode_utf16(&mut [0; 2]) {
                let _ = write!(inert, "\\u{unit:04x}");
            }
        }
    }
    inert
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_name_the_encoding() {
        assert_eq!(decode(b"\xef\xbb\xbfweb"), "web");
        assert_eq!(decode(b"\xff\xfew\0\xe9\0"), "wé");
        assert_eq!(decode(b"\xfe\xff\0w\0\xe9"), "wé");
    }

    #[test]
    fn what_is_not_text_is_named_by_its_line() {
        assert_eq!(decode_strictly(b"\xff\xfew\0\xe9\0").unwrap(), "wé");
        assert_eq!(decode_strictly(b"a\r\ng\xe4st\n"), Err(NotText { line: 2 }));
        assert_eq!(decode_strictly(b"\xff\xfe\n\0\0\xd8"), Err(NotText { line: 2 }));
    }

    #[test]
    fn inert_json_is_ascii_and_means_the_same() {
        let text = "é\u{7f}\u{9b}\u{202e}\u{1f600}\n";
        let inert = inert_json(&serde_json::to_string(text).unwrap());
        assert!(inert.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(serde_json::from_str::<String>(&inert).unwrap(), text);
    }

    #[test]
    fn escaping_disarms_terminals_and_keeps_ordinary_names() {
        let shown = |bytes: &[u8]| Escaped(bytes).to_string();
        assert_eq!(shown("wéb-1.example".as_bytes()), "wéb-1.example");
        assert_eq!(shown(b"a\nb\x1b[2J\0"), r"a\nb\u{1b}[2J\0");
        assert_eq!(shown(b"\xff\xfe\\"), r"\xff\xfe\\");
        assert_eq!(shown("\u{202e}\u{9b}".as_bytes()), r"\u{202e}\u{9b}");
    }
}
