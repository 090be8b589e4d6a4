//! The host's `resolv.conf`, `hosts` and name, written afresh from only those words that are well
//! formed. The host may choose the addresses, but cannot attack the program's parser.

use alloc::{string::String, vec::Vec};
use core::net::IpAddr;

const MOST_SERVERS: usize = 3;
const NUMBERED_OPTIONS: [&str; 3] = ["ndots", "timeout", "attempts"];
const OPTIONS: [&str; 6] =
    ["rotate", "edns0", "use-vc", "single-request", "single-request-reopen", "no-tld-query"];

pub fn is_name(word: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=63).contains(&label.len()) && !label.starts_with('-') && label.bytes().all(is_plain)
    };
    word.len() <= 253 && word.strip_suffix('.').unwrap_or(word).split('.').all(is_label)
}

fn is_address(word: &str) -> bool {
    word.parse::<IpAddr>().is_ok()
}

fn is_option(word: &str) -> bool {
    match word.split_once(':') {
        Some((name, value)) => NUMBERED_OPTIONS.contains(&name) && value.parse::<u8>().is_ok(),
        None => OPTIONS.contains(&word),
    }
}

/// `keep` gets each line's first word and the rest, and removes what must go.
fn rewrite(text: &[u8], mut keep: impl FnMut(&str, &mut Vec<&str>)) -> Vec<u8> {
    let mut checked = String::new();
    for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
        let mut words = line.split(['#', ';']).next().unwrap_or("").split_ascii_whitespace();
        let (first, mut rest) = (words.next().unwrap_or(""), Vec::from_iter(words.take(32)));
        keep(first, &mut rest);
        if !rest.is_empty() {
            checked.extend([first, " ", &rest.join(" "), "\n"]);
        }
    }
    checked.into()
}

pub fn resolvers(text: &[u8]) -> Vec<u8> {
    let mut servers = 0;
    rewrite(text, |keyword, words| match keyword {
        "nameserver" if servers < MOST_SERVERS => {
            words.truncate(1);
            words.retain(|word| is_address(word));
            servers += words.len();
        }
        "search" | "domain" => words.retain(|word| is_name(word)),
        "options" => words.retain(|word| is_option(word)),
        _ => words.clear(),
    })
}

pub fn hosts(text: &[u8]) -> Vec<u8> {
    rewrite(text, |address, names| {
        // Otherwise the host could lead a connection between the run's own processes out of it.
        let is_loopback = address.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
        let is_local = |name: &str| name.trim_end_matches('.').eq_ignore_ascii_case("localhost");
        names
            .retain(|name| is_address(address) && is_name(name) && (is_loopback || !is_local(name)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn only_what_is_well_formed_is_kept() {
        let text = "\u{feff}nameserver ::1 x\r\nnameserver %n\nsearch a.b $(x) # c\n\
                    options debug ndots:5 ndots:-1\nsortlist 1.1.1.1";
        assert_eq!(resolvers(text.as_bytes()), b"nameserver ::1\nsearch a.b\noptions ndots:5\n");
        assert_eq!(hosts(b"10.0.0.1\tdb ../x LocalHost db.\n10.0.0 other\n"), b"10.0.0.1 db db.\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_gives_plain_text_that_is_kept_whole(
            words in prop::collection::vec("\nnameserver|\nsearch|\noptions|\n?::1|rotate|.{0,5}", 0..30),
        ) {
            for check in [resolvers, hosts] {
                let checked = check(words.join(" ").as_bytes());
                prop_assert!(checked.iter().all(|it| it.is_ascii_alphanumeric() || b" \n.:-_+".contains(it)));
                prop_assert_eq!(check(&checked), checked);
            }
        }
    }
}
