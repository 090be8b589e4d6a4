//! `/dev/attestation`. The host has no such files: an empty one of its own holds each descriptor's
//! place, and sees none of the contents.

use super::transfer::Transfer;
use super::{InnerFile, Opened, directories, table};
use crate::arch::enclu;
use crate::attestation;
use crate::calls::link::{OWN, own_call};
use crate::memory::GuestMemory;
use crate::process;
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_abi::ocall::{REPORT_SIZE, TARGET_SIZE};
use ratel_core::attestation_tree::Node;
use ratel_core::directory::Entry;
use ratel_core::snapshot::Snapshot;
use ratel_core::status::Status;
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vault::KeySource;
use serde::{Deserialize, Serialize};

const MEMORY: GuestMemory = GuestMemory::Program;
const TYPE: &[u8] = b"dcap";
const USER_DATA_SIZE: usize = 64;
const KEY_PURPOSE: &[u8; 32] = b"Ratel: a key that a program uses";

/// What a process has written for its next report or quote. Zeros follow each.
#[derive(Clone, Serialize, Deserialize)]
pub struct Inputs {
    user_data: Vec<u8>,
    target: Vec<u8>,
}

impl Inputs {
    pub const NOTHING: Self = Self { user_data: Vec::new(), target: Vec::new() };

    fn of(&mut self, node: Node) -> &mut Vec<u8> {
        if node == Node::Target { &mut self.target } else { &mut self.user_data }
    }
}

#[derive(Serialize, Deserialize)]
pub struct File {
    node: Node,
    /// The access mode, or O_PATH.
    access: u32,
    /// As they were at the opening.
    pub contents: Snapshot,
}

/// A quote's is known only once it is made.
fn size(node: Node) -> usize {
    match node {
        Node::Top | Node::Keys | Node::Quote => 0,
        Node::Type => TYPE.len(),
        Node::OwnTarget | Node::Target => TARGET_SIZE,
        Node::UserData => USER_DATA_SIZE,
        Node::Report => REPORT_SIZE,
        Node::EnclaveKey | Node::SignerKey => size_of::<attestation::Key>(),
    }
}

fn contents(node: Node) -> Result<Vec<u8>, Errno> {
    let mut inputs = process::current().attestation.lock().clone();
    Ok(match node {
        Node::Top | Node::Keys => Vec::new(),
        Node::Type => TYPE.into(),
        Node::OwnTarget => attestation::target_of(&attestation::introduction()).into(),
        Node::Target | Node::UserData => {
            inputs.of(node).resize(size(node), 0);
            inputs.of(node).clone()
        }
        Node::Report | Node::Quote if attestation::is_reserved(&inputs.user_data) => {
            return Err(Errno::EPERM);
        }
        Node::Report => enclu::report(&inputs.target, &inputs.user_data).into(),
        Node::Quote => attestation::quote(&inputs.user_data)?,
        Node::EnclaveKey => seal_key(KeySource::Enclave),
        Node::SignerKey => seal_key(KeySource::Signer),
    })
}

fn seal_key(source: KeySource) -> Vec<u8> {
    let key = attestation::seal_key(source as u16, attestation::versions(), KEY_PURPOSE);
    key.expect("the versions are the present ones").into()
}

fn status(node: Node, opened_size: u64) -> Status {
    Status::inner(node.inode(), node.mode(), opened_size.max(size(node) as u64))
}

/// The node and the size of what is open as `fd`, if it is one of these.
pub fn opened_as(fd: i32) -> Option<(Node, u64)> {
    match &table().inner_file(fd)?.inner {
        Some(InnerFile::Attestation(file)) => Some((file.node, file.contents.size())),
        _ => None,
    }
}

pub fn open(node: Node, flags: u32) -> Result<u64, Errno> {
    let access = if flags & O_PATH != 0 { O_PATH } else { flags & O_ACCMODE };
    let truncates = access != O_PATH && flags & O_TRUNC != 0;
    let writes = truncates || !matches!(access, O_RDONLY | O_PATH);
    if flags & (O_CREAT | O_EXCL | O_PATH) == O_CREAT | O_EXCL {
        return Err(Errno::EEXIST);
    } else if flags & O_DIRECTORY != 0 && !node.is_directory() {
        return Err(Errno::ENOTDIR);
    } else if writes && !node.is_writable() {
        return Err(if node.is_directory() { Errno::EISDIR } else { Errno::EACCES });
    }
    if truncates {
        process::current().attestation.lock().of(node).clear();
    }
    let contents = Snapshot::new(if access == O_PATH { Vec::new() } else { contents(node)? });

    let close_on_exec = if flags & O_CLOEXEC != 0 { MFD_CLOEXEC } else { 0 };
    let fd = own_call(__NR_memfd_create, &[OWN, close_on_exec.into()], &mut { *b"attestation\0" })?;
    let inner = Some(InnerFile::Attestation(File { node, access, contents }));
    let opened = Opened { inner, refuses_links: flags & O_NOFOLLOW != 0, description: None };
    table().set(fd as i32, Some(Arc::new(opened)));
    Ok(fd)
}

