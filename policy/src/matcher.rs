//! The matcher: what one policy says of a call, a file or an address, and what several say together.

use crate::calls::{self, NUMBERS};
use crate::network::{Address, Endpoint};
use crate::paths::{self, Patterns};
use crate::{Action, Alias, Allowed, Bundle, Files, Limits, Network, Policy, Topic};
use alloc::{string::String, vec::Vec};
use linux_raw_sys::general::*;
use ratel_syscalls::files::FileOp;
use ratel_syscalls::{Errno, rows};
use serde::{Deserialize, Serialize};

pub mod right {
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;
    pub const EXECUTE: u8 = 4;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// Its paths are the enclave's.
    Manifest,
    /// Its paths are the host's.
    Host,
}

/// Where a path leads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Found {
    /// Absolute, and through no link. The process's own part of `/proc` is `/proc/self`.
    pub path: Vec<u8>,
    pub exists: bool,
    pub is_directory: bool,
}

impl Found {
    /// A guess that needs no look at the file. `directory` gives the real path at which a relative one
    /// starts. There is none for a path with `..` in it, or that must end at a directory.
    pub fn if_no_link(
        path: &[u8],
        op: FileOp,
        directory: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<Self> {
        let names = || path.split(|byte| *byte == b'/');
        if matches!(op, FileOp::Link | FileOp::Rename(_))
            || names().any(|it| it == b"..")
            || matches!(names().next_back()?, [] | b".")
        {
            return None;
        }
        let mut real =
            if path.starts_with(b"/") { Vec::with_capacity(path.len()) } else { directory()? };
        real.pop_if(|last| *last == b'/');
        for name in names().filter(|name| !matches!(*name, [] | b".")) {
            real.push(b'/');
            real.extend_from_slice(name);
        }
        let exists = matches!(op, FileOp::Open { .. }) || !op.creates();
        (real.starts_with(b"/") && !real.starts_with(b"/proc/")).then_some(Self {
            path: real,
            exists,
            is_directory: false,
        })
    }

    /// By this the enclave tells the host which path it has matched.
    pub fn fingerprint(&self) -> [u8; 16] {
        *blake3::hash(&self.path).as_bytes().first_chunk().expect("a hash is longer")
    }

    /// What the program has open already, and has no path: a pipe, for one.
    fn is_own_descriptor(&self) -> bool {
        self.path.starts_with(b"/proc/self/fd/")
    }
}

/// What all of a run's policies ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Effects {
    pub logs: bool,
    pub notifies: bool,
    pub traps: bool,
    /// [`Action::Deny`] or [`Action::Kill`].
    pub refusal: Option<Action>,
}

impl Effects {
    pub fn are_none(self) -> bool {
        self == Self::default()
    }
}

impl FromIterator<Action> for Effects {
    fn from_iter<I: IntoIterator<Item = Action>>(actions: I) -> Self {
        let mut effects = Self::default();
        for action in actions {
            match action {
                Action::Allow => {}
                Action::Log => effects.logs = true,
                Action::Notify => effects.notifies = true,
                Action::Trap => effects.traps = true,
                refusal => effects.refusal = effects.refusal.max(Some(refusal)),
            }
        }
        effects
    }
}

#[derive(Default)]
struct Endpoints {
    paths: Patterns,
    others: Vec<Endpoint>,
}

pub struct Rules {
    pub origin: Origin,
    pub policy: Policy,
    calls: [Action; NUMBERS],
    /// In the order of the bits of [`right`].
    allowed: [Option<Patterns>; 3],
    denied: Patterns,
    connect: Option<Endpoints>,
    bind: Option<Endpoints>,
    unreachable: Endpoints,
}

pub fn add_pattern(patterns: &mut Patterns, pattern: &str, aliases: &[Alias], denies: bool) {
    let (start, rest) = paths::split(pattern);
    if start.starts_with('/') {
        patterns.add(start.as_bytes(), rest);
    }
    let alias = aliases.binary_search_by(|alias| alias.start.as_str().cmp(start));
    if let Some(alias) = alias.ok().map(|at| &aliases[at]).filter(|it| denies || !it.only_denies) {
        patterns.add(&alias.real, rest);
    }
}

