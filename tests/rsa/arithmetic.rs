//! The vector back ends against AWS-LC and the `rsa` crate.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt, SeedableRng};
use rsa::BoxedUint;
use rsa::hazmat::rsa_decrypt_and_check;
use saltgate_proto::crypto::{Backend, PrivateKey, PublicKey, RsaError};
use zeroize::Zeroizing;

use crate::keys::{Filling, Key, kernels, native_backends, parts, vector_backends};

const LIBRARIES: [Backend; 2] = [Backend::AwsLc, Backend::Portable];

fn private(key: &PrivateKey, inputs: &[Vec<u8>]) -> Vec<Result<Option<Vec<u8>>, RsaError>> {
    let outputs = key.apply_all(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());
    outputs.into_iter().map(|output| Ok(output?.map(|bytes| bytes.to_vec()))).collect()
}

fn public(backend: Backend, key: &PublicKey, inputs: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let inputs: Vec<_> = inputs.iter().cloned().map(Zeroizing::new).collect();
    backend.public_all(&[(key, &inputs)]).concat().into_iter().map(Result::unwrap).collect()
}

/// Each edge as an input and as a result, and some random inputs.
fn agree_at_the_edges(lengths: [usize; 2], filling: Filling) {
    let (key, rng) = (Key::new(lengths, filling), &mut StdRng::seed_from_u64(1));
    let (aws_lc, mut inputs) = (key.load(Backend::AwsLc), key.edge_inputs());
    let edges = public(Backend::AwsLc, aws_lc.public(), &inputs);
    for backend in vector_backends().chain([Backend::Portable]) {
        assert!(public(backend, aws_lc.public(), &inputs) == edges, "{backend:?}");
    }
    // 0, 1 and n - 1 are their own powers. The kernels can do them, but the back ends refuse.
    let trivial: Vec<_> = inputs[..3].iter().map(Vec::as_slice).collect();
    for kernel in kernels() {
        let outputs = key.load_bare(kernel, None).apply(&trivial);
        assert_eq!(Vec::from_iter(outputs.into_iter().map(|each| each.unwrap().to_vec())), trivial);
    }
    inputs.extend_from_slice(&edges[3..]);
    inputs.extend((0..3).map(|_| key.random_input(rng)));
    let by_the_crate = inputs[3..].iter().map(|input| {
        let input = BoxedUint::from_be_slice_vartime(input);
        let output = rsa_decrypt_and_check(&key.0, Some(&mut *rng), &input).unwrap().to_be_bytes();
        Ok(Some(output[output.len() - aws_lc.public().modulus().len()..].into()))
    });
    let expected: Vec<_> = vec![Ok(None); 3].into_iter().chain(by_the_crate).collect();
    for backend in vector_backends().chain([Backend::AwsLc]) {
        let agrees = private(&key.load(backend), &inputs) == expected;
        assert!(agrees, "{backend:?} with {lengths:?} {filling:?}");
    }
}

#[test]
fn edge_inputs_agree_at_2048_bits() {
    for filling in [Filling::Random, Filling::Ones, Filling::Zeros] {
        agree_at_the_edges([128, 128], filling);
    }
}

#[test]
fn edge_inputs_agree_at_3072_bits() {
    agree_at_the_edges([192, 192], Filling::Ones);
}

#[test]
fn edge_inputs_agree_at_4096_bits() {
    agree_at_the_edges([256, 256], Filling::Ones);
}

#[test]
fn edge_inputs_agree_with_primes_of_unequal_length() {
    // 129 bytes leave the fewest spare bits that either kind of limb allows.
    for lengths in [[129, 127], [127, 129], [96, 160], [160, 96]] {
        agree_at_the_edges(lengths, Filling::Ones);
    }
}

#[test]
fn every_batch_size_agrees_and_a_bad_input_spoils_only_itself() {
    let (key, rng) = (Key::new([128, 128], Filling::Random), &mut StdRng::seed_from_u64(2));
    let library = key.load(Backend::AwsLc);
    let bad =
        [vec![], vec![1; 255], vec![1; 257], vec![0xff; 256], library.public().modulus().into()];
    for backend in vector_backends() {
        let ours = key.load(backend);
        for size in 0..=backend.batch_size() + 1 {
            let mut inputs: Vec<_> = (0..size).map(|_| key.random_input(rng)).collect();
            assert_eq!(private(&ours, &inputs), private(&library, &inputs));
            let place = rng.random_range(0..=size);
            inputs.insert(place, bad[size % bad.len()].clone());
            let outputs = private(&ours, &inputs);
            assert_eq!((&outputs[place], &outputs), (&Ok(None), &private(&library, &inputs)));
        }
        assert_eq!(ours.take_faults(), 0);
    }
}

