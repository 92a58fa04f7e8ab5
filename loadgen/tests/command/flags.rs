//! Mistakes on the command line, all refused before any connection is made.

use crate::support::loadgen;

#[test]
fn a_mistake_is_refused_with_its_remedy() {
    for (arguments, remedy) in [
        ("--minions 0", "1..=1000000"),
        ("--target 127.0.0.1", "a host and a port"),
        ("--verify 5", "from 0 to 1"),
        ("--timeout NaN", "seconds above 0"),
        ("--prefix a*", "letters, digits"),
        ("--tls", "--transport tcp"),
        ("--rate 5", "--scenario steady"),
        ("--scenario ramp --waves 2", "drop --waves"),
        ("--scenario cold-start", "takes a salt-master"),
        ("--enrol", "--scenario rotation"),
        ("--scenario rotation --enrolled", "--seed"),
        ("--scenario steady --rate 1 --duration 1 --minions 1", "two of"),
        ("--scenario steady --rate 1e300 --duration 9", "1,000,000 minions"),
        ("--scenario ramp --rate 1e-300", "more than a week"),
        ("--target 127.0.0.1:1 --transport tcp --tls", "--tls-ca"),
        ("--target 127.0.0.1:1 --transport tcp --tls-ca Cargo.toml", "no PEM certificate"),
        ("--target 127.0.0.1:1 --master-pub Cargo.toml", "cannot use Cargo.toml"),
    ] {
        let ran = loadgen(arguments);
        assert_eq!((ran.status, ran.stdout.as_str()), (Some(2), ""), "{arguments}");
        assert!(ran.stderr.contains(remedy), "{arguments}: {}", ran.stderr);
    }
}
