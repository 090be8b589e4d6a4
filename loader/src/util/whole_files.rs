//! Small files, read up to a limit; and files that appear whole or not at all.

use crate::util::failure::Failure;
use crate::util::resolve_path::MOST_LINKS;
use rustix::fs::{Access, OFlags, PROC_SUPER_MAGIC};
use std::fs::{self, File, FileType, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

// Modes, from which the umask is taken.
pub const SECRET: u32 = 0o600;
pub const ORDINARY: u32 = 0o666;

/// Quotes, collateral and keys take a few KiB.
pub const LARGEST_MIB: u64 = 4;
const ROOM_FOR_A_KEY: usize = 16 << 10;
const PEM_WIDTH: usize = 64;
/// For the reader of a FIFO, who may have been started just after Ratel.
const READER_TIMEOUT: Duration = Duration::from_secs(5);

/// Bytes that are overwritten when they are dropped.
pub type Secret = Zeroizing<Vec<u8>>;

/// Without a byte order mark.
pub fn read(path: &Path, what: &str) -> Result<Vec<u8>, Failure> {
    let bytes = read_up_to(path, what, LARGEST_MIB)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

pub fn read_up_to(path: &Path, what: &str, most_mib: u64) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    read_into(&mut bytes, path, what, most_mib).map(|()| bytes)
}

/// For a file that may hold a key.
pub fn read_secret(path: &Path, what: &str, most_mib: u64) -> Result<Secret, Failure> {
    // A buffer that grew would leave a copy behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(ROOM_FOR_A_KEY));
    read_into(&mut bytes, path, what, most_mib).map(|()| bytes)
}

fn read_into(bytes: &mut Vec<u8>, path: &Path, what: &str, most_mib: u64) -> Result<(), Failure> {
    let failure = |cause: String| {
        let path = path.display();
        Failure::new(format_args!("cannot read {path}: {cause}"), format_args!("name {what}"))
    };
    (File::open(path).and_then(|file| file.take((most_mib << 20) + 1).read_to_end(bytes)))
        .map_err(|error| failure(error.to_string()))?;
    if bytes.len() as u64 > most_mib << 20 {
        return Err(failure(format!("it is larger than {most_mib} MiB")));
    }
    Ok(())
}

/// The first block whose label ends like this, without what editors and mailers add, and in lines
/// of the one width that the decoders take. It is empty if there is none.
pub fn pem_block(text: &[u8], label_end: &str) -> Zeroizing<String> {
    // A binary file is not PEM, though it may hold some, as a quote does.
    let text = text.split(|byte| *byte == 0).next().unwrap_or_default();
    let text = Zeroizing::new(String::from_utf8_lossy(text).into_owned());
    let block = text.split("-----BEGIN ").skip(1).find_map(|rest| {
        let (label, rest) = rest.split_once("-----").filter(|it| it.0.ends_with(label_end))?;
        let (body, _) = rest.split_once(&format!("-----END {label}-----"))?;
        let mut block = Zeroizing::new(String::with_capacity(2 * (body.len() + label.len()) + 64));
        block.extend(["-----BEGIN ", label, "-----"]);
        for (count, character) in body.chars().filter(|it| !it.is_whitespace()).enumerate() {
            if count.is_multiple_of(PEM_WIDTH) {
                block.push('\n');
            }
            block.push(character);
        }
        block.extend(["\n-----END ", label, "-----\n"]);
        Some(block)
    });
    block.unwrap_or_default()
}

/// The directory that holds a file.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// To be given the name `path` when it is whole.
pub fn begin(path: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".ratel-new-").permissions(Permissions::from_mode(mode));
    builder.tempfile_in(folder_of(path)).map_err(|error| error.kind().into())
}

/// Never in the place of another.
pub fn create(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
    let mut new = begin(path, mode)?;
    new.as_file_mut().write_all(bytes)?;
    new.as_file().sync_all()?;
    Ok(new.persist_noclobber(path).map(drop)?)
}

/// As in "it is a FIFO".
pub fn kind_name(kind: FileType) -> &'static str {
    match kind {
        _ if kind.is_dir() => "a directory",
        _ if kind.is_symlink() => "a symbolic link",
        _ if kind.is_fifo() => "a FIFO",
        _ if kind.is_socket() => "a socket",
        _ if kind.is_char_device() => "a device",
        _ if kind.is_block_device() => "a block device",
        _ => "a file",
    }
}

