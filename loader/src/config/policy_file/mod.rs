//! Reads a policy.

pub mod schema;
#[cfg(test)]
mod tests;

use crate::config::public_key;
use crate::config::settings_file::{Parsed, SettingsFile, suggestion};
use crate::util::failure::Failure;
use ratel_host::policy::real_on_host;
use ratel_policy::network::Endpoint;
use ratel_policy::{
    Action, Alias, Bundle, Files, Limits, Network, Origin, Policy, Process, Receipts, Rules,
};
use ratel_policy::{calls, paths, right};
use ratel_syscalls::{Errno, rows};
use schema::{Pattern, Place, Schema, Verb};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const MANUAL: &str = "docs/reference/policy.md";
const BUILT_IN: (&str, &str) = ("strangers", include_str!("../../../../policy/strangers.toml"));
const MOST_RULES: usize = 10_000;
/// Each takes about 1 KiB in a run.
const MOST_NAMES: usize = 200_000;
const USUAL_INTERVAL: u64 = 10_000;
const SHORTEST_INTERVAL: u64 = 50;

/// Whatever files there are, since a stranger's directory may have one of that name.
pub fn is_built_in(path: &Path) -> bool {
    path.as_os_str() == BUILT_IN.0
}

pub fn read(path: &Path) -> Result<Policy, Failure> {
    if is_built_in(path) {
        return parse(&SettingsFile::new(path, BUILT_IN.1, MANUAL));
    }
    let what = "a policy, or `strangers`; `ratel policy learn -- PROGRAM ARGS` writes one";
    parse(&SettingsFile::read(path, what, MANUAL)?)
}

fn parse(file: &SettingsFile) -> Result<Policy, Failure> {
    // A failed export leaves such a file, and it would allow everything.
    if file.is_blank() {
        return Err(Failure::new(
            format_args!("{} is empty", file.path().display()),
            "write its rules; a policy that allows everything is the line `version = 1`",
        ));
    }
    let schema: Schema = file.parse()?;
    // The order of a list means nothing, so it must not change the digest.
    let sorted =
        |all: &mut dyn Iterator<Item = &String>| Vec::from_iter(BTreeSet::from_iter(all.cloned()));
    let patterns = |list: &Vec<Parsed<Pattern>>| sorted(&mut list.iter().map(|it| &it.0.0));
    let places = |list: &Vec<Parsed<Place>>| sorted(&mut list.iter().map(|it| &it.0.0));
    let outside = |verb: &Option<Parsed<Verb>>| {
        verb.as_ref().map_or(Action::NO_ACCESS, |it| it.0.or_with(Errno::EACCES))
    };
    let Schema { files, network, limits, process, .. } = &schema;
    let audit_key = schema.audit.as_ref().map(|audit| {
        let key = public_key::read(&file.folder().join(audit.key.get_ref()));
        key.map_err(|failure| file.locate(&audit.key, failure))
    });
    let policy = Policy {
        default: schema.default.as_ref().map_or(Action::Allow, |verb| verb.0.or_with(Errno::EPERM)),
        calls: call_rules(file, &schema)?,
        files: Files {
            read: files.read.as_ref().map(patterns),
            write: files.write.as_ref().map(patterns),
            execute: files.execute.as_ref().map(patterns),
            deny: patterns(&files.deny),
            action: outside(&files.action),
        },
        network: Network {
            connect: network.connect.as_ref().map(places),
            bind: network.bind.as_ref().map(places),
            deny: places(&network.deny),
            action: outside(&network.action),
        },
        limits: Limits {
            memory: limits.memory.as_ref().map(|bytes| bytes.0),
            threads: limits.threads.map(u64::from),
            processes: limits.processes.map(u64::from),
            written: limits.written.as_ref().map(|bytes| bytes.0),
            cpu_time: limits.cpu_time.as_ref().map(|time| time.0.0),
            wall_time: limits.wall_time.as_ref().map(|time| time.0.0),
        },
        process: Process {
            jail: process.jail,
            environment: process.environment.as_ref().map(patterns),
            descriptors: process.descriptors.as_ref().map(|all| {
                Vec::from_iter(BTreeSet::from_iter(all.iter().map(|fd| i32::from(*fd))))
            }),
            is_alone: process.alone,
        },
        audit_key: audit_key.transpose()?,
        receipts: schema.receipts.as_ref().map(|it| receipts(file, it)).transpose()?,
    };
    let names: usize = lists(&policy)
        .into_iter()
        .flatten()
        .map(|it| it.split('/').filter(|name| !name.is_empty()).count())
        .sum();
    match rule_count(&policy) {
        ..=MOST_RULES if names > MOST_NAMES => Err(Failure::new(
            format_args!(
                "the paths in {} have {names} names in all, and the most is {MOST_NAMES}",
                file.path().display()
            ),
            "let patterns such as \"/usr/lib/**\" stand for many paths",
        )),
        ..=MOST_RULES => Ok(policy),
        count => Err(Failure::new(
            format_args!(
                "{} has {count} rules, and the most is {MOST_RULES}",
                file.path().display()
            ),
            "let patterns such as \"/usr/lib/**\" stand for many paths",
        )),
    }
}

