//! Join tokens, and hooks for a daemon to ask.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::process::Command;
use std::sync::Arc;

use rmpv::Value;
use serde_json::Value as Json;

use super::operator::Ran;
use super::{Client, Key, Minion, PATIENCE, Reply, Request, State, Wire};

/// A command of two words, such as `token list --json`, on this state.
pub fn command(state: &State, words: &str) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_saltgate"));
    command.args(words.split_terminator(' ')).arg("--state-dir").arg(state.dir());
    Ran::of(command.arg("--config").arg(state.config_file()))
}

/// A new token, made with these flags.
#[track_caller]
pub fn token(state: &State, flags: &str) -> String {
    command(state, &format!("token create {flags}")).ok().out.trim_end().into()
}

/// `token list`, oldest first.
#[track_caller]
pub fn tokens(state: &State) -> Vec<Json> {
    serde_json::from_str(&command(state, "token list --json").ok().out).unwrap()
}

/// A sign-in with the shared key of this number, and a token among its grains.
pub fn offer(id: &str, key: usize, token: impl Into<Value>) -> Request<'static> {
    let grains = vec![("rack".into(), "r7".into()), ("saltgate_token".into(), token.into())];
    let minion = Minion { with_token: false, ..Minion::with_key(id, Key::nth(key)) };
    minion.request().set("autosign_grains", Value::Map(grains))
}

/// Sends a request from 127.0.0.`host`.
#[track_caller]
pub fn send_from(host: u8, request: &Request<'_>, to: SocketAddr) -> Reply {
    request.send_on(&mut Client::connect_from(IpAddr::from([127, 0, 0, host]), to, Wire::ZeroMq))
}

/// The lines of one file of the audit log.
pub fn audit(state: &State, stream: &str) -> Vec<Json> {
    let text = std::fs::read_to_string(state.dir().join(format!("audit/{stream}.jsonl"))).unwrap();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// Writes the program `hook`. It goes by the start of the id, and keeps each question in `asked`.
pub fn install_hook(state: &State) {
    let script = r#"#!/bin/sh
cd "${0%/*}" && read -r question && printf '%s\n' "$question" >> asked
case $question in
  *'"id":"accept'*) echo '{"action": "accept", "note": "ignored"}' ;;
  *'"id":"bearer'*'"token":"'*) sleep 0.3; echo '{"action": "accept"}' ;;
  *'"id":"reject'*) echo '{"action": "reject"}' ;;
  *'"id":"hold'*) echo '{"action": "hold"}' ;;
  *'"id":"fail'*) echo '{"action": "accept"}'; printf 'no \033[2J inventory' >&2; exit 3 ;;
  *'"id":"junk'*) echo '["accept"]' ;;
  *'"id":"silent'*) ;;
  *'"id":"flood'*) echo '{"action": "accept"}'; exec yes '' ;;
  *'"id":"killed'*) echo '{"action": "accept"}'; kill -9 $$ ;;
  *'"id":"hang'*) sleep 60 & echo $$ $! >> started; echo '{"action": "accept"}'; wait ;;
  *'"id":"litter'*) sleep 60 & echo $! >> started; echo '{"action": "hold"}' ;;
  *) printf '%s' "$1$SALTGATE_KEY_PASS" > argument; echo '{"action": "abstain"}' ;;
esac
"#;
    // Written by a child: a file that any process has open for writing cannot be run.
    let (draft, hook) = (state.write("hook.sh", script), state.path("hook"));
    assert!(Command::new("install").arg(draft).arg(hook).status().unwrap().success());
}

/// The processes that the hook has noted, and how many of them still run.
pub fn hook_processes(state: &State) -> (usize, usize) {
    let noted = std::fs::read_to_string(state.path("started")).unwrap_or_default();
    let runs = |pid: &&str| {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
    };
    (noted.split_whitespace().count(), noted.split_whitespace().filter(runs).count())
}

/// Serves `calls` requests like the program, and tells `heard` of each head and question.
pub fn http_hook(
    calls: usize,
    tls: Option<Arc<rustls::ServerConfig>>,
    heard: impl Fn(String, Json) + Send + Sync + 'static,
) -> SocketAddr {
    let (listener, heard) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(heard));
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().take(calls).map(Result::unwrap) {
            let (tls, heard) = (tls.clone(), Arc::clone(&heard));
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            std::thread::spawn(move || match tls.map(rustls::ServerConnection::new) {
                Some(tls) => serve(rustls::StreamOwned::new(tls.unwrap(), stream), &*heard),
                None => serve(stream, &*heard),
            });
        }
    });
    address
}

fn serve(stream: impl Read + Write, heard: &impl Fn(String, Json)) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let mut lines = (&mut stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
    let question: Json = lines.next()?.parse().unwrap();
    let kind = question["id"].as_str().unwrap().trim_end_matches(char::is_numeric).to_owned();
    heard(head.join("\n"), question);
    let accept = r#"{"action":"accept"}"#;
    let (status, body) = match &*kind {
        "accept" | "reject" | "hold" => (200, format!(r#"{{"action":"{kind}"}}"#)),
        "fail" => (500, accept.into()),
        "moved" => (302, accept.into()),
        "junk" => (200, r#"{"action":"Accept"}"#.into()),
        "flood" => (200, format!("{accept:5000}")),
        "hang" | "killed" => (200, accept.into()),
        "silent" => return None,
        _ => (200, r#"{"action":"abstain"}"#.into()),
    };
    let length = body.len() + usize::from(matches!(&*kind, "hang" | "killed"));
    let answer = format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n\r\n{body}");
    stream.get_mut().write_all(answer.as_bytes()).ok()?;
    // Only the caller's leaving ends it.
    (kind != "killed").then(|| drop(stream.read(&mut [0])))
}
