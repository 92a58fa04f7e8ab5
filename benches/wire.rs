//! Reading a sign-in and writing its reply, without RSA.

mod support;

use std::hint::black_box;

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::wire::framing::Transport;
use saltgate_proto::wire::pack::Dialect;
use saltgate_proto::wire::reply::{Acceptance, signed};
use saltgate_proto::wire::request::Request;

use support::{microseconds, new_key, row};

fn main() -> anyhow::Result<()> {
    let key = new_key(2048)?;
    let (request, pem) =
        (support::request("web1", key.public(), key.public())?, key.public().to_pem()?);
    let ours = microseconds(|| Request::parse(black_box(&request)).is_ok());
    let generic = microseconds(|| rmpv::decode::read_value(&mut black_box(&request[..])));
    row("parse and check a sign-in", ours);
    row("decode the same with rmpv", generic);
    row("parse its public key", microseconds(|| PublicKey::from_pem(black_box(pem.as_bytes()))));

    let stream = [b"\x82\xa4head\x81\xa3mid\x01\xa4body", &request[..]].concat();
    let mut framing = Transport::Tcp.framing(1 << 20);
    row(
        "cut it from a TCP stream",
        microseconds(|| framing.step(black_box(&stream), &mut Vec::new())),
    );

    let block = &[7; 256][..];
    let acceptance = Acceptance {
        pub_key: &pem,
        pub_sig: None,
        publish_port: 4505,
        token: Some(block),
        aes: block,
        session: block,
        sig: block,
    };
    let load = || black_box(&acceptance).load(Dialect::Raw, Some(&[b'0'; 32]));
    row("pack the reply", microseconds(|| signed(Dialect::Raw, &load(), block)));
    Ok(())
}
