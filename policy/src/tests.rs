//! The matcher against models that are too plain to be wrong.

use crate::network::{Address, Endpoint};
use crate::*;
use linux_raw_sys::general::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_syscalls::{files::FileOp, rows};

fn name_matches(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([], _) => name.is_empty(),
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|at| name_matches(rest, &name[at..])),
        ([first, rest @ ..], [byte, more @ ..]) => {
            [b'?', *byte].contains(first) && name_matches(rest, more)
        }
        _ => false,
    }
}

fn names_match(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], _) => path.is_empty(),
        (["**", rest @ ..], _) => (0..=path.len()).any(|at| names_match(rest, &path[at..])),
        ([first, rest @ ..], [name, more @ ..]) => {
            name_matches(first.as_bytes(), name.as_bytes()) && names_match(rest, more)
        }
        _ => false,
    }
}

fn listed(list: &[String], path: &str) -> bool {
    let names = Vec::from_iter(path.split('/'));
    list.iter().any(|pattern| names_match(&Vec::from_iter(pattern.split('/')), &names))
}

/// Read, write and execute.
fn model_rights(files: &Files, path: &str) -> [bool; 3] {
    [&files.read, &files.write, &files.execute].map(|list| {
        !listed(&files.deny, path) && list.as_ref().is_none_or(|list| listed(list, path))
    })
}

const PATH: &str = "(/(a|b|ab)){1,3}";

fn patterns() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec(r"(/(a|b|ab|\*|\?|a\*|\*\*|\*\*)){1,3}", 0..4)
}

prop_compose! {
    fn files()(lists in prop::array::uniform3(prop::option::of(patterns())), deny in patterns()) -> Files {
        let [read, write, execute] = lists;
        Files { read, write, execute, deny: deny.into_iter().take(1).collect(), action: Action::Kill }
    }
}

fn rules(policy: Policy) -> Rules {
    let bytes = Bundle { policy, aliases: Vec::new() }.to_bytes();
    Rules::new(Bundle::parse(&bytes).unwrap(), Origin::Host)
}

fn found(path: &str, is_directory: bool) -> Found {
    Found { path: path.into(), exists: true, is_directory }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 3000, failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn paths_are_judged_as_by_the_model(files in files(), path in PATH) {
        let rules = rules(Policy { files: files.clone(), ..Policy::default() });
        let open = |flags| FileOp::Open { flags, mode: 0 };
        let allows = |op| rules.file(op, &found(&path, false), None) == Action::Allow;
        let [read, write, execute] = model_rights(&files, &path);
        prop_assert_eq!(
            [open(O_RDONLY), open(O_WRONLY), FileOp::Unlink, FileOp::Execute, open(O_RDWR), open(O_TRUNC)].map(allows),
            [read, write, write, execute, read && write, read && write]
        );
        prop_assert_eq!(allows(FileOp::Stat(0)), !listed(&files.deny, &path));
    }

    #[test]
    fn no_move_gains_a_right_or_touches_a_denied_file(
        files in files(), from in PATH, to in PATH, below in "(/(a|b|ab)){0,3}"
    ) {
        let rules = rules(Policy { files: files.clone(), ..Policy::default() });
        let verdict = rules.file(FileOp::Rename(0), &found(&from, !below.is_empty()), Some(&found(&to, false)));
        let [old, new] = [&from, &to].map(|top| model_rights(&files, &format!("{top}{below}")));
        let gains = old.iter().zip(new).any(|(old, new)| new && !old);
        if below.is_empty() {
            prop_assert_eq!(verdict == Action::Allow, old[1] && new[1] && !gains);
        } else if verdict == Action::Allow {
            prop_assert!(!gains && old[1] == new[1]);
        }
    }

    #[test]
    fn addresses_are_judged_as_by_the_model(
        net: u32, flipped in 0..33u32, length in 0..=32u32, ports in (0..9u16, 0..9u16), port in 0..18u16
    ) {
        let ip = net ^ 1u32.checked_shl(flipped).unwrap_or(0);
        prop_assume!(ip != 0);
        let (first, last) = (ports.0, ports.0 + ports.1);
        let rule = format!("{}/{length}:{first}-{last}", core::net::Ipv4Addr::from(net));
        let expected = u64::from(net ^ ip) >> (32 - length) == 0 && (first..=last).contains(&port);
        let (port, ip) = (port.to_be_bytes(), ip.to_be_bytes());
        for bytes in [
            [&[2, 0], &port[..], &ip, &[0; 8]].concat(),
            [&[0, 0], &port[..], &ip, &[0; 8]].concat(),
            [&[10, 0], &port[..], &[0; 14], &[255; 2], &ip, &[0; 4]].concat(),
        ] {
            let address = Address::of(__NR_sendto, &bytes).unwrap();
            let judged = |network| rules(Policy { network, ..Policy::default() }).address(false, &address);
            let none = Network { action: Action::Kill, ..Network::default() };
            let allowing = judged(Network { connect: Some(vec![rule.clone()]), ..none.clone() });
            let denying = judged(Network { deny: vec![rule.clone()], ..none });
            prop_assert_eq!([allowing, denying].map(|it| it == Action::Allow), [expected, !expected]);
        }
    }

    #[test]
    fn the_rule_for_an_address_allows_it(family in prop::sample::select(&[1u8, 2, 10][..]), mut rest: [u8; 26]) {
        rest[0] *= u8::from(family != 1);
        let address = Address::of(__NR_connect, &[&[family, 0], &rest[..]].concat()).unwrap();
        prop_assert!(address.rule().parse::<Endpoint>().unwrap().matches(&address));
    }

    #[test]
    fn junk_is_no_policy_and_no_panic(bytes: Vec<u8>, text in ".{0,12}") {
        let _ = (text.parse::<Endpoint>(), paths::check(&text), Address::of(__NR_bind, &bytes));
        Bundle::parse(&[&[1], &bytes[..]].concat()).map(|bundle| Rules::new(bundle, Origin::Host));
    }
}

#[test]
fn every_call_that_works_is_in_one_group() {
    let members = calls::GROUPS.iter().flat_map(|(_, members)| members.split(' '));
    // A `clone3` is judged as the `clone` that it stands for.
    let mut grouped = Vec::from_iter(members.chain(calls::EXEMPT_CALLS).chain(["clone3"]));
    let mut working =
        Vec::from_iter(rows().iter().filter(|it| it.status() != "refused").map(|it| it.name));
    grouped.sort_unstable();
    working.sort_unstable();
    assert_eq!(grouped, working);
}

#[test]
fn the_nearest_rule_counts() {
    let calls = [
        ("mkdir", Action::Kill),
        ("@files", Action::Log),
        ("open", Action::Allow),
        ("link", Action::Kill),
        ("linkat", Action::Trap),
    ];
    let calls = calls.map(|(name, action)| (name.into(), action)).into();
    let rules = rules(Policy { default: Action::Notify, calls, ..Policy::default() });
    assert_eq!(
        [__NR_mkdirat, __NR_open, __NR_openat, __NR_linkat, __NR_read, __NR_exit]
            .map(|it| rules.call(it.into())),
        [Action::Kill, Action::Allow, Action::Log, Action::Trap, Action::Notify, Action::Allow]
    );
}
