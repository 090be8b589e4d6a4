//! The rules on files and addresses, applied to the very places that a call is then made on.

use super::pins::{self, Pin};
use super::{Enforcer, LOADING, Request};
use crate::os::call::{self, Outcome};
use crate::os::errno;
use ratel_abi::ocall::{area, incident};
use ratel_policy::network::Address;
use ratel_policy::{Action, Found, Incident, Origin, Rules, Topic, right};
use ratel_syscalls::files::{FileCall, FileOp, PathArg};
use ratel_syscalls::host::Resolved;
use rustix::fs::OFlags;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use zerocopy::IntoBytes;

/// What is left to do of a call that the rules allow.
pub enum Remaining {
    /// The call, while these stay open.
    Make(Vec<Pin>),
    Nothing(Outcome),
}

fn is_under(path: &[u8], directory: &[u8]) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
}

impl Enforcer {
    pub(super) fn applies_to(&self, op: FileOp) -> bool {
        self.matcher.applies_to(op) || self.is_alone || !self.guarded.is_empty() && op.writes()
    }

    fn is_ratels(&self, path: &[u8]) -> bool {
        self.own_directories.iter().any(|own| is_under(path, own))
    }

    /// What no policy can allow.
    fn is_always_denied(&self, op: FileOp, found: &Found) -> bool {
        let is_changed = |own: &Vec<u8>| match op {
            FileOp::Rename(_) => is_under(own, &found.path),
            _ => op.writes() && *own == found.path,
        };
        let is_foreign =
            |(id, _)| self.shared_usage.as_ref().is_some_and(|it| it.find(id).is_none());
        self.guarded.iter().any(is_changed)
            || self.is_alone && pins::process_of(&found.path).is_some_and(is_foreign)
    }

    fn check_file(
        &self,
        request: &Request,
        op: FileOp,
        from: &Found,
        to: Option<&Found>,
    ) -> io::Result<()> {
        // Under a manifest, this holds the place of a descriptor that lives in the enclave.
        let is_placeholder =
            self.has_manifest && from.path == b"/dev/null" && matches!(op, FileOp::Open { .. });
        let both = || [from].into_iter().chain(to);
        if both().any(|found| self.is_always_denied(op, found)) {
            return errno(libc::EACCES);
        } else if both().all(|found| self.is_ratels(&found.path)) || is_placeholder {
            return Ok(());
        }
        self.enforce(request, self.matcher.file(op, from, to), || Topic::of_file(op, from, to))
    }

    /// The enclave's policy may have checked other paths than the call now leads to.
    fn is_as_checked(request: &Request, found: [Option<&Found>; 2]) -> bool {
        let fingerprints = || found.map(|found| found.map_or([0; 16], Found::fingerprint));
        request.checked_paths == [0; 4]
            || request.checked_paths.as_bytes() == fingerprints().as_flattened()
    }

    fn refuse_changed_path<T>(request: &Request) -> io::Result<T> {
        request.buffer.set(area::IS_ELSEWHERE, 1);
        errno(libc::EACCES)
    }

