//! Follows `#!` lines to an ELF program, and explains why when there is none that can run.

use crate::Policy;
use alloc::{format, string::String, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::exit_status::{CANNOT_EXECUTE, NOT_FOUND, RATEL_FAILED};
use ratel_catalog::{Mount, walk::Node};
use ratel_fs::memory::MemoryFile;
use ratel_mm::executable::{self, Elf, Executable, Unfit};
use ratel_mm::view;
use ratel_platform::{HostFd, saved_fields, shown, syscall};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, Failure};
use ratel_task::Task;
use ratel_task::names;
use ratel_vfs::{
    Executable::{Inside, OnHost},
    KernelFile,
};

/// As on Linux.
const MAX_SCRIPT_DEPTH: usize = 5;

/// A file to execute.
pub struct Target {
    /// What the new program is told that it was.
    pub name: Vec<u8>,
    /// Where the host finds it.
    pub path: Vec<u8>,
    /// Whether a symbolic link at the end is followed.
    pub follow: bool,
    /// False if the name goes through a descriptor that closes, so that an interpreter cannot use
    /// it.
    pub name_lasts: bool,
    /// The name is that of a descriptor alone.
    pub is_nameless: bool,
}

impl Target {
    pub fn named(name: Vec<u8>) -> Self {
        Self { path: name.clone(), name, follow: true, name_lasts: true, is_nameless: false }
    }
}

/// An ELF file that can run, with what it is to be given.
pub struct PreparedProgram {
    /// The [`Target`]'s name, and what `ps` shows.
    pub(super) name: Vec<u8>,
    pub(super) title: Vec<u8>,
    /// Whether the host knows a file of that name anyway.
    pub(super) has_public_title: bool,
    /// The ELF file, and its absolute path without links.
    pub(super) file: KernelFile,
    pub(super) real_path: Vec<u8>,
    pub(super) elf: Elf,
    pub(super) arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

saved_fields!(PreparedProgram {
    name,
    title,
    has_public_title,
    file,
    real_path,
    elf,
    arguments,
    environment
});

pub struct Refusal {
    interpreter: Option<Vec<u8>>,
    problem: Problem,
}

enum Problem {
    Os(Errno),
    NotAFile { is_directory: bool },
    Unreadable,
    Unfit(Unfit),
    UnfitLoader(Unfit),
    TooDeep,
}

impl PreparedProgram {
    pub fn find(task: Task, policy: &Policy, target: &Target) -> Result<Self, Refusal> {
        let (mut arguments, mut interpreter) = (Vec::new(), None::<Vec<u8>>);
        for _ in 0..=MAX_SCRIPT_DEPTH {
            let path = interpreter.as_ref().unwrap_or(&target.path);
            let (executable, file, real_path) =
                examine_allowed(task, policy, path, target.follow || interpreter.is_some())
                    .map_err(|problem| Refusal { interpreter: interpreter.clone(), problem })?;
            match executable {
                Executable::Script { .. } if !target.name_lasts => {
                    return Err(Refusal { interpreter, problem: Problem::Os(Errno::ENOENT) });
                }
                Executable::Script { interpreter: next, argument } => {
                    let script = interpreter.replace(next.clone()).unwrap_or(target.name.clone());
                    let first = [next].into_iter().chain(argument).chain([script]);
                    arguments.splice(..arguments.len().min(1), first);
                }
                Executable::Elf(elf) => {
                    elf.interpreter.as_deref().map_or(Ok(()), |it| check_loader(task, it))?;
                    let titled = if target.is_nameless { &real_path } else { &target.name };
                    let title = titled.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
                    let (name, title, environment) =
                        (target.name.clone(), title.into(), Vec::new());
                    let has_public_title = is_public(task, titled);
                    return Ok(Self {
                        name,
                        title,
                        has_public_title,
                        file,
                        real_path,
                        elf,
                        arguments,
                        environment,
                    });
                }
            }
        }
        Err(Refusal { interpreter: None, problem: Problem::TooDeep })
    }

