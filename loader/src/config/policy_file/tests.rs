use super::*;
use crate::util::testing::seeded;
use proptest::prelude::*;

fn parsed(text: &str) -> Result<Policy, Failure> {
    parse(&SettingsFile::new("p.toml".as_ref(), text, MANUAL))
}

#[test]
fn the_digest_does_not_depend_on_the_spelling() {
    let clean = "[syscalls]\nmkdir = 'deny EPERM'\n'@ipc' = 'kill'\n[files]\ndeny = ['/a', '/b']\n\
                 [limits]\nmemory = 1048576\nwall_time = '90s'";
    let typed = "\u{feff}version = 1\r\n\r\n[limits] # all\r\nwall_time = '1M 30S'\r\nmemory = '1m'\r\n\
                 [syscalls]\r\nipc = 'Kill'\r\nMKDIR = ' deny '\r\n[files]\r\ndeny = ['/b', '/a', '/b']\r\n";
    assert_eq!(parsed(clean).unwrap().digest(), parsed(typed).unwrap().digest());
    assert_ne!(
        parsed(clean).unwrap().digest(),
        parsed(&clean.replace("/b", "/c")).unwrap().digest()
    );
}

#[test]
fn an_empty_file_does_not_allow_everything() {
    for text in ["", "\u{feff}\r\n \r\n"] {
        assert!(parsed(text).unwrap_err().message.starts_with("p.toml is empty"));
    }
    assert_eq!(rule_count(&parsed("version = 1").unwrap()), 0);
}

#[test]
fn a_mistake_is_explained_at_its_line() {
    for (table, line, explanation) in [
        ("syscalls", "mkdri = 'kill'", "did you mean `mkdir`"),
        ("syscalls", "mkdir = 'forbid'", "deny ERRNO or kill"),
        ("syscalls", "mkdir = 'deny EACCESS'", "did you mean `EACCES`"),
        ("syscalls", "exit_group = 'kill'", "may always end"),
        ("files", "deny = ['~/.ssh/**']", "in full"),
        ("files", "deny = ['/home/']", "`/**`"),
        ("files", "read = ['/usr/**.so']", "whole name"),
        ("files", "reed = []", "did you mean `read`"),
        ("network", "connect = ['example.org:443']", "host names"),
        ("network", "connect = ['10.0.0.0/33']", "10.0.0.0/8:443"),
        ("limits", "memory = 'much'", "512M"),
        ("limits", "threads = 0", "nonzero"),
        ("limits", "cpu_time = '10'", "with its unit"),
        ("receipts", "interval = '1ms'", "50ms"),
        ("audit", "key = 'missing.pem'", "ratel policy keygen"),
    ] {
        let message = parsed(&format!("[{table}]\n{line}")).unwrap_err().message;
        assert!(message.starts_with("p.toml:2:") && message.contains(explanation), "{message}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_policy_is_explained_or_works(at: prop::sample::Index, junk in "[ -~\n]{0,3}", cut in 0..4usize) {
        let (before, after) = BUILT_IN.1.split_at(at.index(BUILT_IN.1.len() - cut));
        match parsed(&[before, &junk, &after[cut..]].concat()) {
            Err(failure) => prop_assert!(failure.message.starts_with("p.toml:") && failure.message.contains("help: ")),
            Ok(policy) => {
                let bundle = bundle(policy, |path| Path::new("/app").join(path));
                prop_assert_eq!(Bundle::parse(&bundle.to_bytes()), Some(bundle.clone()));
                prop_assert_eq!(Rules::new(bundle, Origin::Host).call(libc::SYS_exit as u64), Action::Allow);
            }
        }
    }
}
