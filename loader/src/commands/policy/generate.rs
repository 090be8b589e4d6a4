//! Turns what a run did into the text of a policy.

use crate::commands::watching::Watched;
use crate::config::policy_file::schema::verb;
use crate::config::settings_file::{list, quoted};
use ratel_abi::messages::decode;
use ratel_host::policy::LOADING;
use ratel_host::watch::Use;
use ratel_policy::network::{Address, Endpoint};
use ratel_policy::{Action, Bundle, Incident, Origin, Rules, Topic, calls, paths, right};
use ratel_syscalls::{Errno, rows};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// `mkstemp` makes up this many characters.
const SHORTEST_RANDOM_PART: usize = 6;
/// Linux picks from these for a socket that is bound to port 0.
const CHOSEN_PORTS: (u16, u16) = (32768, 60999);

pub struct Generator {
    outer: Rules,
    processes: BTreeSet<String>,
    calls: BTreeSet<String>,
    /// The rights on each path, and on all under it.
    files: BTreeMap<PathBuf, u8>,
    trees: BTreeMap<PathBuf, u8>,
    /// Made under a new name, and gone by now.
    temporary: BTreeSet<PathBuf>,
    /// To connect to, and to bind.
    addresses: [BTreeSet<String>; 2],
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

impl Generator {
    pub fn of(watched: &Watched, outer: Bundle) -> Self {
        let (calls, files, trees, temporary, addresses) = Default::default();
        let processes = watched.processes.iter().map(u32::to_string).collect();
        let mut generator = Self {
            outer: Rules::new(outer, Origin::Host),
            processes,
            calls,
            files,
            trees,
            temporary,
            addresses,
        };
        let learned = watched.events.iter().filter(|event| event.kind == Use::Learn);
        let (mut loaded, mut moves) = (Vec::new(), Vec::new());
        for Incident { call, topic } in learned.filter_map(|event| decode(&event.path)) {
            match topic {
                // It is judged as `clone` too.
                Topic::Call(_) if call == "clone3" => {}
                Topic::Call(_) => _ = generator.calls.insert(call),
                Topic::File { path, .. } if call == LOADING => loaded.push(path_of(&path)),
                Topic::File { rights, path, is_fresh } => {
                    generator.add_file(path_of(&path), rights, is_fresh)
                }
                Topic::Move(both) => moves.push(both.map(|path| path_of(&path))),
                Topic::Connect(rule) => _ = generator.addresses[0].insert(rule),
                Topic::Bind(rule) => {
                    if let Ok(Endpoint::Path(path)) = rule.parse() {
                        generator.add_file(path.into(), right::WRITE, false);
                    }
                    generator.addresses[1].insert(rule);
                }
            }
        }
        for path in loaded {
            if generator.files.get(&path).is_none_or(|rights| rights & right::EXECUTE == 0) {
                generator.add_file(path, right::READ, false);
            }
        }
        moves.iter().rev().for_each(|[from, to]| generator.add_move(from, to));
        generator
    }

    fn add_file(&mut self, path: PathBuf, rights: u8, is_fresh: bool) {
        if is_fresh && path.symlink_metadata().is_err() {
            self.temporary.insert(path.clone());
        }
        *self.files.entry(path).or_default() |= rights;
    }

    /// No file may gain a right by a move, so the old name gets those of the new one.
    fn add_move(&mut self, from: &Path, to: &Path) {
        let within = |top: &Path| {
            let all =
                self.files.range(top.to_owned()..).take_while(|(path, _)| path.starts_with(top));
            Vec::from_iter(all.map(|(path, rights)| (path != top, *rights)))
        };
        let is_tree = to.is_dir()
            || self.trees.contains_key(to)
            || [from, to].into_iter().flat_map(within).any(|(is_below, _)| is_below);
        let rights = within(to)
            .iter()
            .map(|it| it.1)
            .chain(self.trees.get(to).copied())
            .fold(right::WRITE, |all, one| all | one);
        let list = if is_tree { &mut self.trees } else { &mut self.files };
        *list.entry(from.into()).or_default() |= rights;
        *list.entry(to.into()).or_default() |= right::WRITE;
    }

