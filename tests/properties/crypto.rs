//! Key files and padding, against the `rsa` crate.

use rand::RngExt;
use rand::rngs::StdRng;
use rsa::pkcs1::EncodeRsaPublicKey;
use rsa::pkcs8::der::asn1::{AnyRef, BitStringRef};
use rsa::pkcs8::der::{Decode, Encode, Tag};
use rsa::pkcs8::{EncodePublicKey, SubjectPublicKeyInfoRef};
use rsa::{BoxedUint, Oaep, Pkcs1v15Sign};
use saltgate_proto::crypto::{Backend, Hash, PrivateKey};
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use super::checks::{keys, oaep};
use super::generate::{assert_mixed, bytes, damaged, for_seeds, pick};
use crate::support::{Key, saved_forms};

/// A key of any usable size, to which nobody has the secret.
fn public_key(rng: &mut StdRng) -> rsa::PublicKey {
    let mut modulus: Vec<u8> =
        (0..pick(rng, &[129, 256, 257, 512])).map(|_| rng.random()).collect();
    modulus[0] |= 1;
    *modulus.last_mut().unwrap() |= 1;
    let exponent = pick(rng, &[3, 65537, u64::from(u32::MAX)]);
    rsa::PublicKey::new_unchecked(BoxedUint::from_be_slice_vartime(&modulus), exponent.into())
}

fn der(rng: &mut StdRng, key: &rsa::PublicKey) -> Vec<u8> {
    if rng.random() { key.to_public_key_der().unwrap() } else { key.to_pkcs1_der().unwrap() }
        .into_vec()
}

#[test]
fn a_key_is_the_same_in_every_encoding_and_saved_form() {
    for_seeds(30, |rng| {
        let key = public_key(rng);
        let info = keys::armoured(key.to_public_key_der().unwrap().as_bytes());
        let label = pick(rng, &["PUBLIC", "RSA PUBLIC"]);
        for (form, file) in saved_forms(&keys::armoured(&der(rng, &key)).replace("PUBLIC", label)) {
            assert_eq!(keys::check(&file).expect(form).to_pem().unwrap(), info, "{form}");
        }
    });
}

#[test]
fn a_damaged_key_file_is_refused_or_holds_one_safe_key() {
    assert_mixed(&for_seeds(2000, |rng| {
        let key = public_key(rng);
        let mut der = der(rng, &key);
        let file = if rng.random() {
            damaged(rng, keys::armoured(&der).as_bytes())
        } else {
            // The structure is in the first bytes, and the exponent in the last.
            let part = pick(rng, &[0..40, der.len() - 8..der.len()]);
            der.splice(part.clone(), damaged(rng, &der[part]));
            keys::armoured(&der).into()
        };
        keys::check(&file).is_some()
    }));
}

#[test]
fn a_key_file_has_no_room_for_other_data() {
    let der = Key::nth(0).public().to_public_key_der().unwrap();
    let [plain, mut bare, mut stuffed, mut ragged] =
        [(); 4].map(|()| SubjectPublicKeyInfoRef::from_der(der.as_bytes()).unwrap());
    bare.algorithm.parameters = None;
    stuffed.algorithm.parameters = Some(AnyRef::new(Tag::OctetString, &[7; 9000]).unwrap());
    ragged.subject_public_key = BitStringRef::new(3, plain.subject_public_key.raw_bytes()).unwrap();
    let taken = [plain, bare, stuffed, ragged]
        .map(|info| keys::check(keys::armoured(&info.to_der().unwrap()).as_bytes()).is_some());
    assert_eq!(taken, [true, true, false, false]);
}

#[test]
fn oaep_finds_a_message_exactly_where_the_padding_is_right() {
    assert_mixed(&for_seeds(1500, |rng| {
        let mut block = vec![0; pick(rng, &[41, 42, 57, 58, 64, 256])];
        rng.fill(&mut block[1..30]);
        for _ in 0..rng.random_range(0..4) {
            let anywhere = rng.random_range(0..block.len());
            let at = pick(rng, &[0, block.len() - 1, anywhere, anywhere]);
            block[at] = pick(rng, &[1, 1, 1, 2, 0x81]);
        }
        oaep::check(&block)
    }));
}

