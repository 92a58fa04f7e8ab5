//! The public interface. Whatever is `pub` in this folder is promised for good, and is listed in
//! `docs/public-api.txt`.

mod admission;
mod builder;
mod error;
mod events;
mod gate;
mod id;
mod keys;
mod listen;
mod metrics;
mod publish;
mod receive;
mod rekey;
mod request;

pub use admission::{Admission, Applicant};
pub use builder::Builder;
pub use error::{Error, ErrorKind};
pub use events::{Event, Events};
pub use gate::Gate;
pub use id::MinionId;
pub use keys::{Key, KeyState};
pub use publish::Publication;
pub use receive::{Answer, Outcome, Peer, Received, Transport};
pub use rekey::KeyChange;
pub use request::{Reply, Request};
