//! `ratel crypt`: encrypted directories, outside the enclave.

use crate::image::code::printable_path;
use crate::keys::key_file;
use crate::util::failure::{Failure, say};
use crate::util::whole_files;
use clap::{Args, Subcommand};
use ratel_syscalls::Errno;
use ratel_vault::{
    Error, FileIo, KeyRequest, KeySource, MOST_AT_ONCE, Metadata, Store, names, tag_of,
};
use rustix::fs::{FlockOperation, fcntl_lock};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Action {
    /// Write a new key
    Keygen { file: PathBuf },
    /// Put a file, or all that a directory holds, into an encrypted directory
    Encrypt(Transfer),
    /// Copy an encrypted file, or all that an encrypted directory holds, into a plain directory
    Decrypt(Transfer),
}

#[derive(Args)]
pub struct Transfer {
    /// The key that the key server gives out
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    source: PathBuf,
    /// It is made if missing, and no file in it is replaced
    directory: PathBuf,
}

struct OnDisk<'a> {
    file: &'a File,
    key: &'a [u8; 32],
}

/// One file or link. `name` is its path from the top, and starts with a slash.
struct Job {
    from: PathBuf,
    to: PathBuf,
    name: PathBuf,
}

pub fn run(action: &Action) -> Result<u8, Failure> {
    let (transfer, verb, convert): (_, _, fn(&Job, &[u8; 32]) -> _) = match action {
        Action::Keygen { file } => return key_file::create(file).map(|()| 0),
        Action::Encrypt(transfer) => (transfer, "encrypt", encrypt),
        Action::Decrypt(transfer) => (transfer, "decrypt", decrypt),
    };
    let key = ratel_vault::master_key(&key_file::read(&transfer.key)?);
    let (mut jobs, mut directories) = (Vec::new(), vec![transfer.directory.clone()]);
    plan(transfer, &mut jobs, &mut directories).map_err(|error| {
        let source = transfer.source.display();
        Failure::new(format_args!("cannot {verb} {source}: {error}"), "check the paths")
    })?;
    if let Some(job) = jobs.iter().find(|job| job.to.symlink_metadata().is_ok()) {
        return Err(whole_files::cannot_write(&job.to)(io::ErrorKind::AlreadyExists.into()));
    }
    for directory in &directories {
        fs::create_dir_all(directory).map_err(whole_files::cannot_write(directory))?;
    }
    // One damaged file should not keep the others from being recovered.
    let failures = jobs.iter().filter_map(|job| {
        let (cause, help) = explain(convert(job, &key).err()?);
        Some(
            Failure::new(format_args!("cannot {verb} {}: {cause}", job.from.display()), help)
                .report(),
        )
    });
    Ok(failures.fold(0, u8::max))
}

fn plan(
    transfer: &Transfer,
    jobs: &mut Vec<Job>,
    directories: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let source = transfer.source.canonicalize()?;
    let job = |from, name: PathBuf| Job {
        from,
        to: transfer.directory.join(&name),
        name: Path::new("/").join(name),
    };
    let kind = source.metadata()?.file_type();
    if !kind.is_dir() && !kind.is_file() {
        let kind = whole_files::kind_name(kind);
        return Err(io::Error::other(format!("it is {kind}, and not a file or a directory")));
    } else if kind.is_file() {
        jobs.push(job(source, transfer.source.file_name().unwrap_or_default().into()));
        return Ok(());
    }
    let (mut pending, destination) = (vec![PathBuf::new()], transfer.directory.canonicalize().ok());
    while let Some(parent) = pending.pop() {
        for entry in fs::read_dir(source.join(&parent))? {
            let entry = entry?;
            let (kind, name) = (entry.file_type()?, parent.join(entry.file_name()));
            let skip = |what: &str| {
                let path = printable_path(&transfer.source.join(&name));
                say(format_args!("warning: skipped {path}: it is {what}"));
            };
            if kind.is_dir() && Some(entry.path()) == destination {
                skip("the destination");
            } else if kind.is_dir() {
                directories.push(transfer.directory.join(&name));
                pending.push(name);
            } else if !kind.is_file() && !kind.is_symlink() {
                skip(whole_files::kind_name(kind));
            } else if names::is_unfinished(entry.file_name().as_bytes()) {
                skip("named like a file that Ratel has not finished; rename it if it is yours");
            } else {
                jobs.push(job(entry.path(), name));
            }
        }
    }
    Ok(())
}

fn explain(error: Error) -> (String, &'static str) {
    let (cause, help) = match error {
        Error::Host(Errno(code)) => {
            return (io::Error::from_raw_os_error(code.into()).to_string(), "check both paths");
        }
        Error::NotEncrypted => ("it is not encrypted", "copy it as it is"),
        Error::NewerFormat => ("it has a newer format", "use a newer Ratel"),
        Error::WrongKey => ("it was written under another key", "check --key"),
        Error::Altered => ("it was changed, moved or damaged", "restore it from a backup"),
        Error::OtherSource | Error::NewerEnclave | Error::NewerCpu => (
            "it is sealed, so only an enclave can read it",
            "have the enclave copy it to a directory with a provisioned key",
        ),
    };
    (cause.into(), help)
}

