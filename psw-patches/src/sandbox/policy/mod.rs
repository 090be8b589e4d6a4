//! The host's side of a run's policies. It applies the enclave's matcher once more, sees to the limits,
//! and keeps the evidence.

mod calls;
mod incidents;
mod kernel;
pub(crate) mod ocalls;
mod pins;
mod places;
mod reach;
mod warden;

pub(crate) use calls::Request;
pub(crate) use incidents::Denials;
pub use incidents::as_json;
pub use kernel::Superset;

use crate::os::descriptors::Hidden;
use crate::os::error::{Error, failed};
use crate::services::ledger::Ledger;
use crate::services::signed::Surroundings;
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
pub struct Orders {
    pub measured: Option<Bundle>,
    pub given: Vec<Bundle>,
    pub handler: Option<PathBuf>,
    pub audit_log: Option<PathBuf>,
    pub receipts: Option<PathBuf>,
    pub nonce: Vec<u8>,
    pub learns: bool,
}

impl Orders {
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
    hidden: &'static Hidden,
    pub ledger: Option<&'static Ledger>,
    handler: Option<OwnedFd>,
    /// The audit log, and the receipts.
    evidence: [Option<File>; 2],
    /// The real paths of those three.
    guarded: Vec<Vec<u8>>,
    /// Directories in which the rules do not hold, since only Ratel uses them.
    own_places: Vec<Vec<u8>>,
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

fn open_evidence(hidden: &Hidden, path: &Path) -> Result<File, Error> {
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
fn open_handler(hidden: &Hidden, path: &Path) -> Result<OwnedFd, Error> {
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
        orders: &Orders,
        surroundings: &Surroundings,
        log_directory: Option<&Path>,
        hidden: &'static Hidden,
        private: Option<&Path>,
    ) -> Result<Option<Self>, Error> {
        if orders.policies().next().is_none() {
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
            orders.bundles().filter(|_| !is_switched_off("no-host-policy")).map(for_host).collect(),
        );
        let open = |path: &Option<PathBuf>| {
            path.as_ref().map(|path| open_evidence(hidden, path)).transpose()
        };
        let handler = orders.handler.as_ref().map(|path| open_handler(hidden, path)).transpose()?;
        let evidence = [open(&orders.audit_log)?, open(&orders.receipts)?];
        let own_places = Vec::from_iter(private.into_iter().chain(log_directory));

        let (limits, is_enclosed) = (matcher.limits(), matcher.policies().any(Policy::encloses));
        let interval = matcher
            .policies()
            .filter_map(|it| Some(Duration::from_millis(it.receipts?.interval)))
            .min();
        let enclose = || {
            let ledger = Ledger::new(limits)?;
            warden::start(&ledger, interval, hidden).map(|()| &*Box::leak(Box::new(ledger)))
        };
        let ledger = is_enclosed.then(enclose).transpose();
        let ledger = ledger.map_err(failed("start the policy's warden", "raise `ulimit -u`"))?;

        let needs = needs(surroundings, log_directory, &own_places);
        for (bundle, origin) in orders.bundles().filter(|_| !is_switched_off("no-kernel-policy")) {
            let applied = Superset::of(bundle, origin).apply(&needs);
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
            guarded: [&orders.handler, &orders.audit_log, &orders.receipts]
                .into_iter()
                .flatten()
                .filter(|path| !is_device(path))
                .filter_map(|it| real(it))
                .collect(),
            own_places: own_places.into_iter().filter_map(real).collect(),
            has_manifest: !surroundings.base_directory.as_os_str().is_empty(),
            is_alone,
            traps,
            learns: orders.learns,
            matcher,
            hidden,
            ledger,
            handler,
            evidence,
        }))
    }
}

fn needs(surroundings: &Surroundings, log_directory: Option<&Path>, own_places: &[&Path]) -> Needs {
    let connects = surroundings.key_server.is_some();
    // A private directory is removed at the end.
    let removable = own_places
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
