//! Small files, read up to a limit; and files that appear whole or not at all.

use crate::failure::Failure;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::NamedTempFile;

// Modes, from which the umask is taken.
pub const SECRET: u32 = 0o600;
pub const ORDINARY: u32 = 0o666;

/// Quotes, collateral and keys take a few KiB.
const LARGEST_MIB: u64 = 4;

/// Without a byte order mark.
pub fn read(path: &Path, what: &str) -> Result<Vec<u8>, Failure> {
    let bytes = read_up_to(path, what, LARGEST_MIB)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

pub fn read_up_to(path: &Path, what: &str, most_mib: u64) -> Result<Vec<u8>, Failure> {
    let failure = |cause: String| {
        let path = path.display();
        Failure::new(format_args!("cannot read {path}: {cause}"), format_args!("name {what}"))
    };
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take((most_mib << 20) + 1).read_to_end(&mut bytes)))
        .map_err(|error| failure(error.to_string()))?;
    if bytes.len() as u64 > most_mib << 20 {
        return Err(failure(format!("it is larger than {most_mib} MiB")));
    }
    Ok(bytes)
}

/// The first block whose label ends like this, without what editors and mailers add.
pub fn pem_block(text: &[u8], label_end: &str) -> String {
    let (text, end) = (String::from_utf8_lossy(text), format!("{label_end}-----"));
    let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
    let mut block = String::new();
    for line in lines.skip_while(|line| !line.ends_with(&end)) {
        block = block + line + "\n";
        if line.starts_with("-----END") {
            break;
        }
    }
    block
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

fn written(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = begin(path, mode)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all().map(|()| file)
}

/// Never in the place of another.
pub fn create(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<()> {
    Ok(written(path, mode, bytes)?.persist_noclobber(path).map(drop)?)
}

pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    Ok(written(path, ORDINARY, bytes)?.persist(path).map(drop)?)
}

/// Before the long work whose result is to go there.
pub fn check_output(output: &Path, may_replace: bool) -> Result<(), Failure> {
    if output.symlink_metadata().is_ok() && !may_replace {
        return Err(Failure::new(
            format_args!("{} is there already", output.display()),
            "add --force to replace it, or choose another file with -o",
        ));
    }
    begin(output, ORDINARY).map(drop).map_err(cannot_write(output))
}

pub fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| {
        let help = match error.kind() {
            io::ErrorKind::AlreadyExists => {
                "Ratel will not replace it: move it away, or choose another name"
            }
            _ => "choose a place that exists, has room, and that you may write to",
        };
        Failure::new(format_args!("cannot write {}: {error}", path.display()), help)
    }
}
