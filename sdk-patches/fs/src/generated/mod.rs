//! The files whose contents the runtime writes: keys and certificates, the host's network settings
//! once they are checked, and what a signed image shows of the machine.

mod host_counts;
mod machine;
mod network;

use crate::{host_path, signed};
use alloc::{sync::Arc, vec::Vec};
use linux_raw_sys::general::*;
use ratel_catalog::walk::{Node, ResolvedPath};
use ratel_catalog::{MachineFile, Mount};
use ratel_platform::{Host, Mutex, Stat, SysResult, saved_fields, syscall};
use ratel_syscalls::Errno;
use ratel_syscalls::files::check_open;
use ratel_vfs::directory::Entry;
use ratel_vfs::{Caller, Descriptor, File, FileSystem, FileTypes, Path, Request, io};
use zeroize::Zeroizing;

/// The rest of the host's `hosts` or `resolv.conf` is ignored.
const LARGEST_HOST_FILE: usize = 1 << 20;

pub struct GeneratedFs;

/// `struct utsname`, with a host name that is either checked or fixed.
pub fn system_names(cx: &Caller) -> Result<[[u8; 65]; 6], Errno> {
    let mut names = cx.host.uname()?;
    let name = names[1].split(|byte| *byte == 0).next().unwrap_or_default();
    let is_taken =
        cx.run().manifest().takes_host_name && str::from_utf8(name).is_ok_and(network::is_name);
    let name = Vec::from(if is_taken { name } else { b"localhost" });
    for (field, text) in [(1, &name[..]), (5, b"(none)")] {
        names[field] = core::array::from_fn(|at| text.get(at).copied().unwrap_or(0));
    }
    Ok(names)
}

/// The names in a signed directory that depend on the machine.
pub(crate) fn more_entries(host: &'static Host, directory: &ResolvedPath) -> Vec<Entry> {
    if directory.path == machine::CPU_DIRECTORY { machine::cpu_entries(host) } else { Vec::new() }
}

/// The file as it is now. One that describes the machine is empty until it is read.
fn generate(cx: &Caller, path: &ResolvedPath) -> Result<GeneratedFile, Errno> {
    let (run, mount) = (cx.run(), path.mount());
    let from_host =
        || machine::read_from_host(cx.host, &host_path::whole(run, path), LARGEST_HOST_FILE);
    let (rights, bytes) = match mount {
        Some(Mount::Resolvers) => (0o644, network::resolvers(&from_host()?)),
        Some(Mount::Hosts) => (0o644, network::hosts(&from_host()?)),
        Some(Mount::HostName) => {
            let name = system_names(cx)?[1].into_iter().take_while(|byte| *byte != 0);
            (0o644, name.chain([b'\n']).collect())
        }
        Some(Mount::TlsCertificate) => (0o644, run.secrets().tls_certificate.clone()),
        // Servers refuse a key that others could read.
        Some(Mount::TlsKey) => (0o600, run.secrets().tls_key.to_vec()),
        Some(Mount::Key(name)) => (0o600, run.provisioned(name).into()),
        _ => (0o444, Vec::new()),
    };
    let mut stat = signed::stat_of(cx, path, S_IFREG | rights, bytes.len() as u64);
    if rights == 0o600 {
        stat.user = syscall!(cx.host, __NR_geteuid)? as u32;
    }
    let machine = if let Some(Mount::Machine(file)) = mount { Some(*file) } else { None };
    Ok(GeneratedFile { stat, machine, bytes: Mutex::new(bytes.into()) })
}

impl FileSystem for GeneratedFs {
    fn serves(&self, node: &Node) -> bool {
        use Mount::*;
        matches!(
            node,
            Node::Mounted(
                Resolvers | Hosts | HostName | TlsKey | TlsCertificate | Key(_) | Machine(_)
            )
        )
    }

    fn register(&self, types: &mut FileTypes) {
        types.file::<GeneratedFile>();
    }

    fn stat(&self, cx: &Caller, path: &ResolvedPath) -> Result<Stat, Errno> {
        generate(cx, path).map(|file| file.stat)
    }

    fn open(&self, request: &mut Request, path: &Path, flags: u32, _: u32) -> SysResult {
        let cx = request.cx();
        check_open(S_IFREG, flags)?;
        if request.op.writes() {
            return Err(cx.vfs.deny(path, request.op).into());
        }
        request.host_call.open_inside(Arc::new(generate(&cx, path)?), &path.path, flags)
    }
}

struct GeneratedFile {
    stat: Stat,
    /// If so, the bytes are written anew whenever reading begins.
    machine: Option<MachineFile>,
    bytes: Mutex<Zeroizing<Vec<u8>>>,
}

saved_fields!(GeneratedFile { stat, machine, bytes });

impl File for GeneratedFile {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(self.stat)
    }

    fn read_at(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        let is_stale = at == 0 || self.bytes.lock(cx.host).is_empty();
        if let Some(file) = self.machine.filter(|_| is_stale) {
            let path = fd.open.path.as_deref().unwrap_or_default();
            let text = machine::contents(cx.host, file, path)?;
            *self.bytes.lock(cx.host) = text.into();
        }
        Ok(io::part_of(&self.bytes.lock(cx.host), at, length))
    }
}
