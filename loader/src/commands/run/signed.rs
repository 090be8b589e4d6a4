//! A run of a signed image.

use super::{Prepared, SIMULATOR_WARNING, create_directory, default_backend, warn_of_debugging};
use crate::cli::RunOptions;
use crate::failure::{Failure, say};
use crate::image_file::{self, Hints, ImageFile};
use crate::root::Root;
use crate::size::Size;
use crate::{confinement, lookup, signing, whole_files};
use ratel_abi::config::flags;
use ratel_driver::{Backend, Platform, SgxVersion};
use ratel_host::image::Image;
use ratel_host::{Launch, Surroundings};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub fn names_an_image(options: &RunOptions) -> Result<bool, Failure> {
    let name = &options.arguments[0];
    if !image_file::is_at(name.as_ref()) {
        return Ok(false);
    }
    match lookup::find_program(name, env::var_os("PATH").as_deref(), &Root::default()) {
        Ok(program) if !image_file::is_at(&program) => Err(Failure::new(
            format_args!("{name:?} is both an image here and the program {}", program.display()),
            format_args!("write ./{} for the image, or the program's whole path", name.display()),
        )),
        _ => Ok(true),
    }
}

pub fn prepare(options: RunOptions) -> Result<Prepared, Failure> {
    let path = Path::new(&options.arguments[0]);
    let image = ImageFile::read(path)?;
    let orders = options.policy.orders(&image.enclave.config, Some(&image))?;
    let ImageFile { hints, sigstruct, enclave, catalog } = image;
    let (config, is_debug) = (enclave.config, signing::is_debug(&sigstruct));
    if signing::mrsigner(&sigstruct).is_none() {
        return Err(Failure::new(
            format_args!("{} has no signature yet", path.display()),
            "add it with `ratel sign --signature FILE --public-key FILE -o IMAGE`",
        ));
    }
    check_options(&options, is_debug)?;
    if options.confine {
        confinement::check_segments(&enclave)?;
        confinement::check_signature(&sigstruct)?;
    }
    let backend = choose_backend(options.backend, is_debug)?;
    let version = if config.sgx_version == 1 { SgxVersion::One } else { SgxVersion::Two };
    let platform = Platform::open(backend, version).map_err(Failure::plain)?;
    if config.enclave_size > platform.max_enclave_size {
        return Err(Failure::new(
            format_args!(
                "an enclave of {} is too large for this machine",
                Size(config.enclave_size)
            ),
            format_args!("sign again with: size = \"{}\"", Size(platform.max_enclave_size)),
        ));
    }

    let chosen = hints.log_directory.as_deref().map(Path::new).or(options.output.as_deref());
    let logs =
        (config.flags & flags::TRANSLATOR_LOGS != 0).then(|| chosen.unwrap_or(Path::new(".")));
    let launch = Launch {
        log_directory: logs.map(create_directory).transpose()?,
        surroundings: Surroundings {
            base_directory: prepare_base(options.base.as_deref(), path, &hints)?,
            private_folders: hints.private_folders,
            key_server: options.key_server.clone().or(hints.key_server),
        },
        orders,
        ..super::launch(&options)?
    };
    let image = Image {
        config,
        segments: enclave.segments,
        sigstruct,
        catalog,
        #[cfg(feature = "test-hooks")]
        impostor: None,
    };
    Ok(Prepared { platform, image, launch, entries: hints.entries })
}

fn check_options(options: &RunOptions, is_debug: bool) -> Result<(), Failure> {
    let first_given = |all: &[(bool, &'static str, &'static str)]| {
        all.iter().find(|(is_given, ..)| *is_given).map(|(_, option, key)| (*option, *key))
    };
    let (choices, profiler) = (&options.choices, &options.profiler);
    let leaking = first_given(&[
        (options.strace, "--strace", ""),
        (options.backtrace, "--backtrace", ""),
        (options.stats.is_some(), "--stats", ""),
        (options.output.is_some(), "--output", ""),
    ]);
    let leaking = leaking.map(|(option, _)| option).or(profiler.leaking_flag());
    if let Some(option) = leaking.filter(|_| !is_debug) {
        return Err(Failure::new(
            format_args!(
                "a release image refuses {option}, which would show the host what it does"
            ),
            "leave it out; or for a test, sign again with: debug = true",
        ));
    }
    let measured = first_given(&[
        (options.root.is_some(), "--root", "root"),
        (choices.sgx.is_some(), "--sgx", "sgx"),
        (choices.size.is_some(), "--size", "size"),
        (choices.tcs.is_some(), "--tcs", "tcs"),
        (choices.shared_memory.is_some(), "--shared-memory", "shared_memory"),
        (!choices.monitor.is_empty(), "--monitor", "monitors"),
        (choices.isolate, "--isolate", "isolate"),
        (!options.clients.is_empty(), "--client and --tool", "clients"),
        (!profiler.is_empty(), "DynamoRIO's flags", "translator_flags"),
    ]);
    measured.map_or(Ok(()), |(option, key)| {
        Err(Failure::new(
            format_args!("an image refuses {option}: that was fixed when it was signed"),
            format_args!("set `{key}` in the manifest, and sign again"),
        ))
    })
}

fn choose_backend(named: Option<Backend>, is_debug: bool) -> Result<Backend, Failure> {
    let backend = named.unwrap_or_else(default_backend);
    match (backend, named) {
        (Backend::Sim, None) if !is_debug => {
            return Err(Failure::new(
                "this machine has no SGX, and a release image never falls back to the simulator",
                "see `ratel info`; or add --backend sim, which protects nothing",
            ));
        }
        (Backend::Sim, None) => say(SIMULATOR_WARNING),
        (Backend::Sgx, _) if is_debug => warn_of_debugging(),
        _ => {}
    }
    Ok(backend)
}

/// Also makes the encrypted directories that are missing.
fn prepare_base(chosen: Option<&Path>, image: &Path, hints: &Hints) -> Result<PathBuf, Failure> {
    let real_image = fs::canonicalize(image).unwrap_or(image.into());
    let beside = whole_files::folder_of(&real_image);
    let usual = beside.join(OsStr::from_bytes(&hints.base_directory));
    // An image with no relative paths can be moved by itself.
    let base = chosen.unwrap_or(if usual.is_dir() { &usual } else { beside });
    let base = fs::canonicalize(base.join(".")).map_err(|error| {
        Failure::new(
            format_args!("cannot use the directory {}: {error}", base.display()),
            "give --base the directory that has the image's files",
        )
    })?;
    for directory in hints.encrypted_directories.iter().map(|host| base.join(host)) {
        fs::create_dir_all(&directory).map_err(|error| {
            Failure::new(
                format_args!(
                    "cannot make the encrypted directory {}: {error}",
                    directory.display()
                ),
                "make it yourself, or mount a volume there",
            )
        })?;
    }
    Ok(base)
}