    pub(super) fn pin_files(
        &self,
        request: &Request,
        resolved: &mut Resolved,
    ) -> io::Result<Remaining> {
        let applies = |file: &FileCall| self.applies_to(file.op) || request.checked_paths != [0; 4];
        let Some(FileCall { op, subject, destination }) =
            FileCall::of(&resolved.call()).filter(applies)
        else {
            return Ok(Remaining::Make(Vec::new()));
        };
        let path_of = |subject: PathArg| match subject.path {
            Some(at) if resolved.call().args[at] != 0 || !subject.may_be_empty => {
                match resolved.path(at) {
                    Some([]) if !subject.may_be_empty => errno(libc::ENOENT),
                    path => path.map_or(errno(libc::EFAULT), |path| Ok(path.to_vec())),
                }
            }
            _ => Ok(Vec::new()),
        };
        let (path, new_path) = (path_of(subject)?, destination.map(path_of).transpose()?);
        if path.is_empty() && !op.alters_open_file() || op == FileOp::Administer {
            return Ok(Remaining::Make(Vec::new()));
        } else if let Some(rest) = self.without_links(request, resolved, op, subject, &path) {
            return Ok(rest);
        }

        let follows = |subject: PathArg, path: &[u8]| {
            subject.follows || path.ends_with(b"/") && !op.changes_names()
        };
        let find = |subject: PathArg, path: &[u8]| {
            let pin = Pin::find(self.hidden, subject.descriptor, path, follows(subject, path))?;
            Ok::<_, io::Error>((
                subject.path.filter(|_| path.iter().any(|byte| *byte != b'/')),
                pin,
            ))
        };
        let from = find(subject, &path)?;
        let to =
            destination.zip(new_path).map(|(subject, path)| find(subject, &path)).transpose()?;
        // The runtime tries each `open` in this way first.
        let refuses_links = matches!(op, FileOp::Open { flags, .. } if flags as i32 & (libc::O_NOFOLLOW | libc::O_PATH | libc::O_EXCL | libc::O_DIRECTORY) == libc::O_NOFOLLOW);
        if refuses_links && from.1.is_link() {
            return errno(libc::ELOOP);
        }
        let (found, new) = (&from.1.found, to.as_ref().map(|(_, pin)| &pin.found));
        if !Self::is_as_checked(request, [Some(found), new]) {
            return Self::refuse_changed_path(request);
        }
        self.check_file(request, op, found, new)?;
        match (op, &from.1.name) {
            // A file that has appeared since has not been checked.
            _ if !found.exists && !op.creates() => return errno(libc::ENOENT),
            (FileOp::Open { flags, mode }, Some(name)) => {
                let directory = from.1.file.as_raw_fd();
                return Ok(Remaining::Nothing(call::open_without_links(
                    directory,
                    name,
                    [flags, mode],
                    request.work_pending,
                )));
            }
            _ => {}
        }
        let mut pins = Vec::new();
        for (index, pin) in [from].into_iter().chain(to) {
            // With the slash, Linux follows a pin's path whatever the flags say.
            let slash = if pin.name.is_none() && path.ends_with(b"/") { &b"/"[..] } else { b"" };
            index.inspect(|index| resolved.replace_path(*index, &[&pin.path(), slash].concat()));
            pins.push(pin);
        }
        Ok(Remaining::Make(pins))
    }

    /// Most paths hold no link, and are allowed. Then the kernel need not be asked where they lead.
    fn without_links(
        &self,
        request: &Request,
        resolved: &mut Resolved,
        op: FileOp,
        subject: PathArg,
        path: &[u8],
    ) -> Option<Remaining> {
        let own_directory = || Some(rustix::process::getcwd(Vec::new()).ok()?.into_bytes());
        let guess = Found::if_no_link(path, op, || {
            (subject.descriptor == libc::AT_FDCWD).then(own_directory)?
        })?;
        let is_free =
            self.matcher.file(op, &guess, None).are_none() && !self.is_always_denied(op, &guess);
        if !is_free || !Self::is_as_checked(request, [Some(&guess), None]) {
            return None;
        }
        let outcome = match op {
            FileOp::Open { flags, mode } => call::open_without_links(
                libc::AT_FDCWD,
                &guess.path,
                [flags, mode],
                request.work_pending,
            ),
            _ => match Pin::without_links(request.sandbox.host, guess, subject.follows) {
                Ok(pin) => {
                    resolved.replace_path(subject.path?, &pin.path());
                    return Some(Remaining::Make(vec![pin]));
                }
                Err(error) => Outcome::of(Err(error)),
            },
        };
        // The last three may come only of the longer path, or of the pin.
        let is_unsure = matches!(
            -outcome.result as i32,
            libc::ELOOP | libc::EACCES | libc::ENAMETOOLONG | libc::EMFILE
        );
        (!is_unsure).then_some(Remaining::Nothing(outcome))
    }