/// Where the bytes for an output's name go.
pub enum Destination {
    /// An ordinary file, or a free name, at the end of any links.
    File(PathBuf),
    /// A FIFO, a character device or an open descriptor. It is written to, and never replaced.
    Stream,
    /// This process's stdout or stderr, whose position is shared with whoever writes next.
    Standard(File),
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Self> {
        // The kernel follows the links first, since it may forbid that in a shared directory.
        let found = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let (mut end, mut is_descriptor) = (path.to_owned(), false);
        for _ in 0..MOST_LINKS {
            let Ok(target) = fs::read_link(&end) else { break };
            // Such a link stands for an open file, which a new one of that name would not be.
            is_descriptor |= rustix::fs::statfs(folder_of(&end))?.f_type == PROC_SUPER_MAGIC;
            end = folder_of(&end).join(target);
        }
        let Some(found) = found else { return Ok(Self::File(end)) };
        let identity = |it: &fs::Metadata| (it.dev(), it.ino());
        let standard = [io::stdout().as_fd(), io::stderr().as_fd()]
            .into_iter()
            .filter_map(|fd| fd.try_clone_to_owned().ok().map(File::from))
            .find(|file| file.metadata().is_ok_and(|it| identity(&it) == identity(&found)));
        match (found.file_type(), standard) {
            (_, Some(file)) if is_descriptor => Ok(Self::Standard(file)),
            (kind, _) if kind.is_file() && !is_descriptor => Ok(Self::File(end)),
            (kind, _) if kind.is_file() || kind.is_fifo() || kind.is_char_device() => {
                Ok(Self::Stream)
            }
            (kind, _) => Err(io::Error::new(
                io::ErrorKind::AlreadyExists,
                format!("it is {}", kind_name(kind)),
            )),
        }
    }
}

/// A plain `open` would wait for a FIFO's reader for ever, also while signals are caught.
fn open_stream(path: &Path) -> io::Result<File> {
    let (mut options, began) = (File::options(), Instant::now());
    options.append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    let is_fifo = path.metadata()?.file_type().is_fifo();
    let file = loop {
        match options.open(path) {
            Err(error) if is_fifo && error.raw_os_error() == Some(libc::ENXIO) => {
                if began.elapsed() > READER_TIMEOUT {
                    let cause = "it is a FIFO that nothing reads";
                    return Err(io::Error::new(io::ErrorKind::BrokenPipe, cause));
                }
                thread::sleep(Duration::from_millis(10));
            }
            outcome => break outcome?,
        }
    };
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

/// An output that is being written. A file changes only at [`Self::finish`].
pub enum Output {
    File(NamedTempFile, PathBuf),
    Stream(File),
}

impl Output {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(match Destination::of(path)? {
            Destination::File(end) => Self::File(begin(&end, ORDINARY)?, end),
            Destination::Stream => Self::Stream(open_stream(path)?),
            Destination::Standard(file) => Self::Stream(file),
        })
    }

    pub fn file(&self) -> &File {
        match self {
            Self::File(new, _) => new.as_file(),
            Self::Stream(file) => file,
        }
    }

    pub fn finish(self) -> io::Result<()> {
        if let Self::File(new, end) = self {
            new.as_file().sync_all()?;
            new.persist(end)?;
        }
        Ok(())
    }
}

/// Only an ordinary file is ever replaced: see [`Destination`].
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let output = Output::open(path)?;
    output.file().write_all(bytes)?;
    output.finish()
}

/// Before the long work whose result is to go there.
pub fn check_output(output: &Path, may_replace: bool) -> Result<(), Failure> {
    match Destination::of(output).map_err(cannot_write(output))? {
        Destination::File(_) if output.symlink_metadata().is_ok() && !may_replace => {
            return Err(Failure::new(
                format_args!("{} is there already", output.display()),
                "add --force to replace it, or choose another file with -o",
            ));
        }
        Destination::File(end) => begin(&end, ORDINARY).map(drop),
        // Opening and closing a FIFO would tell its reader that all has been said.
        Destination::Stream => rustix::fs::access(output, Access::WRITE_OK).map_err(Into::into),
        Destination::Standard(_) => Ok(()),
    }
    .map_err(cannot_write(output))
}

pub fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| {
        let help = match error.kind() {
            io::ErrorKind::AlreadyExists => {
                "Ratel will not replace it: move it away, or choose another name"
            }
            io::ErrorKind::BrokenPipe => "start its reader first, or choose another name",
            io::ErrorKind::InvalidFilename => "choose a shorter path",
            _ => "choose a place that exists, has room, and that you may write to",
        };
        Failure::new(format_args!("cannot write {}: {error}", path.display()), help)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use base64::prelude::{BASE64_STANDARD, Engine};
    use proptest::prelude::*;

    fn pem(label: &str, bytes: &[u8], width: usize, end: &str) -> String {
        let body = BASE64_STANDARD.encode(bytes);
        let lines = body.as_bytes().chunks(width).map(|line| str::from_utf8(line).unwrap());
        let lines = String::from_iter(lines.flat_map(|line| [line, end]));
        format!("-----BEGIN {label}-----{end}{lines}-----END {label}-----{end}")
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn pem_is_the_same_in_any_layout(
            bytes in prop::collection::vec(any::<u8>(), 1..300),
            width in 1..500usize,
            end in "\n|\r\n|\r| |\n\n  |",
            before in "\\PC{0,20}",
        ) {
            let text = before + &pem("EC PARAMETERS", b"x", width, &end) + &pem("EC PRIVATE KEY", &bytes, width, &end);
            prop_assert_eq!(&*pem_block(text.as_bytes(), "PRIVATE KEY"), &pem("EC PRIVATE KEY", &bytes, 64, "\n"));
            prop_assert_eq!(&*pem_block(text.as_bytes(), "PUBLIC KEY"), "");
            prop_assert_eq!(&*pem_block(format!("\x03\0{text}").as_bytes(), "PRIVATE KEY"), "");
        }
    }
}
