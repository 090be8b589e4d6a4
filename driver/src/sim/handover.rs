//! Moves a simulated enclave to another process.
//!
//! A real one lives in its device's file. This one is in the process's own memory, so it is written
//! to a file in memory, which then stands for the device. Later processes map the pages from there,
//! so they have to write only those that they have added.
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use super::encls::State;
use super::epc::Page;
use super::guards::OpenKey;
use super::keys::Identity;
use super::tcs::Tcs;
use crate::device::{check, errno};

/// The file starts with the length of the head, and the head. Each page follows at its offset.
const HEAD_ROOM: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Head {
    identity: Identity,
    threads: Vec<(u64, Tcs)>,
    pages: Vec<(Range<u64>, Page)>,
}

fn punch(file: &File, range: Range<u64>) -> io::Result<()> {
    let (mode, size) =
        (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE, range.end - range.start);
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::fallocate(file.as_raw_fd(), mode, range.start as i64, size as i64) })
}

fn new_file() -> io::Result<File> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the calls take a C string and a local, and nothing else owns the new descriptor.
    unsafe {
        // Writing past the limit would raise SIGXFSZ.
        check(libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit))?;
        if limit.rlim_cur != libc::RLIM_INFINITY {
            return errno(libc::EFBIG);
        }
        let fd = libc::memfd_create(c"simulated enclave".as_ptr(), libc::MFD_CLOEXEC);
        check(fd).map(|()| File::from_raw_fd(fd))
    }
}

/// `device` is the file that the enclave came in, if it did.
pub fn store(state: &State, device: Option<&OwnedFd>) -> io::Result<OwnedFd> {
    if !state.is_initialised() || state.threads_inside != 0 {
        return errno(libc::EBUSY);
    }
    let (epc, key, new) = (&state.epc, OpenKey::new(), new_file()?);
    let file = match device.filter(|_| !epc.in_file.is_empty()) {
        Some(device) => device.try_clone()?.into(),
        None => new,
    };
    let place = |address| HEAD_ROOM + (address - state.base());
    let pages = Vec::from_iter(epc.runs(&epc.elrange.mappable()).filter(|it| it.1.is_present()));
    for gap in epc.in_file.gaps(&epc.elrange.mappable()) {
        punch(&file, place(gap.start)..place(gap.end))?;
        for (run, _) in epc.runs(&gap).filter(|it| it.1.is_present()) {
            epc.view(&key, &run, |bytes| file.write_all_at(bytes, place(run.start)))?;
        }
    }
    let threads = state.threads.iter().map(|(address, tcs)| (*address, *tcs)).collect();
    let head = Head { identity: state.identity, threads, pages };
    let head = postcard::to_allocvec(&head).map_err(io::Error::other)?;
    let head = [&(head.len() as u64).to_le_bytes(), &head[..]].concat();
    if head.len() as u64 > HEAD_ROOM {
        return errno(libc::E2BIG);
    }
    file.write_all_at(&head, 0).map(|()| file.into())
}

/// Into an enclave that has only just been created.
pub fn load(state: &mut State, file: &File) -> io::Result<()> {
    let base = state.base();
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0)?;
    let mut head = vec![0; u64::from_le_bytes(length).min(HEAD_ROOM) as usize];
    file.read_exact_at(&mut head, 8)?;
    let head: Head = postcard::from_bytes(&head).map_err(io::Error::other)?;

    (state.identity, state.threads) = (head.identity, head.threads.into_iter().collect());
    let present = RangeSet::from_iter(head.pages.iter().map(|(run, _)| run.clone()));
    for (run, page) in head.pages {
        state.epc.update(&run, |_| Page { mapped: None, is_stale: false, ..page });
    }
    for run in present {
        state.epc.map_file(run.clone(), file.as_raw_fd(), HEAD_ROOM + (run.start - base))?;
    }
    Ok(())
}
