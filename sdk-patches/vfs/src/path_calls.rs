//! The calls that name a file by a path or a descriptor: their arguments are checked, their paths
//! are followed, and then the file or its file system is asked.

use crate::{Caller, Descriptor, HostCall, Path, Request, Target, path};
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::walk::{Node, Rules};
use ratel_platform::SysResult;
use ratel_syscalls::files::{FileCall, FileOp, PathArg, are_open_flags, check_flags};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory, row};

/// With O_PATH, `open` ignores all other flags.
const PATH_FLAGS: u32 = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
/// From O_CREAT to __O_TMPFILE, every bit is a flag.
const OPEN_FLAGS: u32 = O_ACCMODE | (2 * __O_TMPFILE - O_CREAT);
const READING_FLAGS: u32 = O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | O_LARGEFILE;
const RESOLVE_FLAGS: u32 = 2 * RESOLVE_CACHED - 1;

/// A call whose files have been found.
pub struct Resolved {
    file: FileCall,
    pub subject: Target,
    /// The new name, for `link` and `rename`.
    pub destination: Option<Path>,
}

impl Resolved {
    /// With `may_assume`, see [`Self::is_unchecked`].
    pub fn new(
        host_call: &HostCall,
        call: &Call,
        mut file: FileCall,
        may_assume: bool,
    ) -> Result<Self, Failure> {
        let (cx, mut rules) = (&host_call.cx, 0);
        let is_optimistic = may_assume
            && match file.op {
                FileOp::Open { flags, .. } => flags & !READING_FLAGS == 0,
                op => matches!(op, FileOp::Stat(_)),
            };
        check_flags(call)?;
        if let FileOp::OpenHow(address) = file.op {
            let (flags, mode);
            [flags, mode, rules] = read_open_how(host_call, address, call.args[3])?;
            file.op = FileOp::Open { flags, mode };
            file.subject.follows =
                flags & O_NOFOLLOW == 0 && !(file.op.creates() && flags & O_EXCL != 0);
        }
        match &mut file.op {
            FileOp::Open { flags, .. } if *flags & O_PATH != 0 => {
                *flags &= PATH_FLAGS;
                file.subject.follows = *flags & O_NOFOLLOW == 0;
            }
            FileOp::Administer if !cx.vfs.has_host_root() => {
                let name = row(call.number).map_or("", |row| row.name);
                return Err(Failure::unsupported(Errno::EPERM, name));
            }
            FileOp::MakeNode(mode)
                if matches!(*mode & S_IFMT, S_IFCHR | S_IFBLK) && !cx.vfs.has_host_root() =>
            {
                let what = "making a device under a manifest or --root";
                return Err(Failure::unsupported(Errno::EPERM, what));
            }
            _ => {}
        }
        let subject = find(host_call, call, file.subject, (file.op, None), (rules, is_optimistic))?;
        let destination = file.destination.map(|destination| {
            match (
                find(host_call, call, destination, (file.op, Some(&subject)), (0, false)),
                &subject,
            ) {
                (Ok(Target::Path(to)), _) => Ok(to),
                (_, Target::Path(from)) if cx.is_under_a_file(from) => Err(Errno::ENOTDIR),
                // `link` looks for its source first.
                (_, Target::Path(from))
                    if !matches!(file.op, FileOp::Rename(_))
                        && from.mount().is_some_and(|it| it.is_encrypted())
                        && let Err(errno) = from.file_system.stat(cx, from) =>
                {
                    Err(errno)
                }
                (other, _) => Err(other.err().unwrap_or(Errno::ENOENT)),
            }
        });
        Ok(Self { file, subject, destination: destination.transpose()? })
    }

    /// Whether the path was taken to have no link in it. ELOOP then means that it has one.
    pub fn is_unchecked(&self) -> bool {
        matches!(&self.subject, Target::Path(path) if path.is_unchecked)
    }

    pub fn op(&self) -> FileOp {
        self.file.op
    }

