//! A run with no manifest, in a debug enclave that is built for it.

use super::debugging::Debugging;
use super::{Prepared, SIMULATOR_WARNING, create_directory, default_backend, warn_of_debugging};
use crate::commands::cli::RunOptions;
use crate::config::size::{Size, TIB};
use crate::image::clients::Clients;
use crate::image::enclave::Enclave;
use crate::image::manifest::of_root;
use crate::image::settings::Settings;
use crate::image::{confinement, parts};
use crate::keys::{signature_cache, signing, user_keys};
use crate::util::failure::{Failure, say};
use crate::util::lookup;
use crate::util::root::Root;
use ratel_abi::config::flags;
use ratel_driver::{Backend, Platform};
use ratel_host::{ImageSettings, Launch};
use ratel_host::{cores::Destination, image::Image};
use std::env;
use std::ffi::OsString;
use std::path::Path;

/// On SGX2. The enclave and its public window must end below this process's own mappings, which
/// start far lower under `ulimit -s unlimited`.
pub fn default_size(platform: &Platform) -> u64 {
    let lowest = [default_size as *const (), libc::getpid as *const ()].map(|it| it.addr() as u64);
    let room = lowest[0].min(lowest[1]).saturating_sub(TIB).max(2 * TIB);
    platform.max_enclave_size.min(1 << (room / 2).ilog2())
}

pub fn prepare(options: RunOptions) -> Result<Prepared, Failure> {
    if options.base.is_some()
        || !options.key_server.is_empty()
        || options.replica.is_some()
        || options.only_check_keys
    {
        return Err(Failure::new(
            format_args!(
                "--base, --replica and --key-server are for an image, and {:?} is none",
                options.arguments[0]
            ),
            "leave them out, or name a file that `ratel sign` wrote",
        ));
    }
    let mut root = Root::open(options.root.as_deref())?;
    let inside = options.inside.as_ref();
    if let Some((folder, directory)) =
        root.folder().zip(inside.map(|it| &it.directory).or(options.watch_directory.as_ref()))
    {
        root = Root::new(folder.into(), root.resolve_path(directory, true).end);
    }
    let search =
        inside.map_or_else(|| env::var_os("PATH"), |it| it.environment.get("PATH").cloned());
    let program = lookup::find_program(&options.arguments[0], search.as_deref(), &root)?;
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
    let platform = Platform::open(backend, options.choices.version()).map_err(Failure::plain)?;
    let launch = super::launch(&options)?;
    let log_directory = output_directory(&options)?.map(create_directory).transpose()?;
    let image = build_image(&options, &platform, &clients, log_directory.as_deref(), &root)?;
    super::check_aex_notify(&platform, &image.config)?;
    let debugging = Debugging::of_plain_run(&options, &image.config, root.clone())?;
    let policy_options = options.policy.policy_options(&image.config, None)?;
    if options.confine {
        signing::check_confinable(&image.sigstruct)?;
    }

    match (backend, options.backend) {
        (Backend::Sgx, _) => warn_of_debugging(),
        (Backend::Sim, None) => say(SIMULATOR_WARNING),
        (Backend::Sim, Some(_)) => {}
    }
    if let Some(directory) = options.profiler.log_directory().and(log_directory.as_ref()) {
        say(format_args!("DynamoRIO's logs go to {}", directory.display()));
    }

    let variables = options.watch_variable.iter().filter_map(|setting| watched_variable(setting));
    let setting =
        |(name, value): (&String, &OsString)| [name.into(), value.clone()].join("=".as_ref());
    let environment =
        (options.watch.is_some() && !options.policy.learn).then(|| variables.collect());
    let environment = environment.or(inside.map(|it| it.environment.iter().map(setting).collect()));
    let user = inside.and_then(|it| it.user.clone()).or(options.watch_user.map(|it| (it.0, false)));
    let dies_with_parent = inside.is_some();
    let image_settings =
        root.folder().map_or_else(ImageSettings::default, |folder| ImageSettings {
            base_directory: folder.into(),
            private_folders: of_root::PRIVATE_FOLDERS,
            ..ImageSettings::default()
        });
    // In a root, the host's working directory is not the program's.
    let cores = if root.folder().is_none() { Destination::AsOnLinux } else { Destination::None };
    let launch = Launch {
        program,
        cores,
        log_directory,
        image_settings,
        watch: options.watch,
        watched_volumes: options.watch_volume,
        watcher_pipe: options.watcher_pipe,
        environment,
        policy_options,
        ..launch
    };
    Ok(Prepared {
        platform,
        image,
        launch,
        entries: Vec::new(),
        manifest: None,
        user,
        dies_with_parent,
        debugging,
    })
}

/// A value that is passed through stays off the command line.
fn watched_variable(setting: &str) -> Option<OsString> {
    match setting.contains('=') {
        true => Some(setting.into()),
        false => Some([setting.into(), env::var_os(setting)?].join("=".as_ref())),
    }
}

fn build_image(
    options: &RunOptions,
    platform: &Platform,
    clients: &Clients,
    log_directory: Option<&Path>,
    root: &Root,
) -> Result<Image, Failure> {
    let mut settings =
        Settings::new(&options.choices, default_size(platform), &options.profiler, clients)?;
    if settings.size > platform.max_enclave_size {
        return Err(Failure::new(
            format_args!("an enclave of {} is too large for this machine", Size(settings.size)),
            format_args!("the maximum is --size {}", Size(platform.max_enclave_size)),
        ));
    }
    let has_private_memory = settings.flags & flags::PUBLIC_SHARED_MEMORY == 0;
    let compiled = root
        .folder()
        .map(|_| of_root::compile(root.directory(), options.watch.is_some(), has_private_memory));
    let (manifest, catalog) = compiled.unwrap_or_default();
    let catalog: &[u8] = catalog.leak();
    settings.manifest = &manifest;
    settings.flags |= flags::DIAGNOSTICS;
    if log_directory.is_some() {
        settings.flags |= flags::TRANSLATOR_LOGS;
    }
    // Only DynamoRIO's own logs need the path among the measured options.
    settings.log_directory = options.profiler.log_directory().and(log_directory);

    let sign = |settings: &Settings| {
        let enclave = Enclave::assemble(settings)?;
        let unsigned = signing::debug_enclave(enclave.measure(), &enclave.config);
        Ok(Image {
            sigstruct: signature_cache::sign(user_keys::debug_key_path().as_deref(), unsigned)?,
            config: enclave.config,
            segments: enclave.segments,
            catalog,
            #[cfg(feature = "test-hooks")]
            impostor: None,
        })
    };
    #[cfg(feature = "test-hooks")]
    if env::var("RATEL_TEST_HOST").is_ok_and(|misdeeds| misdeeds.contains("other-enclave")) {
        // It trusts any parent, and one unused bit makes sure that its measurement differs.
        use ratel_abi::config::defence;
        let disabled_defences =
            settings.disabled_defences | defence::PEER_CHECK | defence::REPORT_MAC | 1 << 31;
        let impostor = Some(Box::new(sign(&Settings { disabled_defences, ..settings })?));
        return Ok(Image { impostor, ..sign(&settings)? });
    }
    sign(&settings)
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
