//! What the watched run did to each path.

use super::entry::Paths;
use super::plan::Plan;
use crate::image::manifest::SHARED_MEMORY;
use crate::util::resolve_path::PathResolution;
use crate::util::root::{Root, is_kernels_own};
use ratel_catalog::MachineFile;
use ratel_catalog::tree::Tree;
use ratel_host::watch::{Event, Use};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The host's own, checked, by their keys in a manifest.
const FROM_HOST: [(&str, &str); 3] =
    [("/etc/resolv.conf", "resolv_conf"), ("/etc/hosts", "hosts"), ("/etc/hostname", "hostname")];
/// These describe one machine. A signed image has its own, with the counts that runtimes need.
const OF_THIS_MACHINE: [&str; 5] = [
    "/proc/mounts",
    "/proc/net",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/fs/cgroup",
];
/// The names in these differ from run to run.
const TAKEN_WHOLE: [&str; 2] = ["/dev/mqueue", "/dev/pts"];

/// A path that was only examined has none of these.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// It was not there before the run.
    pub is_new: bool,
    /// Or opened for that.
    pub is_written: bool,
    /// Or removed, or made so that it must not be there the next time.
    pub is_renamed: bool,
    /// For a directory: it was opened, perhaps to be listed.
    pub is_read: bool,
    pub is_run: bool,
    /// A directory that the program would have made.
    pub is_ensured: bool,
    /// A socket or a FIFO by which other programs may reach the run.
    pub is_node: bool,
    pub is_written_as_node: bool,
    /// A socket that the run has both bound and connected to, or a FIFO that it has made and has opened
    /// at both ends.
    pub is_own_node: bool,
    /// Whether its name or its contents are other than before the run.
    pub is_changed: bool,
}

#[derive(Default)]
pub struct History {
    /// Each is real. None is in `/proc`, or among what every program has.
    pub paths: BTreeMap<PathBuf, Usage>,
    pub resolved_paths: Vec<PathResolution>,
    /// The old and the new path of each `rename` and `link`.
    pub moves: Vec<(PathBuf, PathBuf)>,
    /// What was looked for, and never there.
    pub misses: Paths,
    /// What the run used of `/proc` and of [`TAKEN_WHOLE`].
    pub kernels: Paths,
    pub from_host: BTreeSet<&'static str>,
    pub controls_jobs: bool,
    /// By their names in a manifest's `host_ipc`.
    pub host_ipc: BTreeSet<String>,
    /// The loopback ports that the run has both bound and connected to.
    pub own_ports: BTreeSet<u16>,
    /// What several processes had mapped. An empty path stands for anonymous memory.
    pub shared: Vec<PathBuf>,
    pub attaches_segment: bool,
    /// The most that a process had mapped, or 0 if none made a large mapping.
    pub address_space: u64,
    /// The encrypted file at which the run was stopped.
    pub ciphertext: Option<PathBuf>,
}

/// The host tells of its own paths.
fn seen_from(root: &Root, on_host: &[u8]) -> Option<PathBuf> {
    let path = Path::new(OsStr::from_bytes(on_host));
    let is_same = root.folder().is_none() || on_host.is_empty();
    if is_same {
        Some(path.into())
    } else {
        root.inside(path).or(is_kernels_own(path).then(|| path.into()))
    }
}

/// `started` counts from 1970. A file system with no nanoseconds may round down by two seconds.
fn has_changed_since(found: &Metadata, started: Duration) -> bool {
    let slack = if found.ctime_nsec() == 0 { 2 } else { 0 };
    (found.ctime() + slack, found.ctime_nsec())
        > (started.as_secs() as i64, started.subsec_nanos().into())
}

impl History {
    pub fn of(events: &[Event], plan: &Plan, started: Duration) -> Self {
        let (mut history, root, standard) = (Self::default(), &plan.root, Tree::standard());
        let (mut cleared, mut connected) = (Paths::new(), Paths::new());
        for event in events {
            let mut paths = event.path.split(|byte| *byte == 0).map(|path| seen_from(root, path));
            let Some(path) = paths.next().flatten() else { continue };
            let real = |path: &Path| root.resolve_path(path, false).end;
            match event.kind {
                Use::ControlJobs => history.controls_jobs = true,
                Use::HostIpc | Use::BindPort | Use::ConnectPort | Use::Reserve => {}
                Use::AttachSegment => history.attaches_segment = true,
                Use::Overwrite => history.ciphertext = Some(path),
                Use::ConnectSocket => _ = connected.insert(real(&path)),
                Use::Clear => _ = cleared.insert(real(&path)),
                Use::Miss => _ = history.misses.insert(real(&path)),
                Use::Move => history
                    .moves
                    .extend(paths.next().flatten().map(|new| (real(&path), real(&new)))),
                _ if event.path.is_empty() => {}
                _ => history.note(&path, event, plan, &standard),
            }
        }
        let names = |kind| {
            events
                .iter()
                .filter(move |it| it.kind == kind)
                .map(|it| String::from_utf8_lossy(&it.path))
        };
        let ports = |kind| BTreeSet::from_iter(names(kind).filter_map(|port| port.parse().ok()));
        history.host_ipc = names(Use::HostIpc).map(String::from).collect();
        history.address_space = names(Use::Reserve).flat_map(|it| it.parse()).max().unwrap_or(0);
        history.own_ports = &ports(Use::BindPort) & &ports(Use::ConnectPort);
        history.misses.retain(|path| !history.paths.contains_key(path));
        for (path, usage) in &mut history.paths {
            usage.is_own_node = usage.is_node
                && (connected.contains(path) || usage.is_read && usage.is_written_as_node);
            usage.is_node &= !usage.is_own_node;
            usage.is_renamed |= usage.is_new && cleared.contains(path);
            usage.is_changed = usage.is_new
                || match root.on_host(path).symlink_metadata() {
                    Ok(found) if found.is_dir() => usage.is_renamed,
                    Ok(found) => {
                        (usage.is_written || usage.is_renamed) && has_changed_since(&found, started)
                    }
                    Err(_) => usage.is_written || usage.is_renamed,
                };
        }
        history.shared =
            shared_mappings(events).into_iter().filter_map(|it| seen_from(root, it)).collect();
        history
    }

