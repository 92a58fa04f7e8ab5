//! Stands where WebSocket would, in a build without it.

use super::{Framing, Step};
use crate::wire::Malformed;

/// An end of a connection that refuses whatever comes.
#[derive(Debug)]
pub struct WebSocket;

impl WebSocket {
    /// The server's end.
    pub fn new(_limit: usize) -> Self {
        Self
    }

    /// The client's end.
    pub fn dial(_limit: usize, _output: &mut Vec<u8>) -> Self {
        Self
    }
}

impl Framing for WebSocket {
    fn step(&mut self, _input: &[u8], _output: &mut Vec<u8>) -> Result<Step, Malformed> {
        Err(Malformed("saltgate was built without its feature `websocket`"))
    }

    fn preface(&self, _route: &[u8], _length: usize, _output: &mut Vec<u8>) {}

    fn is_open(&self) -> bool {
        false
    }
}
