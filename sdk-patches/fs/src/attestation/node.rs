//! The names under `/dev/attestation`, which are Gramine's.

use linux_raw_sys::general::{S_IFDIR, S_IFREG};
use ratel_abi::ocall::{REPORT_SIZE, TARGET_SIZE};
use ratel_platform::Stat;
use ratel_syscalls::Errno;
use ratel_vfs::path;
use serde::{Deserialize, Serialize};

pub const TYPE: &[u8] = b"dcap";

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

    /// A quote's is known only once it is made.
    pub fn size(self) -> usize {
        match self {
            Self::Top | Self::Keys | Self::Quote => 0,
            Self::Type => TYPE.len(),
            Self::OwnTarget | Self::Target => TARGET_SIZE,
            Self::UserData => 64,
            Self::Report => REPORT_SIZE,
            Self::EnclaveKey | Self::SignerKey => 16,
        }
    }

    pub fn stat(self, opened_size: usize) -> Stat {
        let mode = match self {
            _ if self.is_directory() => S_IFDIR | 0o555,
            _ if self.is_writable() => S_IFREG | 0o666,
            _ => S_IFREG | 0o444,
        };
        Stat::inside(self as u64 + 1, mode, opened_size.max(self.size()) as u64)
    }

    /// For a resolved path, from the top of the tree.
    pub fn at(path: &[u8]) -> Result<Self, Errno> {
        path::names(path).try_fold(Self::Top, |node, name| {
            node.stat(0).check_directory()?;
            let child = node.children().iter().find(|(known, _)| known.as_bytes() == name);
            child.map(|(_, child)| *child).ok_or(Errno::ENOENT)
        })
    }
}