/// Runs `case` with the shared master key in each back end, and with each hash.
fn for_each_scheme(case: impl Fn(&mut StdRng, &PrivateKey, Hash)) {
    for backend in [Backend::AwsLc, Backend::Portable] {
        let ours = PrivateKey::from_pem(Key::master().private_pem.as_bytes(), None, backend);
        let ours = ours.unwrap();
        for_seeds(6, |rng| Hash::ALL.map(|hash| case(rng, &ours, hash)));
    }
}

/// Evaluates `$body` with `$digest` as the `sha1` or `sha2` crate's type for `$hash`.
macro_rules! with_digest {
    ($hash:expr, $digest:ident => $body:expr) => {
        with_digest!($hash, $digest, $body, Sha1 Sha224 Sha256 Sha384 Sha512)
    };
    ($hash:expr, $digest:ident, $body:expr, $($name:ident)*) => {
        match $hash {
            $(Hash::$name => {
                type $digest = $name;
                $body
            })*
        }
    };
}

#[test]
fn each_back_end_and_the_rsa_crate_open_each_others_ciphertexts() {
    let (private, public) = (&Key::master().private, Key::master().public());
    for_each_scheme(|rng, ours, hash| {
        let longest = pick(rng, &[0, 76, 254 - 2 * hash.size()]);
        let message = bytes(rng, longest);
        let ready = ours.public().ready(ours.backend()).unwrap();
        let sealed = ready.encrypt(hash, &message, rng).unwrap();
        let opened = with_digest!(hash, D => private.decrypt(Oaep::<D>::new(), &sealed));
        let theirs = with_digest!(hash, D => public.encrypt(rng, Oaep::<D>::new(), &message));
        let theirs = theirs.unwrap();
        assert_eq!(opened.unwrap(), message);
        assert_eq!(*ours.decrypt(hash, &theirs).unwrap(), message);
        let spoiled = damaged(rng, &theirs);
        assert_eq!(ours.decrypt(hash, &spoiled).is_some(), spoiled == theirs);
        for edge in [&[0; 256], &[0xff; 256], ours.public().modulus()] {
            assert_eq!(ours.decrypt(hash, edge), None);
        }
    });
}

#[test]
fn each_back_end_signs_as_the_rsa_crate_does() {
    let private = &Key::master().private;
    for_each_scheme(|rng, ours, hash| {
        let (message, ready) = (bytes(rng, 64), ours.public().ready(ours.backend()).unwrap());
        let theirs =
            with_digest!(hash, D => private.sign(Pkcs1v15Sign::new::<D>(), &D::digest(&message)));
        let signature = ours.sign(hash, &message).unwrap();
        assert_eq!(signature, theirs.unwrap());
        let (spoiled, other) = (damaged(rng, &signature), damaged(rng, &message));
        assert_eq!(ready.verifies(hash, &message, &spoiled), spoiled == signature);
        assert_eq!(ready.verifies(hash, &other, &signature), other == message);
        let x931 = ours.sign_x931(&message).unwrap();
        assert_eq!(ready.verifies_x931(&other, &x931), other == message);
    });
}

#[test]
fn a_damaged_private_key_is_refused_or_is_still_the_same_key() {
    let (pem, public) = (Key::master().private_pem.as_bytes(), &Key::master().public_pem);
    assert_mixed(&for_seeds(200, |rng| {
        let backend = pick(rng, &[Backend::AwsLc, Backend::Portable]);
        let key = PrivateKey::from_pem(&damaged(rng, pem), None, backend);
        key.is_ok_and(|key| {
            assert_eq!(key.public().to_pem().as_ref(), Ok(public));
            let signature = key.sign(Hash::Sha1, b"a").unwrap();
            assert!(key.public().ready(backend).unwrap().verifies(Hash::Sha1, b"a", &signature));
            true
        })
    }));
}
