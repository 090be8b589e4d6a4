//! `/dev/attestation`. The host has no such files, and sees none of their contents.

mod inputs;
mod node;

use alloc::{sync::Arc, vec::Vec};
use inputs::Inputs;
use linux_raw_sys::general::*;
use node::Node;
use ratel_abi::config::defence;
use ratel_catalog::Mount;
use ratel_catalog::walk::{self, ResolvedPath};
use ratel_platform::attestation::target_of;
use ratel_platform::{Loader, Saver, Stat, SysResult, saved_fields};
use ratel_syscalls::files::FileOp;
use ratel_syscalls::files::check_open;
use ratel_syscalls::{Errno, Failure};
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Descriptor, File, FileSystem, FileTypes, Path, Request, Transfer};
use ratel_vfs::{io, read_only};
use ratel_volume::KeySource;
use zeroize::Zeroizing;

const KEY_PURPOSE: &[u8; 32] = b"Ratel: a key that a program uses";

#[derive(Default)]
pub struct AttestationFs {
    inputs: Inputs,
}

/// Whether only the runtime may have this reported.
fn is_reserved(cx: &Caller, data: &[u8]) -> bool {
    // An RA-TLS certificate's quote has a key's SHA-256, and then zeros. Nobody can find a key
    // whose hash ends in 16 zeros too.
    let length = data.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
    let has_identity = cx.run().manifest.as_ref().is_some_and(|it| it.has_tls_identity);
    (data.starts_with(ratel_secrets::RESERVED) || has_identity && (17..=32).contains(&length))
        && cx.host.defends(defence::KEY_REQUESTS)
}

impl AttestationFs {
    fn contents(&self, cx: &Caller, node: Node) -> Result<Vec<u8>, Errno> {
        let (host, input) = (cx.host, |node| self.inputs.get(cx, node));
        let seal_key = |source: KeySource| {
            let key = host.seal_key(source as u16, host.versions(), KEY_PURPOSE);
            key.expect("the versions are the present ones").to_vec()
        };
        Ok(match node {
            Node::Top | Node::Keys => Vec::new(),
            Node::Type => node::TYPE.into(),
            Node::OwnTarget => target_of(&host.self_report()),
            Node::Target | Node::UserData => {
                let mut value = input(node);
                value.resize(node.size(), 0);
                value
            }
            Node::Report | Node::Quote => match input(Node::UserData) {
                data if is_reserved(cx, &data) => return Err(Errno::EPERM),
                data if node == Node::Quote => host.quote(&data)?,
                data => host.hardware.report(&input(Node::Target), &data).into(),
            },
            Node::EnclaveKey => seal_key(KeySource::Enclave),
            Node::SignerKey => seal_key(KeySource::Signer),
        })
    }

    /// The value ends where a write does. One that does not fit changes nothing, since a report on
    /// a part of the data would vouch for less than the program meant.
    fn store(&self, cx: &Caller, node: Node, start: u64, bytes: &[u8]) -> Result<(), Errno> {
        if start.saturating_add(bytes.len() as u64) > node.size() as u64 {
            return Err(Errno::EFBIG);
        }
        let mut value = self.inputs.get(cx, node);
        value.resize(start as usize, 0);
        value.extend(bytes);
        self.inputs.set(cx, node, value, !bytes.is_empty());
        Ok(())
    }
}

fn answer(request: &Request, stat: &Stat) -> SysResult {
    match request.op {
        FileOp::Access(wanted) if wanted & !stat.mode != 0 => Err(Errno::EACCES.into()),
        FileOp::StatFs(_) => Err(Failure::unsupported(Errno::EACCES, "statfs in /dev/attestation")),
        op if op.creates() => Err(Errno::EEXIST.into()),
        op if op.writes() => Err(Errno::EPERM.into()),
        _ => read_only::answer(request, stat),
    }
}

impl FileSystem for AttestationFs {
    fn serves(&self, node: &walk::Node) -> bool {
        *node == walk::Node::Mounted(Mount::Attestation)
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<AttestationFile>();
    }

    fn stat(&self, _: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        Node::at(path.beneath()).map(|node| node.stat(0))
    }

    fn open(&'static self, request: &mut Request, path: &Path, flags: u32, _: u32) -> SysResult {
        let (cx, node) = (request.cx(), Node::at(path.beneath())?);
        check_open(node.stat(0).kind(), flags)?;
        if request.op.writes() && !node.is_writable() {
            return Err(Errno::EACCES.into());
        } else if flags & O_TRUNC != 0 {
            self.store(&cx, node, 0, &[])?;
        }
        let contents = if flags & O_PATH == 0 { self.contents(&cx, node)? } else { Vec::new() };
        let file = AttestationFile { file_system: self, node, contents: contents.into() };
        request.host_call.open_inside(Arc::new(file), &path.path, flags)
    }

    fn apply(&'static self, request: &mut Request, path: &Path) -> SysResult {
        answer(request, &self.stat(&request.cx(), path)?)
    }

    fn follow_link(
        &self,
        _: &Caller,
        path: &ResolvedPath,
        is_last: bool,
    ) -> Result<Option<Vec<u8>>, Errno> {
        let stat = Node::at(path.beneath())?.stat(0);
        if is_last { Ok(None) } else { stat.check_directory().map(|()| None) }
    }

    fn prepare_fork(&self, cx: &Caller) {
        self.inputs.prepare_fork(cx);
    }

    fn save_state(&self, to: &mut Saver) {
        self.inputs.save(to);
    }

    fn load_state(&self, from: &mut Loader) {
        self.inputs.load(from);
    }
}

struct AttestationFile {
    file_system: &'static AttestationFs,
    node: Node,
    /// As they were at the opening.
    contents: Zeroizing<Vec<u8>>,
}

saved_fields!(AttestationFile { node, contents } fresh |from| { file_system: from.context() });

impl File for AttestationFile {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(self.node.stat(self.contents.len()))
    }

    fn read_at(
        &self,
        _: &Caller,
        _: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        if self.node.is_directory() {
            Err(Errno::EISDIR)
        } else {
            Ok(io::part_of(&self.contents, at, length))
        }
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        let write = |bytes: &[u8], offset: Option<u64>| {
            let start =
                offset.unwrap_or_else(|| self.file_system.inputs.get(cx, self.node).len() as u64);
            self.file_system
                .store(cx, self.node, start, bytes)
                .map(|()| start..start + bytes.len() as u64)
        };
        Ok(io::write_by_offset(cx, fd, from, write, |_| ())?)
    }

    fn entries(&self, _: &Caller, _: &Descriptor) -> Result<Vec<Entry>, Errno> {
        self.node.stat(0).check_directory()?;
        let entry = |(name, node): &(&str, Node)| {
            let kind = if node.is_directory() { DT_DIR } else { DT_REG };
            Entry { name: name.as_bytes().into(), inode: node.stat(0).inode, kind }
        };
        Ok(self.node.children().iter().map(entry).collect())
    }

    fn apply(&self, request: &mut Request, fd: &Descriptor) -> SysResult {
        let cx = request.cx();
        match request.op {
            FileOp::Truncate { length } => {
                Ok(self.file_system.store(&cx, self.node, length, &[]).map(|()| 0)?)
            }
            _ => answer(request, &fd.stat(&cx)?),
        }
    }
}