/// Any other call that names a node. `after` are the arguments that follow the path.
pub fn by_name(number: u32, node: Node, opened_size: u64, after: &[u64]) -> Result<u64, Failure> {
    let status = status(node, opened_size);
    let outcome = match number {
        __NR_stat | __NR_lstat | __NR_newfstatat => MEMORY.write_value(after[0], &status),
        __NR_statx => MEMORY.write(after[2], &status.as_statx()),
        __NR_access | __NR_faccessat | __NR_faccessat2 => match after[0] as u32 {
            8.. => Err(Errno::EINVAL),
            wanted if wanted & !node.mode() == 0 => Ok(()),
            _ => Err(Errno::EACCES),
        },
        __NR_readlink | __NR_readlinkat => Err(Errno::EINVAL),
        __NR_getxattr | __NR_lgetxattr | __NR_getxattrat => Err(Errno::EOPNOTSUPP),
        __NR_listxattr | __NR_llistxattr | __NR_listxattrat => Ok(()),
        __NR_chdir if !node.is_directory() => Err(Errno::ENOTDIR),
        __NR_chdir | __NR_statfs => {
            let what = "chdir and statfs in /dev/attestation".into();
            return Err(Failure::Unsupported { errno: Errno::EACCES, what });
        }
        _ => Err(Errno::EPERM),
    };
    Ok(outcome.map(|()| 0)?)
}

impl File {
    /// What F_GETFL gives, from the placeholder's flags.
    pub fn flags(&self, placeholders: u64) -> u64 {
        placeholders & !u64::from(O_ACCMODE) | u64::from(self.access)
    }

    /// `None` for a read or seek that is allowed, and for what the placeholder can do.
    pub fn call(&self, call: &Call) -> Option<Result<u64, Errno>> {
        let [_, second, ..] = call.args;
        let status = || status(self.node, self.contents.size());
        match Transfer::of(MEMORY, call) {
            Some(Ok(mut transfer)) if transfer.writes => {
                let bytes = transfer.gather(size(self.node) + 1);
                return Some(bytes.and_then(|bytes| self.write(&bytes, transfer.offset)));
            }
            Some(_) if matches!(self.access, O_WRONLY | O_PATH) => return Some(Err(Errno::EBADF)),
            Some(_) if self.node.is_directory() => return Some(Err(Errno::EISDIR)),
            _ => {}
        }
        Some(match call.number as u32 {
            __NR_fstat => MEMORY.write_value(second, &status()).map(|()| 0),
            __NR_statx if second == 0 => {
                MEMORY.write(call.args[4], &status().as_statx()).map(|()| 0)
            }
            __NR_ftruncate => self.write(&[], Some(second)),
            __NR_getdents | __NR_getdents64 => self.list(call),
            __NR_fchmod | __NR_fchown | __NR_fallocate => Err(Errno::EPERM),
            _ => return None,
        })
    }

    /// The value ends where a write does. One that does not fit changes nothing, since a report on
    /// a part of the data would vouch for less than the program meant.
    fn write(&self, bytes: &[u8], offset: Option<u64>) -> Result<u64, Errno> {
        if !matches!(self.access, O_WRONLY | O_RDWR) {
            return Err(Errno::EBADF);
        }
        let start = offset.unwrap_or(self.contents.position());
        let end = start.saturating_add(bytes.len() as u64);
        if end > size(self.node) as u64 {
            return Err(Errno::EFBIG);
        }
        let mut inputs = process::current().attestation.lock();
        inputs.of(self.node).resize(start as usize, 0);
        inputs.of(self.node).extend(bytes);
        if offset.is_none() {
            self.contents.seek(end, SEEK_SET.into())?;
        }
        Ok(end - start)
    }

    fn list(&self, call: &Call) -> Result<u64, Errno> {
        if !self.node.is_directory() {
            return Err(Errno::ENOTDIR);
        }
        let dots = [(".", self.node), ("..", Node::Top)];
        let entries = dots.iter().chain(self.node.children()).map(|(name, node)| Entry {
            name: name.as_bytes().into(),
            inode: node.inode(),
            kind: if node.is_directory() { DT_DIR } else { DT_REG },
        });
        let (length, position) =
            directories::give(call, &Vec::from_iter(entries), self.contents.position())?;
        self.contents.seek(position, SEEK_SET.into()).map(|_| length)
    }
}
