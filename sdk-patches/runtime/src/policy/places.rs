//! The rules on files and addresses.
//!
//! Only the host knows where a path leads. So the runtime asks, or guesses that there is no link, and
//! has the call made only if the path still leads to what it has judged.

use super::{enforce, judge, learns};
use crate::arch::lock::Mutex;
use crate::calls::link::{Link, OWN, own_call};
use crate::files::{self, AtLink};
use crate::host::{self, Area};
use crate::{manifest, namespace};
use alloc::{vec, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::messages::decode;
use ratel_abi::ocall::{Op, area};
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_policy::network::Address;
use ratel_policy::{Action, Effects, Found, Matcher, Origin, Rules, Topic};
use ratel_syscalls::files::{FileCall, FileOp, PathArg};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};

/// Another thread may keep changing a link.
const ATTEMPTS: usize = 8;
const LONGEST_ADDRESS: usize = 128;

/// A file as each kind of policy knows it. One that the enclave keeps to itself has no host's name.
struct Names {
    inside: Found,
    on_host: Option<Found>,
}

impl Names {
    fn alike(found: Found) -> Self {
        Self { on_host: Some(found.clone()), inside: found }
    }

    fn of_place(judge: &Matcher, place: &ResolvedPath) -> Self {
        let exists = place.node != Node::Absent;
        let is_directory = matches!(place.node, Node::Directory { .. });
        let inside = Found { path: place.name().into(), exists, is_directory };
        let mut names = Self { inside, on_host: None };
        let (path, is_private) = namespace::path_on_host(place);
        if let Some(found) = path.and_then(|path| real_path(AT_FDCWD, &path, place.is_root()).ok())
        {
            if place.mount().is_some() {
                (names.inside.exists, names.inside.is_directory) =
                    (found.exists, found.is_directory);
            }
            let is_needed = judge.rules.iter().any(|rules| rules.origin == Origin::Host);
            names.on_host = (is_needed && !is_private).then_some(found);
        }
        names
    }

    fn known_to(&self, rules: &Rules) -> Option<&Found> {
        if rules.origin == Origin::Manifest { Some(&self.inside) } else { self.on_host.as_ref() }
    }

    fn shown(&self, may_show: bool) -> Found {
        if may_show { self.inside.clone() } else { self.on_host.clone().unwrap_or_default() }
    }
}

fn real_path(directory: i32, path: &[u8], follows: bool) -> Result<Found, Errno> {
    let area = Area::current();
    area.put(area::SERVICE, path);
    let args = [path.len() as u64, directory as u64, follows.into()];
    let mut reply =
        vec![0; host::try_request(Op::RealPath, &args)?.min(area::SERVICE_SIZE) as usize];
    area.get(area::SERVICE, &mut reply);
    Ok(decode(&reply).unwrap_or_else(|| host::lied("a malformed path")))
}

/// As it last was, which is enough for a guess.
static WORKING_DIRECTORY: Mutex<Option<Vec<u8>>> = Mutex::new(None);

fn working_directory() -> Option<Vec<u8>> {
    let known = WORKING_DIRECTORY.lock().clone();
    known.or_else(|| {
        Some(real_path(AT_FDCWD, b"", true).ok()?.path)
            .inspect(|path| *WORKING_DIRECTORY.lock() = Some(path.clone()))
    })
}

/// As the program would reach it: `/proc/self/exe` is not Ratel's.
fn locate(directory: i32, path: &[u8], follows: bool) -> Result<Found, Errno> {
    if !path.starts_with(b"/") && directory != AT_FDCWD && !files::table().is_open(directory) {
        return Err(Errno::EBADF);
    }
    let other = if follows { files::redirect_through_links(directory, path)? } else { None };
    real_path(directory, other.as_deref().unwrap_or(path), follows)
}

fn check_file(
    judge: &Matcher,
    number: u64,
    act: FileOp,
    from: &Names,
    to: Option<&Names>,
) -> Result<(), Errno> {
    let action = |rules: &Rules| {
        let destination = to.map_or(Some(None), |to| to.known_to(rules).map(Some))?;
        Some(rules.file(act, from.known_to(rules)?, destination))
    };
    enforce(judge.rules.iter().filter_map(action).collect(), number, |may_show| {
        Topic::of_file(act, &from.shown(may_show), to.map(|to| to.shown(may_show)).as_ref())
    })
}

