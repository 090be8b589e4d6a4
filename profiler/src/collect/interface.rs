//! What a run's manifest and policies allow, and which parts of that it uses.

use super::Entries;
use ratel_host::policy::{PolicyOptions, real_on_host};
use ratel_host::watch::Use;
use ratel_policy::calls::{EXEMPT_CALLS, NUMBERS};
use ratel_policy::paths::Patterns;
use ratel_policy::{Matcher, Origin, Rules, add_pattern, right};
use ratel_syscalls::rows;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub(super) struct AllowRule {
    pub kind: String,
    pub rule: String,
    pub is_used: bool,
}

#[derive(Default)]
pub struct Interface {
    pub(super) all: Vec<AllowRule>,
    pub(super) entries: Entries,
    // These lead to places in `all`.
    calls: HashMap<u64, usize>,
    unused_patterns: Vec<(u8, Patterns, usize)>,
}

impl Interface {
    /// A release image does not show all its calls.
    pub fn new(policy_options: &PolicyOptions, entries: Entries, is_debug: bool) -> Self {
        let mut interface = Self { entries, ..Self::default() };
        let origin = |at| {
            if at < policy_options.measured.iter().len() { Origin::Manifest } else { Origin::Host }
        };
        let bundles = policy_options.measured.iter().chain(&policy_options.given).enumerate();
        let matcher = Matcher::new(
            bundles.map(|(at, bundle)| Rules::new(bundle.clone(), origin(at))).collect(),
        );
        let working = rows()
            .iter()
            .filter(|row| row.status() != "refused" && !EXEMPT_CALLS.contains(&row.name))
            .filter(|row| row.name != "clone3");
        for row in working.filter(|row| {
            is_debug && !matcher.rules.is_empty() && matcher.call(row.number).refusal.is_none()
        }) {
            let index = interface.add("call", row.name);
            interface.calls.insert(row.number, index);
            // A policy judges the one as the other.
            let newer = ratel_policy::calls::number_of("clone3").filter(|_| row.name == "clone");
            interface.calls.extend(newer.map(|number| (number as u64, index)));
        }
        for (at, (kind, right)) in
            [("read", right::READ), ("write", right::WRITE), ("execute", right::EXECUTE)]
                .into_iter()
                .enumerate()
        {
            // The last list stands for them all, since it can only narrow the others.
            let mut lists = policy_options.given.iter().map(|it| {
                (it, [&it.policy.files.read, &it.policy.files.write, &it.policy.files.execute][at])
            });
            let Some((bundle, Some(list))) = lists.rfind(|(_, list)| list.is_some()) else {
                continue;
            };
            for pattern in list {
                let mut tree = Patterns::default();
                add_pattern(&mut tree, pattern, &bundle.aliases, false);
                let index = interface.add(kind, pattern);
                interface.unused_patterns.push((right, tree, index));
            }
        }
        interface
    }

    fn add(&mut self, kind: &str, rule: &str) -> usize {
        self.all.push(AllowRule { kind: kind.into(), rule: rule.into(), is_used: false });
        self.all.len() - 1
    }

    pub fn has_paths(&self) -> bool {
        !self.unused_patterns.is_empty() || !self.entries.is_empty()
    }

    pub(super) fn use_call(&mut self, number: u64) {
        if let Some(index) = self.calls.get(&(number % NUMBERS as u64)) {
            self.all[*index].is_used = true;
        }
    }

    pub(super) fn use_path(&mut self, kind: Use, path: &[u8]) {
        let path = Path::new(OsStr::from_bytes(path));
        let real = match path.parent().zip(path.file_name()) {
            Some((parent, name)) if kind == Use::Rename => real_on_host(parent).join(name),
            _ => real_on_host(path),
        };
        let rights = match kind {
            Use::Read => right::READ,
            Use::Run => right::EXECUTE,
            Use::Write | Use::Rename => right::READ | right::WRITE,
            _ => 0,
        };
        let is_hit = |(right, tree, _): &mut (u8, Patterns, usize)| {
            rights & *right != 0 && tree.reach(real.as_os_str().as_bytes()).matches()
        };
        let patterns = self.unused_patterns.extract_if(.., is_hit).map(|(.., index)| index);
        patterns.for_each(|index| self.all[index].is_used = true);
        self.entries.use_on_host(&real);
    }
}
