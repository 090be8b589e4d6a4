//! Writes the core that an enclave gives: as an ELF file, or as it comes if it is encrypted.

mod elf;
mod files;
mod notes;
pub mod xsave;

pub use elf::ElfWriter;
pub use files::{check_name, start_helper};
pub use notes::{USER_CODE, USER_DATA};

use super::Context;
use crate::os::{errno, lock};
use files::Content;
use ratel_abi::ocall::{OpenCore, WriteCore};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Where a run's cores go.
#[derive(Default)]
pub enum Destination {
    #[default]
    None,
    /// By RLIMIT_CORE and the kernel's `core_pattern`.
    AsOnLinux,
    /// The socket of [`start_helper`].
    Helper(OwnedFd),
}

impl Destination {
    pub(crate) fn helper(&self) -> Option<&OwnedFd> {
        if let Self::Helper(socket) = self { Some(socket) } else { None }
    }
}

/// The core that this process is writing.
#[derive(Default)]
pub(crate) struct Current {
    open: Mutex<Option<Open>>,
    has_sealed_any: AtomicBool,
}

struct Open {
    path: PathBuf,
    what: &'static str,
    writer: Writer,
}

enum Writer {
    Elf(Box<ElfWriter>),
    Sealed(File),
}

impl Current {
    pub fn has_sealed_any(&self) -> bool {
        self.has_sealed_any.load(SeqCst)
    }
}

pub(crate) fn open(cx: &mut Context, request: OpenCore) -> io::Result<()> {
    let (host, is_core) = (cx.host, request.signal != 0);
    let what = match (is_core, request.is_sealed) {
        (false, _) => "the encrypted list of denied paths",
        (_, true) => "the encrypted core",
        _ => "the core",
    };
    let (path, file, limit) = match &host.cores {
        Destination::None => return errno(libc::EPERM),
        Destination::AsOnLinux => files::create_as_on_linux(host.hidden, request)?,
        Destination::Helper(helper) => {
            let is_first_process = host.run.as_ref().is_some_and(|run| run.is_first_process());
            let content =
                if is_core { Content::Core } else { Content::Denials { is_first_process } };
            let (path, file) = files::ask_helper(host.hidden, helper, content)
                .inspect_err(|error| host.hidden.say(&format!("cannot write {what}: {error}")))?;
            (path, file, u64::MAX)
        }
    };
    let writer = match request.is_sealed {
        true => Writer::Sealed(file),
        false => Writer::Elf(Box::new(ElfWriter::new(file, limit))),
    };
    *lock(&host.core.open) = Some(Open { path, what, writer });
    Ok(())
}

pub(crate) fn write(cx: &mut Context, WriteCore { length }: WriteCore) -> io::Result<()> {
    let (host, mut open) = (cx.host, lock(&cx.host.core.open));
    let Some(Open { path, what, writer }) = &mut *open else { return errno(libc::EINVAL) };
    let bytes = cx.buffer.read_service(length)?;
    let outcome = host.charge(length as u64).and_then(|()| match writer {
        Writer::Elf(writer) => writer.push(&bytes),
        Writer::Sealed(file) => file.write_all(&bytes),
    });
    let path = path.to_string_lossy().escape_debug().to_string();
    let (pid, is_sealed) = (std::process::id(), matches!(writer, Writer::Sealed(_)));
    match &outcome {
        Ok(()) if length != 0 => return outcome,
        // Linux says nothing either.
        _ if host.cores.helper().is_none() => {}
        Ok(()) => host.hidden.say(&format!("wrote {what} of process {pid} to {path}")),
        Err(error) => host.hidden.say(&format!(
            "cannot write all of {what} to {path}: {error}\n\
             help: give --core a place that has room, and lift any limit on writing"
        )),
    }
    host.core.has_sealed_any.fetch_or(is_sealed && outcome.is_ok(), SeqCst);
    *open = None;
    outcome
}
