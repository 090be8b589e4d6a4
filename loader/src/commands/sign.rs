//! `ratel sign`.

use super::init::secrets::is_private_key;
use super::{measure, print};
use crate::config::manifest::exposure;
use crate::image::comparison::Comparison;
use crate::image::image_file::{self, ImageFile};
use crate::image::manifest::{self, Compiled, Source, needs::Need};
use crate::image::upgrade::{self, Identity};
use crate::image::{container_output, container_volumes};
use crate::keys::signing::{self, PublicKey, SigningKey};
use crate::keys::user_keys;
use crate::util::failure::{Failure, say};
use crate::util::resolve_path::relative_path;
use crate::util::whole_files::{self, Destination, cannot_write, folder_of};
use clap::Args;
use indicatif::HumanBytes;
use ratel_catalog::Kind;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct Options {
    /// [default: ratel.toml]
    manifest: Option<PathBuf>,
    /// Where the image goes
    #[arg(short, long, value_name = "IMAGE", required_unless_present = "container_output")]
    output: Option<PathBuf>,
    /// Write a container image that runs it, as an OCI archive
    #[arg(long, value_name = "FILE", conflicts_with = "prepare")]
    container_output: Option<PathBuf>,
    /// An RSA-3072 key with the exponent 3, in PEM [default: your own, which is made at first use]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// For a key that is kept elsewhere: leave the image unsigned, and write the bytes to sign here
    #[arg(long, value_name = "FILE", conflicts_with = "key")]
    prepare: Option<PathBuf>,
    /// Add this signature of those bytes to the image: PKCS #1 v1.5 with SHA-256
    #[arg(long, value_name = "FILE", requires_all = ["public_key", "output"], conflicts_with_all = ["key", "prepare"])]
    signature: Option<PathBuf>,
    /// The public half of the key that made --signature
    #[arg(long, value_name = "FILE", requires = "signature")]
    public_key: Option<PathBuf>,
    /// Make a debug image, as with `debug = true`. It keeps no secret, and allows --gdb
    #[arg(long, conflicts_with = "signature")]
    debug: bool,
    /// Replace an image even if another key has signed it
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<u8, Failure> {
    let read_source =
        || Source::read(options.manifest.as_deref().unwrap_or(manifest::USUAL_NAME.as_ref()));
    options.container_output.iter().try_for_each(|it| check_archive(it))?;
    if options.container_output.is_some() && options.container_output == options.output {
        return Err(Failure::new(
            "-o and --container-output name the same file",
            "give each its own",
        ));
    }
    if let (Some(signature), Some(key), Some(output)) =
        (&options.signature, &options.public_key, &options.output)
    {
        let mut image = finish(output, signature, &PublicKey::read(key)?)?;
        if let Some(path) = &options.container_output {
            let source = read_source()?;
            write_container(path, &mut image, &source, source.unpack_container()?.as_deref())?;
        }
        return print(&measure::report(&image, options.json));
    }
    let mut source = read_source()?;
    source.schema.debug |= options.debug;
    let base =
        options.output.as_ref().map(|it| base_from(it, &source)).transpose()?.unwrap_or_default();
    let own_key = user_keys::signing_key_path();
    let key = options.prepare.is_none().then(|| key(options.key.as_deref(), own_key.as_deref()));
    let key = key.transpose()?;

    let left_out =
        [&options.key, &own_key, &options.prepare, &options.output, &options.container_output]
            .map(Clone::clone);
    let left_out = Vec::from_iter(left_out.iter().flatten().map(PathBuf::as_path));
    let Compiled { mut image, trusted_files, trusted_bytes } = source.compile(&left_out)?;
    image.hints.base_directory = base.into_os_string().into_vec();
    if let Some(key) = key {
        image.sigstruct = key.sign(image.sigstruct);
    }
    let (identity, replaced) =
        (Identity::of(&image), options.output.as_deref().and_then(Identity::at));
    if let Some(output) = options.output.as_ref().filter(|_| !options.force) {
        upgrade::check_signer(replaced, identity, output)?;
    }
    if let Some(path) = &options.prepare {
        write_data_to_sign(path, &signing::data_to_sign(&image.sigstruct))?;
    }
    let root = source.unpack_container()?;
    if let Some(path) = &options.container_output {
        write_container(path, &mut image, &source, root.as_deref())?;
    }
    if let Some(output) = &options.output {
        root.iter()
            .try_for_each(|root| container_volumes::prepare(&image, &source.base(), root))?;
        image.write(output)?;
    }
    let needs = source.needs()?;
    warn_of_needs(&needs);
    options
        .output
        .iter()
        .for_each(|it| upgrade::warn_of_older_images(&source.schema, replaced, identity, it));

    let exposed = exposure::list(&source.schema);
    let (sentences, encrypted): (Vec<_>, Vec<_>) =
        exposure::rollback(&source.schema).into_iter().unzip();
    if options.json {
        let mut report = measure::as_json(&image);
        (report["trusted_files"], report["trusted_bytes"]) =
            (trusted_files.into(), trusted_bytes.into());
        report["host_can"] = exposed.into();
        report["encrypted"] = encrypted.into();
        report["missing"] = needs.iter().map(|need| need.path.to_string_lossy()).collect();
        return print(&format!("{report:#}"));
    }
    let (identity, size) = (measure::report(&image, false), HumanBytes(trusted_bytes));
    let exposed = String::from_iter(exposed.iter().map(|line| format!("  {line}\n")));
    let encrypted =
        String::from_iter(sentences.iter().map(|it| format!("encrypted         {it}\n")));
    print(&format!(
        "{identity}trusted files     {trusted_files}, with {size}\n{encrypted}\nThe host can still:\n{exposed}"
    ))
}

/// The way from where the image goes to the manifest's base.
fn base_from(output: &Path, source: &Source) -> Result<PathBuf, Failure> {
    if output.metadata().is_ok_and(|it| it.len() > 0 || !it.is_file()) && !image_file::is_at(output)
    {
        return Err(Failure::new(
            format_args!("{} is there already, and is no image", output.display()),
            "Ratel will not replace it: give -o another name",
        ));
    }
    // A run starts from the image's real folder.
    let real = match Destination::of(output).map_err(cannot_write(output))? {
        Destination::File(end) => end,
        _ => output.into(),
    };
    let folder = folder_of(&real).canonicalize().map_err(cannot_write(output))?;
    Ok(relative_path(&folder, &source.base().canonicalize().unwrap_or_default()))
}

/// The archive is meant for a registry, so a secret that only a trusted folder brings along stops it.
/// Packages have keys for their own tests, and a container image's files are public already.
fn write_container(
    path: &Path,
    image: &mut ImageFile,
    source: &Source,
    root: Option<&Path>,
) -> Result<(), Failure> {
    let base = source.base();
    let is_named = |file: &Path| {
        let Ok(real) = file.canonicalize() else { return false };
        source.schema.trusted.iter().map(|it| &it.get_ref().0).any(|it| {
            let listed = match (&it.host, &source.schema.root) {
                (Some(host), _) => base.join(&host[..]),
                (None, Some(top)) => {
                    base.join(&top.get_ref()[..]).join(it.path.trim_start_matches('/'))
                }
                (None, None) => base.join(&it.path[..]),
            };
            listed.canonicalize().is_ok_and(|it| it == real)
        })
    };
    for place in Comparison::new(image, "".as_ref()).places() {
        let (file, text) = (base.join(&place.host), place.host.to_string_lossy());
        let is_public = root.is_some_and(|it| file.starts_with(it))
            || ["/usr/lib/", "/usr/share/", "/usr/local/lib/", "/node_modules/", "/site-packages/"]
                .iter()
                .any(|it| text.contains(it));
        let is_secret =
            || text.ends_with(".key") || text.ends_with(".env") || is_private_key(&file);
        if matches!(place.kind, Kind::File(_)) && !is_public && is_secret() && !is_named(&file) {
            return Err(Failure::new(
                format_args!(
                    "the trusted file {text:?} looks like a secret, and anyone who pulls the container image could read it"
                ),
                "move it out of the trusted folder. If it is no secret, list the file itself in `trusted`",
            ));
        }
    }
    container_output::write(path, image, &base, root)
}

/// Only an earlier such archive is replaced, and never the one that the manifest names.
fn check_archive(path: &Path) -> Result<(), Failure> {
    let is_anothers = path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
        && !container_output::is_at(path);
    match is_anothers {
        true => Err(Failure::new(
            format_args!(
                "{} is there already, and `ratel sign` has not written it",
                path.display()
            ),
            "Ratel will not replace it: give --container-output another name",
        )),
        false => whole_files::check_output(path, true),
    }
}

fn warn_of_needs(needs: &[Need]) {
    const MOST_EXPLAINED: usize = 10;
    if needs.is_empty() {
        return;
    }
    let explained = needs.iter().take(MOST_EXPLAINED);
    let lines = String::from_iter(
        explained.map(|it| format!("  {:?} needs {:?}\n", it.needed_by, it.path)),
    );
    let more = needs.len().checked_sub(MOST_EXPLAINED).filter(|more| *more > 0);
    let more =
        more.map_or(String::new(), |more| format!("  and {more} more, which --json lists\n"));
    say(format_args!(
        "warning: the manifest lacks what some of its trusted files need:\n{lines}{more}  \
         help: add those to `trusted`, or run `ratel init` to complete the manifest"
    ));
}

fn key(given: Option<&Path>, own: Option<&Path>) -> Result<SigningKey, Failure> {
    if let Some(path) = given {
        return SigningKey::read(path);
    }
    let path = own.ok_or_else(|| {
        Failure::new("there is no home directory to keep your signing key in", "give --key FILE")
    })?;
    let (key, is_new) = user_keys::signing_key(path)?;
    let note =
        if is_new { ", which is new. Back it up: sealed files open only under it" } else { "" };
    say(format_args!("no --key, so signing with your own key, {}{note}", path.display()));
    Ok(key)
}

/// Only an earlier such file is replaced.
fn write_data_to_sign(path: &Path, data: &[u8]) -> Result<(), Failure> {
    let is_earlier = path.metadata().is_ok_and(|found| found.len() == data.len() as u64)
        && fs::read(path).is_ok_and(|old| old.starts_with(&sgx_isa::SIGSTRUCT_HEADER1));
    match is_earlier {
        true => whole_files::replace(path, data),
        false => whole_files::create(path, whole_files::ORDINARY, data),
    }
    .map_err(cannot_write(path))
}

fn finish(path: &Path, signature: &Path, key: &PublicKey) -> Result<ImageFile, Failure> {
    const HOW: &str = "384 bytes, as from `openssl dgst -sha256 -sign KEY -out SIGNATURE PREPARED`";
    let mut image = ImageFile::read(path)?;
    let bytes = whole_files::read_up_to(signature, HOW, 1)?;
    image.sigstruct = key.attach(image.sigstruct, &bytes).ok_or_else(|| {
        Failure::new(
            format_args!(
                "{} is not that key's signature of {}",
                signature.display(),
                path.display()
            ),
            format_args!("sign what --prepare wrote with this very image; a signature is {HOW}"),
        )
    })?;
    image.write(path).map(|()| image)
}