    fn note(&mut self, named: &Path, event: &Event, plan: &Plan, standard: &Tree) {
        let (kind, root) = (event.kind, &plan.root);
        let only_reads = matches!(kind, Use::Look | Use::Read);
        let from_host = FROM_HOST.iter().find(|(path, _)| named == Path::new(path));
        if let Some((_, key)) = from_host
            .filter(|_| only_reads && (root.folder().is_none() || plan.container.is_some()))
        {
            let real = plan.real(named);
            // A container runtime puts its own in place of the image's.
            let is_trusted = match plan.container {
                Some(_) => plan.trusted.paths.contains(&real),
                None => plan.trusted.covers(&real) || plan.is_protected_already(&real),
            };
            self.from_host.extend((!is_trusted).then_some(key));
            return;
        }
        let resolved =
            root.resolve_path(named, !matches!(kind, Use::Rename | Use::Make | Use::MakeNode));
        let end = &resolved.end;
        let mut machines = OF_THIS_MACHINE.iter().chain(MachineFile::PATHS.iter().map(|it| &it.0));
        if machines.any(|top| end.starts_with(top)) || named == Path::new("/etc/mtab") {
            return;
        } else if end.starts_with(SHARED_MEMORY) && !plan.covers_by_choice(end) {
            // Unless it is public, the signed run has its own.
            let is_used = kind != Use::Look && plan.has_public_memory();
            self.kernels.extend(is_used.then(|| SHARED_MEMORY.into()));
            return;
        } else if end.starts_with("/proc") {
            return self.note_in_proc(end, event);
        } else if let Some(top) = TAKEN_WHOLE
            .iter()
            .find(|top| end.starts_with(top))
            .filter(|top| kind != Use::Look || end != Path::new(top))
        {
            self.kernels.insert(top.into());
        } else if standard.get(end.as_os_str().as_bytes()).is_none() {
            let is_new = kind == Use::Make;
            let usage =
                self.paths.entry(end.clone()).or_insert(Usage { is_new, ..Usage::default() });
            usage.is_written |= matches!(kind, Use::Write | Use::Share | Use::Make);
            usage.is_renamed |= kind == Use::Rename;
            usage.is_read |= matches!(kind, Use::Read | Use::Run);
            usage.is_run |= kind == Use::Run;
            usage.is_ensured |= kind == Use::Ensure;
            usage.is_written_as_node |= usage.is_node && kind == Use::Write;
            usage.is_node |= kind == Use::MakeNode;
        }
        self.resolved_paths.push(resolved);
    }

    /// Every program has its own part.
    fn note_in_proc(&mut self, path: &Path, event: &Event) {
        let entry = match path.iter().nth(2).map(OsStr::to_string_lossy).as_deref() {
            Some("self" | "thread-self") => return,
            Some(name) if name.parse() == Ok(event.process) => return,
            _ if event.kind == Use::Look => return,
            Some(name) if name.parse::<u32>().is_err() => path,
            _ => Path::new("/proc"),
        };
        self.kernels.insert(entry.into());
    }

    pub fn usage(&self, path: &Path) -> Usage {
        self.paths.get(path).copied().unwrap_or_default()
    }

    pub fn those(&self, is_wanted: impl Fn(&Usage) -> bool) -> Paths {
        self.paths
            .iter()
            .filter(|(_, usage)| is_wanted(usage))
            .map(|(path, _)| path.clone())
            .collect()
    }
}

fn shared_mappings(events: &[Event]) -> Vec<&[u8]> {
    let (mut by_process, mut by_file) = (BTreeMap::<u32, Vec<&[u8]>>::new(), BTreeMap::new());
    let mut shared = Vec::new();
    for event in events {
        let path = if event.path == b"/dev/zero" { &[] } else { &event.path[..] };
        if event.kind == Use::Fork {
            shared.extend(by_process.remove(&event.process).unwrap_or_default());
        } else if event.kind == Use::Share {
            by_process.entry(event.process).or_default().push(path);
            let first = *by_file.entry(path).or_insert(event.process);
            shared.extend((!path.is_empty() && first != event.process).then_some(path));
        }
    }
    shared
}
