//! `--gdb` and `--core`. Each has a helper process, which starts before the run gives up any rights.

use crate::commands::cli::RunOptions;
use crate::image::manifest::InMemory;
use crate::util::failure::{Failure, say};
use crate::util::root::Root;
use ratel_abi::config::{Config, flags};
use ratel_abi::manifest::Manifest;
use ratel_catalog::Mount;
use ratel_catalog::walk::{self, Node, ResolvedPath};
use ratel_debugger::{Listener, Locate};
use ratel_host::Launch;
use ratel_host::cores::{self, Destination};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub struct Debugging {
    gdb: Option<(String, Locate)>,
    core: Option<PathBuf>,
}

impl Debugging {
    pub fn of_plain_run(
        options: &RunOptions,
        config: &Config,
        root: Root,
    ) -> Result<Self, Failure> {
        Self::new(options, config, Box::new(move |path| Some(root.locate(path, true))))
    }

    pub fn of_image(
        options: &RunOptions,
        config: &Config,
        manifest: Option<Manifest>,
        catalog: &'static [u8],
        base: PathBuf,
    ) -> Result<Self, Failure> {
        let Manifest { catalog: root, directory, core_key, .. } = manifest.unwrap_or_default();
        let is_wanted = options.gdb.is_some() || options.core.is_some();
        if is_wanted && config.flags & flags::KNOWS_DEBUGGERS == 0 {
            return Err(Failure::new(
                "this image is from an earlier Ratel, which had neither --gdb nor --core",
                "sign it again",
            ));
        } else if options.core.is_some()
            && core_key.is_empty()
            && config.flags & flags::DIAGNOSTICS == 0
            && !super::insists()
        {
            return Err(Failure::new(
                "a release image refuses --core unless its manifest names a key to encrypt the core to",
                "make one with `ratel crypt keygen --pair owner.key`, and sign again with: core_key = \"owner.key.pub\"",
            ));
        }
        let locate = move |path: &Path| {
            let mut catalog = InMemory(catalog);
            let top = ResolvedPath::top(&mut catalog, root.top);
            let place =
                walk::resolve(&mut catalog, top, &directory, path.as_os_str().as_bytes(), true)
                    .ok()?;
            let on_host = [place.host_root(), place.beneath()].concat();
            let is_in_the_clear = matches!(place.node, Node::File(_) | Node::Mounted(Mount::Plain));
            is_in_the_clear.then(|| base.join(OsStr::from_bytes(&on_host)))
        };
        Self::new(options, config, Box::new(locate))
    }

    fn new(options: &RunOptions, config: &Config, locate: Locate) -> Result<Self, Failure> {
        if options.gdb.is_some() && config.clients.size() != 0 {
            return Err(Failure::new(
                "--gdb cannot be used with a client or a tool, which may keep the program's registers elsewhere",
                "leave those out while you debug",
            ));
        }
        if let Some(file) = &options.core {
            cores::check_name(file).map_err(|error| {
                Failure::new(
                    format_args!("cannot write a core to {}: {error}", file.display()),
                    "give --core another name, in a directory that you may write to",
                )
            })?;
        }
        Ok(Self { gdb: options.gdb.clone().map(|it| (it, locate)), core: options.core.clone() })
    }

    pub fn start(self, launch: &mut Launch) -> Result<(), Failure> {
        let cannot_start = |error| {
            Failure::new(
                format_args!("cannot start a helper process: {error}"),
                "raise `ulimit -u`",
            )
        };
        if let Some(file) = self.core {
            launch.cores = Destination::Helper(cores::start_helper(&file).map_err(cannot_start)?);
        }
        let Some((address, locate)) = self.gdb else { return Ok(()) };
        let listener = Listener::bind(&address).map_err(|error| {
            Failure::new(
                format_args!("cannot wait for gdb at {address}: {error}"),
                "give --gdb a free port, HOST:PORT, or a short path at which there is no file yet",
            )
        })?;
        if listener.is_public() {
            say(format_args!("warning: whoever reaches {listener} can run any code as you"));
        }
        launch.debugger = Some(ratel_debugger::start(listener, locate).map_err(cannot_start)?);
        Ok(())
    }
}
