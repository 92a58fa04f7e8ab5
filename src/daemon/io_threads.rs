//! The threads that serve connections.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use saltgate_core::net::Port;
use tokio::runtime::{Builder, Runtime};

use crate::config::Config;

/// In a storm, an I/O thread with nothing to do rests this long, and then handles all that has
/// come. Woken for each packet, it would interrupt an RSA thread several times for each sign-in.
const REST: Duration = Duration::from_millis(1);
/// So many waiting sign-ins keep an RSA thread busy through a rest, on any processor.
const STORM_FOR_EACH_RSA_THREAD: usize = 8;

/// The daemon's runtime. Once the second value has the request port, its threads rest in a storm.
pub fn runtime(config: &Config) -> std::io::Result<(Runtime, Arc<OnceLock<Weak<Port>>>)> {
    let (threads, started) = (config.io_threads(), AtomicUsize::new(0));
    // The runtime starts its own threads first. Later ones are for work that may block.
    let is_for_io = move || started.fetch_add(1, Ordering::Relaxed) < threads;
    let storm = STORM_FOR_EACH_RSA_THREAD * config.auth().rsa_threads;
    let port = Arc::<OnceLock<Weak<Port>>>::default();
    let watched = Arc::clone(&port);
    let rest_in_a_storm = move || {
        let port = watched.get().and_then(Weak::upgrade);
        if port.is_some_and(|port| port.node().is_only_waiting_for_rsa(storm)) {
            std::thread::sleep(REST);
        }
    };
    let runtime = Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name_fn(move || if is_for_io() { "io" } else { "offload" }.into())
        .on_thread_park(rest_in_a_storm)
        .enable_all()
        .build()?;
    Ok((runtime, port))
}
