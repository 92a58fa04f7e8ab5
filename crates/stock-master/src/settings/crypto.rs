//! The four settings with which a master chooses the algorithms, from Salt 3008.7.

use saltgate_proto::crypto::{Hash, Signing};
use saltgate_proto::text::Escaped;
use serde_json::{Map, Value as Json};

use super::sources::Sources;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CryptoSettings {
    pub key_type: String,
    pub encryption_algorithm: String,
    pub signing_algorithm: String,
    pub symmetric_algorithm: String,
}

impl Default for CryptoSettings {
    fn default() -> Self {
        Self::from(|_| None)
    }
}

impl CryptoSettings {
    fn from<'a>(get: impl Fn(&str) -> Option<&'a str>) -> Self {
        let get = |name, default| get(name).unwrap_or(default).into();
        Self {
            key_type: get("key_type", "rsa"),
            encryption_algorithm: get("encryption_algorithm", Hash::Sha1.encryption_name()),
            signing_algorithm: get("signing_algorithm", Hash::Sha1.signature_name()),
            symmetric_algorithm: get("symmetric_algorithm", "aes-192-cbc-hmac-sha256"),
        }
    }

    /// As the files have them. A master does not start with a value that is not text.
    pub(super) fn read(sources: &Sources) -> Self {
        Self::from(|name| sources.value(name)?.text())
    }

    /// As the running master has them, if its engine says.
    pub fn reported(running: &Map<String, Json>) -> Option<Self> {
        running
            .contains_key("signing_algorithm")
            .then(|| Self::from(|name| running.get(name)?.as_str()))
    }

    /// A sentence that names each setting whose value saltgate does not implement.
    pub fn obstacle(&self) -> Option<String> {
        let Self { key_type, encryption_algorithm, signing_algorithm, symmetric_algorithm } = self;
        let usual = Self::default();
        let encryption = Hash::named(Some(encryption_algorithm.as_bytes()), Hash::encryption_name);
        let signing = Signing::named(Some(signing_algorithm.as_bytes()));
        let is_usual_cipher = *symmetric_algorithm == usual.symmetric_algorithm;
        let lacking: Vec<_> = [
            ("key_type", key_type, *key_type == usual.key_type),
            ("encryption_algorithm", encryption_algorithm, encryption.is_some()),
            ("signing_algorithm", signing_algorithm, signing.is_some()),
            ("symmetric_algorithm", symmetric_algorithm, is_usual_cipher),
        ]
        .into_iter()
        .filter(|(_, _, is_implemented)| !is_implemented)
        .map(|(name, value, _)| format!("`{name}: {}`", Escaped(value.as_bytes())))
        .collect();
        let sentence = format!("saltgate does not implement the master's {}", lacking.join(", "));
        (!lacking.is_empty()).then_some(sentence)
    }
}
