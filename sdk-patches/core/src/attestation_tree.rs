//! The names under `/dev/attestation`, which are Gramine's.

use alloc::vec::Vec;
use linux_raw_sys::general::{S_IFDIR, S_IFREG};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    Top,
    Keys,
    Type,
    OwnTarget,
    Target,
    UserData,
    Report,
    Quote,
    EnclaveKey,
    SignerKey,
}

#[derive(Debug, PartialEq)]
pub enum Located {
    Inside(Node),
    /// The path passes through the tree. This one leads to the same place, and does not.
    Beyond(Vec<u8>),
    Unrelated,
}

impl Node {
    pub fn children(self) -> &'static [(&'static str, Self)] {
        match self {
            Self::Top => &[
                ("attestation_type", Self::Type),
                ("keys", Self::Keys),
                ("my_target_info", Self::OwnTarget),
                ("quote", Self::Quote),
                ("report", Self::Report),
                ("target_info", Self::Target),
                ("user_report_data", Self::UserData),
            ],
            Self::Keys => {
                &[("_sgx_mrenclave", Self::EnclaveKey), ("_sgx_mrsigner", Self::SignerKey)]
            }
            _ => &[],
        }
    }

    pub fn is_directory(self) -> bool {
        matches!(self, Self::Top | Self::Keys)
    }

    pub fn is_writable(self) -> bool {
        matches!(self, Self::Target | Self::UserData)
    }

    pub fn mode(self) -> u32 {
        match self {
            _ if self.is_directory() => S_IFDIR | 0o555,
            _ if self.is_writable() => S_IFREG | 0o666,
            _ => S_IFREG | 0o444,
        }
    }

    pub fn inode(self) -> u64 {
        self as u64 + 1
    }
}

/// The first name that is not `.`, and what follows it.
fn next_name(mut path: &[u8]) -> Option<(&[u8], &[u8])> {
    while !path.is_empty() {
        let (name, rest) = path.split_at(path.iter().take_while(|byte| **byte != b'/').count());
        match name {
            b"" => path = &rest[1..],
            b"." => path = rest,
            _ => return Some((name, rest)),
        }
    }
    None
}

fn after<'a>(wanted: &str, path: &'a [u8]) -> Option<&'a [u8]> {
    next_name(path).filter(|(name, _)| *name == wanted.as_bytes()).map(|(_, rest)| rest)
}

/// A relative path starts at `start`, if that is in the tree. The host is never asked, so a path
/// that gets here through a link is unrelated.
pub fn locate(start: Option<Node>, path: &[u8]) -> Result<Located, Errno> {
    let entered = match path {
        [b'/', ..] => {
            after("dev", path).and_then(|it| after("attestation", it)).zip(Some(Node::Top))
        }
        _ => Some(path).zip(start),
    };
    let Some((mut rest, mut node)) = entered else { return Ok(Located::Unrelated) };
    while !rest.is_empty() {
        if !node.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        let Some((name, further)) = next_name(rest) else { break };
        (node, rest) = match (node, name) {
            (Node::Top, b"..") => match after("attestation", further) {
                Some(further) => (Node::Top, further),
                None => return Ok(Located::Beyond([b"/dev", further].concat())),
            },
            (_, b"..") => (Node::Top, further),
            _ => {
                let child = node.children().iter().find(|(known, _)| known.as_bytes() == name);
                (child.ok_or(Errno::ENOENT)?.1, further)
            }
        };
    }
    Ok(Located::Inside(node))
}

#[cfg(test)]
mod tests {
    use super::{Located::*, *};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn paths_lead_where_they_would_on_linux() {
        for (start, path, expected) in [
            (None, "/dev/attestation", Ok(Inside(Node::Top))),
            (None, "//dev/./attestation//quote", Ok(Inside(Node::Quote))),
            (None, "/dev/attestation/keys/../../attestation/keys/.", Ok(Inside(Node::Keys))),
            (None, "/dev/attestation/../null", Ok(Beyond(b"/dev/null".into()))),
            (None, "/dev/attestation/quote/", Err(Errno::ENOTDIR)),
            (None, "/dev/attestation/Quote", Err(Errno::ENOENT)),
            (None, "/dev/attestations", Ok(Unrelated)),
            (None, "dev/attestation", Ok(Unrelated)),
            (Some(Node::Keys), "../report", Ok(Inside(Node::Report))),
            (Some(Node::Keys), "/etc", Ok(Unrelated)),
            (Some(Node::Quote), "", Ok(Inside(Node::Quote))),
            (Some(Node::Quote), ".", Err(Errno::ENOTDIR)),
        ] {
            assert_eq!(locate(start, path.as_bytes()), expected, "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn idle_steps_change_nothing(
            steps in prop::collection::vec(r"|\.|keys/\.\.|\.\./attestation", 0..6),
            child in 0..Node::Top.children().len(),
        ) {
            let (name, node) = Node::Top.children()[child];
            let path = format!("/dev/attestation/{}/{name}", steps.join("/"));
            prop_assert_eq!(locate(None, path.as_bytes()), Ok(Inside(node)));
        }
    }
}
