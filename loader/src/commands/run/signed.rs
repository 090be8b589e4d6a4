//! A run of a signed image.

use super::debugging::Debugging;
use super::{
    Prepared, SIMULATOR_WARNING, create_directory, default_backend, encrypted, warn_of_debugging,
};
use crate::commands::cli::RunOptions;
use crate::config::size::Size;
use crate::container::user;
use crate::image::comparison::Comparison;
use crate::image::confinement;
use crate::image::image_file::{self, ImageFile};
use crate::keys::signing;
use crate::util::failure::{Failure, say};
use crate::util::lookup;
use crate::util::root::Root;
use ratel_abi::config::flags;
use ratel_driver::{Backend, Platform, SgxVersion};
use ratel_host::image::Image;
use ratel_host::{ImageSettings, Launch, User};
use std::env;
use std::path::{Path, PathBuf};

/// So that a start never waits long. `ratel check` compares all of an image's entries.
const MOST_COMPARED: usize = 20_000;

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

pub fn prepare(mut options: RunOptions) -> Result<Prepared, Failure> {
    // A container's command cannot take options.
    let variable = |name| env::var(name).ok().filter(|it| !it.is_empty());
    options.replica = options.replica.or(variable("RATEL_REPLICA"));
    options.core = options
        .core
        .or(variable("RATEL_CORE").map(Into::into).filter(|_| !options.only_check_keys));
    if options.key_server.is_empty() {
        options.key_server = variable("RATEL_KEY_SERVER")
            .iter()
            .flat_map(|it| it.split(','))
            .map(Into::into)
            .collect();
    }
    let path = Path::new(&options.arguments[0]);
    let image = ImageFile::read_to_run(path)?;
    let base = image.base(path, options.base.as_deref())?;
    let (policy_options, gained) = match options.only_check_keys {
        true if image.enclave.can_check_keys() => Default::default(),
        true => return Err(Failure::new("this image cannot only check its keys", "sign it again")),
        false => (
            options.policy.policy_options(&image.enclave.config, Some(&image))?,
            Comparison::new(&image, &base).added_files(MOST_COMPARED),
        ),
    };
    let ImageFile { hints, sigstruct, enclave, catalog, .. } = image;
    let (config, is_debug) = (enclave.config, signing::is_debug(&sigstruct));
    if signing::mrsigner(&sigstruct).is_none() {
        return Err(Failure::new(
            format_args!("{} has no signature yet", path.display()),
            "add it with `ratel sign --signature FILE --public-key FILE -o IMAGE`",
        ));
    }
    check_options(&options, is_debug || super::insists())?;
    let debugging =
        Debugging::of_image(&options, &config, enclave.manifest(), catalog, base.clone())?;
    let names_a_volume =
        || enclave.manifest().is_some_and(|it| it.volumes.iter().any(|it| it.name.is_some()));
    if options.replica.is_some() && !names_a_volume() {
        return Err(Failure::new(
            "--replica is for an image whose key server keeps the root of a volume",
            "leave it out, or give an encrypted directory a `volume` in the manifest",
        ));
    }
    if options.confine {
        confinement::check_segments(&enclave)?;
        signing::check_confinable(&sigstruct)?;
    }
    let backend = choose_backend(&options, is_debug)?;
    let version = if config.sgx_version == 1 { SgxVersion::One } else { SgxVersion::Two };
    let platform = Platform::open(backend, version).map_err(Failure::plain)?;
    super::check_aex_notify(&platform, &config)?;
    if config.enclave_size > platform.max_enclave_size {
        return Err(Failure::new(
            format_args!(
                "an enclave of {} is too large for this machine",
                Size(config.enclave_size)
            ),
            format_args!("sign again with: size = \"{}\"", Size(platform.max_enclave_size)),
        ));
    }

    let format_1_directories = match options.only_check_keys {
        true => Vec::new(),
        false => encrypted::prepare(&base, &hints, &enclave)?,
    };
    warn_of_new_entries(&gained);
    let user = hints.user.clone().map(|it| choose_way(it, &base, &hints.encrypted_directories));

    let chosen = hints.log_directory.as_deref().map(Path::new).or(options.output.as_deref());
    let logs =
        (config.flags & flags::TRANSLATOR_LOGS != 0).then(|| chosen.unwrap_or(Path::new(".")));
    let launch = Launch {
        log_directory: logs.map(create_directory).transpose()?,
        image_settings: ImageSettings {
            is_signed: true,
            only_checks_keys: options.only_check_keys,
            base_directory: base,
            private_folders: hints.private_folders,
            format_1_directories,
            key_servers: match options.key_server.is_empty() {
                true => {
                    hints.key_server.iter().flat_map(|it| it.split(',')).map(Into::into).collect()
                }
                false => options.key_server.clone(),
            },
            replica: options.replica.clone(),
        },
        policy_options,
        ..super::launch(&options)?
    };
    let manifest = enclave.manifest();
    let image = Image {
        config,
        segments: enclave.segments,
        sigstruct,
        catalog,
        #[cfg(feature = "test-hooks")]
        impostor: None,
    };
    Ok(Prepared {
        platform,
        image,
        launch,
        entries: hints.entries,
        manifest,
        user,
        dies_with_parent: false,
        debugging,
    })
}

