//! A small Salt master, on saltgate's public interface alone.
//!
//! Each line of standard input, such as `test.ping` or `test.echo hello`, is a job for every
//! minion. Each return is a line of JSON on standard output. Minions may use any transport.
//!
//! Whoever reaches the port gets in and reads every job, so keep it on a network of your own.
//! `saltgate key --state-dir DIR -r ID --include-accepted` shuts a minion out. So does `-d ID`,
//! unless this program is restarted before that minion is back.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use parking_lot::Mutex;
use rmpv::Value;
use rmpv::decode::read_value_with_max_depth;
use saltgate::{Admission, Event, Events, Gate, KeyState, MinionId};
use saltgate::{Publication, Reply, Request, Transport};
use serde_json::{Value as Json, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, broadcast, mpsc};
use tokio::time::timeout;
use tungstenite::handshake::derive_accept_key;
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

const MAX_SUBSCRIBERS: usize = 10_000;
const BETWEEN_SWAPS: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);

/// A small Salt master. Each line of standard input is a job for every minion.
#[derive(Parser)]
struct Arguments {
    /// Where the master's key and the minions' keys are kept
    #[arg(long)]
    state_dir: PathBuf,
    /// Keep the minions' keys in this PostgreSQL database, which other masters may share
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Where minions sign in and make requests
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// Where minions wait for jobs
    #[arg(long, value_name = "HOST:PORT")]
    publish_listen: String,
}

/// The ids that have been accepted at some time.
type Known = Arc<Mutex<BTreeSet<MinionId>>>;
type Jobs = broadcast::Sender<Publication>;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let requests = std::net::TcpListener::bind(&arguments.listen)?;
    let publisher = TcpListener::bind(&arguments.publish_listen).await?;

    // Each id is accepted once. With `auto_accept`, a deleted minion would walk straight back in.
    let known = Known::default();
    let seen = Arc::clone(&known);
    let mut builder = Gate::builder(arguments.state_dir);
    if let Some(url) = arguments.store {
        builder = builder.store(url);
    }
    let gate = builder
        .publish_port(publisher.local_addr()?.port())
        .admission(move |applicant| {
            let is_back = seen.lock().contains(applicant.id());
            async move { if is_back { Admission::Reject } else { Admission::Accept } }
        })
        .build()
        .await?;
    let events = gate.events();
    remember_accepted(&gate, &known).await?;

    eprintln!("listening on {}, publishing on {}", requests.local_addr()?, publisher.local_addr()?);
    let jobs = Jobs::new(1024);
    tokio::try_join!(
        async { Ok(gate.serve(requests, answer).await?) },
        follow(&gate, events, &known),
        publish_input(&gate, &jobs),
        swap_pins(&gate, &jobs),
        serve_subscribers(&gate, publisher, &jobs),
    )
    .map(drop)
}

/// By now the gate has proven which minion is asking.
async fn answer(request: Request) -> Option<Reply> {
    let id = request.id().as_str();
    let answer = match request.command() {
        "_pillar" => map([("greeting", format!("hello, {id}").into())]),
        "_return" => {
            let load = read_value_with_max_depth(&mut request.load(), 200).ok()?;
            let [jid, fun, value] = ["jid", "fun", "return"].map(|name| to_json(&load[name]));
            println!("{}", ascii(&json!({"id": id, "jid": jid, "fun": fun, "return": value})));
            Value::Nil
        }
        // As Salt answers a command that it does not know.
        _ => map([]),
    };
    request.reply(&pack(&answer)).await.ok()
}

async fn follow(gate: &Gate, mut events: Events, known: &Known) -> Result<()> {
    while let Some(event) = events.next().await {
        match event {
            Event::Key { id, state: KeyState::Accepted, .. } => drop(known.lock().insert(id)),
            Event::Missed { .. } => remember_accepted(gate, known).await?,
            Event::Revocation { id, .. } => eprintln!("{id} is revoked"),
            Event::Unopened { refusal, address, .. } => eprintln!("refused {address}: {refusal}"),
            _ => {}
        }
    }
    Ok(())
}

async fn remember_accepted(gate: &Gate, known: &Known) -> Result<()> {
    let accepted = gate.list_keys(KeyState::Accepted).await?;
    known.lock().extend(accepted);
    Ok(())
}

async fn publish_input(gate: &Gate, jobs: &Jobs) -> Result<()> {
    let (sender, mut lines) = mpsc::channel(1);
    std::thread::spawn(move || std::io::stdin().lines().try_for_each(|l| sender.blocking_send(l)));
    while let Some(line) = lines.recv().await.transpose()? {
        let mut words = line.split_whitespace().map(Value::from);
        let Some(function) = words.next() else { continue };
        let job = map([
            ("fun", function),
            ("arg", words.collect()),
            ("tgt", "*".into()),
            ("tgt_type", "glob".into()),
            ("jid", new_jid().into()),
            ("ret", "".into()),
        ]);
        let _ = jobs.send(gate.publication(&pack(&job)).await?);
    }
    Ok(())
}

