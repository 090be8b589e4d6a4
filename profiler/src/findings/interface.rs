//! What the manifest or a policy allows, and the run never used.

use super::Finding;
use crate::analysis::Analysis;
use serde_json::Value;

const MOST_NAMED: usize = 6;
const LISTS: [&str; 3] = ["read", "write", "execute"];
const ENTRIES: [&str; 3] = ["trusted", "plain", "encrypted"];

pub fn wider_than_needed(analysis: &Analysis) -> Option<Finding> {
    let rules = |kinds: &[&str], is_used: bool| {
        let all =
            analysis.allowed.iter().filter(|it| kinds.contains(&&it.0[..]) && it.2 == is_used);
        Vec::from_iter(all.map(|(_, rule, _)| &rule[..]))
    };
    let unused = [
        ("calls", &["call"][..]),
        ("paths of the policy", &LISTS),
        ("entries of the manifest", &ENTRIES),
    ]
    .map(|(what, kinds)| (what, rules(kinds, false)));
    let list = |(what, all): &(&str, Vec<&str>)| {
        let more = if all.len() > MOST_NAMED { ", …" } else { "" };
        format!("{} {what} ({}{more})", all.len(), all[..all.len().min(MOST_NAMED)].join(", "))
    };
    let evidence =
        Vec::from_iter(unused.iter().filter(|(_, all)| !all.is_empty()).map(list)).join("; ");

    let is_policy_wide = unused[..2].iter().any(|(_, all)| !all.is_empty());
    let remedies = [
        is_policy_wide.then_some(
            "add the tighter policy, from `ratel report --tighter-policy`, as a further --policy",
        ),
        (!unused[2].1.is_empty()).then_some("take those entries out of the manifest"),
    ];
    let remedy = format!(
        "If this run did all that the program should, {}",
        Vec::from_iter(remedies.into_iter().flatten()).join(", and ")
    );

    let mut policy = String::from("version = 1\n");
    if analysis.allowed.iter().any(|(kind, ..)| kind == "call") {
        policy += "default = \"deny\"\n\n[syscalls]\n";
        policy.extend(
            rules(&["call"], true)
                .iter()
                .map(|name| format!("{} = \"allow\"\n", Value::from(*name))),
        );
    }
    policy += "\n[files]\n";
    for kind in LISTS.into_iter().filter(|kind| analysis.allowed.iter().any(|it| it.0 == *kind)) {
        // A string of JSON is one of TOML too.
        policy += &format!("{kind} = {}\n", Value::from(rules(&[kind], true)));
    }
    let texts = [
        "The interface is wider than the run needs".into(),
        format!("never used: {evidence}"),
        remedy,
    ];
    (!evidence.is_empty()).then(|| Finding {
        tighter_policy: is_policy_wide.then_some(policy),
        ..Finding::new("wide-interface", None, 0.0, texts)
    })
}
