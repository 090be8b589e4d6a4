//! Pipes and Unix sockets under a manifest: their paths, and which of them are encrypted.

use crate::stream::{Kind, Stream, channel};
use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use linux_raw_sys::general::*;
use linux_raw_sys::net::{AF_UNIX, SOCK_STREAM};
use ratel_catalog::walk::ResolvedPath;
use ratel_platform::attestation::handshake::Keys;
use ratel_platform::{Host, HostFd, Loader, Mutex, Run, Save, Saver, Stat, SysResult, syscall};
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_vfs::{Caller, Class, Descriptor, File, HostCall, HostFile, OpenFile, Path, Request};
use ratel_vfs::{Transfer, Writer, path};
use zerocopy::transmute;

const LONGEST_PATH: usize = 107;
/// With the records' overhead, this holds what an ordinary pipe does.
const PIPE_SIZE: u64 = 128 << 10;

/// It is the host's until it is connected to one of the manifest's channels.
#[derive(Default)]
pub struct UnixSocket {
    /// What the program has bound it to, since the host knows it by another path, and that path's
    /// channel.
    bound: Mutex<Option<(Vec<u8>, Option<usize>)>>,
    stream: Mutex<Option<Arc<Stream>>>,
    has_stream: AtomicBool,
}

impl UnixSocket {
    fn stream(&self, host: &Host) -> Option<Arc<Stream>> {
        self.stream.lock(host).clone()
    }

    /// With no keys, nothing can be sent on it.
    fn encrypt(&self, host: &Host, keys: Option<Keys>) {
        let _old = self.stream.lock(host).replace(Arc::new(Stream::new(Kind::Socket, keys)));
        self.has_stream.store(true, SeqCst);
    }

    fn inner<T>(&self, cx: &Caller, action: impl FnOnce(&dyn File) -> T) -> T {
        match self.stream(cx.host) {
            Some(stream) => action(&*stream),
            None => action(&HostFile),
        }
    }
}

impl Save for UnixSocket {
    fn save(&self, to: &mut Saver) {
        let Self { bound, stream: _, has_stream: _ } = self;
        to.put(bound);
        to.each(&self.stream(to.host), Saver::shared);
    }

    fn load(from: &mut Loader) -> Self {
        let (bound, stream) = (from.get(), from.each(Loader::shared).pop());
        Self { bound, has_stream: stream.is_some().into(), stream: Mutex::new(stream) }
    }
}

impl File for UnixSocket {
    fn class(&self) -> Class {
        if self.has_stream.load(SeqCst) { Class::Stream } else { Class::Host }
    }

    fn stat(&self, cx: &Caller, fd: &Descriptor) -> Result<Stat, Errno> {
        cx.host.fstat(fd.number)
    }

    fn read(&self, cx: &Caller, fd: &Descriptor, to: &mut Transfer) -> SysResult {
        self.inner(cx, |file| file.read(cx, fd, to))
    }

    fn write(&self, cx: &Caller, fd: &Descriptor, from: &mut Transfer) -> SysResult {
        self.inner(cx, |file| file.write(cx, fd, from))
    }

    fn pass_on(&self, cx: &Caller, fd: &Descriptor, wanted: usize, write: Writer) -> SysResult {
        self.inner(cx, |file| file.pass_on(cx, fd, wanted, write))
    }

    fn reserve(&self, cx: &Caller, fd: &Descriptor, _: Option<u64>, n: usize) -> Result<(), Errno> {
        self.inner(cx, |file| file.reserve(cx, fd, None, n))
    }

    fn apply(&self, request: &mut Request, _: &Descriptor) -> SysResult {
        request.forward_on_descriptor()
    }

    fn control(&self, host_call: &mut HostCall, fd: &Descriptor, call: &Call) -> SysResult {
        self.inner(&host_call.cx.clone(), |file| file.control(host_call, fd, call))
    }

    fn share(&self, cx: &Caller) -> Result<(), Errno> {
        self.inner(cx, |file| file.share(cx))
    }
}

pub(crate) fn channel_at(run: &Run, path: &ResolvedPath) -> Option<usize> {
    run.manifest().channels.iter().position(|channel| channel.path == path.path)
}

/// The host's path for a socket's, in the call with this number.
pub fn host_path(call: &mut HostCall, path: &Path, number: u32) -> Result<Vec<u8>, Errno> {
    call.channel = channel_at(call.cx.run(), path);
    if call.channel.is_some() && !matches!(number, __NR_bind | __NR_connect) {
        return Err(Errno::EPROTOTYPE);
    }
    let on_host = path.file_system.socket_path(call, path, number == __NR_bind)?;
    if on_host.len() <= LONGEST_PATH {
        return Ok(on_host);
    }
    let (parent, name) = path::split(&on_host);
    let directory = HostFd::open(call.cx.host, parent, O_PATH | O_DIRECTORY, 0)?;
    let shorter = [&directory.link(), &b"/"[..], name].concat();
    call.hold(Some(directory));
    Ok(shorter)
}

fn with_socket<T>(cx: &Caller, fd: u64, action: impl FnOnce(&UnixSocket) -> T) -> Option<T> {
    cx.descriptor(fd as i32).ok()?.downcast().map(action)
}

