//! Async work in a command that has no runtime.

/// Runs `work` to its end. It starts no thread, so the process can still change its user.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
