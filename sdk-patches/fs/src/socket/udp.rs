//! UDP sockets under a manifest. A datagram for one of the run's loopback ports travels through the
//! host's kernel like any other, but encrypted. The host can still drop, repeat or misdeliver it.
//!
//! A port is the run's once the program has bound it, or has been told that it is its own or a
//! sender's within the run. So no lie about an address leads the program to send in the clear.

use super::address::{self, local_port};
use super::message_calls::{Header, MOST_CONTROL, Message, each, transfer, unsupported};
use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::FIONREAD;
use linux_raw_sys::net::*;
use ratel_abi::config::defence;
use ratel_coordinator::sockets::OwnUdpPort;
use ratel_platform::{Loader, Mutex, Save, Saver, Stat, SysResult, syscall};
use ratel_secrets::records::{Records, TAG_SIZE};
use ratel_syscalls::{Call, Errno, Failure, ProgramMemory};
use ratel_vfs::{Caller, Class, Descriptor, File, HostCall, HostFile, OpenFile, Request, Transfer};
use zerocopy::{FromBytes, IntoBytes};

/// No datagram is as long.
const LONGEST: usize = 64 << 10;

type Nonce = [u64; 2];

#[derive(Default)]
pub struct UdpSocket {
    /// The loopback port that it is connected to.
    peer: Mutex<Option<u16>>,
    /// Whether that is known to be the run's.
    is_peer_inside: AtomicBool,
    /// Whether the kernel would join or split what it sends, after which nothing would open.
    regroups: AtomicBool,
}

const UDP_CORK: u32 = 1;
const UDP_SEGMENT: u32 = 103;

impl Save for UdpSocket {
    fn save(&self, to: &mut Saver) {
        to.put(&self.peer);
        to.put(&self.regroups.load(SeqCst));
    }

    fn load(from: &mut Loader) -> Self {
        Self { peer: from.get(), regroups: from.get::<bool>().into(), ..Self::default() }
    }
}

fn is_own(cx: &Caller, port: u16) -> bool {
    cx.link().get(OwnUdpPort { port, from_now_on: None }) && cx.host.defends(defence::STREAM_CIPHER)
}

/// Says whether it was the run's before.
fn claim(cx: &Caller, port: u16) -> bool {
    port != 0 && cx.link().get(OwnUdpPort { port, from_now_on: Some(true) })
}

fn cipher(cx: &Caller, [position, salt]: Nonce) -> Records {
    Records::salted(
        *cx.run().secrets().run_key(b"datagrams").first_chunk().expect("it is longer"),
        position,
        salt,
    )
}

fn seal(cx: &Caller, from: &mut Transfer) -> Result<Vec<u8>, Errno> {
    let (nonce, bytes) = ([(); 2].map(|()| cx.host.random_word()), from.take(LONGEST)?);
    if from.remaining() != 0 {
        return Err(if bytes.len() == LONGEST { Errno::EMSGSIZE } else { Errno::EFAULT });
    }
    let mut sealed = [nonce.as_bytes(), &bytes, &[0; TAG_SIZE]].concat();
    cipher(cx, nonce).seal(&mut sealed[size_of::<Nonce>()..]);
    Ok(sealed)
}

/// Linux gives EIO for a device that cannot segment, and programs then do without.
fn regrouping() -> Failure {
    unsupported(Errno::EIO, "corking or segmenting UDP within a run")
}

fn open(cx: &Caller, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, rest) = Nonce::read_from_prefix(sealed).ok()?;
    let mut record = Vec::from(rest);
    cipher(cx, nonce).open(&mut record).ok()?;
    record.truncate(record.len() - TAG_SIZE);
    Some(record)
}

/// Gives the count that the program is told.
fn deliver(to: &mut Transfer, bytes: &[u8]) -> Result<u64, Errno> {
    let length = bytes.len().min(to.remaining());
    to.fill(&bytes[..length])?;
    Ok(if to.message_flags & MSG_TRUNC != 0 { bytes.len() } else { length } as u64)
}

impl UdpSocket {
    pub fn opened() -> Arc<OpenFile> {
        OpenFile::new(Arc::new(Self::default()), None, O_RDWR)
    }

