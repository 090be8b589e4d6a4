//! `ratel check`.

use super::print;
use crate::image::comparison::Comparison;
use crate::image::image_file::ImageFile;
use crate::keys::signing::{self, SigningKey};
use crate::util::encrypted_directory::{explain_stray, strays};
use crate::util::failure::{Failure, say};
use crate::util::file_kinds::is_ciphertext;
use clap::Args;
use ratel_catalog::{CHUNK, hash};
use ratel_driver::Backend;
use serde::Serialize;
use serde_json::json;
use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};
use walkdir::WalkDir;

#[derive(Args)]
pub struct Options {
    /// A file that `ratel sign` wrote
    image: PathBuf,
    /// Where its relative paths start [default: where its manifest was]
    #[arg(long, value_name = "DIR")]
    base: Option<PathBuf>,
    /// The key that must have signed it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Other addresses of its key server
    #[arg(long, value_name = "HOST:PORT")]
    key_server: Vec<String>,
    /// Which of the replicas in the key server's file to check as
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// Whose sealing keys to try [default: hardware if present]
    #[arg(long, env = "RATEL_BACKEND", hide_env_values = true, value_name = "sgx|sim")]
    backend: Option<Backend>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Difference {
    kind: &'static str,
    path: String,
    message: String,
}

fn difference(kind: &'static str, path: &Path, message: impl ToString) -> Difference {
    Difference { kind, path: path.to_string_lossy().into(), message: message.to_string() }
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let image = ImageFile::read(&options.image)?;
    let base = image.base(&options.image, options.base.as_deref())?;
    let mut all = Vec::from_iter(of_signature(options, &image)?);
    if is_whole(&image) {
        all.extend(of_trusted_files(&image, &base));
        all.extend(of_encrypted_files(options, &image, &base)?);
    } else {
        let message = "it was changed after it was signed; copy it again, or sign again";
        all.push(difference("damaged", &options.image, message));
    }
    let line = |it: &Difference| format!("{}: {}\n", it.path.escape_debug(), it.message);
    let report = match &all[..] {
        _ if options.json => format!("{:#}", json!({ "version": 1, "differences": all })),
        [] => format!("{} agrees with this machine's files and keys", options.image.display()),
        _ => all.iter().map(line).collect(),
    };
    print(&report).map(|_| u8::from(!all.is_empty()))
}

fn is_whole(image: &ImageFile) -> bool {
    let hashes = image.enclave.manifest().map(|manifest| manifest.catalog.hashes);
    image.enclave.matches(&image.sigstruct)
        && hashes.is_some_and(|hashes| image.catalog.chunks(CHUNK).map(hash).eq(hashes))
}

fn of_signature(options: &Options, image: &ImageFile) -> Result<Option<Difference>, Failure> {
    let signer = signing::mrsigner(&image.sigstruct);
    let key = options.key.as_deref().map(SigningKey::read).transpose()?;
    let expected = key.map(|key| signing::mrsigner(&key.sign(image.sigstruct.clone())));
    let message = match (signer, expected) {
        (None, _) => "it has no signature yet; add it with `ratel sign --signature`",
        (_, Some(expected)) if expected != signer => "another key than that of --key has signed it",
        _ => return Ok(None),
    };
    Ok(Some(difference("signer", &options.image, message)))
}

fn of_trusted_files(image: &ImageFile, base: &Path) -> Vec<Difference> {
    let comparison = Comparison::new(image, base);
    let flawed = comparison.changed_files().map(|(path, error)| match error {
        None => difference("changed", &path, "this trusted file has changed since it was signed"),
        Some(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            difference("missing", &path, "this trusted file is missing")
        }
        Some(error) => {
            difference("unreadable", &path, format!("this trusted file cannot be read: {error}"))
        }
    });
    let gained = comparison.added_files(usize::MAX).into_iter();
    let message = "this is new in a trusted directory, so the program cannot see it";
    flawed.chain(gained.map(|path| difference("added", &path, message))).collect()
}

fn of_encrypted_files(
    options: &Options,
    image: &ImageFile,
    base: &Path,
) -> Result<Vec<Difference>, Failure> {
    let (mut all, mut has_ciphertext) = (Vec::new(), false);
    let others = image.hints.places_on_host(base);
    for top in image.hints.encrypted_directories.iter().map(|host| base.join(host)) {
        let message = |path: &Path| format!("this {}", explain_stray(path).join("; "));
        let strays = strays(&top, |path| others.iter().any(|other| other == path));
        all.extend(strays.map(|path| difference("not-encrypted", &path, message(&path))));
        has_ciphertext |=
            WalkDir::new(&top).into_iter().flatten().any(|it| is_ciphertext(it.path()));
    }
    if has_ciphertext || image.hints.key_server.is_some() {
        let complaint = try_keys(options, image, base).map_err(|error| {
            Failure::new(format_args!("cannot start Ratel again: {error}"), "mount /proc")
        })?;
        all.extend(complaint.map(|message| difference("key", &options.image, message)));
    }
    Ok(all)
}

/// Only the enclave can derive its sealing keys, or be given the key server's. It ends before the program starts.
fn try_keys(options: &Options, image: &ImageFile, base: &Path) -> io::Result<Option<String>> {
    if !image.enclave.can_check_keys() {
        say("warning: the keys were not tried, since an older Ratel has signed this image");
        return Ok(None);
    }
    let backend = options.backend.unwrap_or_else(super::run::default_backend);
    let mut command = Command::new(env::current_exe()?);
    command.args(["run", "--only-check-keys", &format!("--backend={backend}"), "--base"]).arg(base);
    command.args(options.key_server.iter().map(|address| format!("--key-server={address}")));
    command.args(options.replica.iter().map(|name| format!("--replica={name}")));
    command.arg(path::absolute(&options.image)?).env("RATEL_DEBUG_WARNING", "off");
    let output = command.stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let lines = said
        .lines()
        .map(|line| line.trim_start_matches("ratel:").trim_start().trim_start_matches("help: "));
    Ok((!output.status.success()).then(|| Vec::from_iter(lines).join("; ")))
}
