//! What only a front reads: a load balancer's header, and the master's settings.

use rand::RngExt;

use super::checks::{master_yaml, proxy};
use super::generate::{assert_mixed, bytes, damaged, for_seeds, pick};

#[test]
fn a_proxy_header_names_the_address_in_the_sources_place() {
    let lines: [&[u8]; 3] = [
        b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 4506\r\n",
        b"PROXY TCP6 ::ffff:192.0.2.7 2001:db8::1 40000 4506\r\n",
        b"PROXY UNKNOWN 192.0.2.7\r\n",
    ];
    assert_mixed(&for_seeds(3000, |rng| {
        let (command, family) = (pick(rng, &[0x20, 0x21]), pick(rng, &[0x11, 0x12, 0x21, 0]));
        let addresses: [u8; 36] = rng.random();
        let binary = [&b"\r\n\r\n\0\r\nQUIT\n"[..], &[command, family, 0, 36], &addresses].concat();
        let header = if rng.random() { pick(rng, &lines) } else { &binary };
        proxy::check(&[damaged(rng, header), bytes(rng, 20)].concat())
    }));
}

#[test]
fn a_damaged_master_file_is_refused_or_opens_only_what_it_names() {
    let lines = [
        "open_mode: True",
        "auto_accept: &on yes",
        "ret_port: 010",
        "transport: 'tcp'",
        "base: &base {minimum_auth_version: 2}\n<<: *base",
        "ssl:\n  certfile: a\n  keyfile: [b]",
        "key_pass: |\n  two\n  lines",
        "worker_threads: !!int \"7\"",
    ];
    assert_mixed(&for_seeds(300, |rng| {
        let file = format!("{}\n{}\n", pick(rng, &lines), pick(rng, &lines));
        master_yaml::check(&String::from_utf8_lossy(&damaged(rng, file.as_bytes())))
    }));
}
