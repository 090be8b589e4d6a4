//! What tells a volume's latest state from an older one, or from that of a clone.
//!
//! Each writer begins a *branch* with a random id, and its commits there follow one another. So a
//! branch and a commit's number name one state. A key server keeps that name for the latest.

use serde::{Deserialize, Serialize};

pub type Branch = [u8; 16];

/// A commit's number counts from the making of the volume, through all of its branches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub branch: Branch,
    pub number: u64,
}

/// What a key server has of a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// It rises with each new writer, and is 0 if there has been none.
    pub epoch: u64,
    pub root: Option<Commit>,
    /// Set if `root` is that of a restored backup. What once followed that commit no longer counts,
    /// so the states that follow it now know it by this branch. With no root, it is set if the owner
    /// has dropped that.
    pub restored_as: Option<Branch>,
}

/// Why a directory is not the one that the key server has on record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stale {
    /// It is empty, or in format 1.
    Missing,
    /// By this many commits.
    Behind(u64),
    Diverged,
    /// A key server has kept it before, and this one has never heard of it.
    Unknown,
    /// It has been put under another key.
    Moved,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The last commit on each of the latest branches, the newest first.
    commits: [Commit; 6],
    has_had_server: bool,
}

impl History {
    pub fn newest(&self) -> Commit {
        self.commits[0]
    }

    pub fn includes(&self, commit: Commit) -> bool {
        self.commits.iter().any(|it| it.branch == commit.branch && it.number >= commit.number)
    }

    pub(crate) fn advance(&mut self) {
        self.commits[0].number += 1;
    }

    /// It keeps the server's root, however many writers end before that has moved.
    pub(crate) fn branched(mut self, branch: Branch, record: Option<&Record>) -> Self {
        self.commits.rotate_right(1);
        self.commits[0] = Commit { branch, ..self.commits[1] };
        if let Some(root) = record.and_then(Record::ancestor).filter(|it| !self.includes(*it)) {
            self.commits[self.commits.len() - 1] = root;
        }
        self.has_had_server |= record.is_some_and(|it| it.root.is_some());
        self
    }
}

impl Record {
    /// What is left under a volume's previous key.
    pub const MOVED: Self =
        Self { epoch: 0, root: Some(Commit { branch: [0xff; 16], number: 0 }), restored_as: None };

    pub fn has_root_of(&self, other: &Self) -> bool {
        (self.root, self.restored_as) == (other.root, other.restored_as)
    }

    /// The commit that every later state includes.
    fn ancestor(&self) -> Option<Commit> {
        self.root.map(|root| Commit { branch: self.restored_as.unwrap_or(root.branch), ..root })
    }

    /// `history` is `None` for a directory that has no root.
    pub fn check(&self, history: Option<&History>) -> Result<(), Stale> {
        match (self.ancestor(), history) {
            _ if self.has_root_of(&Self::MOVED) => Err(Stale::Moved),
            (None, Some(it)) if it.has_had_server && self.restored_as.is_none() => {
                Err(Stale::Unknown)
            }
            (None, _) => Ok(()),
            (Some(_), None) => Err(Stale::Missing),
            (Some(root), Some(it)) if it.includes(root) || self.root == Some(it.newest()) => Ok(()),
            (Some(root), Some(it)) if it.newest().number < root.number => {
                Err(Stale::Behind(root.number - it.newest().number))
            }
            (Some(_), Some(_)) => Err(Stale::Diverged),
        }
    }
}
