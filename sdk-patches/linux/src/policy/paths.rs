//! The rules on files.
//!
//! In a plain run only the host knows where a path leads. So the runtime asks, or guesses that
//! there is no link, and has the call made only if the path still leads to what it has judged.

use super::{Enforcer, Policy, REMEMBERED};
use crate::procfs::redirect::{self, AtLink};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_abi::messages::decode;
use ratel_abi::ocall::RealPath;
use ratel_catalog::Mount;
use ratel_catalog::walk::Node;
use ratel_platform::{Host, SysResult};
use ratel_policy::{Action, Found, Origin, Rules, Topic};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Call, Errno};
use ratel_task::Task;
use ratel_vfs::path_calls::Resolved;
use ratel_vfs::{HostCall, Path, Target};

/// Another thread may keep changing a link.
const ATTEMPTS: usize = 8;

/// A file as each kind of policy knows it. One that the enclave keeps to itself has no host's name.
pub(super) struct Names {
    pub inside: Found,
    on_host: Option<Found>,
}

impl Names {
    fn alike(found: Found) -> Self {
        Self { on_host: Some(found.clone()), inside: found }
    }

    pub fn known_to(&self, rules: &Rules) -> Option<&Found> {
        if rules.origin == Origin::Manifest { Some(&self.inside) } else { self.on_host.as_ref() }
    }

    pub fn shown(&self, may_show: bool) -> Found {
        if may_show { self.inside.clone() } else { self.on_host.clone().unwrap_or_default() }
    }
}

/// A path that the host is to follow. An empty one stands for the descriptor.
#[derive(Clone, Copy)]
struct HostPath<'a> {
    directory: i32,
    path: &'a [u8],
    follows: bool,
}

impl<'a> HostPath<'a> {
    fn of(path: &'a Path) -> Self {
        Self { directory: path.directory, path: &path.path, follows: path.follows }
    }

    fn real_path(self, host: &Host) -> Result<Found, Errno> {
        let Self { directory, path, follows } = self;
        let reply =
            host.fetch_bytes(RealPath { path_length: host.put(path), directory, follows })?;
        Ok(decode(&reply).unwrap_or_else(|| host.lied("a malformed path")))
    }

    /// As the program would reach it: `/proc/self/exe` is not Ratel's.
    fn locate(self, task: Task) -> Result<Found, Errno> {
        let Self { directory, path, follows } = self;
        if !path.starts_with(b"/") && directory != AT_FDCWD && !task.caller().is_open(directory) {
            return Err(Errno::EBADF);
        }
        let other = if follows { redirect::through_links(task, directory, path)? } else { None };
        HostPath { path: other.as_deref().unwrap_or(path), ..self }.real_path(task.host)
    }
}

impl Policy {
    /// Serves a call that names files, if the rules allow that.
    #[inline]
    pub(crate) fn at_allowed_paths(
        &self,
        host_call: &mut HostCall,
        call: &Call,
        resolved: &Resolved,
    ) -> SysResult {
        let op = resolved.op();
        let applies = |it: &Enforcer| it.matcher.applies_to(op) || self.learns;
        let Some(enforcer) = self.enforcer(host_call).filter(applies) else {
            return resolved.serve(host_call, call);
        };
        let (cx, to) = (host_call.cx, resolved.destination.as_ref());
        match &resolved.subject {
            Target::Path(from) if from.file_system.resolves_whole_paths() => {
                return enforcer.serve_on_host(host_call, call, resolved, HostPath::of(from));
            }
            Target::Path(from) => enforcer.check_paths(call.number, op, from, to)?,
            Target::Descriptor(_) if !op.alters_open_file() => {}
            Target::Descriptor(fd) if cx.vfs.has_host_root() => {
                let from = HostPath { directory: fd.number, path: b"", follows: true };
                return enforcer.serve_on_host(host_call, call, resolved, from);
            }
            Target::Descriptor(fd) => {
                if let Some(Ok(from)) =
                    fd.open.whereabouts(&cx).map(|it| cx.resolve(AT_FDCWD, it.path, false))
                {
                    enforcer.check_paths(call.number, op, &from, to)?;
                }
            }
        }
        resolved.serve(host_call, call)
    }

    /// Gives the real path that was judged, if one was.
    pub(crate) fn check_program(
        &self,
        task: Task,
        path: &[u8],
        follows: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        let Some(matcher) = self.in_force().filter(|it| it.has_file_lists || self.learns) else {
            return Ok(None);
        };
        let enforcer = Enforcer { task, policy: self, matcher };
        let names = enforcer.names(&task.caller().resolve(AT_FDCWD, path.into(), follows)?)?;
        enforcer.check_file(__NR_execve.into(), FileOp::Execute, &names, None)?;
        // A file in memory has no path to compare.
        Ok(Some(names.inside.path).filter(|path| !path.starts_with(b"/proc/self/fd/")))
    }

    /// The file's bytes are fixed, and the host judges the path again whenever it opens it.
    fn trusted_path(
        &self,
        on_host: Vec<u8>,
        ask: impl FnOnce(&[u8]) -> Result<Found, Errno>,
    ) -> Result<Found, Errno> {
        if let Some(found) = self.trusted_paths.lock(self.host).get(&on_host) {
            return Ok(found.clone());
        }
        let (found, mut known) = (ask(&on_host)?, self.trusted_paths.lock(self.host));
        if known.len() >= REMEMBERED {
            known.clear();
        }
        known.insert(on_host, found.clone());
        Ok(found)
    }