fn errno(error: impl Into<io::Error>) -> Errno {
    let error = error.into();
    let unnumbered =
        if error.kind() == io::ErrorKind::PermissionDenied { libc::EACCES } else { libc::EIO };
    Errno(error.raw_os_error().unwrap_or(unnumbered) as u16)
}

fn encrypt(job: &Job, key: &[u8; 32]) -> Result<(), Error> {
    let found = job.from.symlink_metadata().map_err(errno)?;
    let mut plain: Box<dyn Read> = match found.is_symlink() {
        true => Box::new(io::Cursor::new(
            fs::read_link(&job.from).map_err(errno)?.into_os_string().into_vec(),
        )),
        false if found.is_file() => Box::new(File::open(&job.from).map_err(errno)?),
        false => return Err(Errno::EINVAL.into()),
    };
    let new =
        whole_files::begin(&job.to, found.mode() & 0o666 | whole_files::SECRET).map_err(errno)?;
    let store = &mut OnDisk { file: new.as_file(), key };
    let metadata = Metadata::new(found.mode(), Default::default(), job.name.as_os_str().as_bytes());
    let (mut file, mut offset, mut bytes) =
        (ratel_vault::File::create(store, metadata)?, 0, Vec::new());
    while plain.by_ref().take(MOST_AT_ONCE as u64).read_to_end(&mut bytes).map_err(errno)? > 0 {
        file.change(store, |session| session.write(offset, &bytes))?;
        offset += bytes.len() as u64;
        bytes.clear();
    }
    file.change(store, |session| session.trim())?;
    keep(new, &found, &job.to)
}

fn decrypt(job: &Job, key: &[u8; 32]) -> Result<(), Error> {
    let found = job.from.symlink_metadata().map_err(errno)?;
    let stored = found.is_file().then(|| File::open(&job.from)).ok_or(Error::NotEncrypted)?;
    let store = &mut OnDisk { file: &stored.map_err(errno)?, key };
    ratel_vault::File::default().look(store, |session| {
        let (metadata, whole) = (session.metadata(), job.from.as_os_str().as_bytes());
        // The encrypted directory may start anywhere above the source.
        let starts = 0..=whole.len().saturating_sub(job.name.as_os_str().len());
        let mut paths = starts.map(|start| &whole[start..]).filter(|path| path.starts_with(b"/"));
        if !paths.any(|path| metadata.names.contains(&tag_of(path))) {
            return Err(Error::Altered);
        } else if metadata.is_link() {
            let target = session.read(0, MOST_AT_ONCE)?;
            return Ok(
                std::os::unix::fs::symlink(OsStr::from_bytes(&target), &job.to).map_err(errno)?
            );
        }
        let mut new = whole_files::begin(&job.to, metadata.mode & 0o777).map_err(errno)?;
        for offset in (0..metadata.size).step_by(MOST_AT_ONCE) {
            new.as_file_mut().write_all(&session.read(offset, MOST_AT_ONCE)?).map_err(errno)?;
        }
        keep(new, &found, &job.to)
    })
}

fn keep(new: tempfile::NamedTempFile, original: &fs::Metadata, path: &Path) -> Result<(), Error> {
    let file = new.as_file();
    original.modified().and_then(|time| file.set_modified(time)).map_err(errno)?;
    file.sync_all().map_err(errno)?;
    Ok(new.persist_noclobber(path).map(drop).map_err(errno)?)
}

impl OnDisk<'_> {
    fn read(&self, mut offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        while let count @ 1.. = self.file.read_at(into, offset)? {
            (offset, into) = (offset + count as u64, &mut into[count..]);
        }
        into.fill(0);
        Ok(())
    }
}

impl Store for OnDisk<'_> {
    fn run(&mut self, steps: &mut [FileIo]) -> Result<(), Errno> {
        let lock = |operation| Ok(fcntl_lock(self.file, operation)?);
        let outcome = steps.iter_mut().try_for_each(|step| match step {
            FileIo::Read(offset, into) => self.read(*offset, into),
            FileIo::Write(offset, bytes) => self.file.write_all_at(bytes, *offset),
            FileIo::Allocate(..) => unreachable!("only a `splice` reserves room"),
            FileIo::Truncate(size) => self.file.set_len(*size),
            FileIo::Lock { is_exclusive: true } => lock(FlockOperation::LockExclusive),
            FileIo::Lock { is_exclusive: false } => lock(FlockOperation::LockShared),
            FileIo::Unlock => lock(FlockOperation::Unlock),
        });
        outcome.map_err(errno)
    }

    fn key_request(&self) -> KeyRequest {
        KeyRequest::unsealed(KeySource::Provisioned)
    }

    fn key(&self, _: &KeyRequest) -> Result<ratel_vault::MasterKey, Error> {
        Ok((*self.key).into())
    }

    fn random(&self, into: &mut [u8]) {
        getrandom::fill(into).expect("the kernel gives random bytes");
    }
}
