//! The host's side of a run's policies. It applies the enclave's matcher once more, sees to the limits,
//! and keeps the evidence.

mod calls;
mod incidents;
mod kernel;
mod limit_monitor;
pub(crate) mod ocalls;
mod other_processes;
mod paths;
mod pins;

pub(crate) use calls::Request;
pub(crate) use incidents::Denials;
pub use incidents::as_json;
pub use kernel::KernelRules;

use crate::os::descriptors::HiddenFds;
use crate::os::error::{Error, failed};
use crate::services::shared_usage::SharedUsage;
use crate::services::signed::ImageSettings;
use kernel::Needs;
use ratel_policy::{Action, Bundle, Files, Matcher, Origin, Policy, Rules};
use rustix::fs::{FileType, Mode, OFlags};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

/// In place of a call's name: the runtime has opened a file for itself.
pub const LOADING: &str = "loading";

/// What the command line and the image say of policies.
#[derive(Clone, Default)]
pub struct PolicyOptions {
    pub measured: Option<Bundle>,
    pub given: Vec<Bundle>,
    pub handler: Option<PathBuf>,
    pub audit_log: Option<PathBuf>,
    pub receipts: Option<PathBuf>,
    pub nonce: Vec<u8>,
    pub learns: bool,
}

impl PolicyOptions {
    fn bundles(&self) -> impl Iterator<Item = (&Bundle, Origin)> {
        let given = self.given.iter().map(|bundle| (bundle, Origin::Host));
        self.measured.iter().map(|bundle| (bundle, Origin::Manifest)).chain(given)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.bundles().map(|(bundle, _)| &bundle.policy)
    }
}

pub(crate) struct Enforcer {
    matcher: Matcher,
    hidden: &'static HiddenFds,
    pub shared_usage: Option<&'static SharedUsage>,
    handler: Option<OwnedFd>,
    /// The audit log, and the receipts.
    evidence: [Option<File>; 2],
    /// The real paths of those three.
    guarded: Vec<Vec<u8>>,
    /// Directories in which the rules do not hold, since only Ratel uses them.
    own_directories: Vec<Vec<u8>>,
    has_manifest: bool,
    is_alone: bool,
    traps: bool,
    learns: bool,
}

fn is_switched_off(_layer: &str) -> bool {
    cfg_select! {
        feature = "test-hooks" => crate::os::test_hooks::does(_layer),
        _ => false,
    }
}

/// What is not there yet is taken as it is written.
pub fn real_on_host(path: &Path) -> PathBuf {
    let path = path::absolute(path).unwrap_or(path.into());
    let real = path
        .ancestors()
        .find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)));
    let real = real.filter(|_| !path.starts_with("/proc/self")).unwrap_or(path);
    let own = real.strip_prefix(format!("/proc/{}", std::process::id()));
    own.map_or(real.clone(), |rest| Path::new("/proc/self").join(rest)).components().collect()
}

fn real(path: &Path) -> Option<Vec<u8>> {
    Some(fs::canonicalize(path).ok()?.into_os_string().into_vec())
}

/// Such as `/dev/null`, which the program needs too.
fn is_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.file_type().is_char_device())
}

fn open_evidence(hidden: &HiddenFds, path: &Path) -> Result<File, Error> {
    let open = || match File::options().append(true).create(true).open(path)? {
        file if file.metadata()?.len() > 0 => Err(io::Error::other("it holds another run's")),
        file => Ok([file]),
    };
    let what = format!("write evidence to {}", path.display());
    hidden
        .open(open)
        .map(|[file]| file.into())
        .map_err(failed(what, "name a new file, where you may write"))
}

/// It is held by its file, so that the program cannot put another in its place.
fn open_handler(hidden: &HiddenFds, path: &Path) -> Result<OwnedFd, Error> {
    let open = || match rustix::fs::open(path, OFlags::PATH, Mode::empty())? {
        file if FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode) == FileType::Socket => {
            Ok([file])
        }
        _ => Err(io::Error::other("it is no socket")),
    };
    let what = format!("use the handler {}", path.display());
    hidden
        .open(open)
        .map(|[file]| file)
        .map_err(failed(what, "start it first: it listens on a Unix stream socket"))
}

