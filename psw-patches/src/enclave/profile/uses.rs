//! The ways of using a file or shared memory that a run can record.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Use {
    /// Only its status was asked for.
    Look,
    /// For a directory: it was opened, perhaps to be listed.
    Read,
    Run,
    Write,
    /// The name was removed, moved, or made so that it must not be there the next time.
    Rename,
    /// A shared mapping that can be written. An empty path stands for anonymous memory.
    Share,
    // These have no path.
    AttachSegment,
    Fork,
    ControlJobs,
    /// In place of the path there is a name from a manifest's `host_ipc`.
    HostIpc,
    /// In place of the path there is an encoded incident, for `ratel policy learn`.
    Learn,

    // Only `ratel init` hears of these.
    /// The path did not exist before.
    Make,
    /// The program would have made this directory, had it not been there.
    Ensure,
    /// The program would have removed this file, had it been there.
    Clear,
    /// A socket or a FIFO was made there.
    MakeNode,
    /// A file got a second or another name. A NUL parts the old path from the new one.
    Move,
    /// It was looked for, and is not there.
    Miss,
    /// The run was stopped before it changed this encrypted file.
    Overwrite,
    /// In place of the path, these have the number of a TCP port on a loopback address.
    BindPort,
    ConnectPort,
    /// The run has connected to the Unix socket there.
    ConnectSocket,
    /// In place of the path there is the size of all of a process's mappings.
    Reserve,
}
