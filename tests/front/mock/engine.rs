//! The engine's socket. Dropping this is the master's end.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use super::new_key;

#[derive(Default)]
struct Shared {
    key: String,
    queries: usize,
    hurries: usize,
    hung: bool,
    ended: bool,
    clients: Vec<UnixStream>,
}

pub struct Engine {
    shared: Arc<Mutex<Shared>>,
    path: PathBuf,
}

impl Engine {
    pub fn start(sock_dir: &Path, hello: &serde_json::Value) -> Self {
        let (staged, path) = (sock_dir.join("staged"), sock_dir.join("saltgate.ipc"));
        let listener = UnixListener::bind(&staged).unwrap();
        std::fs::rename(staged, &path).unwrap();
        let shared = Arc::new(Mutex::new(Shared { key: new_key(), ..Shared::default() }));
        let (engine, hello) = (Self { shared: shared.clone(), path }, format!("{hello}\n"));
        thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let mut state = shared.lock();
                if state.ended {
                    return;
                }
                state.clients.push(client.try_clone().unwrap());
                if !state.hung {
                    let (shared, hello) = (shared.clone(), hello.clone());
                    thread::spawn(move || serve(client, &hello, &shared));
                }
            }
        });
        engine
    }

    pub fn key(&self) -> String {
        self.shared.lock().key.clone()
    }

    pub fn rotate(&self) {
        self.shared.lock().key = new_key();
    }

    pub fn queries(&self) -> usize {
        self.shared.lock().queries
    }

    /// How often it was told to rotate now.
    pub fn hurries(&self) -> usize {
        self.shared.lock().hurries
    }

    /// From now on it takes connections and queries, and says nothing.
    pub fn hang(&self) {
        self.shared.lock().hung = true;
    }
}

fn serve(mut client: UnixStream, hello: &str, shared: &Mutex<Shared>) -> std::io::Result<()> {
    client.write_all(hello.as_bytes())?;
    loop {
        let mut question = [0];
        client.read_exact(&mut question)?;
        let mut state = shared.lock();
        state.hurries += usize::from(question == *b"r");
        state.queries += 1;
        if !state.hung {
            client.write_all(state.key.as_bytes())?;
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.ended = true;
        state.clients.drain(..).for_each(|client| drop(client.shutdown(Shutdown::Both)));
        // Wakes the accepting thread.
        let _ = UnixStream::connect(&self.path);
    }
}
