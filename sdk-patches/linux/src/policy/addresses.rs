//! The rules on sockets and their addresses.

use super::{Enforcer, LONGEST_ADDRESS};
use crate::Linux;
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_fs::socket;
use ratel_platform::syscall;
use ratel_policy::network::Address;
use ratel_policy::{Found, Rules, Topic};
use ratel_syscalls::{Call, Errno};
use ratel_vfs::{AddressScreen, HostCall, Path};
use zerocopy::IntoBytes;

fn binds(number: u64) -> bool {
    matches!(number as u32, __NR_bind | __NR_listen)
}

impl Enforcer<'_> {
    pub(super) fn check_socket(self, call: &Call) -> Result<(), Errno> {
        let address = match (call.number as u32, call.args[0] as i32) {
            _ if !self.matcher.has_network_lists && !self.policy.learns => None,
            (__NR_socket, _) => Address::of_socket(call.args),
            (__NR_listen, fd) if self.task.caller().is_open(fd) => {
                let (mut bound, mut length) = ([0; LONGEST_ADDRESS], LONGEST_ADDRESS as u32);
                syscall!(
                    self.task.host,
                    __NR_getsockname,
                    fd,
                    &mut bound[..],
                    length.as_mut_bytes()
                )?;
                Address::of_listener(&bound)
            }
            _ => None,
        };
        address.map_or(Ok(()), |address| self.check_address(call.number, address))
    }

    fn check_address(self, number: u64, address: Address) -> Result<(), Errno> {
        let binds = binds(number);
        self.enforce(self.matcher.address(binds, &address), number, |_| {
            Topic::of_address(binds, &address)
        })
    }

    fn check_socket_path(
        self,
        host_call: &mut HostCall,
        number: u64,
        path: &Path,
    ) -> Result<(), Errno> {
        let (names, binds) = (self.names(path)?, binds(number));
        if !binds && !names.inside.exists {
            return Err(Errno::ENOENT);
        }
        let address = |found: &Found| Address::Path(found.path.clone());
        let action = |rules: &Rules| Some(rules.address(binds, &address(names.known_to(rules)?)));
        self.enforce(self.matcher.rules.iter().filter_map(action).collect(), number, |may_show| {
            Topic::of_address(binds, &address(&names.shown(may_show)))
        })?;
        if path.file_system.resolves_whole_paths() && number == __NR_connect.into() {
            host_call.judged = [names.inside.fingerprint(), [0; 16]];
        }
        Ok(())
    }
}

impl AddressScreen for Linux {
    fn screen(
        &self,
        host_call: &mut HostCall,
        number: u64,
        bytes: &[u8],
    ) -> Result<Option<Vec<u8>>, Errno> {
        let applies = |it: &Enforcer| {
            it.matcher.has_network_lists || it.matcher.has_file_lists || it.policy.learns
        };
        let (cx, enforcer) = (host_call.cx, self.policy.enforcer(host_call).filter(applies));
        if enforcer.is_none() && cx.vfs.has_host_root() {
            return Ok(None);
        }
        let path = match (Address::of(number as u32, bytes), enforcer) {
            (Some(Address::Path(path)), _) => path,
            (Some(other), Some(enforcer)) => {
                return enforcer.check_address(number, other).map(|()| None);
            }
            _ => return Ok(None),
        };
        host_call.between_arguments(|host_call| {
            let path = cx.resolve(AT_FDCWD, path, !binds(number))?;
            if let Some(enforcer) = enforcer {
                enforcer.check_socket_path(host_call, number, &path)?;
            }
            let on_host = || socket::host_path(host_call, &path, number as u32);
            (!cx.vfs.has_host_root()).then(on_host).transpose()
        })
    }

    fn count_message(&self, was_sent: bool, bytes: u64) {
        self.policy.usage.count_message(was_sent, bytes);
    }
}
