//! PSS against signatures from OpenSSL, and in batches on every back end.

use saltgate_proto::crypto::{Backend, Hash, PrivateJob, PrivateKey, PublicKey, Signing};

use crate::support::Key;

/// Made with Python's `cryptography`, on the message `salt`. Key sizes sit around a byte's edge.
const VECTORS: &str = include_str!("../fixtures/pss.json");

#[test]
fn signatures_from_openssl_verify_only_with_the_longest_salt_and_unchanged() {
    let vectors: Vec<(String, String, bool, String)> = serde_json::from_str(VECTORS).unwrap();
    assert_eq!(vectors.len(), 12);
    for (pem, name, has_longest_salt, signature) in vectors {
        let key = PublicKey::from_pem(pem.as_bytes()).unwrap().ready(Backend::AwsLc).unwrap();
        let (scheme, mut signature) =
            (Signing::named(Some(name.as_bytes())), hex::decode(signature).unwrap());
        for each in Signing::ALL {
            let expected = has_longest_salt && Some(each) == scheme;
            assert_eq!(key.verifies(each, b"salt", &signature), expected, "{name} as {each:?}");
        }
        assert!(!key.verifies(scheme.unwrap(), b"malt", &signature));
        signature[100] ^= 1;
        assert!(!key.verifies(scheme.unwrap(), b"salt", &signature));
    }
}

#[test]
fn every_back_end_signs_and_decrypts_a_batch_of_all_schemes() {
    for backend in Backend::ALL {
        let key =
            PrivateKey::from_pem(Key::master().private_pem.as_bytes(), None, backend).unwrap();
        let public = key.public().ready(Backend::AwsLc).unwrap();
        let signatures = key.do_all(&Signing::ALL.map(|scheme| PrivateJob::Sign(scheme, b"salt")));
        for (scheme, signature) in Signing::ALL.into_iter().zip(signatures) {
            assert!(
                public.verifies(scheme, b"salt", &signature.unwrap().unwrap()),
                "{backend:?} {scheme:?}"
            );
        }
        let sealed = Hash::ALL.map(|hash| public.encrypt(hash, b"salt", &mut rand::rng()).unwrap());
        let jobs =
            Hash::ALL.into_iter().zip(&sealed).map(|(hash, it)| PrivateJob::Decrypt(hash, it));
        for opened in key.do_all(&Vec::from_iter(jobs)) {
            assert_eq!(*opened.unwrap().unwrap(), b"salt", "{backend:?}");
        }
    }
}
