//! The calls that name a file by its path.

use super::own_text::OwnText;
use super::paths::{self, AtLink};
use super::{InnerFile, Opened, attestation, coherence, table};
use crate::calls::link::Link;
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_core::attestation_tree::{self, Located};
use ratel_core::proc_path::{self, OwnFile};
use ratel_syscalls::{Call, Errno, Failure, Guest, ProgramMemory, Row};

/// Where a call has its path. One that is not the first argument follows a directory's descriptor.
#[derive(Clone, Copy)]
pub struct PathArgument {
    index: usize,
    at_link: AtLink,
}

impl PathArgument {
    /// `None` also for the calls that make or remove a name, which fail anywhere in `/proc`.
    pub fn of(call: &Call) -> Option<Self> {
        let has = |index: usize, flag: u32| call.args[index] as u32 & flag != 0;
        let follow_if = |follows| if follows { AtLink::Follow } else { AtLink::Stop };
        let by_flags = |index| follow_if(!has(index, AT_SYMLINK_NOFOLLOW));
        let (index, at_link) = match call.number as u32 {
            __NR_open | __NR_creat | __NR_stat | __NR_statfs | __NR_access | __NR_chdir
            | __NR_truncate | __NR_chmod | __NR_chown | __NR_utime | __NR_utimes
            | __NR_getxattr | __NR_setxattr | __NR_listxattr | __NR_removexattr => {
                (0, AtLink::Follow)
            }
            __NR_lstat | __NR_lchown | __NR_lgetxattr | __NR_llistxattr => (0, AtLink::Stop),
            __NR_openat | __NR_openat2 | __NR_faccessat | __NR_fchmodat | __NR_futimesat => {
                (1, AtLink::Follow)
            }
            __NR_statx | __NR_getxattrat | __NR_setxattrat | __NR_listxattrat
            | __NR_removexattrat => (1, by_flags(2)),
            __NR_newfstatat | __NR_faccessat2 | __NR_fchmodat2 | __NR_utimensat => (1, by_flags(3)),
            __NR_fchownat => (1, by_flags(4)),
            __NR_linkat | __NR_name_to_handle_at => (1, follow_if(has(4, AT_SYMLINK_FOLLOW))),
            __NR_readlink => (0, AtLink::Read),
            __NR_readlinkat => (1, AtLink::Read),
            _ => return None,
        };
        (call.args[index] != 0).then_some(Self { index, at_link })
    }
}

/// A call, and its path as it was read once.
struct Named<'a> {
    row: &'a Row,
    call: Call,
    index: usize,
    directory: i32,
    path: Vec<u8>,
}

pub fn forward(
    link: &mut Link,
    row: &Row,
    call: &Call,
    PathArgument { index, at_link }: PathArgument,
) -> Result<u64, Failure> {
    let directory = if index == 0 { AT_FDCWD } else { call.args[0] as i32 };
    let mut named =
        Named { row, call: *call, index, directory, path: link.path(call.args[index])? };
    let (number, after) = (call.number as u32, &call.args[index + 1..]);
    let [next, after_next] = [after[0], after[1]];
    let open_flags = match number {
        __NR_open | __NR_openat => Some(next as u32),
        __NR_creat => Some(O_CREAT | O_WRONLY | O_TRUNC),
        __NR_openat2 => Some(link.read_value(next).unwrap_or(0)),
        _ => None,
    };
    let (start, size) = attestation::opened_as(directory).unzip();
    match (attestation_tree::locate(start, &named.path)?, open_flags) {
        (Located::Inside(_), Some(_)) if named.path.is_empty() => return Err(Errno::ENOENT.into()),
        (Located::Inside(node), Some(flags)) => return Ok(attestation::open(node, flags)?),
        (Located::Inside(node), None) => {
            let size = size.filter(|_| named.path.is_empty()).unwrap_or(0);
            return attestation::by_name(number, node, size, after);
        }
        (Located::Beyond(path), _) => named.path = path,
        (Located::Unrelated, _) => {}
    }
    if let Some(flags) = open_flags {
        return named.open(link, flags, matches!(number, __NR_open | __NR_openat));
    }
    if at_link == AtLink::Read
        && after_next as i32 > 0
        && let Some(target) = paths::mapped_file_at(directory, &named.path)
    {
        let mut target = target?;
        target.truncate(after_next as u32 as usize);
        link.write(next, &target)?;
        return Ok(target.len() as u64);
    }
    named.forward(link, paths::redirect(directory, &named.path, at_link)?, 0)
}