    /// With `*` for what is going to differ in the next run.
    fn pattern(&self, path: &Path, generalises: bool) -> String {
        let name_of = |place: &Path| {
            let name =
                paths::escape(&place.file_name()?.to_string_lossy()).replace('\u{fffd}', "*");
            let mut parts = Vec::from_iter(
                name.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                    .map(String::from),
            );
            let word = |part: &str| {
                part.trim_end_matches(|c: char| !c.is_ascii_alphanumeric() && c != '_').to_owned()
            };
            let random = parts
                .iter()
                .rposition(|part| word(part).len() >= SHORTEST_RANDOM_PART)
                .filter(|_| self.temporary.contains(place));
            for (at, part) in parts.iter_mut().enumerate().filter(|_| generalises) {
                let is_id = self.processes.contains(&word(part))
                    || path.starts_with("/proc") && part.parse::<u32>().is_ok();
                if is_id || random == Some(at) {
                    *part = part.replacen(&word(part), "*", 1);
                }
            }
            let mut name = Vec::from_iter(parts.concat().chars());
            name.dedup_by(|one, other| {
                [*one, *other] == ['*'; 2] && !parts.concat().contains('\\')
            });
            Some(String::from_iter(name))
        };
        let names = Vec::from_iter(path.ancestors().filter_map(name_of));
        if names.is_empty() {
            "/".into()
        } else {
            names.iter().rev().flat_map(|name| ["/", name]).collect()
        }
    }

    fn files(&self) -> Vec<String> {
        let (mut lines, mut is_beyond_lists) = (vec!["[files]".into()], false);
        let lists = [
            &self.outer.policy.files.read,
            &self.outer.policy.files.write,
            &self.outer.policy.files.execute,
        ];
        for ((name, right), outer) in
            [("read", right::READ), ("write", right::WRITE), ("execute", right::EXECUTE)]
                .into_iter()
                .zip(lists)
        {
            let all =
                self.files.iter().map(|it| (it, "")).chain(self.trees.iter().map(|it| (it, "/**")));
            let mut rules = BTreeSet::new();
            for ((path, _), tail) in all.filter(|((_, rights), _)| *rights & right != 0) {
                // Taken as a path, a pattern is allowed only where any name would be.
                let is_within = |pattern: &String| {
                    outer.is_none() || self.outer.allows(right, pattern.as_bytes())
                };
                let mut patterns = [true, false]
                    .into_iter()
                    .map(|generalises| self.pattern(path, generalises) + tail);
                match patterns.find(is_within) {
                    Some(pattern) => _ = rules.insert(pattern),
                    None if self.outer.allows(right, path.as_os_str().as_bytes()) => {
                        _ = rules.insert(self.pattern(path, false))
                    }
                    None => is_beyond_lists = true,
                }
            }
            lines.push(list(name, rules));
        }
        let outer = &self.outer.policy.files;
        lines.extend(Self::rest_of_table(&outer.deny, outer.action, is_beyond_lists));
        lines
    }

    /// What the outer policy only logged or asked about stays so.
    fn rest_of_table(
        deny: &[String],
        action: Action,
        is_beyond_lists: bool,
    ) -> impl Iterator<Item = String> {
        let keeps = is_beyond_lists || action > Action::Trap && action != Action::NO_ACCESS;
        [
            (!deny.is_empty()).then(|| list("deny", deny)),
            keeps.then(|| format!("action = {}", quoted(&verb(action)))),
        ]
        .into_iter()
        .flatten()
    }

