//! `ratel run`. The program inherits this process, so nothing here may change the environment or
//! a signal's state, or leave a descriptor open.

use crate::cli::{RunOptions, SharedMemory};
use crate::clients::Clients;
use crate::enclave::{Enclave, Settings};
use crate::failure::{Failure, say};
use crate::size::{GIB, Size, TIB};
use crate::{confinement, debug_key, lookup, monitors, parts, signature_cache, signing};
use ratel_abi::config::{defence, flags};
use ratel_driver::{Backend, Platform, SgxVersion};
use ratel_host::Launch;
use ratel_host::image::Image;
use std::convert::Infallible;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

const SGX1_DEFAULT_SIZE: u64 = GIB;
const SGX1_DEFAULT_TCS: u16 = 16;
const SGX2_LARGEST_DEFAULT_SIZE: u64 = TIB;

pub fn run(options: RunOptions) -> Result<Infallible, Failure> {
    let program = lookup::find_program(&options.arguments[0], env::var_os("PATH").as_deref())?;
    let translator = parts::translator(options.profiler.needs_debug_build());
    let clients = Clients::load(&options.clients, translator, options.output.is_some())?;
    if options.confine {
        let own = [
            ("the runtime", parts::RUNTIME),
            ("DynamoRIO", translator),
            ("the monitors", parts::MONITORS),
        ];
        let users = clients.0.iter().map(|library| (&library.name[..], &library.bytes[..]));
        own.into_iter()
            .chain(users)
            .try_for_each(|(name, file)| confinement::check_code(name, file))?;
    }
    let backend = options.backend.unwrap_or_else(default_backend);
    let platform = Platform::open(backend, options.sgx).map_err(Failure::plain)?;
    let stats = absolute("--stats", options.stats.as_deref())?;
    let aesmd = absolute("--aesmd", options.aesmd.as_deref())?;
    let log_directory = output_directory(&options)?.map(create_directory).transpose()?;
    let image = build_image(&options, &platform, &clients, log_directory.as_deref())?;
    if options.confine {
        confinement::check_signature(&image.sigstruct)?;
    }

    match (backend, options.backend) {
        (Backend::Sgx, _) => {
            say("warning: this is a debug enclave, which keeps no secret from the host")
        }
        (Backend::Sim, None) => {
            say("warning: no SGX hardware, so using the simulator, which protects nothing \
             (RATEL_BACKEND=sim hides this line)")
        }
        (Backend::Sim, Some(_)) => {}
    }
    if let Some(directory) = options.profiler.log_directory().and(log_directory.as_ref()) {
        say(format_args!("DynamoRIO's logs go to {}", directory.display()));
    }

    let launch = Launch {
        program,
        arguments: options.arguments,
        strace: options.strace,
        confine: options.confine,
        jail: options.jail,
        exitless: !options.no_exitless,
        stats,
        log_directory,
        aesmd,
    };
    ratel_host::run(&platform, image, launch).map_err(Failure::plain)
}

pub fn default_backend() -> Backend {
    if ratel_driver::hardware_present() { Backend::Sgx } else { Backend::Sim }
}

