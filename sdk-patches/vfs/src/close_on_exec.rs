//! Closes the descriptors that `execve` does. Only the host knows which are marked.

use crate::{Caller, descriptor_calls};
use alloc::vec::Vec;
use ratel_abi::ocall::{CloseOnExec, area};
use ratel_platform::Host;
use zerocopy::IntoBytes;

/// Puts a list of descriptors in the call buffer, and gives its length.
pub fn list_for_host(host: &Host, descriptors: &[i32]) -> usize {
    if size_of_val(descriptors) as u64 > host.area().call_buffer_size() {
        host.lied("a parameter buffer too small for the descriptors that it gave");
    }
    host.area().put(area::CALL, descriptors.as_bytes());
    descriptors.len()
}

impl Caller {
    pub fn close_on_exec(&self) {
        self.table().forget_users();
        self.files.batches.reset(self.host);
        self.forget_numberings();
        let inside = self.table().all_inside(0..=i32::MAX);
        for fd in &inside {
            if let Some(closed) = descriptor_calls::prepare_close(self, fd, true)
                && self.close_marked(&[fd.number])
            {
                closed();
            }
        }
        let open = Vec::from_iter(self.table().numbers());
        self.close_marked(&open);
    }

    /// Says whether any was.
    fn close_marked(&self, open: &[i32]) -> bool {
        self.host.call_unchecked(CloseOnExec { count: list_for_host(self.host, open) });
        let mut reply = Vec::from(open);
        self.host.area().get(area::CALL, reply.as_mut_bytes());
        let mut closed = Vec::new();
        for (fd, _) in open.iter().zip(reply).filter(|(fd, reply)| *fd == reply) {
            closed.extend(self.table().remove(*fd..=*fd));
        }
        !closed.is_empty()
    }
}