    fn seal(&self, cx: &Caller, from: &mut Transfer) -> Result<Vec<u8>, Failure> {
        if self.regroups.load(SeqCst) { Err(regrouping()) } else { Ok(seal(cx, from)?) }
    }

    fn has_peer_inside(&self, cx: &Caller) -> bool {
        let peer = *self.peer.lock(cx.host);
        let is_inside =
            self.is_peer_inside.load(SeqCst) || peer.is_some_and(|port| is_own(cx, port));
        self.is_peer_inside.store(is_inside, SeqCst);
        is_inside
    }

    /// What the program is to get of a datagram. `None` for one that only poses as the run's. With
    /// no `sender`, the program does not learn where it is from.
    fn admit(&self, cx: &Caller, sender: Option<&[u8]>, bytes: Vec<u8>) -> Option<Vec<u8>> {
        let port = sender.and_then(local_port);
        if (sender.is_none() || port.is_some())
            && let Some(text) = open(cx, &bytes)
        {
            port.inspect(|port| _ = claim(cx, *port));
            return Some(text);
        }
        (!self.has_peer_inside(cx) && !port.is_some_and(|port| is_own(cx, port))).then_some(bytes)
    }

    fn send(&self, host_call: &mut HostCall, call: &Call) -> SysResult {
        let cx = &host_call.cx.clone();
        let (header, flags) = Header::of(cx, call)?;
        let name = header.name(cx)?;
        let is_inside = if name.is_empty() {
            self.has_peer_inside(cx)
        } else {
            local_port(&name).is_some_and(|it| is_own(cx, it))
        };
        if !is_inside {
            return host_call.forward_on_placeholders(call);
        }
        let from = &mut transfer(cx, call, &header, flags)?;
        let (length, control) = (from.remaining() as u64, header.control(cx)?);
        let segments = [IPPROTO_UDP as u32, UDP_SEGMENT];
        if flags & MSG_MORE != 0
            || control.as_chunks::<8>().0.iter().any(|it| it == segments.as_bytes())
        {
            return Err(regrouping());
        }
        let message = Message { name, control, bytes: self.seal(cx, from)?, flags: 0 };
        message.pass(host_call, [__NR_sendmsg, call.args[0] as u32, flags]).map(|_| length)
    }

    fn receive(&self, host_call: &mut HostCall, call: &Call) -> SysResult {
        let (cx, fd) = (&host_call.cx.clone(), call.args[0] as u32);
        let (header, flags) = Header::of(cx, call)?;
        if flags & MSG_ERRQUEUE != 0 {
            return host_call.forward_on_placeholders(call);
        }
        let (mut to, control) = (
            transfer(cx, call, &header, flags & !MSG_OOB)?,
            vec![0; header.control_length.min(MOST_CONTROL) as usize],
        );
        let room =
            Message { name: vec![0; address::LONGEST], control, bytes: vec![0; LONGEST], flags: 0 };
        loop {
            let (_, Message { name, control, bytes, flags: returned }) =
                room.pass(host_call, [__NR_recvmsg, fd, flags])?;
            if let Some(bytes) = self.admit(cx, Some(&name), bytes) {
                let returned = returned | if bytes.len() > to.remaining() { MSG_TRUNC } else { 0 };
                let count = deliver(&mut to, &bytes)?;
                return Ok(header
                    .give_back(cx, call, [&name, &control], returned)
                    .map(|()| count)?);
            } else if flags & MSG_PEEK != 0 {
                room.pass(host_call, [__NR_recvmsg, fd, MSG_DONTWAIT])?;
            }
        }
    }

    /// `None` for a call that needs nothing here.
    pub(super) fn serve(&self, host_call: &mut HostCall, call: &Call) -> Option<SysResult> {
        Some(match call.number as u32 {
            __NR_sendto | __NR_sendmsg => self.send(host_call, call),
            __NR_recvfrom | __NR_recvmsg => self.receive(host_call, call),
            __NR_sendmmsg | __NR_recvmmsg => {
                each(host_call, call, |it, one| self.serve(it, one).expect("it moves a message"))
            }
            __NR_bind | __NR_connect => self.bind_or_connect(host_call, call),
            __NR_setsockopt => self.set_option(host_call, call),
            __NR_getsockname => Self::give_name(&host_call.cx, call).map_err(Failure::from),
            _ => return None,
        })
    }

