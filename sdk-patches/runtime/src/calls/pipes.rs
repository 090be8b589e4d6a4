//! `vmsplice`, which reads or writes according to the end of the pipe that it is given.

use super::intent::{self, End};
use super::link::{Link, OWN, own_call};
use super::{call_of, dispatch};
use crate::policy::usage;
use crate::threads::Local;
use crate::{files, namespace};
use linux_raw_sys::general::*;
use ratel_syscalls::{Errno, Failure, forward};
use zerocopy::IntoBytes;

const KNOWN_FLAGS: u32 = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT;

pub fn vmsplice(local: &mut Local, args: [u64; 6]) -> Result<u64, Failure> {
    let [fd, pieces, count, flags, ..] = args;
    if flags as u32 & !KNOWN_FLAGS != 0 {
        return Err(Errno::EINVAL.into());
    }
    if !files::table().is_open(fd as i32) || namespace::is_protected(fd as i32) {
        return Err(Errno::EBADF.into());
    }
    let ask = |command: u32| own_call(__NR_fcntl, &[fd, command.into()], &mut []);
    // EBADF for anything but a pipe.
    ask(F_GETPIPE_SZ)?;
    let end =
        if ask(F_GETFL)? as u32 & O_ACCMODE == O_RDONLY { End::Reading } else { End::Writing };
    if intent::pipe_end(fd as i32) != Some(end) {
        let what = "vmsplice on a pipe whose direction only the host knows".into();
        return Err(Failure::Unsupported { errno: Errno::ENOSYS, what });
    }
    if end == End::Writing {
        let call = call_of(__NR_vmsplice, &args);
        return forward(&mut Link::for_program(local), &call).inspect(|it| usage::note(&call, *it));
    }
    let mut entry = [fd as u32, POLLIN];
    if flags as u32 & SPLICE_F_NONBLOCK != 0
        && count != 0
        && own_call(__NR_poll, &[OWN, 1, 0], entry.as_mut_bytes())? == 0
    {
        return Err(Errno::EAGAIN.into());
    }
    dispatch(local, &call_of(__NR_readv, &[fd, pieces, count]))
}
