//! Each RSA operation of a sign-in, on each back end.

mod support;

use saltgate::internal::crypto::{Backend, Hash, PrivateKey};
use support::microseconds;

fn main() -> anyhow::Result<()> {
    println!("µs for each operation\nbits  back end     decrypt      sign   encrypt  load public");
    for bits in [2048, 3072, 4096] {
        let pem = PrivateKey::generate_pem(bits, None)?;
        for backend in [Backend::AwsLc, Backend::Portable] {
            let key = PrivateKey::from_pem(&pem, None, backend)?;
            let public = key.public().ready(backend)?;
            let encrypt = || public.encrypt(Hash::Sha1, &[1; 76], &mut rand::rng());
            let token = encrypt()?;
            println!(
                "{bits}  {:<10}{:>10.0}{:>10.0}{:>10.1}{:>13.1}",
                backend.name(),
                microseconds(|| key.decrypt(Hash::Sha1, &token)),
                microseconds(|| key.sign(Hash::Sha1, &[1; 1600])),
                microseconds(encrypt),
                microseconds(|| key.public().ready(backend)),
            );
        }
    }
    Ok(())
}