    /// For a file that the runtime opens for itself. No link is followed in `rest`.
    pub fn pin_hidden(
        &self,
        request: &Request,
        root: &[u8],
        rest: &[u8],
        flags: OFlags,
    ) -> io::Result<Option<Pin>> {
        let op = FileOp::Open { flags: flags.bits(), mode: 0 };
        if !self.applies_to(op) && !self.learns {
            return Ok(None);
        }
        let follows = !rest.is_empty() || !flags.contains(OFlags::NOFOLLOW);
        let pin = Pin::find(self.hidden, libc::AT_FDCWD, root, follows)?;
        let mut found = pin.found.clone();
        if rest.split(|byte| *byte == b'/').any(|name| name == b"..") {
            return errno(libc::EXDEV);
        } else if !rest.is_empty() {
            found.path = [found.path.strip_suffix(b"/").unwrap_or(&found.path), rest].concat();
        }
        if !(pin.found.exists || rest.is_empty() && op.creates()) {
            return errno(libc::ENOENT);
        }
        // It reads the programs that it runs, and what the kernel says of this process.
        let is_for_loading = |rules: &Rules| {
            rules.allows(right::READ, &found.path)
                || rules.policy.files.execute.is_some() && rules.allows(right::EXECUTE, &found.path)
        };
        let is_own = is_under(&found.path, b"/proc/self")
            || self.is_ratels(&found.path)
            || found.path == b"/dev/null";
        if op.writes() || op.creates() || !(is_own || self.matcher.rules.iter().all(is_for_loading))
        {
            self.check_file(request, op, &found, None)?;
        } else if self.is_always_denied(op, &found) {
            return errno(libc::EACCES);
        }
        if !is_own && !flags.contains(OFlags::PATH) {
            self.learn_of_loading(request, found.path);
        }
        Ok(Some(pin))
    }

    fn learn_of_loading(&self, request: &Request, path: Vec<u8>) {
        let topic = Topic::File { rights: right::READ, path, is_fresh: false };
        if self.learns {
            self.report(request.sandbox, Incident { call: LOADING.into(), topic }, incident::LEARN);
        }
    }

    pub(super) fn pin_addresses(
        &self,
        request: &Request,
        resolved: &mut Resolved,
    ) -> io::Result<Vec<Pin>> {
        let (call, mut pins) = (resolved.call(), Vec::new());
        let binds = matches!(call.number as i64, libc::SYS_bind | libc::SYS_listen);
        let implied = match call.number as i64 {
            _ if !self.matcher.has_network_lists => None,
            libc::SYS_socket => Address::of_socket(call.args),
            libc::SYS_listen => chosen_by_listen(call.args[0] as RawFd),
            _ => None,
        };
        implied.map_or(Ok(()), |address| self.check_address(request, binds, &address))?;
        let named =
            Vec::from_iter(resolved.addresses().map(|it| Address::of(call.number as u32, it)));
        for (index, address) in named.into_iter().enumerate() {
            let Some(Address::Path(path)) = address else {
                address.map_or(Ok(()), |address| self.check_address(request, binds, &address))?;
                continue;
            };
            let pin = Pin::find(self.hidden, libc::AT_FDCWD, &path, !binds)?;
            if !binds && !pin.found.exists {
                return errno(libc::ENOENT);
            } else if !Self::is_as_checked(request, [Some(&pin.found), None]) {
                return Self::refuse_changed_path(request);
            } else if self.guarded.contains(&pin.found.path) {
                return errno(libc::EACCES);
            } else if !self.is_ratels(&pin.found.path) {
                self.check_address(request, binds, &Address::Path(pin.found.path.clone()))?;
            }
            // A socket would keep the pin's path as its name.
            if !binds {
                resolved.replace_address(
                    index,
                    &[(libc::AF_UNIX as u16).as_bytes(), &pin.path()].concat(),
                );
                pins.push(pin);
            }
        }
        Ok(pins)
    }

    fn check_address(&self, request: &Request, binds: bool, address: &Address) -> io::Result<()> {
        let action = |rules: &Rules| match address {
            Address::Path(_) if rules.origin == Origin::Manifest => Action::Allow,
            _ => rules.address(binds, address),
        };
        self.enforce(request, self.matcher.rules.iter().map(action).collect(), || {
            Topic::of_address(binds, address)
        })
    }
}

/// The address to which `listen` would bind the socket, if it would.
fn chosen_by_listen(fd: RawFd) -> Option<Address> {
    let own = call::examine(Some(fd).filter(|fd| *fd >= 0)?, |fd| rustix::net::getsockname(fd));
    let own = SocketAddr::try_from(own.ok()?).ok().filter(|own| own.port() == 0)?;
    Some(Address::Internet(SocketAddr::new(own.ip().to_canonical(), 0)))
}
