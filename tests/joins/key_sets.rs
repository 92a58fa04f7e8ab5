//! Keys that are fetched from an issuer.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::issuer::{JOIN, claims, key_set, signed_by};
use super::{assert_pending, with_proof};
use crate::support::enrolment::command;
use crate::support::{Daemon, Reply, State, wait_until};

#[derive(Default)]
struct Pages {
    keys: Option<String>,
    claimed_issuer: Option<String>,
    asked: Vec<String>,
}

/// Gives its URL.
fn issuer(pages: &Arc<Mutex<Pages>>) -> String {
    let (listener, pages) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::clone(pages));
    let url = format!("http://{}", listener.local_addr().unwrap());
    let own = url.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().take(50).map(Result::unwrap) {
            let head = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(head.take_while(|line| !line.is_empty()));
            let (path, mut pages) = (head[0].split(' ').nth(1).unwrap(), pages.lock());
            pages.asked.push(path.into());
            let name = pages.claimed_issuer.as_ref().unwrap_or(&own);
            let discovery = json!({ "issuer": name, "jwks_uri": format!("{own}/keys") });
            let body =
                if path == "/keys" { pages.keys.clone() } else { Some(discovery.to_string()) };
            let (status, body) = body.map_or((503, String::new()), |body| (200, body));
            let _ = write!(
                stream,
                "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        }
    });
    url
}

fn proof(issuer: &str, signer: usize) -> String {
    let mut claims = claims("web1", 0);
    claims["iss"] = issuer.into();
    let header =
        json!({ "alg": "RS256", "kid": signer.to_string(), "jku": format!("{issuer}/chosen") });
    signed_by(signer, &header, &claims)
}

#[test]
fn keys_are_discovered_and_a_flood_of_unknown_ones_costs_one_fetch() {
    let pages = Arc::new(Mutex::new(Pages { keys: Some(key_set(&[3])), ..Pages::default() }));
    let url = issuer(&pages);
    let state = State::in_memory(&JOIN.replace("https://issuer.example", &url));
    let daemon = Daemon::start(&state);
    wait_until("the first fetch", || pages.lock().asked.len() == 2);
    let request = with_proof("web1.example", 0, &proof(&url, 2));
    assert_eq!(request.send_to(daemon.address), Reply::Pending);
    pages.lock().keys = Some(key_set(&[2]));
    wait_until("the new key", || {
        std::thread::sleep(std::time::Duration::from_millis(100));
        request.send_to(daemon.address).is_accepted()
    });
    assert_eq!(pages.lock().asked, ["/.well-known/openid-configuration", "/keys"].repeat(2));
}

#[test]
fn an_issuer_that_fails_or_is_another_admits_nobody_and_is_a_fault() {
    let other = Pages {
        keys: Some(key_set(&[3])),
        claimed_issuer: Some("https://other.example".into()),
        asked: vec![],
    };
    for (pages, cause) in [(Pages::default(), "503"), (other, "another issuer's")] {
        let url = issuer(&Arc::new(pages.into()));
        let state = State::in_memory(&JOIN.replace("https://issuer.example", &url));
        let daemon = Daemon::start(&state);
        daemon.logged(&["cannot fetch an issuer's keys", cause]);
        assert_pending(&state, daemon.address, ("web1.example", 0, &proof(&url, 3)), cause);
        wait_until("the fault", || {
            command(&state, "doctor").out.contains("join prod: cannot fetch")
        });
    }
}
