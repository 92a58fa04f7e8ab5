//! Opening a known minion's small request and sealing its reply, through the public interface.
//! `benches/library.py` sets it against Salt's own code.

mod support;

use std::time::{Instant, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use saltgate::{Gate, Peer, Received, Transport};
use saltgate_proto::crypto::{Hash, KeyString, PrivateKey, PublicKey};
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::sealed::{TOKEN_TEXT, map};

use support::{median, new_key, row};

const MINIONS: usize = 100;
const ROUNDS: usize = 9;
const REQUESTS_IN_A_ROUND: usize = 5000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let gate = Gate::builder(folder.path()).auto_accept(true).build().await?;
    let master = PublicKey::from_pem(&std::fs::read(folder.path().join("master.pub"))?)?;
    let (key, peer) = (new_key(2048)?, Peer::new([127, 0, 0, 1].into(), Transport::ZeroMq));
    let mut minions = Vec::new();
    for id in (0..MINIONS).map(|number| format!("web{number}")) {
        let sign_in = support::request(&id, key.public(), &master)?;
        let Received::Answered(answer) = gate.receive(&sign_in, peer).await else {
            bail!("a sign-in was taken for a request");
        };
        let session = answer.into_reply().and_then(|reply| session_key(&reply, &key));
        minions.push((id, session.context("a minion was not accepted")?));
    }

    let (token, mut rounds) = (key.sign_x931(TOKEN_TEXT)?, Vec::new());
    for _ in 0..ROUNDS {
        let senders = minions.iter().cycle().take(REQUESTS_IN_A_ROUND);
        let requests = senders.map(|(id, session)| request(id, session, &token));
        let requests = requests.collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        for request in &requests {
            match gate.receive(request, peer).await {
                Received::Request(request) => std::hint::black_box(request.reply(b"\xc3").await?),
                Received::Answered(answer) => bail!("a request was not believed: {answer:?}"),
            };
        }
        rounds.push(start.elapsed().as_secs_f64() * 1e6 / requests.len() as f64);
    }
    row("opening a request and sealing its reply", median(rounds.into_iter()));
    Ok(())
}

fn session_key(reply: &[u8], key: &PrivateKey) -> Option<KeyString> {
    let encrypted = map(map(reply)?.bytes("load")?)?.bytes("session")?;
    KeyString::parse(&key.decrypt(Hash::Sha1, encrypted)?)
}

/// The return of a `test.ping`.
fn request(id: &str, session: &KeyString, token: &[u8]) -> Result<Vec<u8>> {
    let mut load = Packer::new(Dialect::Raw);
    load.map(10).text("cmd").text("_return").text("id").text(id).text("fun").text("test.ping");
    load.text("jid").text("20260101000000000001").text("return").boolean(true);
    load.text("retcode").uint(0).text("success").boolean(true).text("tok").binary(token);
    load.text("nonce").text(format!("{:032x}", rand::random::<u128>()));
    load.text("ts").uint(UNIX_EPOCH.elapsed()?.as_secs());
    let sealed = session.seal(&load.finish()).context("cannot encrypt")?;
    let mut out = Packer::new(Dialect::Raw);
    out.map(6).text("enc").text("aes").text("load").binary(&sealed).text("version").uint(3);
    out.text("enc_algo").text("OAEP-SHA1").text("sig_algo").text("PKCS1v15-SHA1");
    Ok(out.text("id").text(id).finish())
}