fn new_socket() -> (Arc<UnixSocket>, Arc<OpenFile>) {
    let socket = Arc::<UnixSocket>::default();
    (socket.clone(), OpenFile::new(socket, None, O_RDWR))
}

/// For one that the program has inherited, this is the first that the runtime hears of it.
fn change(cx: &Caller, fd: u64, change: impl FnOnce(&UnixSocket)) {
    if cx.descriptor(fd as i32).is_ok_and(|fd| fd.downcast::<HostFile>().is_some()) {
        let _old = cx.table().set_file(fd as i32, new_socket().1);
    }
    with_socket(cx, fd, change);
}

/// The calls that make pipes and sockets, or concern their addresses. `None` for one that needs
/// nothing here.
pub fn serve(host_call: &mut HostCall, call: &Call) -> Option<SysResult> {
    let (cx, [first, second, third, ..]) = (&host_call.cx.clone(), call.args);
    let encrypts = cx.run().manifest.as_ref()?.encrypts_pipes;
    let is_socket =
        || with_socket(cx, first, |_| ()).is_some() || cx.table().inside(first as i32).is_none();
    Some(match call.number as u32 {
        __NR_pipe | __NR_pipe2 if encrypts => {
            make_pair(host_call, call, Kind::Pipe).inspect(|_| {
                // A user may have only so many large pipes.
                let enlarge = |fd: i32| syscall!(cx.host, __NR_fcntl, fd, F_SETPIPE_SZ, PIPE_SIZE);
                let _ = cx.memory.read_value(first).and_then(enlarge);
            })
        }
        __NR_socketpair if encrypts => {
            let is_stream = second as u32 & 0xf == SOCK_STREAM;
            make_pair(host_call, call, if is_stream { Kind::Socket } else { Kind::Messages })
        }
        __NR_socket if first as u32 == AF_UNIX => {
            host_call.installing([new_socket().1], |it| it.forward(call))
        }
        __NR_bind if is_socket() => {
            let bound = host_call.forward_on_placeholders(call);
            bound.inspect(|_| note_address(cx, call, host_call.channel))
        }
        __NR_connect if is_socket() => {
            let outcome = host_call.forward_on_placeholders(call);
            match host_call.channel {
                Some(index) => connect(cx, first, index, outcome),
                None => outcome,
            }
        }
        __NR_accept | __NR_accept4 => {
            let index = with_socket(cx, first, |it| it.bound.lock(cx.host).as_ref()?.1)??;
            accept(host_call, call, index)
        }
        __NR_getsockname => {
            let (address, _) = with_socket(cx, first, |it| it.bound.lock(cx.host).clone())??;
            let give = || {
                let room = cx.memory.read_value::<u32>(third)? as usize;
                cx.memory.write(second, &address[..room.min(address.len())])?;
                Ok(cx.memory.write_value(third, &(address.len() as u32)).map(|()| 0)?)
            };
            give()
        }
        _ => return None,
    })
}

fn make_pair(host_call: &mut HostCall, call: &Call, kind: Kind) -> SysResult {
    let [one_way, other_way]: [[u8; 16]; 2] = transmute!(host_call.cx.host.random_key());
    let ends = [[one_way, other_way], [other_way, one_way]].map(|keys| {
        OpenFile::new(Arc::new(Stream::new(kind, Some(keys.map(Into::into)))), None, O_RDWR)
    });
    host_call.installing(ends, |it| it.forward(call))
}

fn note_address(cx: &Caller, call: &Call, channel: Option<usize>) {
    let mut address = vec![0; call.args[2] as u32 as usize];
    if cx.memory.read(call.args[1], &mut address).is_ok()
        && let [family, 0, 1..=255, ..] = address[..]
        && u32::from(family) == AF_UNIX
    {
        address.truncate(2 + address[2..].iter().take_while(|byte| **byte != 0).count());
        address.push(0);
        change(cx, call.args[0], |socket| *socket.bound.lock(cx.host) = Some((address, channel)));
    }
}

/// Whatever the host says, nothing can be sent on the socket unless the handshake has succeeded.
fn connect(cx: &Caller, fd: u64, index: usize, connected: SysResult) -> SysResult {
    if with_socket(cx, fd, |socket| socket.stream(cx.host))
        .flatten()
        .is_some_and(|it| it.has_keys())
    {
        return Err(Errno::EISCONN.into());
    }
    change(cx, fd, |socket| socket.encrypt(cx.host, None));
    connected?;
    let keys = channel::attest(cx, fd as i32, index, true).ok_or(Errno::ECONNREFUSED)?;
    change(cx, fd, |socket| socket.encrypt(cx.host, Some(keys)));
    Ok(0)
}

/// The program never sees a connection that has not been attested.
fn accept(host_call: &mut HostCall, call: &Call, index: usize) -> SysResult {
    let (cx, (socket, file)) = (host_call.cx, new_socket());
    socket.encrypt(cx.host, None);
    loop {
        let fd = host_call.installing([file.clone()], |it| it.forward(call))?;
        match channel::attest(&cx, fd as i32, index, false) {
            None => host_call.close(fd),
            keys => {
                socket.encrypt(cx.host, keys);
                return Ok(fd);
            }
        }
    }
}
