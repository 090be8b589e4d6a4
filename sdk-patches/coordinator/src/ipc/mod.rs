//! The run's own message queues and semaphores, which have Linux's default limits.

pub mod messages;
pub mod posix_queues;
pub mod semaphores;
pub mod system_v;

use crate::store::Blob;
use crate::{Bytes, Coordinator, Id, Message};
use alloc::{collections::BTreeMap, vec::Vec};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Ipc {
    objects: BTreeMap<i32, system_v::Object>,
    next_id: i32,
    /// By inode.
    queues: BTreeMap<Id, posix_queues::Queue>,
    cookies: Vec<(posix_queues::Socket, posix_queues::Cookie)>,
    /// How much of the heap all this takes, in units of what a page's entry does.
    units: usize,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Its type, or its priority.
    rank: i64,
    length: usize,
    text: Blob,
}

impl Coordinator {
    /// A process that is stopped must take and send nothing. Its calls start over when it continues.
    pub(crate) fn end_ipc_waits(&mut self, member: Id) {
        use Message::{Dequeue, Enqueue, Operate, ReceiveMessage, SendMessage};
        for (asker, message) in core::mem::take(&mut self.waiting) {
            match message {
                Dequeue(_) | Enqueue(_) | Operate(_) | ReceiveMessage(_) | SendMessage(_)
                    if asker.member == member =>
                {
                    self.reply(asker, Err::<(), _>(Errno::EINTR))
                }
                _ => self.waiting.push_back((asker, message)),
            }
        }
    }

    fn charge(&mut self, units: usize, refusal: Errno) -> Result<(), Errno> {
        let has_room = self.ipc.units + units <= self.limits.pages;
        has_room.then(|| self.ipc.units += units).ok_or(refusal)
    }

    fn store_message(&mut self, rank: i64, text: &[u8]) -> Result<Stored, Errno> {
        self.charge(1, Errno::ENOMEM)?;
        Ok(Stored { rank, length: text.len(), text: self.store.put(text.into()) })
    }

    /// Gives no more than `room` bytes of it.
    fn take_message(&mut self, Stored { length, text, .. }: Stored, room: usize) -> Bytes {
        let mut bytes = Vec::new();
        self.store.read(&text, 0, length.min(room), &mut bytes);
        self.store.free(Some(text));
        self.ipc.units -= 1;
        bytes.into()
    }
}