fn receipts(file: &SettingsFile, table: &schema::Receipts) -> Result<Receipts, Failure> {
    let interval = match &table.interval {
        Some(line) if line.get_ref().0.0 < SHORTEST_INTERVAL => {
            return Err(file.error_at(
                line,
                "the interval is too short",
                format_args!("the shortest is \"{SHORTEST_INTERVAL}ms\""),
            ));
        }
        line => line.as_ref().map_or(USUAL_INTERVAL, |line| line.get_ref().0.0),
    };
    Ok(Receipts { interval, counts_instructions: table.instructions })
}

fn call_rules(file: &SettingsFile, schema: &Schema) -> Result<Vec<(String, Action)>, Failure> {
    let groups = calls::GROUPS.map(|(name, _)| name);
    let known = Vec::from_iter(rows().iter().map(|row| row.name).chain(groups));
    let mut rules = BTreeMap::new();
    for (key, verb) in &schema.syscalls {
        let (written, action) = (key.get_ref().to_lowercase(), verb.0.or_with(Errno::EPERM));
        let Some(name) =
            known.iter().find(|name| **name == written || name.strip_prefix('@') == Some(&written))
        else {
            let help = suggestion(&written, &known).unwrap_or(format!(
                "`ratel syscalls` lists the calls; the groups are {}",
                groups.join(", ")
            ));
            return Err(file.error_at(
                key,
                format_args!("there is no call or group {written:?}"),
                help,
            ));
        };
        if calls::EXEMPT_CALLS.contains(name) && action != Action::Allow {
            return Err(file.error_at(
                key,
                format_args!("no rule can hold for {name}"),
                "take it out: a program may always end, return from a handler and read the time",
            ));
        } else if rules.insert(name.to_string(), action).is_some() {
            return Err(file.error_at(key, format_args!("{name} has two rules"), "keep one"));
        }
    }
    Ok(rules.into_iter().collect())
}

fn lists(policy: &Policy) -> [impl Iterator<Item = &String>; 2] {
    let (files, network) = (&policy.files, &policy.network);
    [
        ([&files.read, &files.write, &files.execute], &files.deny),
        ([&network.connect, &network.bind, &None], &network.deny),
    ]
    .map(|(allowed, denied)| allowed.into_iter().flatten().flatten().chain(denied))
}

pub fn rule_count(policy: &Policy) -> usize {
    policy.calls.len() + lists(policy).into_iter().flatten().count()
}

/// `real` says where a path leads.
pub fn bundle(policy: Policy, real: impl Fn(&Path) -> PathBuf) -> Bundle {
    let starts: BTreeSet<_> = {
        let [files, places] = lists(&policy);
        let sockets = places.filter_map(|place| {
            if let Ok(Endpoint::Path(path)) = place.parse() { Some(path) } else { None }
        });
        files.cloned().chain(sockets).map(|it| paths::split(&it).0.to_owned()).collect()
    };
    let aliases = starts.into_iter().filter_map(|start| {
        let real = real(&Path::new(".").join(&start));
        (real != Path::new(&start)).then(|| Alias {
            start,
            real: real.into_os_string().into_vec(),
            only_denies: false,
        })
    });
    Bundle { aliases: aliases.collect(), policy }
}

/// Its paths are this machine's, and start in the working directory.
pub fn read_for_host(path: &Path) -> Result<Bundle, Failure> {
    let mut bundle = bundle(read(path)?, real_on_host);
    if bundle.policy.files.write.is_some() && !bundle.aliases.is_empty() {
        let rules = Rules::new(bundle.clone(), Origin::Host);
        let is_programs_link = |path: &Path| {
            let place = path.parent().zip(path.file_name()).filter(|_| path.is_symlink());
            place.is_some_and(|(parent, name)| {
                rules.allows(
                    right::WRITE,
                    real_on_host(&Path::new(".").join(parent)).join(name).as_os_str().as_bytes(),
                )
            })
        };
        for alias in &mut bundle.aliases {
            alias.only_denies =
                Path::new(alias.start.trim_end_matches('/')).ancestors().any(is_programs_link);
        }
    }
    Ok(bundle)
}
