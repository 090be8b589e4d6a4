//! TCP reports a reset once, to the next call. If that was a queued one, which the program has seen
//! succeed, the error is held here for the call after it.

use crate::os::call::{self, Outcome};
use crate::os::{errno, lock, ocall_buffer::OcallBuffer};
use libc::*;
use ratel_syscalls::Call;
use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// By the socket's device and inode, since the program may copy or replace a descriptor.
pub type Held = BTreeMap<(u64, u64), i32>;

#[derive(Default)]
pub struct Errors {
    held: Mutex<Held>,
    are_held: AtomicBool,
}

fn identity(fd: i32) -> Option<(u64, u64)> {
    call::identify(fd).ok().map(|(device, inode, _)| (device, inode))
}

impl Errors {
    pub fn are_held(&self) -> bool {
        self.are_held.load(SeqCst)
    }

    pub fn hold(&self, fd: i32, error: &io::Error) {
        // The kernel itself goes on giving EPIPE.
        let code = error.raw_os_error().filter(|code| ![EPIPE, EAGAIN].contains(code));
        if let Some((socket, code)) = identity(fd).zip(code) {
            lock(&self.held).entry(socket).or_insert(code);
            self.are_held.store(true, SeqCst);
        }
    }

    pub fn all(&self) -> Held {
        lock(&self.held).clone()
    }

    pub fn hold_all(&self, all: Held) {
        self.are_held.store(!all.is_empty(), SeqCst);
        *lock(&self.held) = all;
    }

    fn take(&self, call: &Call) -> Option<i32> {
        self.take_from(call.args[0] as i32)
    }

    fn take_from(&self, fd: i32) -> Option<i32> {
        let socket = identity(fd)?;
        let mut held = lock(&self.held);
        let code = held.remove(&socket);
        self.are_held.store(!held.is_empty(), SeqCst);
        code
    }

    /// Comes before a call. Says whether it has answered that.
    #[allow(non_upper_case_globals)]
    pub fn fail_at_once(&self, call: &Call, buffer: &OcallBuffer) -> bool {
        let code = match call.number as i64 {
            _ if !self.are_held() => None,
            SYS_write | SYS_writev | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile => {
                self.take(call)
            }
            SYS_splice => self.take_from(call.args[2] as i32),
            // Linux looks for an error before it looks for bytes.
            SYS_recvmmsg => self.take(call),
            SYS_close => self.take(call).and(None),
            _ => None,
        };
        code.map(|code| Outcome::of(errno(code)).leave_in(buffer)).is_some()
    }

    /// Comes after a call. Bytes that arrived before the reset are read first.
    #[allow(non_upper_case_globals)]
    pub fn add_to_result(&self, call: &Call, result: i64, buffer: &mut OcallBuffer) {
        let [_, level, option, value, ..] = call.args;
        match call.number as i64 {
            _ if result != 0 || !self.are_held() => {}
            SYS_read | SYS_readv if option == 0 => {}
            SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg | SYS_splice => {
                self.take(call).inspect(|code| Outcome::of(errno(*code)).leave_in(buffer));
            }
            SYS_getsockopt if [level as i32, option as i32] == [SOL_SOCKET, SO_ERROR] => {
                let place = buffer.call_buffer().get_mut(value as usize..);
                if let Some((place, code)) =
                    place.and_then(<[u8]>::first_chunk_mut).zip(self.take(call))
                {
                    *place = code.to_ne_bytes();
                }
            }
            _ => {}
        }
    }
}