    fn bind_or_connect(&self, host_call: &mut HostCall, call: &Call) -> SysResult {
        let (cx, given) =
            (&host_call.cx.clone(), address::read(host_call, call.args[1], call.args[2])?);
        let port = local_port(&given);
        host_call.pin(call.args[1], given);
        if call.number == __NR_connect.into() {
            host_call.go_to_the_end().forward_on_placeholders(call)?;
            *self.peer.lock(cx.host) = port;
            self.is_peer_inside.store(false, SeqCst);
            return Ok(0);
        }
        let new = port.filter(|port| !claim(cx, *port));
        let outcome = host_call.go_to_the_end().forward_on_placeholders(call);
        new.filter(|_| outcome.is_err())
            .inspect(|port| cx.link().tell(OwnUdpPort { port: *port, from_now_on: Some(false) }));
        outcome
    }

    fn set_option(&self, host_call: &mut HostCall, call: &Call) -> SysResult {
        let (cx, [fd, level, option, ..]) = (&host_call.cx.clone(), call.args.map(|it| it as u32));
        if level == IPPROTO_UDP as u32 && matches!(option, UDP_CORK | UDP_SEGMENT) {
            self.regroups.fetch_or(cx.memory.read_value::<u32>(call.args[3])? != 0, SeqCst);
        } else if level == SOL_SOCKET && matches!(option, SO_ATTACH_FILTER | SO_ATTACH_BPF) {
            // It would judge ciphertext. A socket that has not chosen a loopback address is for outsiders.
            let own = address::of_host(cx, __NR_getsockname, fd as i32)?;
            let host = own.get(if address::family(&own) == Some(AF_INET) { 4..8 } else { 8..24 });
            if local_port(&own).is_some() && host.is_some_and(|it| it.iter().any(|byte| *byte != 0))
            {
                return Err(unsupported(Errno::EOPNOTSUPP, "a filter on a loopback UDP socket"));
            }
        }
        host_call.forward_on_placeholders(call)
    }

    fn give_name(cx: &Caller, call: &Call) -> Result<u64, Errno> {
        let own = address::of_host(cx, __NR_getsockname, call.args[0] as i32)?;
        own.get(2..4).inspect(|port| _ = claim(cx, u16::from_be_bytes([port[0], port[1]])));
        address::give(cx, &own, call.args[1], call.args[2]).map(|()| 0)
    }
}

impl File for UdpSocket {
    fn class(&self) -> Class {
        Class::Stream
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        while to.remaining() != 0 {
            let mut datagram = Transfer::to_kernel(LONGEST);
            HostFile.read(cx, fd, &mut datagram)?;
            if let Some(bytes) = self.admit(cx, None, datagram.into_bytes()) {
                return Ok(deliver(to, &bytes)?);
            }
        }
        Ok(0)
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        if !self.has_peer_inside(cx) {
            return HostFile.write(cx, fd, from);
        }
        let length = from.remaining() as u64;
        HostFile.write(cx, fd, &mut Transfer::from_kernel(self.seal(cx, from)?)).map(|_| length)
    }

    fn can_splice(&self) -> bool {
        false
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        let (cx, [_, command, address, ..]) = (&host_call.cx.clone(), call.args);
        match (call.number as u32, command as u32) {
            (__NR_ioctl, FIONREAD) => {
                let mut next = vec![0; LONGEST];
                let count = syscall!(
                    cx.host,
                    __NR_recvfrom,
                    fd.number,
                    &mut next[..],
                    LONGEST,
                    MSG_PEEK | MSG_DONTWAIT
                );
                next.truncate(count.unwrap_or(0) as usize);
                Ok(cx
                    .memory
                    .write_value(address, &(open(cx, &next).unwrap_or(next).len() as u32))
                    .map(|()| 0)?)
            }
            // None of these moves bytes.
            (__NR_ioctl | __NR_fcntl | __NR_fallocate | __NR_accept4, _)
            | (__NR_accept | __NR_shutdown..=__NR_getsockopt, _) => {
                host_call.forward_on_placeholders(call)
            }
            _ => Err(ratel_vfs::descriptor_calls::refusal(call)),
        }
    }
}