    fn working_directory(&self) -> Option<Vec<u8>> {
        let known = self.working_directory.lock(self.host).clone();
        known.or_else(|| {
            let found =
                HostPath { directory: AT_FDCWD, path: b"", follows: true }.real_path(self.host);
            Some(found.ok()?.path)
                .inspect(|it| *self.working_directory.lock(self.host) = Some(it.clone()))
        })
    }
}

impl Enforcer<'_> {
    pub(super) fn names(self, path: &Path) -> Result<Names, Errno> {
        if path.file_system.resolves_whole_paths() {
            return HostPath::of(path).locate(self.task).map(Names::alike);
        }
        let exists = path.node != Node::Absent;
        let is_directory = matches!(path.node, Node::Directory { .. });
        let inside = Found { path: path.name().into(), exists, is_directory };
        let mut names = Names { inside, on_host: None };
        let ask = |on_host: &[u8]| {
            HostPath { directory: AT_FDCWD, path: on_host, follows: path.is_root() }
                .real_path(self.task.host)
        };
        let real_path = |on_host: Vec<u8>| match path.node {
            Node::File(_) => self.policy.trusted_path(on_host, ask),
            _ => ask(&on_host),
        };
        let (cx, is_in_volume) =
            (&self.task.caller(), path.mount().is_some_and(Mount::is_encrypted));
        if is_in_volume {
            let stat = path.file_system.stat(cx, path);
            (names.inside.exists, names.inside.is_directory) =
                (stat.is_ok(), stat.is_ok_and(|it| it.kind() == S_IFDIR));
        }
        if let Some(Ok(found)) = path.file_system.host_path(cx, path).map(real_path) {
            if path.mount().is_some() && !is_in_volume {
                (names.inside.exists, names.inside.is_directory) =
                    (found.exists, found.is_directory);
            }
            let is_needed = self.matcher.rules.iter().any(|rules| rules.origin == Origin::Host);
            names.on_host = is_needed.then_some(found);
        }
        Ok(names)
    }

    fn check_file(
        self,
        number: u64,
        op: FileOp,
        from: &Names,
        to: Option<&Names>,
    ) -> Result<(), Errno> {
        let action = |rules: &Rules| {
            let destination = to.map_or(Some(None), |to| to.known_to(rules).map(Some))?;
            Some(rules.file(op, from.known_to(rules)?, destination))
        };
        self.enforce(self.matcher.rules.iter().filter_map(action).collect(), number, |may_show| {
            Topic::of_file(op, &from.shown(may_show), to.map(|to| to.shown(may_show)).as_ref())
        })
    }

    /// For paths that the runtime has followed itself.
    fn check_paths(
        self,
        number: u64,
        op: FileOp,
        from: &Path,
        to: Option<&Path>,
    ) -> Result<(), Errno> {
        let guess = Found::if_no_link(from.name(), op, || None);
        let is_free = |rules: &Rules| match &guess {
            _ if !rules.policy.files.has_lists() => true,
            Some(guess) => {
                rules.origin == Origin::Manifest && rules.file(op, guess, None) == Action::Allow
            }
            None => false,
        };
        if from.node == Node::Unlisted || self.matcher.rules.iter().all(is_free) {
            return Ok(());
        }
        self.check_file(
            number,
            op,
            &self.names(from)?,
            to.map(|to| self.names(to)).transpose()?.as_ref(),
        )
    }

    fn serve_on_host(
        self,
        host_call: &mut HostCall,
        call: &Call,
        resolved: &Resolved,
        from: HostPath,
    ) -> SysResult {
        let (op, policy) = (resolved.op(), self.policy);
        let is_free =
            |guess: &Found| self.matcher.file(op, guess, None).are_none() && !policy.learns;
        let directory =
            || (from.directory == AT_FDCWD).then(|| policy.working_directory()).flatten();
        let mut guess = Found::if_no_link(from.path, op, directory).filter(is_free);
        let to = resolved.destination.as_ref().map(HostPath::of);
        for _ in 0..ATTEMPTS {
            let judged = match guess.take() {
                Some(guess) => [guess.fingerprint(), [0; 16]],
                None => self.check_host_paths(call.number, op, from, to)?,
            };
            if let Some(outcome) = host_call.only_at(judged, |it| resolved.serve(it, call)) {
                return outcome;
            } else if !from.path.starts_with(b"/") {
                policy.working_directory.lock(policy.host).take();
            }
        }
        Err(Errno::EACCES.into())
    }

    /// Gives the fingerprints of what it has judged.
    fn check_host_paths(
        self,
        number: u64,
        op: FileOp,
        from: HostPath,
        to: Option<HostPath>,
    ) -> Result<[[u8; 16]; 2], Errno> {
        let find = |HostPath { directory, path, follows }| {
            let follows = follows || path.ends_with(b"/") && !op.changes_names();
            let reads_link = matches!(op, FileOp::ReadLink { .. });
            let other =
                reads_link.then(|| redirect::once(self.task, directory, path, AtLink::Read));
            let other = other.transpose()?.flatten();
            let path = other.as_deref().unwrap_or(path);
            HostPath { directory, path, follows }.locate(self.task).map(Names::alike)
        };
        let (Ok(from), Ok(to)) = (find(from), to.map(find).transpose()) else {
            // The call can then only fail.
            return Ok([[0xff; 16]; 2]);
        };
        self.check_file(number, op, &from, to.as_ref())?;
        Ok([Some(from), to].map(|names| names.map_or([0; 16], |names| names.inside.fingerprint())))
    }
}
