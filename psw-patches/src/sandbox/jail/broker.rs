//! The broker's side: it waits for requests, and hides the jail from the program.

use super::usage::CpuClock;
use crate::enclave::threads::HostThread;
use crate::os::jail_queue::{InterruptRequests, JailQueue, Message, Turn};
use crate::os::{
    buffer_pool::BufferPool, death_watch, errno, lock, ocall_buffer::OcallBuffer, relay,
};
use crate::os::{descriptors::HiddenFds, queue::Queue};
use crate::services::Host;
use ratel_abi::ocall::{Op, area};
use ratel_syscalls::Call;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::process::{Pid, Resource, getrlimit};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub struct Broker {
    pool: &'static BufferPool,
    jail: Pid,
    /// The socket that tells of the jail's end, and the one that passes descriptors, until they are
    /// watched.
    sockets: Mutex<Option<[OwnedFd; 2]>>,
    has_left_ipc_namespace: AtomicBool,
}

impl Broker {
    pub fn new(pool: &'static BufferPool, jail: Pid, sockets: [OwnedFd; 2]) -> Self {
        let sockets = Mutex::new(Some(sockets));
        Self { pool, jail, sockets, has_left_ipc_namespace: false.into() }
    }

    /// Once the signal handlers are there.
    pub fn watch_jail(&self, hidden: &'static HiddenFds) -> io::Result<()> {
        InterruptRequests::connect(Some(InterruptRequests::of(self.pool)));
        let [watch_socket, fd_socket] = lock(&self.sockets).take().expect("this is called once");
        death_watch::watch(
            self.jail,
            watch_socket,
            fd_socket,
            Box::new(|bytes| hidden.write_from_handler(bytes)),
        )
    }

    pub fn queue(&self) -> Queue {
        Queue::in_pool(self.pool)
    }

    pub fn jail(&self) -> i32 {
        self.jail.as_raw_pid()
    }

    pub fn new_buffer(&self, index: u64) -> io::Result<OcallBuffer> {
        OcallBuffer::from_pool(self.pool)
            .inspect(|buffer| JailQueue::of(buffer).set_thread_index(index))
    }

    /// Lets the jail's thread go on, and waits for its next OCALL. False if there is no such thread.
    pub fn wait_for_ocall(
        &self,
        host: &Host,
        thread: &HostThread,
        buffer: &OcallBuffer,
        is_in_vfork: bool,
        on_report: &dyn Fn(&OcallBuffer),
    ) -> bool {
        let queue = JailQueue::of(buffer);
        loop {
            if thread.owes_answer.swap(true, SeqCst) {
                queue.pass_to(Turn::Jail);
            }
            queue.wait_for(Turn::Broker);
            relay::raise_for_jail(buffer, queue.signals.swap(0, SeqCst));
            match queue.message() {
                Message::Ocall => break,
                Message::Leave => return false,
                // Until the `vfork` ends, the parent's signals stay with the kernel.
                Message::Report if is_in_vfork => {}
                Message::Report => relay::apply_mask(buffer),
            }
            on_report(buffer);
        }
        if buffer.get(area::OP) == Op::Exit as u64 {
            for (ours, jails) in host.counters.each().into_iter().zip(&queue.counters) {
                ours.store(jails.load(SeqCst), SeqCst);
            }
        }
        true
    }

    /// Makes a call mean what it would if the program ran in this process.
    pub fn adjust(&self, call: &mut Call) -> io::Result<()> {
        if !matches!(call.number as i64, libc::SYS_timer_create | libc::SYS_clock_nanosleep) {
            return Ok(());
        }
        match CpuClock::named(call.args[0] as i32) {
            // Linux lets no process time another's thread.
            Some(clock) if clock.is_threads && call.number as i64 == libc::SYS_timer_create => {
                return errno(libc::EOPNOTSUPP);
            }
            Some(clock) if clock.is_of_process(std::process::id() as i32) => {
                call.args[0] = clock.of(self.jail.as_raw_pid()) as u64;
            }
            _ => {}
        }
        Ok(())
    }

    /// For a call that has succeeded.
    pub fn note(&self, call: &Call) {
        let is_for_ipc = |flags: u64| flags as i32 & libc::CLONE_NEWIPC != 0;
        let has_left = match call.number as i64 {
            libc::SYS_unshare => is_for_ipc(call.args[0]),
            libc::SYS_setns => is_for_ipc(call.args[1]) || call.args[1] as i32 == 0,
            _ => return,
        };
        self.has_left_ipc_namespace.fetch_or(has_left, SeqCst);
    }

    /// Whether the id of a System V segment may mean another one in the jail.
    pub fn has_other_segments(&self) -> bool {
        self.has_left_ipc_namespace.load(SeqCst)
    }
}

/// Maps a file, or new memory if `file` is negative, and sends it to the jail. The broker needs
/// public memory too, for its futexes and its children.
pub fn map_for_both(
    hidden: &HiddenFds,
    file: RawFd,
    size: u64,
    map: impl FnOnce(RawFd) -> io::Result<()>,
) -> io::Result<()> {
    let share = |fd| map(fd).and_then(|()| death_watch::send_to_jail(fd));
    if file >= 0 {
        return share(file);
    }
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| size > limit) {
        return errno(libc::ENOMEM);
    }
    hidden.with_limit_raised(|| {
        let memory = memfd_create("ratel-public", MemfdFlags::CLOEXEC)?;
        ftruncate(&memory, size).or_else(|_| errno(libc::ENOMEM))?;
        share(memory.as_raw_fd())
    })
}