impl Named<'_> {
    fn forward(
        &self,
        link: &mut Link,
        other_path: Option<Vec<u8>>,
        more_flags: u32,
    ) -> Result<u64, Failure> {
        let mut call = self.call;
        call.args[self.index + 1] |= u64::from(more_flags);
        link.pin(call.args[self.index], other_path.unwrap_or_else(|| self.path.clone()));
        coherence::forward(link, self.row, &call)
    }

    /// `has_flags_argument` if the flags come straight after the path.
    fn open(&self, link: &mut Link, flags: u32, has_flags_argument: bool) -> Result<u64, Failure> {
        let refuses_links = flags & O_NOFOLLOW != 0;
        let may_follow = !refuses_links && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
        let at_link = if may_follow { AtLink::Follow } else { AtLink::Read };
        let (fd, may_be_elsewhere) = match paths::redirect(self.directory, &self.path, at_link)? {
            None if may_follow && flags & (O_DIRECTORY | O_PATH) == 0 => {
                self.open_noticing_links(link, flags, has_flags_argument)?
            }
            other_path => (self.forward(link, other_path, 0)?, false),
        };
        let inner = match flags & (O_DIRECTORY | O_PATH) {
            0 => self.inner_file(fd as i32, may_be_elsewhere).inspect_err(|_| close(link, fd))?,
            _ => None,
        };
        let inner = inner.filter(|_| flags & O_ACCMODE != O_WRONLY);
        if inner.is_some() || refuses_links {
            table()
                .set(fd as i32, Some(Arc::new(Opened { inner, refuses_links, description: None })));
        }
        Ok(fd)
    }

    /// Also says whether the file's real name may be another. With O_NOFOLLOW, a path that does not
    /// end in a link still costs just one call.
    fn open_noticing_links(
        &self,
        link: &mut Link,
        flags: u32,
        can_add_flags: bool,
    ) -> Result<(u64, bool), Failure> {
        if can_add_flags {
            match self.forward(link, None, O_NOFOLLOW) {
                Err(Failure::Errno(Errno::ELOOP)) => {}
                // Another user's link in a sticky directory.
                Err(Failure::Errno(Errno::EACCES)) if flags & O_CREAT != 0 => {}
                outcome => return outcome.map(|fd| (fd, false)),
            }
        }
        let other_path = paths::redirect_through_links(self.directory, &self.path)?;
        Ok((self.forward(link, other_path, 0)?, true))
    }

    /// The host's file holds the descriptor's place, and answers what is not about the contents.
    fn inner_file(&self, fd: i32, may_be_elsewhere: bool) -> Result<Option<InnerFile>, Failure> {
        let name = proc_path::split(&self.path).1;
        let may_matter = may_be_elsewhere
            || InnerFile::is_device_name(name)
            || proc_path::by_name(name).is_some()
            || proc_path::number(name).is_some_and(|number| table().is_open(number));
        if !may_matter {
            return Ok(None);
        }
        // The host has no say about a path that is plain.
        let is_plain = InnerFile::device(&self.path).is_some()
            || paths::parse(&self.path).is_some_and(|entry| !entry.file.is_link());
        let path = if is_plain { Some(self.path.clone()) } else { paths::of_descriptor(fd) };
        let Some(path) = path else { return Ok(None) };
        match paths::parse(&path) {
            None => Ok(InnerFile::device(&path)),
            Some(entry) if entry.file == OwnFile::Memory && paths::is_ratels(&entry) => {
                let what = "/proc/PID/mem and pagemap".into();
                Err(Failure::Unsupported { errno: Errno::EACCES, what })
            }
            Some(entry) if paths::is_own(&entry) => {
                Ok(OwnText::open(entry, fd).map(InnerFile::Own))
            }
            Some(_) => Ok(None),
        }
    }
}

pub fn close(link: &mut Link, fd: u64) {
    let close = Call { number: __NR_close.into(), args: [fd, 0, 0, 0, 0, 0] };
    let _ = ratel_syscalls::forward(link, &close);
}