    pub fn serve(&self, host_call: &mut HostCall, call: &Call) -> SysResult {
        let request = &mut Request::new(host_call, call, self.file);
        let cx = request.cx();
        match (&self.subject, &self.destination, request.op) {
            (from, Some(to), _) => add_name(request, from, to),
            (Target::Descriptor(fd), _, FileOp::Enter)
                if !cx.vfs.has_host_root() || fd.open.path.is_some() =>
            {
                enter(request, &fd.resolve_again(&cx)?)
            }
            (Target::Descriptor(fd), ..) => apply_to_file(request, fd),
            (Target::Path(path), _, op) if path.node == Node::Unlisted => {
                Err(cx.vfs.deny(path, op).into())
            }
            (Target::Path(path), _, FileOp::Open { flags, mode }) => {
                path.file_system.open(request, path, flags, mode)
            }
            (Target::Path(path), _, FileOp::Enter) if !path.file_system.resolves_whole_paths() => {
                enter(request, path)
            }
            (Target::Path(path), ..) => path.file_system.apply(request, path),
        }
    }
}

/// For a structure that later kernels may make longer. Whatever follows its words must be zeros.
pub fn read_extensible<const N: usize>(
    memory: &impl ProgramMemory,
    address: u64,
    size: u64,
) -> Result<[u64; N], Errno> {
    let extra = size.checked_sub(size_of::<[u64; N]>() as u64).ok_or(Errno::EINVAL)?;
    if size > 4096 {
        return Err(Errno::E2BIG);
    }
    let (words, mut rest) = (memory.read_value(address)?, vec![0; extra as usize]);
    memory.read(address + size - extra, &mut rest)?;
    if rest.iter().any(|byte| *byte != 0) { Err(Errno::E2BIG) } else { Ok(words) }
}

/// Gives the flags, the mode and the `RESOLVE_*` flags of `openat2`.
fn read_open_how(memory: &impl ProgramMemory, address: u64, size: u64) -> Result<[u32; 3], Errno> {
    let words = read_extensible(memory, address, size)?;
    let how @ [flags, mode, rules] = words.map(|word| word.try_into().unwrap_or(u32::MAX));
    let known_flags = if flags & O_PATH != 0 { PATH_FLAGS } else { OPEN_FLAGS };
    let known_mode = if flags & (O_CREAT | __O_TMPFILE) != 0 { 0o7777 } else { 0 };
    let scopes = RESOLVE_BENEATH | RESOLVE_IN_ROOT;
    let unknown = flags & !known_flags | mode & !known_mode | rules & !RESOLVE_FLAGS;
    let is_valid = unknown == 0 && rules & scopes != scopes && are_open_flags(flags);
    if is_valid { Ok(how) } else { Err(Errno::EINVAL) }
}

/// A destination comes with its source.
fn find(
    host_call: &HostCall,
    call: &Call,
    argument: PathArg,
    op: (FileOp, Option<&Target>),
    (flags, is_optimistic): (u32, bool),
) -> Result<Target, Errno> {
    let cx = &host_call.cx;
    let mut path = match argument.path.map(|index| call.args[index]) {
        None => return cx.descriptor(argument.descriptor).map(Target::Descriptor),
        Some(0) if argument.may_be_empty => Vec::new(),
        Some(address) => host_call.read_c_string(address, PATH_MAX as usize - 1)?,
    };
    match (&path[..], argument.descriptor) {
        ([], AT_FDCWD) if argument.may_be_empty => path.push(b'.'),
        ([], fd) if argument.may_be_empty => return cx.descriptor(fd).map(Target::Descriptor),
        _ => {}
    }
    let rules = Rules { follows: argument.follows, flags, ..Rules::default() };
    match cx.leave_to_host(argument.descriptor, path, rules) {
        Ok(path) => Ok(Target::Path(path)),
        // Linux may always say that its caches do not have the path.
        Err(_) if flags & RESOLVE_CACHED != 0 => Err(Errno::EAGAIN),
        Err(path) => {
            follow(cx, argument.descriptor, &path, op, rules, is_optimistic).map(Target::Path)
        }
    }
}