    fn network(&self) -> Vec<String> {
        if self.addresses.iter().flatten().any(|rule| rule.parse::<Endpoint>().is_err()) {
            return vec![
                "# It opens a raw or unusual socket, which no list in [network] can allow.".into(),
            ];
        }
        let (outer, mut is_beyond_lists) = (&self.outer.policy.network, false);
        let has_chosen_port = self.addresses[1]
            .iter()
            .any(|rule| rule.parse::<SocketAddr>().is_ok_and(|it| it.port() == 0));
        let mut lines = vec!["[network]".into()];
        for ((name, binds), rules) in
            [("connect", false), ("bind", true)].into_iter().zip(&self.addresses)
        {
            let allows = |address| self.outer.address(binds, &address) == Action::Allow;
            let widened = rules.iter().filter_map(|rule| {
                let (address, wider) = match (rule.parse::<SocketAddr>(), rule.parse()) {
                    (Ok(it), _) => {
                        let (first, last) = CHOSEN_PORTS;
                        let is_chosen = has_chosen_port
                            && !binds
                            && it.ip().is_loopback()
                            && (first..=last).contains(&it.port());
                        let is_open = || {
                            (first..=last).all(|port| {
                                allows(Address::Internet(SocketAddr::new(it.ip(), port)))
                            })
                        };
                        (
                            Address::Internet(it),
                            (is_chosen && is_open())
                                .then(|| format!("{}-{last}", SocketAddr::new(it.ip(), first))),
                        )
                    }
                    (_, Ok(Endpoint::Path(path))) => {
                        let wider = Some(self.pattern(path.as_ref(), true)).filter(|it| {
                            !path.contains('\\') && allows(Address::Path(it.clone().into()))
                        });
                        (Address::Path(path.into()), wider.map(|pattern| format!("unix:{pattern}")))
                    }
                    (_, Ok(Endpoint::Abstract(name))) => (Address::Abstract(name.into()), None),
                    _ => (Address::Netlink, None),
                };
                is_beyond_lists |= !allows(address.clone());
                allows(address).then(|| wider.unwrap_or(rule.clone()))
            });
            lines.push(list(name, BTreeSet::from_iter(widened)));
        }
        lines.extend(Self::rest_of_table(&outer.deny, outer.action, is_beyond_lists));
        lines
    }

    fn calls(&self, default: Action) -> Vec<String> {
        let has_threads = self.calls.contains("clone");
        let mut lines = vec!["[syscalls]".into()];
        for row in rows()
            .iter()
            .filter(|row| row.status() != "refused" && !calls::EXEMPT_CALLS.contains(&row.name))
        {
            let outer = self.outer.call(row.number);
            // Whether threads have to wait for each other is a matter of chance.
            let action = match row.name {
                name if self.calls.contains(name) || name == "futex" && has_threads => outer,
                "fork" if has_threads && self.processes.len() == 1 => default,
                _ if outer > Action::Trap
                    && outer != default
                    && self.outer.policy.calls.iter().any(|(name, _)| name == row.name) =>
                {
                    outer
                }
                _ => continue,
            };
            lines.push(format!("{} = {}", row.name, quoted(&verb(action))));
        }
        lines[1..].sort();
        lines
    }

    fn inherited(&self) -> [Vec<String>; 2] {
        let (limits, process) = (&self.outer.policy.limits, &self.outer.policy.process);
        let number = |key: &str, value: Option<u64>| value.map(|it| format!("{key} = {it}"));
        let time = |key: &str, value: Option<u64>| value.map(|it| format!("{key} = \"{it}ms\""));
        let limits = vec![
            number("memory", limits.memory),
            number("threads", limits.threads),
            number("processes", limits.processes),
            number("written", limits.written),
            time("cpu_time", limits.cpu_time),
            time("wall_time", limits.wall_time),
        ];
        let process = vec![
            process.jail.then(|| "jail = true".into()),
            process.is_alone.then(|| "alone = true".into()),
            process.environment.as_ref().map(|names| list("environment", names)),
            process.descriptors.as_ref().map(|numbers| format!("descriptors = {numbers:?}")),
        ];
        [("[limits]", limits), ("[process]", process)].map(|(head, lines)| {
            let head = lines.iter().any(Option::is_some).then(|| head.into());
            head.into_iter().chain(lines.into_iter().flatten()).collect()
        })
    }

    pub fn text(&self) -> String {
        let default = Some(self.outer.policy.default)
            .filter(|it| *it > Action::Trap)
            .unwrap_or(Action::Deny(Errno::EPERM.0));
        let head = vec![
            "# Written by `ratel policy learn`. It allows what one run did.".into(),
            "version = 1".into(),
            format!("default = {}", quoted(&verb(default))),
        ];
        let tables = [head, self.calls(default), self.files(), self.network()]
            .into_iter()
            .chain(self.inherited());
        Vec::from_iter(
            tables.filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n") + "\n"),
        )
        .join("\n")
    }
}
