//! `ratel client-kit`: the headers, compiler flags and template for a client.

use crate::image::code::printable_path;
use crate::image::parts;
use crate::util::failure::Failure;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

pub fn write(directory: &Path) -> Result<String, Failure> {
    let mut report = String::new();
    for (name, contents) in parts::KIT {
        let path = directory.join(name);
        match create(&path, contents) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_file() => {
                if !fs::read(&path).is_ok_and(|present| present == *contents) {
                    let path = printable_path(&path);
                    report += &format!("Kept {path}, which differs. Remove it to get the kit's.\n");
                }
            }
            Err(error) => {
                return Err(Failure::new(
                    format_args!("cannot write {}: {error}", printable_path(&path)),
                    "choose another directory",
                ));
            }
        }
    }
    let directory = printable_path(directory);
    Ok(report + &format!("The kit is in {directory}. `make` there builds template.c, or your own."))
}

fn create(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    // Half a file would be kept next time, as the user's work.
    File::create_new(path)?.write_all(contents).inspect_err(|_| _ = fs::remove_file(path))
}
