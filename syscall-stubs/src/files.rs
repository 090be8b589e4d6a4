//! What a call does to the files that it names, whichever of Linux's spellings it has.
#![allow(non_upper_case_globals)]

use crate::{Call, Errno};
use linux_raw_sys::general::*;

/// A `u64` is an address, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileOp {
    Open {
        flags: u32,
        mode: u32,
    },
    /// `openat2`, whose flags lie in a structure.
    OpenHow(u64),
    Stat(u64),
    Statx(u64),
    StatFs(u64),
    Access(u32),
    ReadLink {
        buffer: u64,
        size: i32,
    },
    GetAttribute,
    ListAttributes,
    GetHandle,
    Watch,
    Enter,
    Execute,

    Truncate {
        length: u64,
    },
    SetMode(u32),
    SetOwnerOrTimes,
    SetAttribute,

    MakeDirectory,
    MakeNode(u32),
    MakeSymlink(u64),
    Link,
    Rename(u32),
    Unlink,
    RemoveDirectory,

    /// Mounts, roots, swap files and accounting.
    Administer,
}

impl FileOp {
    /// Whether it makes or removes a name, other than by opening a file.
    pub fn changes_names(self) -> bool {
        use FileOp::*;
        matches!(self, MakeDirectory | MakeNode(_) | MakeSymlink(_) | Link | Rename(_))
            || matches!(self, Unlink | RemoveDirectory)
    }

    pub fn writes(self) -> bool {
        use FileOp::*;
        match self {
            Open { flags, .. } => flags & O_PATH == 0 && flags & (O_ACCMODE | O_TRUNC) != O_RDONLY,
            Truncate { .. } | SetMode(_) | SetOwnerOrTimes | SetAttribute => true,
            _ => self.changes_names(),
        }
    }

    /// Whether it changes a file through a descriptor that need not be open for writing.
    pub fn alters_open_file(self) -> bool {
        matches!(
            self,
            FileOp::SetMode(_) | FileOp::SetOwnerOrTimes | FileOp::SetAttribute | FileOp::Link
        )
    }

    /// Whether it may succeed where there is no file.
    pub fn creates(self) -> bool {
        use FileOp::*;
        match self {
            Open { flags, .. } => flags & (O_CREAT | O_PATH) == O_CREAT,
            _ => matches!(self, MakeDirectory | MakeNode(_) | MakeSymlink(_)),
        }
    }
}

/// How a call names a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathArg {
    /// Where a relative path starts, or the file itself.
    pub descriptor: i32,
    /// The position of the path among the arguments.
    pub path: Option<usize>,
    /// Whether a link at its end is followed.
    pub follows: bool,
    /// Whether a path that is empty or null means the descriptor.
    pub may_be_empty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileCall {
    pub op: FileOp,
    pub subject: PathArg,
    /// The new name, for [`FileOp::Link`] and [`FileOp::Rename`].
    pub destination: Option<PathArg>,
}

