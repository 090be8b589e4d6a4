//! Something that a policy logs, denies or asks about.

use crate::right;
use alloc::{string::String, vec::Vec};
use core::fmt;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Incident {
    pub call: String,
    pub topic: Topic,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    /// The call as such, with its arguments if its reader may know them.
    Call(Option<String>),
    File {
        /// Bits of [`right`].
        rights: u8,
        path: Vec<u8>,
        /// The call fails if there is such a file, so the name may be a random one.
        is_fresh: bool,
    },
    Move([Vec<u8>; 2]),
    /// As a policy writes it.
    Connect(String),
    Bind(String),
}

impl Topic {
    pub fn access(rights: u8) -> impl Iterator<Item = &'static str> {
        let names = [(right::READ, "read"), (right::WRITE, "write"), (right::EXECUTE, "execute")];
        names.into_iter().filter(move |(bit, _)| rights & bit != 0).map(|(_, name)| name)
    }
}

/// One line, whatever the program has chosen.
impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (call, text) = (self.call.escape_debug(), String::from_utf8_lossy);
        match &self.topic {
            Topic::Call(None) => write!(f, "{call}"),
            Topic::Call(Some(line)) => f.write_str(&line.replace(char::is_control, " ")),
            Topic::File { rights: 0, path, .. } => write!(f, "{call} of {:?}", text(path)),
            Topic::File { rights, path, .. } => {
                let access = Vec::from_iter(Topic::access(*rights)).join(" and ");
                write!(f, "{call} of {:?} to {access}", text(path))
            }
            Topic::Move([from, to]) => write!(f, "{call} of {:?} to {:?}", text(from), text(to)),
            Topic::Connect(address) | Topic::Bind(address) => write!(f, "{call} to {address:?}"),
        }
    }
}