/// While `saltgate rekey` changes the master's key, a job takes each minion to the new one.
async fn swap_pins(gate: &Gate, jobs: &Jobs) -> Result<()> {
    loop {
        tokio::time::sleep(BETWEEN_SWAPS).await;
        let Ok(Some(change)) = gate.key_change().await else { continue };
        for job in change.jobs(new_jid) {
            let _ = jobs.send(gate.publication(&job).await?);
            tokio::time::sleep(BETWEEN_SWAPS).await;
        }
    }
}

/// A minion ignores a job whose id it has had before.
fn new_jid() -> String {
    format!("{:020}", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos())
}

async fn serve_subscribers(gate: &Gate, listener: TcpListener, jobs: &Jobs) -> Result<()> {
    let seats = Arc::new(Semaphore::new(MAX_SUBSCRIBERS));
    loop {
        let seat = Arc::clone(&seats).acquire_owned().await?;
        let Ok((stream, address)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let feeding = feed(gate.clone(), stream, jobs.subscribe());
        tokio::spawn(async move {
            let _seat = seat;
            feeding.await.unwrap_or_else(|error| eprintln!("subscriber {address}: {error}"));
        });
    }
}

/// Sends one subscriber every job. One that is revoked may stay, since it cannot read them.
async fn feed(
    gate: Gate,
    mut stream: TcpStream,
    mut jobs: broadcast::Receiver<Publication>,
) -> Result<()> {
    let (transport, name) = timeout(PATIENCE, greet(&gate, &mut stream)).await??;
    eprintln!("{name} subscribed");
    let mut ignored = [0; 256];
    loop {
        let mut job = tokio::select! {
            job = jobs.recv() => job?.to_bytes(transport),
            read = stream.read(&mut ignored) => if read? == 0 { return Ok(()) } else { continue },
        };
        if transport == Transport::ZeroMq {
            // One frame, with a length of eight bytes.
            job = [&[2][..], &(job.len() as u64).to_be_bytes(), &job].concat();
        } else if transport == Transport::WebSocket {
            Frame::message(std::mem::take(&mut job), OpCode::Data(Data::Binary), true)
                .format(&mut job)?;
        }
        timeout(PATIENCE, stream.write_all(&job)).await??;
    }
}

/// The first byte tells the transport. Only subscribers on TCP say who they are.
async fn greet(gate: &Gate, stream: &mut TcpStream) -> Result<(Transport, String)> {
    let mut greeting = vec![stream.read_u8().await?];
    if greeting == [0xff] {
        let ours = [&b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\0NULL"[..], &[0; 48]].concat();
        stream.write_all(&ours).await?;
        stream.read_exact(&mut [0; 63]).await?;
        stream.write_all(b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB").await?;
        return Ok((Transport::ZeroMq, "a ZeroMQ peer".into()));
    }
    if greeting == b"G" {
        read_until(stream, &mut greeting, |request| request.ends_with(b"\r\n\r\n")).await?;
        let mut headers = str::from_utf8(&greeting)?.lines().filter_map(|it| it.split_once(':'));
        let key = headers.find(|(name, _)| name.eq_ignore_ascii_case("Sec-WebSocket-Key"));
        let accept = derive_accept_key(key.context("no WebSocket key")?.1.trim().as_bytes());
        let agreed = format!(
            "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
             Sec-WebSocket-Accept: {accept}\r\n\r\n"
        );
        stream.write_all(agreed.as_bytes()).await?;
        return Ok((Transport::WebSocket, "a WebSocket peer".into()));
    }
    let is_whole = |mut frame: &[u8]| read_value_with_max_depth(&mut frame, 20).is_ok();
    read_until(stream, &mut greeting, is_whole).await?;
    Ok((Transport::Tcp, gate.check_greeting(&greeting).await?.to_string()))
}

async fn read_until(
    stream: &mut TcpStream,
    greeting: &mut Vec<u8>,
    is_whole: impl Fn(&[u8]) -> bool,
) -> Result<()> {
    while !is_whole(greeting) {
        ensure!(greeting.len() < 8192 && stream.read_buf(greeting).await? > 0, "no greeting");
    }
    Ok(())
}

fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.map(|(name, value)| (name.into(), value)).into())
}

fn pack(value: &Value) -> Vec<u8> {
    let mut packed = Vec::new();
    rmpv::encode::write_value(&mut packed, value).expect("a vector takes any bytes");
    packed
}

fn to_json(value: &Value) -> Json {
    let text = |value: &Value| match value.as_slice() {
        Some(bytes) => String::from_utf8_lossy(bytes).into(),
        None => value.to_string(),
    };
    match value {
        Value::Array(items) => items.iter().map(to_json).collect(),
        Value::Map(entries) => entries.iter().map(|(key, it)| (text(key), to_json(it))).collect(),
        Value::Nil => Json::Null,
        Value::Boolean(truth) => json!(truth),
        _ if value.is_i64() => json!(value.as_i64()),
        _ if value.is_u64() => json!(value.as_u64()),
        _ if value.is_number() => json!(value.as_f64()),
        _ => Json::String(text(value)),
    }
}

/// JSON that cannot steer a terminal, whatever a minion put in it.
fn ascii(json: &Json) -> String {
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(plain @ ..0x7f) => char::from(plain).into(),
        _ => format!("\\u{unit:04x}"),
    };
    json.to_string().encode_utf16().map(escaped).collect()
}
