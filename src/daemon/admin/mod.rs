//! What operators and their tools connect to.

pub mod control;
pub mod http;
pub mod status;

use std::io;
use std::time::Duration;

use tokio::task::JoinSet;

const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Serves at most `limit` connections at once, and closes any more. They end with this future.
async fn serve_bounded<Accepted, Stream, Serving>(
    limit: usize,
    accept: impl Fn() -> Accepted,
    serve: impl Fn(Stream) -> Serving,
) where
    Accepted: Future<Output = io::Result<Stream>>,
    Serving: Future<Output = ()> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = tasks.join_next() => {}
            accepted = accept() => match accepted {
                Ok(stream) if tasks.len() < limit => drop(tasks.spawn(serve(stream))),
                Ok(_) => {}
                Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
            },
        }
    }
}
