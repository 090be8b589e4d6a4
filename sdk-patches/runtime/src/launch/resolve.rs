//! Follows `#!` lines to an ELF program, and explains why when there is none that can run.

use crate::calls::link::{OWN, own_call};
use crate::files::hidden::{self, HiddenFile};
use crate::memory::view;
use crate::{enclave, host};
use alloc::{format, string::String, vec::Vec};
use linux_raw_sys::general::{__NR_access, O_NONBLOCK, O_RDONLY, S_IFDIR, S_IFMT, S_IFREG, X_OK};
use ratel_abi::exit_status::{CANNOT_EXECUTE, NOT_FOUND, RATEL_FAILED};
use ratel_core::executable::{self, Elf, Executable, Unfit};
use ratel_core::memory::Prot;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// As on Linux.
const MAX_SCRIPT_DEPTH: usize = 5;

/// The translator's MAXIMUM_PATH, less the NUL.
const MAX_PATH_LENGTH: usize = 511;

pub struct Program {
    pub path: Vec<u8>,
    /// Absolute, and without links.
    pub real_path: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub elf: Elf,
}

enum Problem {
    Os(Errno),
    NotAFile { is_directory: bool },
    Unreadable,
    Unfit(Unfit),
    PathTooLong,
    TooDeep,
}

pub fn resolve(name: &[u8], mut arguments: Vec<Vec<u8>>) -> Program {
    let mut path = Vec::from(name);
    for depth in 0..=MAX_SCRIPT_DEPTH {
        let interpreter = (depth > 0).then_some(&path[..]);
        let (executable, real_path) =
            examine(&path).unwrap_or_else(|problem| refuse(name, interpreter, problem));
        match executable {
            Executable::Script { interpreter, argument } => {
                let first = [interpreter.clone()].into_iter().chain(argument).chain([path]);
                arguments.splice(..arguments.len().min(1), first);
                path = interpreter;
            }
            Executable::Elf(elf) => {
                if let Some(loader) = &elf.interpreter {
                    match examine(loader) {
                        Ok((Executable::Elf(_), _)) => {}
                        Ok(_) => refuse(name, Some(loader), Problem::Unfit(Unfit::NotAProgram)),
                        Err(problem) => refuse(name, Some(loader), problem),
                    }
                }
                return Program { path, real_path, arguments, elf };
            }
        }
    }
    refuse(name, None, Problem::TooDeep)
}

fn examine(path: &[u8]) -> Result<(Executable, Vec<u8>), Problem> {
    own_call(__NR_access, &[OWN, X_OK.into()], &mut Vec::from(path)).map_err(Problem::Os)?;
    // A FIFO must not make this wait.
    let file = HiddenFile::open(path, O_RDONLY | O_NONBLOCK, 0).map_err(|errno| match errno {
        Errno::EACCES => Problem::Unreadable,
        other => Problem::Os(other),
    })?;
    let status = hidden::status(file.descriptor()).map_err(Problem::Os)?;
    if status.mode & S_IFMT != S_IFREG {
        return Err(Problem::NotAFile { is_directory: status.mode & S_IFMT == S_IFDIR });
    }
    let read = |offset, into: &mut [u8]| file.read_at(offset, into).unwrap_or(0);
    let executable = executable::identify(status.size, read).map_err(Problem::Unfit)?;
    if matches!(executable, Executable::Elf(_)) && path.len() > MAX_PATH_LENGTH {
        return Err(Problem::PathTooLong);
    }
    let view =
        view::open(file.descriptor(), 0, PAGE_SIZE, Prot::READ, false).map_err(Problem::Os)?;
    Ok((executable, view.map_or_else(Vec::new, |view| view.identity().path.clone())))
}

fn shown(path: &[u8]) -> String {
    let escaped =
        |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    String::from_utf8_lossy(path).chars().map(escaped).collect()
}

fn refuse(name: &[u8], interpreter: Option<&[u8]>, problem: Problem) -> ! {
    let (cause, help): (String, &str) = match &problem {
        Problem::Os(Errno::ENOENT) => (
            "no such file or directory".into(),
            match interpreter {
                Some([.., b'\r']) => {
                    "the script has Windows (CRLF) line endings: convert it with dos2unix"
                }
                Some(_) => "install the interpreter, or correct its path",
                None => "check the path",
            },
        ),
        Problem::Os(Errno::EACCES) => (
            "permission denied".into(),
            "make it executable with chmod +x, on a mount without noexec",
        ),
        Problem::Os(errno) => (errno.name().unwrap_or("an unknown error").into(), "check the path"),
        Problem::NotAFile { is_directory: true } => ("it is a directory".into(), "name a program"),
        Problem::NotAFile { .. } => ("it is not a regular file".into(), "name a program"),
        Problem::Unreadable => (
            "it cannot be read, so it cannot be translated".into(),
            "make it readable with chmod +r",
        ),
        Problem::Unfit(unfit) => (format!("{unfit}"), unfit.remedy()),
        Problem::PathTooLong => {
            (format!("its path is longer than {MAX_PATH_LENGTH} bytes"), "run it by a shorter one")
        }
        Problem::TooDeep => {
            ("its #! lines nest too deeply".into(), "name a real program in the #! line")
        }
    };
    let status =
        if matches!(problem, Problem::Os(Errno::ENOENT)) { NOT_FOUND } else { CANNOT_EXECUTE };
    let through =
        interpreter.map_or_else(String::new, |path| format!("interpreter {}: ", shown(path)));
    host::fail(status, format_args!("cannot run {}: {through}{cause}\nhelp: {help}", shown(name)))
}

pub fn does_not_fit(name: &[u8], elf: &Elf, is_too_low: bool) -> ! {
    let (name, extent, area) = (shown(name), &elf.extent, enclave::config().program);
    if is_too_low {
        host::fail(
            CANNOT_EXECUTE,
            format_args!(
                "cannot run {name}: it is linked at {:#x}, below the enclave's first page\n\
             help: link it at {:#x} or above, or as a PIE",
                extent.start, area.start,
            ),
        );
    }
    host::fail(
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