impl Endpoints {
    fn new(list: &[String], aliases: &[Alias], denies: bool) -> Self {
        let mut all = Self::default();
        for endpoint in list.iter().filter_map(|text| text.parse().ok()) {
            match endpoint {
                Endpoint::Path(pattern) => add_pattern(&mut all.paths, &pattern, aliases, denies),
                other => all.others.push(other),
            }
        }
        all
    }

    fn has(&self, address: &Address) -> bool {
        match address {
            Address::Path(path) => self.paths.reach(path).matches(),
            _ => self.others.iter().any(|endpoint| endpoint.matches(address)),
        }
    }
}

impl Files {
    pub fn has_lists(&self) -> bool {
        self.read.is_some()
            || self.write.is_some()
            || self.execute.is_some()
            || !self.deny.is_empty()
    }
}

impl Network {
    pub fn has_lists(&self) -> bool {
        self.connect.is_some() || self.bind.is_some() || !self.deny.is_empty()
    }
}

impl Topic {
    pub fn of_file(op: FileOp, found: &Found, destination: Option<&Found>) -> Self {
        if let Some(destination) = destination {
            return Self::Move([found.path.clone(), destination.path.clone()]);
        }
        let is_fresh = match op {
            FileOp::Open { flags, .. } => flags & O_EXCL != 0,
            _ => op.creates(),
        };
        Self::File { rights: rights_for(op, found), path: found.path.clone(), is_fresh }
    }

    pub fn of_address(binds: bool, address: &Address) -> Self {
        if binds { Self::Bind(address.rule()) } else { Self::Connect(address.rule()) }
    }
}

/// None for a look at a file's status, and for a call that is bound to fail.
fn rights_for(op: FileOp, found: &Found) -> u8 {
    let only_if = |is_so, right| if is_so { right } else { 0 };
    match op {
        _ if !found.exists && !op.creates()
            || found.is_own_descriptor() && op != FileOp::Execute =>
        {
            0
        }
        FileOp::Open { flags, .. } if flags & O_PATH != 0 => 0,
        FileOp::Open { flags, .. } => {
            only_if(flags & O_ACCMODE != O_WRONLY, right::READ)
                | only_if(op.writes() || op.creates(), right::WRITE)
        }
        FileOp::Watch => right::READ,
        FileOp::Execute => right::EXECUTE,
        _ => only_if(op.writes() && !(found.exists && op.creates()), right::WRITE),
    }
}

impl Rules {
    pub fn new(Bundle { policy, aliases }: Bundle, origin: Origin) -> Self {
        let patterns = |list: &[String], denies| {
            let mut patterns = Patterns::default();
            list.iter().for_each(|pattern| add_pattern(&mut patterns, pattern, &aliases, denies));
            patterns
        };
        let endpoints =
            |list: &Allowed| list.as_ref().map(|it| Endpoints::new(it, &aliases, false));
        let (files, network) = (&policy.files, &policy.network);
        Self {
            origin,
            calls: calls::actions(
                &policy,
                files.has_lists() || network.has_lists() || policy.tracks_processes(),
            ),
            allowed: [&files.read, &files.write, &files.execute]
                .map(|list| list.as_ref().map(|list| patterns(list, false))),
            denied: patterns(&files.deny, true),
            connect: endpoints(&network.connect),
            bind: endpoints(&network.bind),
            unreachable: Endpoints::new(&network.deny, &aliases, true),
            policy,
        }
    }

    /// For the host's policy on a release image. The host must not hear of the calls that stay
    /// inside, nor make one fail, since a program may go on without its protection.
    pub fn for_release_image(mut self) -> Self {
        let is_seen =
            |name| ["clone", "clone3", "fork", "vfork", "execve", "execveat"].contains(&name);
        for row in rows().iter().filter(|row| row.status() == "emulated" && !is_seen(row.name)) {
            let action = &mut self.calls[row.number as usize];
            *action = if *action >= Action::Trap { Action::Kill } else { Action::Allow };
        }
        self
    }

    pub fn call(&self, number: u64) -> Action {
        self.calls.get(number as usize).copied().unwrap_or_default()
    }

    pub fn allows(&self, rights: u8, path: &[u8]) -> bool {
        let mut lists = (0..).zip(&self.allowed).filter(|(bit, _)| rights & 1 << bit != 0);
        (self.denied.is_empty() || !self.denied.reach(path).matches())
            && lists.all(|(_, list)| list.as_ref().is_none_or(|list| list.reach(path).matches()))
    }

