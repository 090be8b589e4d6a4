//! `ratel crypt core`: opens the encrypted core of a signed image.

use crate::commands::print;
use crate::image::code::printable_path;
use crate::keys::pair;
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{self, cannot_write};
use ratel_abi::core_dump::{CHUNK, MAGIC};
use ratel_abi::manifest::SIGNAL_NAMES;
use ratel_abi::ocall::denial;
use ratel_host::cores::ElfWriter;
use ratel_secrets::cores::{HEADER_SIZE, VERSION};
use ratel_secrets::records::TAG_SIZE;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub fn run(key: &Path, source: &Path, output: &Path) -> Result<u8, Failure> {
    let fail = |cause: &dyn std::fmt::Display, help| {
        Failure::new(format_args!("cannot open {}: {cause}", printable_path(source)), help)
    };
    let unreadable = |error: io::Error| fail(&error, "name the file that `ratel run --core` wrote");
    let (key, mut file) = (pair::read_secret(key)?, File::open(source).map_err(unreadable)?);
    let mut read = |length: usize| {
        let mut bytes = Vec::with_capacity(length);
        (&mut file).take(length as u64).read_to_end(&mut bytes).map(|_| bytes).map_err(unreadable)
    };
    let cut_short = || {
        fail(
            &"it is cut short",
            "copy it again; or else its process was killed, or its disk was full",
        )
    };
    let damaged = || fail(&"it was changed or damaged", "copy it again");
    let header = read(HEADER_SIZE)?;
    let mut cipher = match header.strip_prefix(MAGIC) {
        None if header.starts_with(b"\x7fELF") => {
            return Err(fail(&"it is not encrypted", "give it to gdb as it is"));
        }
        None => {
            return Err(fail(
                &"it is no encrypted core",
                "name the file that `ratel run --core` wrote",
            ));
        }
        Some([version, ..]) if *version != VERSION => {
            return Err(fail(&"it has a newer format", "use a newer Ratel"));
        }
        Some(_) => {
            ratel_secrets::cores::open(header[..].try_into().map_err(|_| cut_short())?, &key)
                .ok_or_else(damaged)?
        }
    };

    let core = whole_files::begin(output, whole_files::SECRET).map_err(cannot_write(output))?;
    let mut writer = ElfWriter::new(core.reopen().map_err(cannot_write(output))?, u64::MAX);
    let mut convert = || {
        for index in 0.. {
            let mut chunk = read(CHUNK + TAG_SIZE)?;
            if writer.is_complete() {
                chunk.is_empty().then_some(()).ok_or_else(damaged)?;
                break;
            } else if chunk.len() < CHUNK + TAG_SIZE {
                return Err(cut_short());
            }
            cipher.open(&mut chunk).map_err(|_| match index {
                0 => fail(
                    &"it was encrypted to another key, or is damaged",
                    "give --key the secret half of the manifest's `core_key`",
                ),
                _ => damaged(),
            })?;
            writer.push(&chunk[..CHUNK]).map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => damaged(),
                _ => cannot_write(output)(error),
            })?;
        }
        Ok::<_, Failure>(())
    };
    if let Err(failure) = convert() {
        let rest = output.with_added_extension("damaged");
        if writer.has_headers() && core.persist_noclobber(&rest).is_ok() {
            say(format_args!(
                "saved the registers and the first part of the memory in {}",
                printable_path(&rest)
            ));
        }
        return Err(failure);
    }
    if writer.process().is_some() {
        core.persist_noclobber(output).map_err(|it| cannot_write(output)(it.error))?;
    }
    print(&describe(&writer, output))
}

fn describe(writer: &ElfWriter, output: &Path) -> String {
    let shown = |path: &[u8]| printable_path(OsStr::from_bytes(path).as_ref()).to_string();
    let mut lines = vec![match writer.process() {
        Some(process) => format!(
            "Process {} ({}) died of {}. Its core is now in {}.",
            process.pid,
            shown(&process.path),
            SIGNAL_NAMES
                .get((process.signal[0] as u32 as usize).wrapping_sub(1))
                .unwrap_or(&"a signal"),
            printable_path(output)
        ),
        None => "The process failed without a crash, so there is no core.".into(),
    }];
    lines.push(match writer.denied.is_empty() {
        true => "The manifest had denied it no path.".into(),
        false => "The manifest had denied it these paths, with the latest last:".into(),
    });
    for (path, kind) in &writer.denied {
        lines.push(format!(
            "  {} {}",
            if *kind == denial::READ { "reading" } else { "writing" },
            shown(path)
        ));
    }
    lines.join("\n")
}