    /// Those of a `#!` line take the place of the first. Linux gives every program at least one.
    pub fn add_arguments(&mut self, arguments: Vec<Vec<u8>>) {
        let replaced = usize::from(!self.arguments.is_empty());
        self.arguments.extend(arguments.into_iter().skip(replaced));
        self.arguments.resize(self.arguments.len().max(1), Vec::new());
    }
}

fn is_public(task: Task, path: &[u8]) -> bool {
    let found = || task.caller().resolve(AT_FDCWD, path.into(), false);
    !names::are_private(task)
        || found().is_ok_and(|it| {
            matches!(it.node, Node::File(_) | Node::Link(_) | Node::Mounted(Mount::Plain))
        })
}

fn check_loader(task: Task, path: &[u8]) -> Result<(), Refusal> {
    let problem = match examine(task, path, true) {
        Ok((Executable::Elf(_), ..)) => return Ok(()),
        Ok(_) => Problem::UnfitLoader(Unfit::NotAProgram),
        Err(Problem::Unfit(unfit)) => Problem::UnfitLoader(unfit),
        Err(problem) => problem,
    };
    Err(Refusal { interpreter: Some(path.into()), problem })
}

/// The path may come to lead elsewhere after the policy has judged it.
fn examine_allowed(
    task: Task,
    policy: &Policy,
    path: &[u8],
    follow: bool,
) -> Result<(Executable, KernelFile, Vec<u8>), Problem> {
    let judged = policy.check_program(task, path, follow).map_err(Problem::Os)?;
    let found = examine(task, path, follow)?;
    if judged.is_some_and(|judged| {
        !found.2.starts_with(&judged) || !matches!(&found.2[judged.len()..], b"" | b" (deleted)")
    }) {
        return Err(Problem::Os(Errno::EACCES));
    }
    Ok(found)
}

fn examine(
    task: Task,
    path: &[u8],
    follow: bool,
) -> Result<(Executable, KernelFile, Vec<u8>), Problem> {
    let (file, real_path) = open(task, path, follow)?;
    let read = |offset, into: &mut [u8]| file.read_into(&task.caller(), offset, into).unwrap_or(0);
    let size = file.size(&task.caller()).map_err(Problem::Os)?;
    let executable = executable::identify(size, read);
    Ok((executable.map_err(Problem::Unfit)?, file, real_path))
}

pub(super) fn open_interpreter(task: Task, path: &[u8]) -> Result<KernelFile, Errno> {
    open(task, path, true).map(|(file, _)| file).map_err(|_| Errno::EACCES)
}

/// With its real path.
fn open(task: Task, path: &[u8], follow: bool) -> Result<(KernelFile, Vec<u8>), Problem> {
    let cx = &task.caller();
    let found = cx.resolve(AT_FDCWD, path.into(), follow).map_err(Problem::Os)?;
    if found.node == Node::Unlisted {
        return Err(Problem::Os(cx.vfs.deny(&found, FileOp::Execute)));
    }
    let (file, on_host) =
        match found.file_system.open_executable(cx, &found).map_err(Problem::Os)? {
            Inside(file) => match file.descriptor().downcast::<MemoryFile>() {
                Some(in_memory) => return Ok((file, in_memory.path.clone())),
                None => (file, Vec::new()),
            },
            OnHost(path, held) => open_on_host(task, &path, follow || held.is_some())?,
        };
    // Without /proc the host cannot tell the real path.
    let host_knows = found.file_system.resolves_whole_paths() && !on_host.is_empty();
    Ok((file, if host_knows { on_host } else { found.resolved.path }))
}

fn open_on_host(task: Task, path: &[u8], follow: bool) -> Result<(KernelFile, Vec<u8>), Problem> {
    let flags = AT_EACCESS | if follow { 0 } else { AT_SYMLINK_NOFOLLOW };
    syscall!(task.host, __NR_faccessat2, AT_FDCWD, path, X_OK, flags).map_err(Problem::Os)?;
    // A FIFO must not make this wait.
    let flags = O_RDONLY | O_NONBLOCK | if follow { 0 } else { O_NOFOLLOW };
    let file = HostFd::open(task.host, path, flags, 0).map_err(|errno| match errno {
        Errno::EACCES => Problem::Unreadable,
        Errno::ENXIO => Problem::NotAFile { is_directory: false },
        other => Problem::Os(other),
    })?;
    let status = file.stat().map_err(Problem::Os)?;
    if status.kind() != S_IFREG {
        return Err(Problem::NotAFile { is_directory: status.kind() == S_IFDIR });
    }
    let real_path = view::check_executable(task.host, file.number()).map_err(Problem::Os)?.path;
    Ok((KernelFile::of_host(file), real_path))
}

impl Refusal {
    /// The result of `execve`.
    pub fn failure(self) -> Failure {
        let unsupported = Failure::unsupported;
        match self.problem {
            Problem::Os(errno) => errno.into(),
            Problem::NotAFile { .. } => Errno::EACCES.into(),
            Problem::Unreadable => unsupported(Errno::EACCES, "execve of an unreadable file"),
            Problem::Unfit(Unfit::ThirtyTwoBit) => {
                unsupported(Errno::ENOEXEC, "execve of a 32-bit program")
            }
            Problem::Unfit(_) => Errno::ENOEXEC.into(),
            Problem::UnfitLoader(_) => Errno::ELIBBAD.into(),
            Problem::TooDeep => Errno::ELOOP.into(),
        }
    }

