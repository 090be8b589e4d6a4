//! `ratel crypt`: encrypted directories and cores, outside the enclave.

mod attributes;
mod cores;
mod decrypt;
mod encrypt;
mod inspect;
mod on_disk;
mod source;

use crate::image::code::printable_path;
use crate::keys::{key_file, pair};
use crate::util::failure::{Failure, say};
use clap::{Args, Subcommand};
use ratel_syscalls::Errno;
use ratel_volume::{Error, History, MasterKey, Usage, master_key};
use std::io;
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Action {
    /// Write a new key
    Keygen {
        /// For cores: write a secret key, and its public half as FILE.pub
        #[arg(long)]
        pair: bool,
        file: PathBuf,
    },
    /// Put a file, or all that a directory holds, into an encrypted directory
    Encrypt(Transfer),
    /// Copy an encrypted file, or all that an encrypted directory holds, into a plain directory
    Decrypt(Transfer),
    /// List all that an encrypted directory holds
    List(Subject),
    /// Read all of an encrypted directory, and name what is damaged
    Check(Subject),
    /// Put an encrypted directory under another key
    Rekey {
        #[command(flatten)]
        subject: Subject,
        /// The key that is to open it from now on
        #[arg(long, value_name = "FILE")]
        new_key: PathBuf,
    },
    /// Decrypt the core of a signed image for gdb, and list the paths that its process was denied
    Core {
        /// The secret half of the manifest's `core_key`
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        /// What `ratel run --core` wrote
        source: PathBuf,
        /// Where the core goes. No file is replaced [default: SOURCE.elf]
        output: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct Subject {
    /// The key that the key server gives out
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    source: PathBuf,
}

#[derive(Args)]
pub struct Transfer {
    #[command(flatten)]
    subject: Subject,
    /// It is made if missing, and no file in it is replaced
    directory: PathBuf,
}

fn read_key(path: &Path) -> Result<MasterKey, Failure> {
    key_file::read(path).map(|secret| master_key(&secret))
}

pub fn run(action: &Action) -> Result<u8, Failure> {
    match action {
        Action::Keygen { pair: false, file } => key_file::create(file).map(|()| 0),
        Action::Keygen { pair: true, file } => pair::create(file).map(|_| 0),
        Action::Core { key, source, output } => {
            cores::run(key, source, output.as_ref().unwrap_or(&source.with_added_extension("elf")))
        }
        Action::Encrypt(Transfer { subject, directory }) => {
            encrypt::run(&read_key(&subject.key)?, &subject.source, directory)
        }
        Action::Decrypt(Transfer { subject, directory }) => {
            decrypt::run(&read_key(&subject.key)?, &subject.source, directory)
        }
        Action::List(Subject { key, source }) => inspect::list(&read_key(key)?, source),
        Action::Check(Subject { key, source }) => inspect::check(&read_key(key)?, source),
        Action::Rekey { subject: Subject { key, source }, new_key } => {
            let keys = [read_key(new_key)?, read_key(key)?];
            // Otherwise a wrong path would become an empty volume.
            source::Source::open(&keys, source, "rekey")?.check_top("rekey")?;
            let mut volume = on_disk::open(&keys, source, source, Usage::Write, "rekey")?;
            volume.close().map(|()| 0).map_err(|error| failure("rekey", source, error))
        }
    }
}

/// For `ratel keyserver`. It changes nothing.
pub fn history_of(key: &MasterKey, directory: &Path) -> Result<History, Failure> {
    let volume =
        on_disk::open(std::slice::from_ref(key), directory, directory, Usage::Read, "read")?;
    volume.history().copied().ok_or_else(|| {
        Failure::new(
            format_args!("{} is empty, in format 1, or not the top of an encrypted directory", printable_path(directory)),
            "name the directory that holds ratel-root; `ratel crypt rekey` with the same key twice moves one from format 1",
        )
    })
}

fn errno(error: impl Into<io::Error>) -> Errno {
    let error = error.into();
    let unnumbered =
        if error.kind() == io::ErrorKind::PermissionDenied { libc::EACCES } else { libc::EIO };
    Errno(error.raw_os_error().unwrap_or(unnumbered) as u16)
}

/// What is wrong, and the remedy.
fn explain(error: Error) -> (String, &'static str) {
    let (cause, help) = match error {
        Error::Errno(Errno::EAGAIN) => ("a run has it open", "wait until that run has ended"),
        Error::Errno(Errno(code)) | Error::Unreadable(Errno(code)) => {
            return (io::Error::from_raw_os_error(code.into()).to_string(), "check the paths");
        }
        Error::NotEncrypted => ("it is not encrypted", "copy it as it is"),
        Error::NewerFormat => ("it has a newer format", "use a newer Ratel"),
        Error::WrongKey => ("it was written under another key", "check --key"),
        Error::Damaged | Error::Stale(_) => {
            ("it was changed or damaged", "restore it from a backup")
        }
        Error::Misplaced => (
            "it was written at another path",
            "name the top of the encrypted directory, or move the file back",
        ),
        Error::HalfMigrated => (
            "it is still being moved to its new format",
            "let an image that can write to it finish that",
        ),
        Error::OtherSource | Error::NewerEnclave | Error::NewerCpu => (
            "it is sealed, so only an enclave can read it",
            "sign the image with a provisioned `key` and the sealing key as `previous_key`, and run it once",
        ),
    };
    (cause.into(), help)
}

fn failure(verb: &str, path: &Path, error: impl Into<Error>) -> Failure {
    let (cause, help) = explain(error.into());
    Failure::new(format_args!("cannot {verb} {}: {cause}", printable_path(path)), help)
}

fn skip(path: &Path, what: &str) {
    say(format_args!("warning: skipped {}: it is {what}", printable_path(path)));
}
