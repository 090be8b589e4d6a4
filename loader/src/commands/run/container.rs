//! `ratel run --container`. The run has a copy of the image's files to itself, which this process
//! removes when the run has ended.

use crate::commands::cli::RunOptions;
use crate::commands::forward_signals::{SignalForwarder, shell_status};
use crate::commands::watching::await_orphans;
use crate::container::{Container, Owners, folder::Scratch, user};
use crate::util::failure::Failure;
use ratel_host::User;
use rustix::process::{getpid, set_child_subreaper};
use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;

/// What the image's configuration says of a run.
pub struct Inside {
    pub directory: PathBuf,
    pub environment: BTreeMap<String, OsString>,
    /// With whether root is really to become it.
    pub user: Option<(User, bool)>,
}

/// Calls `run` in a child, with options for `--root`. Without `--container` it only calls it.
pub fn in_container(
    mut options: RunOptions,
    run: impl FnOnce(RunOptions) -> Result<u8, Failure>,
) -> Result<u8, Failure> {
    let Some(source) = &options.container else { return run(options) };
    let container = Container::fetch(source, "".as_ref(), None)?;
    options.arguments = container.command(options.entrypoint.as_deref(), &options.arguments)?;
    let mut scratch = Scratch::new()?;
    let (root, anyone) = (scratch.root(), User { id: 1, group: 1, groups: Vec::new() });
    let is_real = user::can_become(&anyone, &env::temp_dir());
    container.unpack(&root, if is_real { Owners::Kept } else { Owners::Own })?;
    scratch.add_hosts_files()?;
    let user = container.user().map(|it| user::find(&root, it)).transpose()?;
    user.as_ref().filter(|_| is_real).inspect(|it| scratch.give_to(it.id));
    let mut environment = BTreeMap::from_iter(
        container.environment(&root).into_iter().map(|(name, it)| (name, it.into())),
    );
    for setting in io::stdin()
        .is_terminal()
        .then_some("TERM")
        .into_iter()
        .chain(options.env.iter().map(String::as_str))
    {
        let given = setting.split_once('=').map(|(name, value)| (name.into(), value.into()));
        environment.extend(given.or_else(|| Some((setting.into(), env::var_os(setting)?))));
    }
    let user = user.map(|it| (it, is_real));
    (options.root, options.inside) =
        (Some(root), Some(Inside { directory: container.directory(), environment, user }));

    let cannot_start = |error: io::Error| {
        Failure::new(format_args!("cannot start the run: {error}"), "raise `ulimit -u`")
    };
    set_child_subreaper(Some(getpid())).map_err(|error| cannot_start(error.into()))?;
    let Some(child) = ratel_host::fork().map_err(cannot_start)? else {
        scratch.lock = None;
        std::mem::forget(scratch);
        return run(options);
    };
    let mut forwarder = SignalForwarder::catch().map_err(cannot_start)?;
    let status = ExitStatus::from_raw(forwarder.reap_until(child));
    await_orphans(&mut forwarder);
    drop(scratch);
    status.signal().inspect(|_| ratel_host::die_as(status.into_raw()));
    Ok(shell_status(status))
}