/// Says whether root is really to become the user, who then gets the volumes that are still empty.
fn choose_way(user: User, base: &Path, encrypted: &[String]) -> (User, bool) {
    let is_real = user::can_become(&user, base);
    if is_real {
        let empty = encrypted
            .iter()
            .map(|it| base.join(it))
            .filter(|it| it.read_dir().is_ok_and(|mut it| it.next().is_none()));
        empty.for_each(|it| _ = std::os::unix::fs::chown(it, Some(user.id), Some(user.group)));
    } else if rustix::process::geteuid().is_root() && user.id != 0 {
        say(format_args!(
            "warning: the user {} cannot reach {}, so the program has only that user's numbers, and root's files\n  \
             help: let all users search that folder and those above it, or start Ratel as an ordinary user",
            user.id,
            base.display()
        ));
    }
    (user, is_real)
}

fn check_options(options: &RunOptions, is_debug: bool) -> Result<(), Failure> {
    let first_given = |all: &[(bool, &'static str, &'static str)]| {
        all.iter().find(|(is_given, ..)| *is_given).map(|(_, option, key)| (*option, *key))
    };
    let (choices, profiler) = (&options.choices, &options.profiler);
    let leaking = first_given(&[
        (options.strace, "--strace", ""),
        (options.backtrace, "--backtrace", ""),
        (options.gdb.is_some(), "--gdb", ""),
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
        (choices.aex_notify, "--aex-notify", "aex_notify"),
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

fn choose_backend(options: &RunOptions, is_debug: bool) -> Result<Backend, Failure> {
    let backend = options.backend.unwrap_or_else(default_backend);
    match (backend, options.backend) {
        (Backend::Sim, None) if !is_debug => {
            return Err(Failure::new(
                "this machine has no SGX, and a release image never falls back to the simulator",
                "see `ratel info`; or add --backend sim, which protects nothing",
            ));
        }
        (Backend::Sim, None) => say(SIMULATOR_WARNING),
        // A variable can be left over from a test.
        (Backend::Sim, _) if options.is_backend_from_variable && !is_debug => {
            say("warning: RATEL_BACKEND puts this release image on the simulator, which protects \
             nothing (--backend sim hides this line)")
        }
        (Backend::Sgx, _) if is_debug => warn_of_debugging(),
        _ => {}
    }
    Ok(backend)
}

fn warn_of_new_entries(gained: &[PathBuf]) {
    let Some((first, others)) = gained.split_first() else { return };
    let more =
        if others.is_empty() { String::new() } else { format!(", nor {} more", others.len()) };
    say(format_args!(
        "warning: a trusted directory has gained entries since the image was signed, so the program \
         cannot see {first:?}{more}\n  \
         help: sign again; or, for files that come and go, list the directory in `plain` or `encrypted`"
    ));
}
