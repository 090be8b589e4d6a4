//! What seccomp and Landlock enforce beneath a policy, on the host itself. It is coarser, since they
//! know no patterns and no addresses, and since the host has needs of its own.

use landlock::{ABI, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, PathFd, Ruleset};
use landlock::{RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope};
use ratel_policy::network::Endpoint;
use ratel_policy::{Action, Allowed, Bundle, Origin, Rules, calls, paths};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::{env, io};

const MOST_PORTS: usize = 1024;

/// Neither Ratel nor the program ever needs the kernel to make these.
const NEVER: &str = "execve ptrace bpf io_uring_setup perf_event_open open_by_handle_at init_module \
    finit_module delete_module kexec_load kexec_file_load reboot fsopen open_tree move_mount";

/// Ratel makes these only for the program, so the kernel can refuse them if the policy does.
const ONLY_FORWARDED: &str = "bind listen accept accept4 sendmmsg recvmmsg mkdir mkdirat symlink \
    symlinkat link mknod mknodat truncate chown fchown lchown fchownat setxattr lsetxattr fsetxattr \
    removexattr lremovexattr fremovexattr inotify_add_watch sync syncfs shmget semget semop \
    semtimedop msgget msgsnd msgrcv msgctl mq_open mq_unlink add_key request_key keyctl mount \
    umount2 chroot pivot_root setns swapon swapoff acct syslog vhangup sethostname setdomainname \
    settimeofday clock_settime adjtimex clock_adjtime setuid setreuid setfsuid setgid setregid \
    setfsgid setgroups name_to_handle_at";

/// `None` stands for no restriction.
pub struct KernelRules {
    pub refused_calls: Vec<&'static str>,
    /// With all that lies beneath them.
    pub read: Option<BTreeSet<PathBuf>>,
    pub write: Option<BTreeSet<PathBuf>>,
    /// Ports of TCP.
    pub connect: Option<BTreeSet<u16>>,
    pub bind: Option<BTreeSet<u16>>,
    pub keeps_signals_in: bool,
    pub keeps_abstract_sockets_in: bool,
}

/// What the host itself is still going to use.
pub struct Needs {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub connects: bool,
}

/// Landlock's rules hang on files. So this is a directory or a device that is there, and is going
/// to stay.
fn anchor(start: &Path) -> PathBuf {
    let cannot_go = |directory: &Path| match directory.parent() {
        Some(parent) if parent.parent().is_some() => {
            rustix::fs::access(parent, rustix::fs::Access::WRITE_OK).is_err()
                || env::current_dir().is_ok_and(|own| own.starts_with(directory))
        }
        _ => true,
    };
    let is_device = start.metadata().is_ok_and(|it| it.file_type().is_char_device());
    let is_fit =
        |place: &&Path| is_device || place.is_dir() && (*place != start || cannot_go(place));
    start.ancestors().find(is_fit).unwrap_or(start).components().collect()
}

fn anchors(bundle: &Bundle, list: &Allowed) -> Option<BTreeSet<PathBuf>> {
    let real = |pattern: &String| {
        let start = paths::split(pattern).0;
        let alias = bundle.aliases.binary_search_by(|alias| alias.start.as_str().cmp(start)).ok();
        let alias = alias.map(|at| &bundle.aliases[at]).filter(|alias| !alias.only_denies);
        anchor(OsStr::from_bytes(alias.map_or(start.as_bytes(), |alias| &alias.real)).as_ref())
    };
    Some(list.as_ref()?.iter().map(real).collect())
}

fn outermost(all: BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    all.iter()
        .filter(|path| !path.ancestors().skip(1).any(|it| all.contains(it)))
        .cloned()
        .collect()
}

fn ports(list: &Allowed) -> Option<BTreeSet<u16>> {
    let mut ports = BTreeSet::new();
    for endpoint in list.as_ref()?.iter().filter_map(|text| text.parse().ok()) {
        if let Endpoint::Internet(_, range) = endpoint {
            ports.extend(range.take(MOST_PORTS + 1));
        }
    }
    (ports.len() <= MOST_PORTS).then_some(ports)
}

