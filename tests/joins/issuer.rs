//! Makes tokens with the `rsa` crate, which shares no code with what checks them.

use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rsa::Pkcs1v15Sign;
use rsa::traits::PublicKeyParts;
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use super::audience;
use crate::support::Key;

pub const JOIN: &str = r#"
[[join]]
name = "prod"
kind = "jwt"
issuer = "https://issuer.example"
id = "{instance.name}.example"
require = { "instance.project" = "prod-*" }
"#;

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Of the shared keys of these numbers, each named by its number.
pub fn key_set(keys: &[usize]) -> String {
    let jwk = |&key: &usize| {
        let n = encode(Key::nth(key).public().n().to_be_bytes_trimmed_vartime());
        json!({ "kty": "RSA", "kid": key.to_string(), "n": n, "e": "AQAB" })
    };
    let others = [json!({ "kty": "oct", "kid": "3", "k": "c2VjcmV0" }), json!({ "kty": "new" })];
    json!({ "keys": Vec::from_iter(others.into_iter().chain(keys.iter().map(jwk))) }).to_string()
}

/// Of the machine `name`, whose minion has the shared key of this number.
pub fn claims(name: &str, key: usize) -> Json {
    json!({
        "iss": "https://issuer.example",
        "aud": audience(key),
        "iat": now() - 1000,
        "exp": now() + 600,
        "instance": { "name": name, "project": "prod-eu", "id": key },
    })
}

pub fn signed_by(signer: usize, header: &Json, claims: &Json) -> String {
    let text = [header, claims].map(|part| encode(part.to_string())).join(".");
    let signature =
        Key::nth(signer).private.sign(Pkcs1v15Sign::new::<Sha256>(), &Sha256::digest(&text));
    format!("{text}.{}", encode(signature.unwrap()))
}

/// By the shared key 3.
pub fn signed(claims: &Json) -> String {
    signed_by(3, &json!({ "alg": "RS256", "kid": "3" }), claims)
}

pub fn proof(name: &str, key: usize) -> String {
    signed(&claims(name, key))
}