/// Reads the call's paths and its address once and for all.
pub(super) fn pin(link: &mut Link, call: &Call) {
    let file = FileCall::of(call);
    let subjects = file.iter().flat_map(|file| [file.subject].into_iter().chain(file.destination));
    for address in subjects.filter_map(|subject| Some(call.args[subject.path?])) {
        if let Ok(path) = link.read_c_string(address, PATH_MAX as usize - 1) {
            link.pin(address, path);
        }
    }
    let [address, length] = match (call.number as u32, call.args) {
        (__NR_connect | __NR_bind, [_, address, length, ..]) => [address, length],
        (__NR_sendto, [.., address, length]) => [address, length],
        _ => return,
    };
    let mut bytes = vec![0; LONGEST_ADDRESS.min(length as u32 as usize)];
    if link.read(address, &mut bytes).is_ok() {
        link.pin(address, bytes);
    }
}

pub(super) fn forward(
    judge: &Matcher,
    link: &mut Link,
    call: &Call,
    mut make: impl FnMut(&mut Link) -> Result<u64, Failure>,
) -> Result<u64, Failure> {
    match call.number as u32 {
        _ if !judge.has_network_lists && !learns() => {}
        __NR_socket => Address::of_socket(call.args)
            .map_or(Ok(()), |it| check_address(judge, call.number, it))?,
        __NR_listen if files::table().is_open(call.args[0] as i32) => check_listener(judge, call)?,
        _ => {}
    }
    let is_minded = |file: &FileCall| judge.applies_to(file.act) || learns();
    let Some(file) = FileCall::of(call).filter(is_minded) else { return make(link) };
    pin(link, call);
    let path_of = |subject: PathArg| match subject.path.map(|index| call.args[index]) {
        None => Ok(Vec::new()),
        Some(0) if subject.may_be_empty => Ok(Vec::new()),
        Some(address) => link.read_c_string(address, PATH_MAX as usize - 1),
    };
    let (path, new_path) = (path_of(file.subject)?, file.destination.map(path_of).transpose()?);
    if path.is_empty() && !file.act.alters_open_file() || manifest::is_present() {
        return make(link);
    }
    let is_free = |guess: &Found| judge.file(file.act, guess, None).are_none() && !learns();
    let directory = || (file.subject.descriptor == AT_FDCWD).then(working_directory).flatten();
    let mut guess = Found::if_no_link(&path, file.act, directory).filter(is_free);
    for _ in 0..ATTEMPTS {
        let judged = guess.take().map(|guess| Ok([guess.fingerprint(), [0; 16]]));
        let judged =
            judged.unwrap_or_else(|| judge_paths(judge, call, file, &path, new_path.as_deref()))?;
        if let Some(outcome) = link.only_at(judged, &mut make) {
            return outcome;
        } else if !path.starts_with(b"/") {
            WORKING_DIRECTORY.lock().take();
        }
    }
    Err(Errno::EACCES.into())
}

fn judge_paths(
    judge: &Matcher,
    call: &Call,
    FileCall { act, subject, destination }: FileCall,
    path: &[u8],
    new_path: Option<&[u8]>,
) -> Result<[[u8; 16]; 2], Errno> {
    let find = |subject: PathArg, path: &[u8]| {
        let follows = subject.follows || path.ends_with(b"/") && !act.changes_names();
        let reads_link = matches!(act, FileOp::ReadLink { .. });
        let other = reads_link.then(|| files::redirect(subject.descriptor, path, AtLink::Read));
        let other = other.transpose()?.flatten();
        locate(subject.descriptor, other.as_deref().unwrap_or(path), follows).map(Names::alike)
    };
    let to = destination.zip(new_path).map(|(subject, path)| find(subject, path));
    let (Ok(from), Ok(to)) = (find(subject, path), to.transpose()) else {
        // The call can then only fail, or be answered inside.
        return Ok([[0xff; 16]; 2]);
    };
    check_file(judge, call.number, act, &from, to.as_ref())?;
    Ok([Some(from), to].map(|names| names.map_or([0; 16], |names| names.inside.fingerprint())))
}

