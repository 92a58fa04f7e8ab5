//! Replies that their connections have not taken yet. A peer that does not read leaves them here.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// So much of each reply is not counted, so that large ones never shut out an acknowledgement.
const FREE_BYTES: usize = 4096;

/// The bytes that such replies may hold together.
pub(super) struct ReplyRoom(Arc<Semaphore>);

/// One copy, however many wait for it.
#[derive(Clone)]
pub(super) struct Reply(Arc<(Vec<u8>, OwnedSemaphorePermit)>);

impl ReplyRoom {
    pub(super) fn new(bytes: usize) -> Self {
        Self(Semaphore::new(bytes.min(Semaphore::MAX_PERMITS)).into())
    }

    pub(super) fn hold(&self, bytes: Vec<u8>) -> Option<Reply> {
        let counted = bytes.len().saturating_sub(FREE_BYTES).try_into().ok()?;
        let room = Arc::clone(&self.0).try_acquire_many_owned(counted).ok()?;
        Some(Reply((bytes, room).into()))
    }
}

impl Reply {
    pub(super) fn into_bytes(self) -> Vec<u8> {
        Arc::try_unwrap(self.0).map_or_else(|shared| shared.0.clone(), |(bytes, _)| bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_holds_its_room_once_and_until_its_last_waiter_has_it() {
        let (room, large) = (ReplyRoom::new(1000), vec![7; FREE_BYTES + 1000]);
        let first = room.hold(large.clone()).unwrap();
        let second = first.clone();
        assert_eq!(first.into_bytes(), large);
        assert!(room.hold(vec![0; FREE_BYTES + 1]).is_none());
        assert!(room.hold(vec![0; FREE_BYTES]).is_some());
        assert_eq!(second.into_bytes(), large);
        assert!(room.hold(large).is_some());
    }
}