/// What the end of a path means depends on the operation.
fn follow(
    cx: &Caller,
    directory: i32,
    path: &[u8],
    (op, source): (FileOp, Option<&Target>),
    rules: Rules,
    is_optimistic: bool,
) -> Result<Path, Errno> {
    let slashes = path.iter().skip(1).rev().take_while(|byte| **byte == b'/').count();
    let bare = &path[..path.len() - slashes];
    let name = path::split(bare).1;
    let changes_name = op.changes_names() || source.is_some();
    if changes_name && path::is_dots(name) {
        return Err(match op {
            FileOp::Rename(flags) if source.is_none() || flags & RENAME_NOREPLACE == 0 => {
                Errno::EBUSY
            }
            FileOp::RemoveDirectory if name == b".." => Errno::ENOTEMPTY,
            FileOp::RemoveDirectory => Errno::EINVAL,
            FileOp::Unlink => Errno::EISDIR,
            _ => Errno::EEXIST,
        });
    }
    // Those that change names act on a link even if a slash follows it.
    let is_optimistic =
        is_optimistic && slashes == 0 && !path::is_dots(name) && !cx.vfs.is_name_of_code(name);
    let found = cx.walk(directory, if changes_name { bare } else { path }, rules, is_optimistic)?;
    if found.is_led_by_host && matches!(op, FileOp::Open { .. }) && cx.vfs.is_name_of_code(name) {
        cx.vfs.check_plain_code(path)?;
    }
    let must_be_directory = (slashes > 0 || path::is_dots(name)) && op != FileOp::MakeDirectory;
    if must_be_directory && found.node != Node::Unlisted {
        let check = |path: &Path| {
            if changes_name {
                path.file_system.stat(cx, path)?.check_directory()
            } else {
                cx.check_directory(path, false)
            }
        };
        match (op, source) {
            (FileOp::Open { .. }, _) if op.creates() => {
                cx.check_directory(&found, false).or(Err(Errno::EISDIR))?
            }
            (FileOp::Rename(flags), Some(Target::Path(from))) => {
                check(if flags & RENAME_EXCHANGE == 0 { from } else { &found })?
            }
            _ if op.creates() || source.is_some() => {
                return Err(found.file_system.stat(cx, &found).err().unwrap_or(Errno::EEXIST));
            }
            _ => check(&found)?,
        }
    }
    Ok(found)
}

fn apply_to_file(request: &mut Request, fd: &Descriptor) -> SysResult {
    let needs_open_file = request.subject.path.is_none()
        && !matches!(request.op, FileOp::Stat(_) | FileOp::StatFs(_) | FileOp::Enter);
    match request.op {
        _ if needs_open_file && fd.is_path_only() => Err(Errno::EBADF.into()),
        FileOp::Truncate { .. } if !fd.allows(true) => Err(Errno::EINVAL.into()),
        // The host's own link would lead to Ratel's file.
        FileOp::ReadLink { .. }
            if fd.open.flags() & O_NOFOLLOW != 0
                && !request.cx().vfs.has_host_root()
                && let Some(Ok(link)) = fd
                    .open
                    .path
                    .clone()
                    .map(|path| request.cx().resolve(AT_FDCWD, path, false))
                && link.file_system.is_magic_link(&link) =>
        {
            link.file_system.apply(request, &link)
        }
        _ => fd.file().apply(request, fd),
    }
}

fn enter(request: &Request, path: &Path) -> SysResult {
    let cx = request.cx();
    cx.check_directory(path, true)?;
    if cx.vfs.has_host_root() {
        return Err(Failure::unsupported(
            Errno::EACCES,
            "chdir to a directory that the host lacks",
        ));
    }
    Ok(cx.enter(path).map(|()| 0)?)
}

fn add_name(request: &mut Request, from: &Target, to: &Path) -> SysResult {
    let (vfs, moves) = (request.cx().vfs, matches!(request.op, FileOp::Rename(_)));
    let refusal = match from {
        Target::Path(from) if from.node == Node::Absent => Errno::ENOENT,
        Target::Path(from)
            if from.node == Node::Unlisted || moves && !from.file_system.is_writable() =>
        {
            vfs.deny(from, FileOp::Unlink)
        }
        // An entry of the mount table can neither move nor be replaced.
        Target::Path(from) if moves && from.inode != 0 => Errno::EBUSY,
        _ if to.inode != 0 && to.file_system.is_writable() => {
            if moves {
                Errno::EBUSY
            } else {
                Errno::EEXIST
            }
        }
        _ => return to.file_system.add_name(request, from, to),
    };
    Err(refusal.into())
}

/// `getcwd`, where the enclave keeps the working directory.
pub fn working_directory(cx: &Caller, address: u64, size: u64) -> Result<u64, Errno> {
    let directory = cx.working_directory();
    let text = [directory.shown(), vec![0]].concat();
    match text.len() as u64 {
        _ if directory.is_removed => Err(Errno::ENOENT),
        length if length > PATH_MAX.into() => Err(Errno::ENAMETOOLONG),
        length if length > size => Err(Errno::ERANGE),
        length => cx.memory.write(address, &text).map(|()| length),
    }
}
