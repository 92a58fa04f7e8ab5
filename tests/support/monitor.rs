//! A client for `/metrics`, `/healthz` and `/readyz`.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::SocketAddr;

use super::{Client, Daemon, Embedded};

#[derive(Clone, Copy)]
pub struct Monitor(pub SocketAddr);

impl Daemon {
    pub fn monitor(&self) -> Monitor {
        Monitor(self.addresses("serving metrics")[0])
    }
}

impl Embedded {
    pub fn monitor(&self) -> Monitor {
        Monitor(self.server.metrics_address.unwrap())
    }
}

impl Monitor {
    /// The setting that turns the routes on.
    pub const SETTING: &str = "metrics_listen = '127.0.0.1:0'";

    /// The status, head and body of the answer to a request such as `GET /healthz`.
    pub fn ask(self, request: &str) -> (u16, String, String) {
        let (mut socket, mut answer) = (Client::socket(self.0).unwrap(), String::new());
        socket.write_all(format!("{request} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), head.into(), body.into())
    }

    /// Each sample under its name and labels, with the labels' quotes left out.
    pub fn scrape(self) -> BTreeMap<String, f64> {
        let (_, _, body) = self.ask("GET /metrics");
        let samples = body.lines().filter(|line| !line.starts_with('#'));
        let samples = samples.map(|line| line.rsplit_once(' ').unwrap());
        samples.map(|(name, value)| (name.replace('"', ""), value.parse().unwrap())).collect()
    }
}