#[test]
fn public_operations_agree_whatever_keys_share_a_batch() {
    let rng = &mut StdRng::seed_from_u64(3);
    for round in 0..24 {
        let case = |_| {
            let odd_one = rng.random_range(129..=520);
            let length = *[256, 256, 256, 257, 384, 512, odd_one].choose(rng).unwrap();
            let mut modulus = vec![0xff; length];
            if rng.random_ratio(3, 4) {
                rng.fill_bytes(&mut modulus);
                modulus[0] = (modulus[0] | 0x80) >> rng.random_range(0..8);
                modulus[length - 1] |= 1;
            }
            let exponent = [65537, 65537, 65537, 3, u32::MAX].choose(rng).unwrap().to_be_bytes();
            let input = |_| {
                let mut input = Zeroizing::new(modulus.clone());
                match rng.random_range(0..12) {
                    0 => {}
                    1 => input.fill(0),
                    2 | 3 => input[length - 1] -= 1,
                    _ => (rng.fill_bytes(&mut input), input[0] = 0).1,
                }
                input
            };
            let inputs: Vec<_> = (0..=round % 3).map(input).collect();
            (PublicKey::from_parts(&modulus, &exponent).unwrap(), inputs)
        };
        let cases: Vec<_> = (0..=round / 2).map(case).collect();
        let work: Vec<_> = cases.iter().map(|(key, inputs)| (key, &inputs[..])).collect();
        let expected = Backend::AwsLc.public_all(&work);
        for backend in vector_backends().chain([Backend::Portable]) {
            assert!(backend.public_all(&work) == expected, "{backend:?} in round {round}");
        }
    }
}

#[test]
fn a_wrong_result_is_withheld_and_counted_and_aws_lc_takes_over() {
    let (key, rng) = (Key::new([128, 128], Filling::Random), &mut StdRng::seed_from_u64(4));
    let inputs = [(); 2].map(|()| key.random_input(rng));
    let right = private(&key.load(Backend::AwsLc), &inputs);
    for ours in vector_backends().map(|backend| key.load(backend)) {
        ours.inject_fault();
        assert_eq!(private(&ours, &inputs), [Err(RsaError), right[1].clone()]);
        assert_eq!((ours.take_faults(), ours.backend()), (1, Backend::AwsLc));
        assert_eq!((private(&ours, &inputs), ours.take_faults()), (right.clone(), 0));
    }
}

#[test]
fn the_known_answer_test_passes_a_sound_kernel_and_retires_a_faulty_one() {
    let key = Key::new([128, 128], Filling::Random);
    for backend in vector_backends() {
        let ours = key.load(backend);
        ours.self_test();
        assert_eq!((ours.take_faults(), ours.backend()), (0, backend));
        ours.inject_fault();
        ours.self_test();
        assert_eq!((ours.take_faults(), ours.backend()), (1, Backend::AwsLc));
    }
}

#[test]
fn edge_inputs_agree_at_a_size_between_the_usual_ones() {
    agree_at_the_edges([136, 137], Filling::Random);
}

#[test]
fn a_key_that_is_too_large_for_lanes_is_left_to_aws_lc() {
    let der = Key::new([257, 256], Filling::Random).der();
    for backend in vector_backends().chain([Backend::Auto]) {
        assert_eq!(PrivateKey::from_der(&der, backend).unwrap().backend(), Backend::AwsLc);
    }
}

#[test]
fn different_keys_can_share_a_pass() {
    let keys = [[128, 128], [129, 127], [96, 160]].map(|it| Key::new(it, Filling::Random));
    let (ders, rng) = (keys.each_ref().map(Key::der), &mut StdRng::seed_from_u64(5));
    let parts = ders.each_ref().map(|der| parts(der));
    let inputs = [0, 1, 2, 1, 0].map(|at| (at, keys[at].random_input(rng)));
    let expected = inputs.each_ref().map(|(at, input)| {
        private(&keys[*at].load(Backend::AwsLc), std::slice::from_ref(input)).remove(0)
    });
    for kernel in kernels() {
        let jobs = inputs.each_ref().map(|(at, input)| (&parts[*at], &input[..]));
        let outputs = kernel.private_unguarded(&jobs).into_iter().map(|it| Ok(Some(it.to_vec())));
        assert_eq!(Vec::from_iter(outputs), expected);
    }
}

/// RSA is a permutation, so undoing both libraries' public operation is agreeing with their
/// private one, at a fraction of the cost.
fn undo_random_inputs(backend: Backend, prime_bytes: usize, count: usize) {
    let key = Key::new([prime_bytes; 2], Filling::Random);
    let (ours, rng) = (key.load(backend), &mut StdRng::seed_from_u64(count as u64));
    for batch in 0..count / 8 {
        let answers = [(); 8].map(|()| key.random_input(rng));
        let questions = public(backend, ours.public(), &answers);
        let same = LIBRARIES.map(|library| public(library, ours.public(), &answers) == questions);
        let undone = private(&ours, &questions) == answers.map(|answer| Ok(Some(answer)));
        assert!(same == [true; 2] && undone, "{backend:?}, {prime_bytes} bytes, batch {batch}");
    }
}

#[test]
fn results_stay_right_as_blinding_factors_are_squared_and_replaced() {
    vector_backends()
        .for_each(|backend| undo_random_inputs(backend, 128, 17 * backend.batch_size() + 8));
}

#[test]
#[ignore = "slow"]
fn a_million_random_inputs_agree() {
    for backend in vector_backends() {
        let share = if native_backends().any(|it| it == backend) { 1 } else { 200 };
        for (prime_bytes, count) in [(256, 8_000), (192, 16_000), (128, 976_000)] {
            undo_random_inputs(backend, prime_bytes, count / share);
        }
    }
}
