//! Policies, and the one matcher that both the enclave and the host apply.
//!
//! Signed images hold a [`Bundle`] and send [`Incident`]s, so those types and their parts may gain
//! variants at their ends, and change in no other way.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]
#![allow(non_upper_case_globals, reason = "Linux names its calls __NR_read and so on")]

extern crate alloc;

pub mod calls;
mod incident;
mod matcher;
pub mod network;
pub mod paths;
#[cfg(test)]
mod tests;

pub use incident::{Incident, Topic};
pub use matcher::{Effects, Found, Matcher, Origin, Rules, add_pattern, right};

use alloc::{string::String, vec::Vec};
use ratel_abi::messages::{decode, encode};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

pub type Digest = [u8; 32];

/// From the mildest to the strictest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Action {
    #[default]
    Allow,
    Log,
    Notify,
    Trap,
    /// With this errno.
    Deny(u16),
    Kill,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub default: Action,
    /// By the name of a call, or of a group.
    pub calls: Vec<(String, Action)>,
    pub files: Files,
    pub network: Network,
    pub limits: Limits,
    pub process: Process,
    /// A point of P-256.
    pub audit_key: Option<Vec<u8>>,
    pub receipts: Option<Receipts>,
}

/// A list that is absent allows everything.
pub type Allowed = Option<Vec<String>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Files {
    pub read: Allowed,
    pub write: Allowed,
    pub execute: Allowed,
    pub deny: Vec<String>,
    /// For what the lists do not allow.
    pub action: Action,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub connect: Allowed,
    pub bind: Allowed,
    pub deny: Vec<String>,
    pub action: Action,
}

/// For the whole tree of processes. Sizes are in bytes, and times in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory: Option<u64>,
    pub threads: Option<u64>,
    pub processes: Option<u64>,
    pub written: Option<u64>,
    pub cpu_time: Option<u64>,
    pub wall_time: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub jail: bool,
    /// What the program may inherit.
    pub environment: Allowed,
    pub descriptors: Option<Vec<i32>>,
    /// Whether the processes outside the run are out of reach.
    pub is_alone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipts {
    /// In milliseconds.
    pub interval: u64,
    pub counts_instructions: bool,
}

impl Policy {
    pub fn digest(&self) -> Digest {
        blake3::hash(&encode(&(VERSION, self))).into()
    }

    pub fn asks_for_evidence(&self) -> bool {
        self.audit_key.is_some() || self.receipts.is_some()
    }

    /// Whether the host keeps track of the run's processes, and them from all others.
    pub fn tracks_processes(&self) -> bool {
        self.limits != Limits::default() || self.receipts.is_some() || self.process.is_alone
    }

    pub fn actions(&self) -> impl Iterator<Item = Action> {
        let by_call = self.calls.iter().map(|(_, action)| *action);
        by_call.chain([self.default, self.files.action, self.network.action])
    }
}

impl Limits {
    pub fn tighter(self, other: Self) -> Self {
        let least =
            |pick: fn(&Self) -> Option<u64>| pick(&self).into_iter().chain(pick(&other)).min();
        Self {
            memory: least(|it| it.memory),
            threads: least(|it| it.threads),
            processes: least(|it| it.processes),
            written: least(|it| it.written),
            cpu_time: least(|it| it.cpu_time),
            wall_time: least(|it| it.wall_time),
        }
    }
}

/// Rules are on real paths. So a pattern whose fixed start is relative, or leads through a link,
/// also stands for the place that this led to when the policy was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alias {
    pub start: String,
    pub real: Vec<u8>,
    /// The program could have made the link in an earlier run.
    pub only_denies: bool,
}

/// A policy as it travels. The aliases are no part of its digest.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub policy: Policy,
    pub aliases: Vec<Alias>,
}

impl Bundle {
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&(VERSION, self))
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        decode(bytes).filter(|(version, _)| *version == VERSION).map(|(_, bundle): (u32, _)| bundle)
    }
}