    /// For the first program, which has no caller to return to.
    pub fn explain(self, task: Task, name: &[u8]) -> ! {
        refuse(task, name, self.interpreter.as_deref(), self.problem)
    }
}

fn refuse(task: Task, name: &[u8], interpreter: Option<&[u8]>, problem: Problem) -> ! {
    let (cause, help): (String, &str) = match &problem {
        Problem::Os(Errno::ENOENT) => (
            "no such file or directory".into(),
            match interpreter {
                Some([name @ .., b'\r']) if !name.contains(&b'\r') => {
                    "the script has Windows (CRLF) line endings: convert it with dos2unix"
                }
                Some(path) if path.contains(&b'\r') => {
                    "the script's lines end in CR alone: convert it with mac2unix"
                }
                Some(_) => "install the interpreter, or correct its path",
                None => "check the path",
            },
        ),
        Problem::Os(Errno::EACCES) if task.kernel.run.is_signed() => {
            ("the manifest does not vouch for it".into(), "check the image's files, or sign again")
        }
        Problem::Os(Errno::EACCES) => (
            "permission denied".into(),
            "make it executable with chmod +x, on a mount without noexec",
        ),
        Problem::Os(Errno::ETXTBSY) => {
            ("it is open for writing".into(), "wait until whatever writes it has closed it")
        }
        Problem::Os(Errno::EMFILE) => ("too many open files".into(), "raise `ulimit -n`"),
        Problem::Os(errno) => (errno.name().unwrap_or("an unknown error").into(), "check the path"),
        Problem::NotAFile { is_directory: true } => ("it is a directory".into(), "name a program"),
        Problem::NotAFile { .. } => ("it is not a regular file".into(), "name a program"),
        Problem::Unreadable => (
            "it cannot be read, so it cannot be translated".into(),
            "make it readable with chmod +r",
        ),
        Problem::Unfit(unfit) | Problem::UnfitLoader(unfit) => (format!("{unfit}"), unfit.remedy()),
        Problem::TooDeep => {
            ("its #! lines nest too deeply".into(), "name a real program in the #! line")
        }
    };
    let status =
        if matches!(problem, Problem::Os(Errno::ENOENT)) { NOT_FOUND } else { CANNOT_EXECUTE };
    let through =
        interpreter.map_or_else(String::new, |path| format!("interpreter {}: ", shown(path)));
    task.host
        .fail(status, format_args!("cannot run {}: {through}{cause}\nhelp: {help}", shown(name)))
}

pub fn does_not_fit(task: Task, name: &[u8], elf: &Elf, is_too_low: bool) -> ! {
    let (name, extent, area) = (shown(name), &elf.extent, task.host.config.program);
    if is_too_low {
        task.host.fail(
            CANNOT_EXECUTE,
            format_args!(
                "cannot run {name}: it is linked at {:#x}, below the enclave's first page\n\
             help: link it at {:#x} or above, or as a PIE",
                extent.start, area.start,
            ),
        );
    }
    task.host.fail(
        RATEL_FAILED,
        format_args!(
            "cannot run {name}: the enclave is too small for it: it reaches {} MiB, and the enclave \
         has {} MiB for the program, its stack and its libraries\n\
         help: give a larger --size",
            extent.end.div_ceil(1 << 20),
            area.size() >> 20,
        ),
    )
}