/// Under a manifest, where the runtime has followed the paths itself.
pub fn check_places(
    number: u64,
    act: FileOp,
    from: &ResolvedPath,
    to: Option<&ResolvedPath>,
) -> Result<(), Errno> {
    let is_minded = |judge: &&Matcher| judge.applies_to(act) && from.node != Node::Unlisted;
    let Some(judge) = judge().filter(is_minded) else { return Ok(()) };
    let guess = Found::if_no_link(from.name(), act, || None);
    let is_free = |rules: &Rules| match &guess {
        _ if !rules.policy.files.has_lists() => true,
        Some(guess) => {
            rules.origin == Origin::Manifest && rules.file(act, guess, None) == Action::Allow
        }
        None => false,
    };
    if judge.rules.iter().all(is_free) {
        return Ok(());
    }
    let names = |place| Names::of_place(judge, place);
    check_file(judge, number, act, &names(from), to.map(names).as_ref())
}

/// Gives the real path that was judged, if one was.
pub fn check_program(path: &[u8], follows: bool) -> Result<Option<Vec<u8>>, Errno> {
    let Some(judge) = judge().filter(|judge| judge.has_file_lists || learns()) else {
        return Ok(None);
    };
    let names = match manifest::is_present() {
        true => Names::of_place(judge, &namespace::place(AT_FDCWD, path, follows)?),
        false => Names::alike(locate(AT_FDCWD, path, follows)?),
    };
    check_file(judge, __NR_execve.into(), FileOp::Execute, &names, None)?;
    // A file in memory has no path to compare.
    Ok(Some(names.inside.path).filter(|path| !path.starts_with(b"/proc/self/fd/")))
}

fn binds(number: u64) -> bool {
    matches!(number as u32, __NR_bind | __NR_listen)
}

fn check_address(judge: &Matcher, number: u64, address: Address) -> Result<(), Errno> {
    let binds = binds(number);
    enforce(judge.address(binds, &address), number, |_| Topic::of_address(binds, &address))
}

fn check_listener(judge: &Matcher, call: &Call) -> Result<(), Errno> {
    let mut buffer = [0; 4 + LONGEST_ADDRESS];
    buffer[0] = LONGEST_ADDRESS as u8;
    own_call(__NR_getsockname, &[call.args[0], OWN + 4, OWN], &mut buffer)?;
    Address::of_listener(&buffer[4..]).map_or(Ok(()), |it| check_address(judge, call.number, it))
}

/// Gives the host's path for a socket's, if that is another.
pub fn screen_address(
    link: &mut Link,
    number: u64,
    bytes: &[u8],
) -> Result<Option<Vec<u8>>, Errno> {
    let judge = judge().filter(|judge| judge.has_network_lists || judge.has_file_lists || learns());
    if judge.is_none() && !manifest::is_present() {
        return Ok(None);
    }
    let (path, binds) = match Address::of(number as u32, bytes) {
        Some(Address::Path(path)) => (path, binds(number)),
        other => {
            let checked = judge.zip(other).map(|(judge, it)| check_address(judge, number, it));
            return checked.transpose().map(|_| None);
        }
    };
    link.between_arguments(|link| {
        let place = manifest::is_present()
            .then(|| namespace::place(AT_FDCWD, &path, !binds))
            .transpose()?;
        if let Some(judge) = judge {
            let names = match &place {
                Some(place) => Names::of_place(judge, place),
                None => Names::alike(locate(AT_FDCWD, &path, !binds)?),
            };
            if !binds && !names.inside.exists {
                return Err(Errno::ENOENT);
            }
            let address = |found: &Found| Address::Path(found.path.clone());
            let action =
                |rules: &Rules| Some(rules.address(binds, &address(names.known_to(rules)?)));
            let effects: Effects = judge.rules.iter().filter_map(action).collect();
            enforce(effects, number, |may_show| {
                Topic::of_address(binds, &address(&names.shown(may_show)))
            })?;
            if place.is_none() && number == __NR_connect.into() {
                link.judged = [names.inside.fingerprint(), [0; 16]];
            }
        }
        place.map(|place| namespace::socket_path(link, &place, number)).transpose()
    })
}