impl Enforcer {
    /// The calling thread must be the process's only one. `None` for a run with no policy.
    pub fn begin(
        policy_options: &PolicyOptions,
        image_settings: &ImageSettings,
        log_directory: Option<&Path>,
        hidden: &'static HiddenFds,
        private: Option<&Path>,
    ) -> Result<Option<Self>, Error> {
        if policy_options.policies().next().is_none() {
            return Ok(None);
        }
        let for_host = |(bundle, origin): (&Bundle, Origin)| {
            let mut bundle = bundle.clone();
            if origin == Origin::Manifest {
                // Its paths are the enclave's.
                bundle.policy.files = Files::default();
            }
            Rules::new(bundle, origin)
        };
        let matcher = Matcher::new(
            policy_options
                .bundles()
                .filter(|_| !is_switched_off("no-host-policy"))
                .map(for_host)
                .collect(),
        );
        let open = |path: &Option<PathBuf>| {
            path.as_ref().map(|path| open_evidence(hidden, path)).transpose()
        };
        let handler =
            policy_options.handler.as_ref().map(|path| open_handler(hidden, path)).transpose()?;
        let evidence = [open(&policy_options.audit_log)?, open(&policy_options.receipts)?];
        let own_directories = Vec::from_iter(private.into_iter().chain(log_directory));

        let (limits, is_enclosed) =
            (matcher.limits(), matcher.policies().any(Policy::tracks_processes));
        let interval = matcher
            .policies()
            .filter_map(|it| Some(Duration::from_millis(it.receipts?.interval)))
            .min();
        let enclose = || {
            let shared_usage = SharedUsage::new(limits)?;
            limit_monitor::start(&shared_usage, interval, hidden)
                .map(|()| &*Box::leak(Box::new(shared_usage)))
        };
        let shared_usage = is_enclosed.then(enclose).transpose();
        let shared_usage = shared_usage
            .map_err(failed("start the policy's limit monitor", "raise `ulimit -u`"))?;

        let needs = needs(image_settings, log_directory, &own_directories);
        for (bundle, origin) in
            policy_options.bundles().filter(|_| !is_switched_off("no-kernel-policy"))
        {
            let applied = KernelRules::of(bundle, origin).apply(&needs);
            if !applied.map_err(failed(
                "have the kernel enforce the policy",
                "use a kernel with seccomp filters",
            ))? {
                hidden.say("warning: this kernel has no Landlock, so only Ratel enforces the policy's paths");
            }
        }
        let traps =
            matcher.policies().flat_map(Policy::actions).any(|action| action == Action::Trap);
        let is_alone = matcher.policies().any(|policy| policy.process.is_alone);
        Ok(Some(Self {
            guarded: [&policy_options.handler, &policy_options.audit_log, &policy_options.receipts]
                .into_iter()
                .flatten()
                .filter(|path| !is_device(path))
                .filter_map(|it| real(it))
                .collect(),
            own_directories: own_directories.into_iter().filter_map(real).collect(),
            has_manifest: !image_settings.base_directory.as_os_str().is_empty(),
            is_alone,
            traps,
            learns: policy_options.learns,
            matcher,
            hidden,
            shared_usage,
            handler,
            evidence,
        }))
    }
}

fn needs(
    image_settings: &ImageSettings,
    log_directory: Option<&Path>,
    own_directories: &[&Path],
) -> Needs {
    let connects = !image_settings.key_servers.is_empty();
    // A private directory is removed at the end.
    let removable = own_directories
        .iter()
        .map(|it| it.parent().filter(|_| Some(*it) != log_directory).unwrap_or(it));
    let write = Vec::from_iter(
        ["/dev/null", "/dev/sgx_enclave"]
            .map(Path::new)
            .into_iter()
            .chain(removable)
            .map(PathBuf::from),
    );
    let for_names = ["/etc", "/run", "/usr/lib", "/lib"].into_iter().filter(|_| connects);
    let read = for_names.chain(["/proc"]).map(PathBuf::from).chain(write.clone()).collect();
    Needs { read, write, connects }
}
