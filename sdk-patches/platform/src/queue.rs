//! The enclave's end of the queue, in which calls wait for the next exit.

use crate::{Host, OcallArea};
use alloc::{vec, vec::Vec};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::fence;
use ratel_abi::ocall::batch::{self, Entry, queue};
use ratel_abi::ocall::{SyncSignals, area};
use zerocopy::IntoBytes;

pub struct Queue {
    memory: OcallArea,
    added: u64,
}

impl Queue {
    /// `address` is the host's word.
    pub fn at(host: &Host, address: u64) -> Self {
        let memory = host.checked_range(address, queue::SIZE);
        Self { memory: memory.unwrap_or_else(|| host.lied("a queue in the enclave")), added: 0 }
    }

    /// Whether any entry would fit. A host that lies here only garbles its own copy.
    pub fn has_room(&self) -> bool {
        let waiting = self.added.wrapping_sub(self.memory.word(queue::DONE));
        waiting <= queue::RING_SIZE - u64::from(batch::LARGEST_SEND) - size_of::<Entry>() as u64
    }

    /// `bytes` are those of a send.
    pub fn add(&mut self, host: &Host, entry: Entry, bytes: &[u8]) {
        let entry = Entry { cause: host.thread().cause.load(Relaxed), ..entry };
        let start = queue::RING + self.added % queue::RING_SIZE;
        self.memory.put(start, entry.as_bytes());
        if !bytes.is_empty() {
            self.memory.put(start + size_of::<Entry>() as u64, bytes);
        }
        self.added += entry.size();
        self.memory.set_word(queue::ADDED, self.added);
    }

    pub fn show_clock(&self, clock: u64) {
        self.memory.set_word(queue::CLOCK, clock);
    }
}

impl Host {
    /// Whether a send that this thread queued now would go out in time.
    pub fn may_queue(&self) -> bool {
        self.area().word(area::MAY_QUEUE) != 0
    }

    /// After a send has been queued. The timer may have run out meanwhile.
    pub fn ensure_delivery(&self) {
        fence(SeqCst);
        if !self.may_queue() {
            self.empty_queue();
        }
    }

    pub fn empty_queue(&self) {
        self.call_unchecked(SyncSignals {});
    }

    /// Asks for a read-ahead with the OCALL that `make` makes. It is empty if the host has left none.
    pub fn with_read_ahead<T>(&self, make: impl FnOnce() -> T) -> (T, Vec<u8>) {
        let area = self.area();
        area.set_word(area::READ_AHEAD, batch::WANTED);
        let outcome = make();
        let mut bytes = match area.word(area::READ_AHEAD) {
            batch::WANTED => Vec::new(),
            length @ ..=area::SERVICE_SIZE => vec![0; length as usize],
            _ => self.lied("a read-ahead longer than its buffer"),
        };
        area.set_word(area::READ_AHEAD, 0);
        self.get(&mut bytes);
        (outcome, bytes)
    }
}
