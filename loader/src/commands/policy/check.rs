//! `ratel policy check`.

use crate::commands::print;
use crate::config::policy_file;
use crate::util::failure::{Failure, say};
use ratel_host::policy::KernelRules;
use ratel_policy::{Bundle, Origin, paths};
use serde_json::json;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub fn run(path: &Path, as_json: bool) -> Result<u8, Failure> {
    let bundle = policy_file::read_for_host(path)?;
    warn(&bundle);
    let (digest, rules) =
        (hex::encode(bundle.policy.digest()), policy_file::rule_count(&bundle.policy));
    let kernel = KernelRules::of(&bundle, Origin::Host);
    let names = |all: &BTreeSet<PathBuf>| {
        Vec::from_iter(all.iter().map(|path| path.to_string_lossy().into_owned()))
    };
    let [read, write] = [&kernel.read, &kernel.write].map(|list| list.as_ref().map(names));
    if as_json {
        let report = json!({
            "version": 1,
            "digest": digest,
            "rules": rules,
            "seccomp": { "refuses": kernel.refused_calls },
            "landlock": {
                "read": read,
                "write": write,
                "connect_ports": kernel.connect,
                "bind_ports": kernel.bind,
                "keeps_signals_in": kernel.keeps_signals_in,
                "keeps_abstract_sockets_in": kernel.keeps_abstract_sockets_in,
            },
        });
        return print(&format!("{report:#}"));
    }
    let [connect, bind] = [&kernel.connect, &kernel.bind]
        .map(|list| list.as_ref().map(|all| Vec::from_iter(all.iter().map(u16::to_string))));
    let words = |list: Option<Vec<String>>| match list {
        None => "any".into(),
        Some(all) if all.is_empty() => "none".into(),
        Some(all) => Vec::from_iter(all.iter().map(|it| it.escape_debug().to_string())).join(" "),
    };
    let reach = |is_kept_in| if is_kept_in { "the run's own processes" } else { "any" }.into();
    let lines = [
        ("reading files under", words(read)),
        ("writing under", words(write)),
        ("TCP connect to ports", words(connect)),
        ("TCP bind to ports", words(bind)),
        ("signals to", reach(kernel.keeps_signals_in)),
        ("abstract sockets of", reach(kernel.keeps_abstract_sockets_in)),
    ];
    let lines = lines
        .map(|(what, list): (_, String)| format!("  {:22}{list}\n", format!("{what}:")))
        .concat();
    print(&format!(
        "digest  {digest}\nrules   {rules}\n\nBeneath Ratel's own checks, seccomp refuses:\n  {}\n\n\
         Landlock, as far as the kernel has it, allows Ratel's own needs and:\n{lines}",
        kernel.refused_calls.join(" ")
    ))
}

/// Of what is valid, but seldom meant.
fn warn(Bundle { policy, aliases }: &Bundle) {
    for pattern in policy
        .files
        .deny
        .iter()
        .filter(|it| paths::split(it).1.is_empty() && Path::new(it).is_dir())
    {
        say(format_args!(
            "warning: {pattern:?} denies the directory, but not what is in it\n  help: end it in `/**`"
        ));
    }
    for alias in aliases.iter().filter(|alias| alias.only_denies) {
        say(format_args!(
            "warning: {:?} leads through a link that the program could change, so it allows nothing\n  help: write the real path",
            alias.start
        ));
    }
}