impl FileCall {
    pub fn of(call: &Call) -> Option<Self> {
        use FileOp::*;
        let [a, b, c, d, e, _] = call.args;
        let subject =
            |descriptor, path| PathArg { descriptor, path, follows: true, may_be_empty: false };
        let path = |index| subject(AT_FDCWD, Some(index));
        let at = |index: usize| subject(call.args[index - 1] as i32, Some(index));
        let itself = subject(a as i32, None);
        let link = |subject| PathArg { follows: false, ..subject };
        let by = |flags: u64| PathArg {
            follows: flags as u32 & AT_SYMLINK_NOFOLLOW == 0,
            may_be_empty: flags as u32 & AT_EMPTY_PATH != 0,
            ..at(1)
        };
        let open = |flags: u64, mode: u64, subject: PathArg| {
            let (flags, is_new) = (flags as u32, O_CREAT | O_EXCL);
            let follows = flags & O_NOFOLLOW == 0 && flags & is_new != is_new;
            (Open { flags, mode: mode as u32 & 0o7777 }, PathArg { follows, ..subject })
        };
        let pair = |op, subject, new| Some(Self { op, subject, destination: Some(link(new)) });
        let (op, subject) = match call.number as u32 {
            __NR_open => open(b, c, path(0)),
            __NR_openat => open(c, d, at(1)),
            __NR_creat => open((O_CREAT | O_WRONLY | O_TRUNC).into(), b, path(0)),
            __NR_openat2 => (OpenHow(c), at(1)),
            __NR_stat => (Stat(b), path(0)),
            __NR_lstat => (Stat(b), link(path(0))),
            __NR_fstat => (Stat(b), itself),
            __NR_newfstatat => (Stat(c), by(d)),
            __NR_statx => (Statx(e), by(c)),
            __NR_statfs => (StatFs(b), path(0)),
            __NR_fstatfs => (StatFs(b), itself),
            __NR_access => (Access(b as u32), path(0)),
            __NR_faccessat => (Access(c as u32), at(1)),
            __NR_faccessat2 => (Access(c as u32), by(d)),
            __NR_readlink => (ReadLink { buffer: b, size: c as i32 }, link(path(0))),
            __NR_readlinkat => {
                let subject = PathArg { may_be_empty: a as i32 != AT_FDCWD, ..link(at(1)) };
                (ReadLink { buffer: c, size: d as i32 }, subject)
            }
            __NR_getxattr => (GetAttribute, path(0)),
            __NR_lgetxattr => (GetAttribute, link(path(0))),
            __NR_fgetxattr => (GetAttribute, itself),
            __NR_getxattrat => (GetAttribute, by(c)),
            __NR_file_getattr => (GetAttribute, by(e)),
            __NR_listxattr => (ListAttributes, path(0)),
            __NR_llistxattr => (ListAttributes, link(path(0))),
            __NR_flistxattr => (ListAttributes, itself),
            __NR_listxattrat => (ListAttributes, by(c)),
            __NR_inotify_add_watch if c as u32 & IN_DONT_FOLLOW != 0 => (Watch, link(path(1))),
            __NR_inotify_add_watch => (Watch, path(1)),
            __NR_chdir => (Enter, path(0)),
            __NR_fchdir => (Enter, itself),
            __NR_execve => (Execute, path(0)),
            __NR_execveat => (Execute, by(e)),

            __NR_truncate => (Truncate { length: b }, path(0)),
            __NR_ftruncate => (Truncate { length: b }, itself),
            __NR_chmod => (SetMode(b as u32), path(0)),
            __NR_fchmod => (SetMode(b as u32), itself),
            __NR_fchmodat => (SetMode(c as u32), at(1)),
            __NR_fchmodat2 => (SetMode(c as u32), by(d)),
            __NR_chown | __NR_utime | __NR_utimes => (SetOwnerOrTimes, path(0)),
            __NR_lchown => (SetOwnerOrTimes, link(path(0))),
            __NR_fchown => (SetOwnerOrTimes, itself),
            __NR_fchownat => (SetOwnerOrTimes, by(e)),
            __NR_futimesat | __NR_utimensat if b == 0 => (SetOwnerOrTimes, itself),
            __NR_futimesat => (SetOwnerOrTimes, at(1)),
            __NR_utimensat => (SetOwnerOrTimes, by(d)),
            __NR_setxattr | __NR_removexattr => (SetAttribute, path(0)),
            __NR_lsetxattr | __NR_lremovexattr => (SetAttribute, link(path(0))),
            __NR_fsetxattr | __NR_fremovexattr => (SetAttribute, itself),
            __NR_setxattrat | __NR_removexattrat => (SetAttribute, by(c)),
            __NR_file_setattr => (SetAttribute, by(e)),

            __NR_mkdir => (MakeDirectory, link(path(0))),
            __NR_mkdirat => (MakeDirectory, link(at(1))),
            __NR_mknod => (MakeNode(b as u32), link(path(0))),
            __NR_mknodat => (MakeNode(c as u32), link(at(1))),
            __NR_symlink => (MakeSymlink(a), link(path(1))),
            __NR_symlinkat => (MakeSymlink(a), link(at(2))),
            __NR_link => return pair(Link, link(path(0)), path(1)),
            __NR_linkat => {
                let follows = e as u32 & AT_SYMLINK_FOLLOW != 0;
                return pair(Link, PathArg { follows, ..by(e) }, at(3));
            }
            __NR_rename => return pair(Rename(0), link(path(0)), path(1)),
            __NR_renameat => return pair(Rename(0), link(at(1)), at(3)),
            __NR_renameat2 => return pair(Rename(e as u32), link(at(1)), at(3)),
            __NR_unlink => (Unlink, link(path(0))),
            __NR_rmdir => (RemoveDirectory, link(path(0))),
            __NR_unlinkat if c as u32 & AT_REMOVEDIR != 0 => (RemoveDirectory, link(at(1))),
            __NR_unlinkat => (Unlink, link(at(1))),

            __NR_chroot | __NR_pivot_root | __NR_umount2 | __NR_acct => (Administer, path(0)),
            __NR_swapon | __NR_swapoff => (Administer, path(0)),
            __NR_mount => (Administer, path(1)),
            __NR_name_to_handle_at => {
                (GetHandle, PathArg { follows: e as u32 & AT_SYMLINK_FOLLOW != 0, ..by(e) })
            }
            _ => return None,
        };
        Some(Self { op, subject, destination: None })
    }
}

