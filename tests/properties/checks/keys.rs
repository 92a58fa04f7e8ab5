//! PEM and public keys against the `rsa` crate.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rsa::pkcs1::EncodeRsaPublicKey;
use rsa::pkcs8::der::Encode;
use rsa::pkcs8::{DecodePublicKey, EncodePublicKey, SubjectPublicKeyInfoRef};
use rsa::traits::PublicKeyParts;
use saltgate_proto::crypto::{PUBLIC_KEY_BITS, Pem, PublicKey, pub_key_text};

/// Any bytes as the content of a key file.
pub fn armoured(der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN PUBLIC KEY-----\n{lines}-----END PUBLIC KEY-----\n")
}

/// A file that is taken holds one safe key and nothing else, and means the same once stored.
pub fn check(file: &[u8]) -> Option<PublicKey> {
    let ours = PublicKey::from_pem(file).ok();
    let stored = pub_key_text(file);
    let der = stored.as_deref().and_then(Pem::find).and_then(|pem| pem.der());
    let Some(key) = ours else {
        let theirs = der.and_then(|der| rsa::PublicKey::from_public_key_der(&der).ok());
        let usable = theirs.is_some_and(|theirs| {
            let [n, e] = [theirs.n().as_ref(), theirs.e()].map(|part| part.to_be_bytes());
            PublicKey::from_parts(&n, &e).is_ok()
        });
        let labelled = stored.is_some_and(|text| text.starts_with("-----BEGIN PUBLIC KEY-----\n"));
        assert!(!(usable && labelled && file.len() <= 16 * 1024), "a good key was refused");
        return None;
    };
    assert!(key.exponent() >= 3 && key.exponent() % 2 == 1);
    assert!(PUBLIC_KEY_BITS.contains(&key.bits()));

    let (stored, der) = (stored.unwrap(), der.unwrap());
    assert!(stored.len() <= file.len(), "a key that was taken must fit in a key file");
    assert!(stored.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
    assert_eq!(PublicKey::from_pem(stored.as_bytes()).as_ref(), Ok(&key));

    // DER has one encoding for each value, so any other bytes are a stowaway.
    let modulus = rsa::BoxedUint::from_be_slice_vartime(key.modulus());
    let theirs = rsa::PublicKey::new_unchecked(modulus, key.exponent().into());
    let info = theirs.to_public_key_der().unwrap();
    let mut bare: SubjectPublicKeyInfoRef<'_> = info.decode_msg().unwrap();
    bare.algorithm.parameters = None;
    let (bare, pkcs1) = (bare.to_der().unwrap(), theirs.to_pkcs1_der().unwrap());
    assert!([info.as_bytes(), &bare, pkcs1.as_bytes()].contains(&&der[..]));
    assert_eq!(key.to_pem().unwrap(), armoured(info.as_bytes()));
    Some(key)
}
