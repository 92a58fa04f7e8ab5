//! Finds the fastest back end for a key by timing each. A processor's flags do not tell: with
//! AVX2, one model is twice as fast as AWS-LC, and another is slower.

use std::time::Duration;

use super::{PrivateOperation, VectorKey};

/// The best of these counts, since another program may have the core during some.
const ROUNDS: usize = 5;
/// How much faster a later back end must be than an earlier one, so that noise does not decide.
const MARGIN: f64 = 1.1;

/// The fastest of `vectors`, unless `library` is faster. The key has `size` bytes.
pub(crate) fn fastest(
    mut vectors: Vec<VectorKey>,
    library: &dyn PrivateOperation,
    size: usize,
    stopwatch: impl Fn(&dyn Fn()) -> Duration,
) -> Option<VectorKey> {
    let mut input = vec![0x55; size];
    input[0] = 0;
    let (mut passes, mut alone) = (vec![Duration::MAX; vectors.len()], Duration::MAX);
    for _ in 0..ROUNDS {
        for (vector, best) in vectors.iter().zip(&mut passes) {
            let inputs = vec![&input[..]; vector.in_a_pass()];
            *best = stopwatch(&|| drop(vector.apply_all(&inputs))).min(*best);
        }
        alone = stopwatch(&|| drop(library.apply(&input))).min(alone);
    }
    // A wrong result must be reported, and then rules out all lanes.
    if let Some(faulty) = vectors.iter().position(VectorKey::is_retired) {
        return Some(vectors.swap_remove(faulty));
    }
    let each = vectors.iter().zip(&passes).map(|(it, pass)| pass.div_f64(it.in_a_pass() as f64));
    let chosen = first_of_the_fastest(each.chain([alone]));
    let (mut vector, pass) = vectors.into_iter().zip(passes).nth(chosen)?;
    let is_worth_it = |&count: &usize| alone.mul_f64(count as f64) > pass;
    vector.fewest = (1..vector.in_a_pass()).find(is_worth_it).unwrap_or(vector.in_a_pass());
    Some(vector)
}

fn first_of_the_fastest(times: impl Iterator<Item = Duration>) -> usize {
    let better = |best: (_, Duration), next: (_, Duration)| {
        if next.1.mul_f64(MARGIN) < best.1 { next } else { best }
    };
    times.enumerate().reduce(better).map_or(0, |(place, _)| place)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rsa::pkcs1::RsaPrivateKeyRef;
    use rsa::pkcs1::der::Decode;

    use super::super::{Backend, key_file};
    use super::*;
    use crate::crypto::PrivateKey;

    #[test]
    fn the_fastest_wins_and_takes_only_what_is_worth_a_pass() {
        let der = key_file::open(&key_file::generate(2048, None).unwrap(), b"").unwrap();
        let parts = RsaPrivateKeyRef::from_der(&der).unwrap();
        let key = PrivateKey::from_der(&der, Backend::AwsLc).unwrap();
        let library = Backend::AwsLc.private(&der).unwrap();
        let (first, second) = (Backend::PlainIfma, Backend::PlainAvx512);
        // A pass of each, for four operations, and one operation of the library.
        for (micros, expected) in [
            ([660, 3000, 450], Some((first, 2))),
            ([3200, 3000, 1261], Some((first, 3))),
            ([4000, 3000, 4000], Some((second, 1))),
            ([4000, 4000, 1000], Some((first, 4))),
            ([5540, 5600, 1200], None),
        ] {
            let calls = Cell::new(0);
            let stopwatch = |_: &dyn Fn()| {
                let call = calls.replace(calls.get() + 1);
                // One round is disturbed.
                Duration::from_micros(micros[call % 3] * if call == 3 { 99 } else { 1 })
            };
            let vectors =
                [first, second].map(|it| VectorKey::new(it, &parts, key.public()).unwrap());
            let chosen = fastest(vectors.into(), &*library, 256, stopwatch);
            assert_eq!(chosen.map(|it| (it.backend, it.fewest)), expected, "{micros:?}");
        }
    }
}