impl KernelRules {
    pub fn of(bundle: &Bundle, origin: Origin) -> Self {
        let (policy, rules) = (&bundle.policy, Rules::new(bundle.clone(), origin));
        let refuses = |action| matches!(action, Action::Deny(_) | Action::Kill);
        let is_refused =
            |name: &&str| calls::number_of(name).is_some_and(|it| refuses(rules.call(it as u64)));
        let (files, network) = (&policy.files, &policy.network);
        let anchors = |list| {
            anchors(bundle, list).filter(|_| refuses(files.action) && origin == Origin::Host)
        };
        let ports = |list| ports(list).filter(|_| refuses(network.action));
        let with_others = |mut read: BTreeSet<PathBuf>| {
            // Ratel reads what it runs, and Landlock lets no file gain a right by a move.
            read.extend([&files.execute, &files.write].into_iter().filter_map(anchors).flatten());
            outermost(read)
        };
        Self {
            refused_calls: NEVER
                .split(' ')
                .chain(ONLY_FORWARDED.split(' ').filter(is_refused))
                .collect(),
            read: anchors(&files.read).map(with_others),
            write: anchors(&files.write).map(outermost),
            connect: ports(&network.connect),
            bind: ports(&network.bind),
            keeps_signals_in: policy.tracks_processes(),
            keeps_abstract_sockets_in: policy.process.is_alone,
        }
    }

    /// For this thread, and all that it starts. False if the kernel has no Landlock for the files.
    pub fn apply(&self, needs: &Needs) -> io::Result<bool> {
        self.apply_seccomp().map_err(io::Error::other)?;
        self.apply_landlock(needs).map_err(io::Error::other)
    }

    fn apply_seccomp(&self) -> Result<(), seccompiler::Error> {
        let numbers = self.refused_calls.iter().filter_map(|name| calls::number_of(name));
        let rules = numbers.map(|number| (number as i64, Vec::new())).collect();
        let refusal = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, TargetArch::x86_64)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    }

    fn apply_landlock(&self, needs: &Needs) -> Result<bool, landlock::RulesetError> {
        let writing = AccessFs::from_write(ABI::V3) & !AccessFs::Refer;
        let places = [
            (&self.read, &needs.read, AccessFs::ReadFile.into()),
            (&self.write, &needs.write, writing),
        ];
        let connect = self.connect.as_ref().filter(|_| !needs.connects);
        let ports = [(connect, AccessNet::ConnectTcp), (self.bind.as_ref(), AccessNet::BindTcp)];
        let scopes = [
            (self.keeps_signals_in, Scope::Signal),
            (self.keeps_abstract_sockets_in, Scope::AbstractUnixSocket),
        ];

        let (mut ruleset, mut has_rules) = (Ruleset::default(), false);
        let mut grants: Vec<(&Path, BitFlags<AccessFs>)> = Vec::new();
        for (roots, own, access) in
            places.into_iter().filter_map(|(it, own, access)| Some((it.as_ref()?, own, access)))
        {
            ruleset = ruleset.handle_access(access | AccessFs::Refer)?;
            grants.extend(roots.iter().chain(own).map(|root| (root.as_path(), access)));
            grants.push((Path::new("/"), AccessFs::Refer.into()));
        }
        for (_, access) in ports.iter().filter(|(list, _)| list.is_some()) {
            (ruleset, has_rules) = (ruleset.handle_access(*access)?, true);
        }
        for (_, scope) in scopes.iter().filter(|(is_wanted, _)| *is_wanted) {
            (ruleset, has_rules) = (ruleset.scope(*scope)?, true);
        }
        if !has_rules && grants.is_empty() {
            return Ok(true);
        }
        let mut ruleset = ruleset.create()?;
        for (path, access) in &grants {
            let access =
                if path.is_dir() { *access } else { *access & AccessFs::from_file(ABI::V3) };
            if let Ok(place) = PathFd::new(path) {
                ruleset = ruleset.add_rule(PathBeneath::new(place, access))?;
            }
        }
        for (list, access) in ports {
            for port in list.into_iter().flatten() {
                ruleset = ruleset.add_rule(NetPort::new(*port, access))?;
            }
        }
        Ok(ruleset.restrict_self()?.ruleset != RulesetStatus::NotEnforced || grants.is_empty())
    }
}
