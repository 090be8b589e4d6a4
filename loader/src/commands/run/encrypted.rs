//! Makes an image's encrypted directories ready for its run.

use crate::image::enclave::Enclave;
use crate::image::image_file::Hints;
use crate::util::encrypted_directory::{check_migration, explain_stray, is_volume, strays};
use crate::util::failure::{Failure, say};
use std::fs;
use std::path::{Path, PathBuf};

/// Gives those that the run is going to use in format 1.
pub fn prepare(base: &Path, hints: &Hints, enclave: &Enclave) -> Result<Vec<PathBuf>, Failure> {
    let (rules, mut in_format_1) = (enclave.manifest().unwrap_or_default().volumes, Vec::new());
    for (index, top) in hints.encrypted_directories.iter().map(|host| base.join(host)).enumerate() {
        fs::create_dir_all(&top).map_err(|error| {
            Failure::new(
                format_args!("cannot make the encrypted directory {}: {error}", top.display()),
                "make it yourself, or mount a volume there",
            )
        })?;
        let is_writable = rustix::fs::access(&top, rustix::fs::Access::WRITE_OK).is_ok();
        match (rules.get(index), is_volume(&top)) {
            (None, true) => {
                return Err(Failure::new(
                    format_args!(
                        "the encrypted directory {} has a newer format than this image can read",
                        top.display()
                    ),
                    "sign the image again with this Ratel",
                ));
            }
            (Some(_), true) => {}
            (Some(rules), false) if !rules.is_read_only && is_writable => check_migration(&top)?,
            (_, false) => in_format_1.push(top.clone()),
        }
        // The manifest's own folder always has other files.
        if !rules.is_empty() && !base.starts_with(&top) {
            warn_of_strays(&top, &hints.places_on_host(base));
        }
    }
    Ok(in_format_1)
}

fn warn_of_strays(top: &Path, listed: &[PathBuf]) {
    let is_hidden = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".git"))
    };
    if let Some(first) =
        strays(top, |path| is_hidden(path) || listed.iter().any(|it| it == path)).next()
    {
        let [cause, help] = explain_stray(&first);
        say(format_args!(
            "warning: {first:?} {cause}\n  help: {help}; `ratel check` lists all such files"
        ));
    }
}
