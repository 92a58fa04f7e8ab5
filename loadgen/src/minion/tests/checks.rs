//! Which bad replies are caught, at a glance and in full.

use std::sync::{Arc, OnceLock};

use saltgate_proto::crypto::Hash;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::reply::Ret;
use saltgate_proto::wire::request::SignIn;

use super::master::{Act, Flaw, acceptance, sign_in, signed};
use super::{ONE_MINION, cached_master, play};
use crate::backoff::Retry;
use crate::failure::{Failure, Kind};
use crate::fleet::tests::FLEET;
use crate::minion::attempt::{Acceptance, Attempt};
use crate::plan::Plan;

/// What a minion outside the sample finds wrong with an answer, and what one inside it does.
fn faults(
    is_cached: bool,
    hash: Hash,
    answer: impl Fn(&SignIn<'_>) -> Vec<u8>,
) -> [Option<Failure>; 2] {
    let cached = is_cached.then(cached_master).map(Arc::new);
    let attempt = Attempt::new(cached.as_deref(), hash).unwrap();
    let envelope = attempt.envelope("minion", &FLEET.public_pem(0).unwrap(), Dialect::Raw);
    let bytes = answer(&sign_in(&envelope));
    // Another minion has been offered the right key before.
    let offered = OnceLock::from(Arc::new(cached_master()));
    let read = || Acceptance::read(&bytes, &attempt, cached.as_ref(), &offered);
    let verify = |accepted: Acceptance| {
        let opened = FLEET.decrypt_all(&[accepted.sealed(0, &attempt)]).unwrap();
        accepted.verify(opened.concat(), &attempt)
    };
    [read().err(), read().and_then(verify).err()]
}

fn kinds(is_cached: bool, answer: impl Fn(&SignIn<'_>) -> Vec<u8>) -> [Option<Kind>; 2] {
    faults(is_cached, Hash::Sha1, answer).map(|fault| Some(fault?.kind))
}

#[test]
fn a_good_reply_passes_with_either_hash() {
    for (is_cached, hash) in [false, true].into_iter().flat_map(|it| Hash::ALL.map(|h| (it, h))) {
        assert_eq!(faults(is_cached, hash, |request| acceptance(request, None)), [None, None]);
    }
}

#[test]
fn each_flaw_is_caught_as_its_own_kind() {
    const AT_A_GLANCE: bool = true;
    for (flaw, kind, is_obvious) in [
        (Flaw::Wrong("nonce"), Kind::BadNonce, AT_A_GLANCE),
        (Flaw::No("nonce"), Kind::BadNonce, AT_A_GLANCE),
        (Flaw::No("session"), Kind::NoSession, AT_A_GLANCE),
        (Flaw::No("token"), Kind::BadToken, AT_A_GLANCE),
        (Flaw::No("aes"), Kind::Malformed, AT_A_GLANCE),
        (Flaw::No("sig"), Kind::Malformed, AT_A_GLANCE),
        (Flaw::Wrong("pub_key"), Kind::MasterKeyChanged, AT_A_GLANCE),
        (Flaw::Signature, Kind::BadSignature, AT_A_GLANCE),
        (Flaw::Wrong("token"), Kind::BadToken, false),
        (Flaw::Garbled("token"), Kind::BadToken, false),
        (Flaw::Wrong("sig"), Kind::BadInnerSignature, false),
        (Flaw::Wrong("aes"), Kind::BadInnerSignature, false),
        (Flaw::Garbled("aes"), Kind::BadSecret, false),
        (Flaw::Garbled("session"), Kind::BadSecret, false),
    ] {
        let found = kinds(true, |request| acceptance(request, Some(flaw)));
        assert_eq!(found, [is_obvious.then_some(kind), Some(kind)], "{flaw:?}");
    }
}

#[test]
fn a_first_contact_is_checked_against_the_key_it_offers() {
    let found = |flaw| kinds(false, |request| acceptance(request, Some(flaw)))[0];
    assert_eq!(found(Flaw::Signature), Some(Kind::BadSignature));
    assert_eq!(found(Flaw::Wrong("pub_key")), Some(Kind::BadSignature));
    assert_eq!(found(Flaw::Garbled("pub_key")), Some(Kind::Malformed));
}

#[test]
fn replies_without_keys_are_told_apart() {
    for (ret, kind) in
        [(Ret::Wait, Kind::Pending), (Ret::Refuse, Kind::Refused), (Ret::Full, Kind::Declined)]
    {
        let found = kinds(true, |request| signed(request, &ret.load(request.nonce)));
        assert_eq!(found, [Some(kind); 2]);
    }
    assert_eq!(kinds(true, |_| Ret::BadEncAlgo.plain()), [Some(Kind::Declined); 2]);
    assert_eq!(kinds(true, |_| Ret::Wait.plain()), [Some(Kind::Malformed); 2]);
}

#[test]
fn a_cut_reply_is_malformed() {
    for length in [0, 1, 20, 700] {
        let found = kinds(true, |request| acceptance(request, None)[..length].into());
        assert_eq!(found, [Some(Kind::Malformed); 2]);
    }
}

#[test]
fn a_servers_words_are_escaped_and_cut_short() {
    let words = [&b"\x1b[2J\n"[..], &[b'x'; 5000]].concat();
    let [fault, _] = faults(true, Hash::Sha1, |_| Packer::new(Dialect::Raw).text(&words).finish());
    let shown = fault.unwrap().to_string();
    assert!(shown.contains(r"\u{1b}[2J\nxx") && shown.len() < 300, "{shown}");
}

#[tokio::test]
async fn a_minion_is_in_only_once_a_reply_has_passed() {
    let plan = Plan { verify: 1.0, retry: Retry::Backoff, ..ONE_MINION };
    let (tally, _) = play(plan, &[Act::Spoil(Flaw::Garbled("aes"))], 120).await;
    assert_eq!(tally.failures_of(Kind::BadSecret), 1);
    assert_eq!((tally.successes.len(), tally.verified, tally.retries), (1, 1, 1));
}

#[tokio::test]
async fn the_sample_is_the_share_rounded_up() {
    for (verify, verified) in [(0.0, 0), (0.01, 1), (0.4, 2), (1.0, 5)] {
        let (tally, _) = play(Plan { minions: 5, verify, ..ONE_MINION }, &[], 120).await;
        assert_eq!((tally.successes.len(), tally.verified), (5, verified));
    }
}
