//! Salt's protocol and saltgate's decisions, as functions of bytes. Nothing here touches a socket, a
//! file, a task or the clock. It has no stable interface of its own: use the crate `saltgate`.

pub mod crypto;
pub mod fault;
pub mod handshake;
pub mod id;
pub mod outcome;
pub mod policy;
pub mod refusal;
pub mod seal;
pub mod subnet;
pub mod text;
pub mod wire;
