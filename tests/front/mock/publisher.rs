//! The socket on which a master's event bus publishes.

use std::io::Write;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use rmpv::Value;

use crate::support::{pack, wait_for};

pub struct Publisher {
    listener: UnixListener,
    subscriber: Option<UnixStream>,
}

impl Publisher {
    pub fn start(sock_dir: &Path) -> Self {
        let listener = UnixListener::bind(sock_dir.join("master_event_pub.ipc")).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { listener, subscriber: None }
    }

    /// Gives an event to the latest subscriber, and waits for one if there is none.
    pub fn fire(&mut self, tag: &str, data: &[(&str, &str)]) {
        let data =
            Value::Map(data.iter().map(|&(name, value)| (name.into(), value.into())).collect());
        let body = [tag.as_bytes(), b"\n\n", &pack(&data)].concat();
        let frame = vec![("head".into(), Value::Map(Vec::new())), ("body".into(), body.into())];
        let frame = pack(&Value::Map(frame));
        wait_for("a subscriber", || {
            while let Ok((subscriber, _)) = self.listener.accept() {
                self.subscriber = Some(subscriber);
            }
            self.subscriber.as_ref()?.write_all(&frame).ok()
        });
    }
}