/// Linux's checks on the flags of a call that names a file. It makes them before it looks at a path.
pub fn check_flags(call: &Call) -> Result<(), Errno> {
    const AT_PATH: u32 = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;
    const AT_STAT: u32 = AT_PATH | AT_NO_AUTOMOUNT | AT_STATX_SYNC_TYPE;
    let [_, b, c, d, e, _] = call.args.map(|argument| argument as u32);
    let only = |flags: u32, known: u32| flags & !known == 0;
    let is_valid = match call.number as u32 {
        __NR_open => are_open_flags(b),
        __NR_openat => are_open_flags(c),
        __NR_newfstatat => only(d, AT_STAT),
        __NR_statx => only(c, AT_STAT) && !only(AT_STATX_SYNC_TYPE, c) && d & STATX__RESERVED == 0,
        __NR_access => only(b, S_IRWXO),
        __NR_faccessat => only(c, S_IRWXO),
        __NR_faccessat2 => only(c, S_IRWXO) && only(d, AT_PATH | AT_EACCESS),
        __NR_readlink => c as i32 > 0,
        __NR_readlinkat => d as i32 > 0,
        __NR_truncate | __NR_ftruncate => call.args[1] as i64 >= 0,
        __NR_fchmodat2 => only(d, AT_PATH),
        __NR_fchownat => only(e, AT_PATH),
        __NR_linkat => only(e, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH),
        __NR_unlinkat => only(c, AT_REMOVEDIR),
        __NR_renameat2 => e == RENAME_EXCHANGE || only(e, RENAME_NOREPLACE | RENAME_WHITEOUT),
        _ => true,
    };
    if is_valid { Ok(()) } else { Err(Errno::EINVAL) }
}

/// Linux's refusals to open an existing file of this kind (`S_IFREG` or the like), in its order.
pub fn check_open(kind: u32, flags: u32) -> Result<(), Errno> {
    let op = FileOp::Open { flags, mode: 0 };
    match kind {
        _ if op.creates() && flags & O_EXCL != 0 => Err(Errno::EEXIST),
        _ if flags & O_DIRECTORY != 0 && kind != S_IFDIR => Err(Errno::ENOTDIR),
        _ if flags & O_PATH != 0 => Ok(()),
        S_IFLNK => Err(Errno::ELOOP),
        S_IFSOCK => Err(Errno::ENXIO),
        S_IFDIR if flags & __O_TMPFILE != 0 => Err(Errno::EOPNOTSUPP),
        S_IFDIR if op.writes() || op.creates() => Err(Errno::EISDIR),
        _ => Ok(()),
    }
}

/// Whether Linux accepts this combination.
pub fn are_open_flags(flags: u32) -> bool {
    let has = |wanted| flags & wanted == wanted;
    let is_bad_temporary = has(__O_TMPFILE) && (!has(O_DIRECTORY) || flags & O_ACCMODE == O_RDONLY);
    has(O_PATH) || !has(O_CREAT | O_DIRECTORY) && !is_bad_temporary
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape::Arg;

    #[test]
    fn every_path_of_the_table_is_described() {
        for row in crate::rows() {
            let described = FileCall::of(&Call { number: row.number, args: [1; 6] });
            let subjects = described.iter().flat_map(|it| [Some(it.subject), it.destination]);
            let paths = (0..6).filter(|at| matches!(row.base.args[*at], Arg::Path));
            let is_refused_whole = described.is_some_and(|it| it.op == FileOp::Administer);
            assert!(
                is_refused_whole || subjects.flatten().filter_map(|it| it.path).eq(paths),
                "{}",
                row.name
            );
        }
    }
}