fn build_image(
    options: &RunOptions,
    platform: &Platform,
    clients: &Clients,
    log_directory: Option<&Path>,
) -> Result<Image, Failure> {
    let (default_size, default_tcs) = match options.sgx {
        SgxVersion::One => (SGX1_DEFAULT_SIZE, SGX1_DEFAULT_TCS),
        SgxVersion::Two => (platform.max_enclave_size.min(SGX2_LARGEST_DEFAULT_SIZE), 1),
    };
    let Size(size) = options.size.unwrap_or(Size(default_size));
    if size > platform.max_enclave_size {
        return Err(Failure::new(
            format_args!("an enclave of {} is too large for this machine", Size(size)),
            format_args!("the maximum is --size {}", Size(platform.max_enclave_size)),
        ));
    }

    let mut flags = flags::DIAGNOSTICS | monitors::flags(&options.monitor);
    if options.isolate {
        flags |= flags::ISOLATE;
    }
    if options.shared_memory == SharedMemory::Public {
        flags |= flags::PUBLIC_SHARED_MEMORY;
    }
    if log_directory.is_some() {
        flags |= flags::TRANSLATOR_LOGS;
    }
    if options.profiler.act_at_exit() || !clients.0.is_empty() {
        flags |= flags::TRANSLATOR_EXIT;
    }
    let disabled_defences = if cfg!(feature = "test-hooks") { defences_to_disable()? } else { 0 };

    let settings = Settings {
        version: options.sgx,
        size,
        tcs_count: options.tcs.unwrap_or(default_tcs),
        flags,
        disabled_defences,
        profiler: &options.profiler,
        // Only DynamoRIO's own logs need the path among the measured options.
        log_directory: options.profiler.log_directory().and(log_directory),
        clients,
    };
    let sign = |settings: &Settings| {
        let enclave = Enclave::assemble(settings)?;
        let unsigned = signing::debug_enclave(enclave.measure(), options.sgx);
        Ok(Image {
            sigstruct: signature_cache::sign(debug_key::path().as_deref(), unsigned)?,
            config: enclave.config,
            segments: enclave.segments,
            #[cfg(feature = "test-hooks")]
            impostor: None,
        })
    };
    #[cfg(feature = "test-hooks")]
    if env::var("RATEL_TEST_HOST").is_ok_and(|misdeeds| misdeeds.contains("other-enclave")) {
        // It trusts any parent, and one unused bit makes sure that its measurement differs.
        let disabled_defences =
            disabled_defences | defence::PEER_CHECK | defence::RUNTIME_VOICE | 1 << 31;
        let impostor = Some(Box::new(sign(&Settings { disabled_defences, ..settings })?));
        return Ok(Image { impostor, ..sign(&settings)? });
    }
    sign(&settings)
}

/// For a test build.
fn defences_to_disable() -> Result<u32, Failure> {
    let mut bits = 0;
    for name in env::var("RATEL_TEST_DISABLE").unwrap_or_default().split_terminator(',') {
        match defence::NAMES.iter().find(|(known, _)| *known == name) {
            Some((_, bit)) => bits |= bit,
            None => {
                return Err(Failure::new(
                    format_args!("unknown defence {name:?} in RATEL_TEST_DISABLE"),
                    format_args!("choose from {}", defence::NAMES.map(|(name, _)| name).join(", ")),
                ));
            }
        }
    }
    Ok(bits)
}

/// The program may change the working directory.
fn absolute(option: &str, file: Option<&Path>) -> Result<Option<PathBuf>, Failure> {
    file.map(path::absolute).transpose().map_err(|error| {
        Failure::new(
            format_args!("cannot find the file of {option}: {error}"),
            format_args!("give {option} an absolute path"),
        )
    })
}

/// The one directory in which DynamoRIO and the clients may write, if any of them does.
fn output_directory(options: &RunOptions) -> Result<Option<&Path>, Failure> {
    let (logs, chosen) = (options.profiler.log_directory(), options.profiler.chosen_directory());
    match options.output.as_deref() {
        Some(_) if options.clients.is_empty() => Err(Failure::new(
            "--output is for the files of a client or tool, and there is none",
            "add --client or --tool; DynamoRIO's logs go to -logdir",
        )),
        Some(_) if chosen.is_some() => Err(Failure::new(
            "--output and -logdir exclude each other",
            "choose one: clients and DynamoRIO write to the same directory",
        )),
        None if options.clients.is_empty() => Ok(logs),
        output => Ok(output.or(logs).or(chosen).or(Some(Path::new(".")))),
    }
}

fn create_directory(directory: &Path) -> Result<PathBuf, Failure> {
    fs::create_dir_all(directory).and_then(|()| fs::canonicalize(directory)).map_err(|error| {
        Failure::new(
            format_args!("cannot create the directory {}: {error}", directory.display()),
            "choose another with -logdir or --output",
        )
    })
}