    /// Under its new name, nothing may gain a right, leave a denied place or enter one.
    fn allows_move(&self, from: &Found, to: &Found) -> bool {
        let is_tree = from.is_directory;
        let keeps = |list: &Patterns, is_for_writing: bool| {
            let (old, new) = (list.reach(&from.path), list.reach(&to.path));
            match is_tree {
                false => old.matches() || !new.matches(),
                _ if old.is_like(&new) => true,
                _ if is_for_writing => old.matches_all_below() && new.matches_all_below(),
                _ => old.matches_all_below() || !new.may_match_below(),
            }
        };
        let (old, new) = (self.denied.reach(&from.path), self.denied.reach(&to.path));
        let mut lists = self.allowed.iter().zip([false, true, false]);
        self.allows(right::WRITE, &from.path)
            && self.allows(right::WRITE, &to.path)
            && (!is_tree || old.is_like(&new))
            && lists.all(|(list, writes)| list.as_ref().is_none_or(|list| keeps(list, writes)))
    }

    pub fn file(&self, op: FileOp, found: &Found, destination: Option<&Found>) -> Action {
        let is_allowed = match (destination, op) {
            (Some(to), FileOp::Rename(flags)) if flags & RENAME_EXCHANGE != 0 => {
                self.allows_move(found, to) && self.allows_move(to, found)
            }
            (Some(to), _) if found.exists => self.allows_move(found, to),
            _ if found.is_own_descriptor() && op != FileOp::Execute => true,
            _ => self.allows(rights_for(op, found), &found.path),
        };
        if is_allowed { Action::Allow } else { self.policy.files.action }
    }

    pub fn address(&self, binds: bool, address: &Address) -> Action {
        let list = if binds { &self.bind } else { &self.connect };
        let is_refused = self.unreachable.has(address)
            || list.as_ref().is_some_and(|list| !list.has(address))
            || *address == Address::Other && self.policy.network.has_lists();
        let as_file = match address {
            Address::Path(path) if !self.allows(if binds { right::WRITE } else { 0 }, path) => {
                self.policy.files.action
            }
            _ => Action::Allow,
        };
        as_file.max(if is_refused { self.policy.network.action } else { Action::Allow })
    }
}

/// All of a run's policies. Each can only take away from what the others allow.
pub struct Matcher {
    pub rules: Vec<Rules>,
    calls: Vec<Effects>,
    pub has_file_lists: bool,
    /// Whether even a look at a file's status can be refused.
    pub denies_files: bool,
    pub has_network_lists: bool,
}

impl Matcher {
    pub fn new(rules: Vec<Rules>) -> Self {
        let effects = |number| rules.iter().map(|rules| rules.call(number)).collect();
        let any = |is_so: fn(&Policy) -> bool| rules.iter().any(|rules| is_so(&rules.policy));
        Self {
            calls: (0..=NUMBERS as u64).map(effects).collect(),
            has_file_lists: any(|policy| policy.files.has_lists()),
            denies_files: any(|policy| !policy.files.deny.is_empty()),
            has_network_lists: any(|policy| policy.network.has_lists()),
            rules,
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.rules.iter().map(|rules| &rules.policy)
    }

    pub fn limits(&self) -> Limits {
        self.policies().map(|policy| policy.limits).fold(Limits::default(), Limits::tighter)
    }

    #[inline]
    pub fn call(&self, number: u64) -> Effects {
        self.calls[NUMBERS.min(number as usize)]
    }

    /// Whether any file could get such a call refused.
    pub fn applies_to(&self, op: FileOp) -> bool {
        let any_file = Found { exists: !op.creates(), ..Found::default() };
        self.denies_files || self.has_file_lists && rights_for(op, &any_file) != 0
    }

    pub fn file(&self, op: FileOp, found: &Found, destination: Option<&Found>) -> Effects {
        self.rules.iter().map(|rules| rules.file(op, found, destination)).collect()
    }

    pub fn address(&self, binds: bool, address: &Address) -> Effects {
        self.rules.iter().map(|rules| rules.address(binds, address)).collect()
    }
}

impl Action {
    pub const NO_ACCESS: Self = Self::Deny(Errno::EACCES.0);
}
