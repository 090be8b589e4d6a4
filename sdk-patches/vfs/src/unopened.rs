//! Descriptors that the host has not heard of yet.
//!
//! A file that is cached inside needs nothing of the host's but a number. So the runtime picks the
//! number that Linux would, and has the host open the file only if a later call needs that, or could
//! be given the same number. Most such files are closed first.

use crate::table::Slot;
use crate::{Caller, OpenFile};
use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_platform::{HostFd, syscall};
use ratel_syscalls::{Call, Errno};

#[derive(Default)]
pub(crate) struct Unopened {
    /// The host's path of each file, and O_CLOEXEC or 0.
    files: BTreeMap<i32, (Vec<u8>, u32)>,
    /// How many [`Numbering`]s there are.
    calls: u32,
}

/// While this lives the host has all descriptors, and may give out or free any number.
pub(crate) struct Numbering(Caller);

impl Drop for Numbering {
    fn drop(&mut self) {
        let mut unopened = self.0.files.unopened.lock(self.0.host);
        unopened.calls = unopened.calls.saturating_sub(1);
    }
}

/// Whether the call gives out no number, and shows the host no descriptor of a file that is inside.
#[inline]
fn ignores_numbers(call: &Call) -> bool {
    match call.number as u32 {
        __NR_mmap => call.args[3] as u32 & MAP_ANONYMOUS != 0,
        __NR_read | __NR_readv | __NR_pread64 | __NR_lseek | __NR_fstat | __NR_sendfile => true,
        __NR_write | __NR_writev | __NR_pwrite64 | __NR_recvfrom | __NR_sendto => true,
        __NR_epoll_wait | __NR_epoll_pwait | __NR_epoll_pwait2 | __NR_setsockopt => true,
        __NR_mprotect | __NR_munmap | __NR_mremap | __NR_brk | __NR_madvise | __NR_futex => true,
        __NR_rt_sigprocmask | __NR_rt_sigaction | __NR_rt_sigreturn | __NR_sigaltstack => true,
        __NR_getpid | __NR_gettid | __NR_getrandom | __NR_sched_yield | __NR_exit => true,
        __NR_clock_gettime | __NR_gettimeofday | __NR_nanosleep | __NR_clock_nanosleep => true,
        __NR_rt_sigtimedwait | __NR_rt_sigsuspend | __NR_pause | __NR_exit_group => true,
        _ => false,
    }
}

/// For a call as the program has made it.
#[inline]
pub(crate) fn before_call(cx: &Caller, call: &Call) -> Option<Numbering> {
    match call.number as u32 {
        // They may stay inside. If not, the resolver or [`before_forwarding`] sees to them.
        __NR_open | __NR_openat | __NR_close | __NR_access | __NR_faccessat => None,
        __NR_stat | __NR_lstat | __NR_newfstatat | __NR_statx => None,
        _ => before_forwarding(cx, call),
    }
}

#[inline]
pub(crate) fn before_forwarding(cx: &Caller, call: &Call) -> Option<Numbering> {
    (!cx.vfs.has_host_root() && !ignores_numbers(call)).then(|| {
        let mut unopened = cx.files.unopened.lock(cx.host);
        unopened.open_all(cx);
        unopened.calls += 1;
        Numbering(*cx)
    })
}

impl Unopened {
    fn open_all(&mut self, cx: &Caller) {
        while let Some((fd, (path, flags))) = self.files.pop_first() {
            // A FIFO in the file's place must not make this wait. If the file is gone, a read that
            // needs the host finds that out.
            let open = |path: &[u8]| HostFd::open(cx.host, path, O_RDONLY | O_NONBLOCK, 0);
            let opened = open(&path).or_else(|_| open(b"/dev/null"));
            let copied = opened.and_then(|it| syscall!(cx.host, __NR_dup3, it.number(), fd, flags));
            copied.unwrap_or_else(|errno| lacks_descriptor(cx, errno));
        }
    }
}

fn lacks_descriptor(cx: &Caller, errno: Errno) -> ! {
    cx.host.end_run(format_args!(
        "the host gives no descriptor for a trusted file: {errno}; it needs /dev/null, and room \
         under `ulimit -Hn`"
    ))
}

impl Caller {
    /// Gives the program a descriptor for a file that it only reads, unless the host must choose.
    pub fn open_later(&self, open: &Arc<OpenFile>, host_path: Vec<u8>, flags: u32) -> Option<u64> {
        let limit = self.task.soft_descriptor_limit().min(self.host.descriptor_limit() as u64);
        let mut unopened = self.files.unopened.lock(self.host);
        (unopened.calls == 0 && !self.host.is_vfork_child()).then_some(())?;
        let mut table = self.table();
        let fd = Some(table.lowest_free()).filter(|fd| (*fd as u64) < limit)?;
        table.insert(fd, Slot::new(open.clone(), None, Some(false)));
        self.note_holder(&mut table.sharers, fd);
        unopened.files.insert(fd, (host_path, flags & O_CLOEXEC));
        Some(fd as u64)
    }

    /// Before the host is shown a descriptor by other means than a forwarded call.
    pub fn open_all_on_host(&self) {
        self.files.unopened.lock(self.host).open_all(self);
    }

    /// Says whether the host never had it.
    pub(crate) fn close_unopened(&self, fd: i32) -> bool {
        let mut unopened = self.files.unopened.lock(self.host);
        let closed = unopened.files.remove(&fd).and_then(|_| self.table().remove(fd..=fd).next());
        drop(unopened);
        closed.is_some()
    }

    /// For `execve`, which may have ended threads in the middle of their calls.
    pub(crate) fn forget_numberings(&self) {
        self.files.unopened.lock(self.host).calls = 0;
    }
}
