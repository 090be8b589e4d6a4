//! The run's processes and threads, as far as they have reported, and the requests to them.

use ratel_abi::debugger::{
    CHUNK, Points, Reason, Registers, Reply, Request, Resumption, Source, Stop, Watchpoint,
};
use ratel_abi::messages::{decode, encode};
use ratel_host::debugger::{self, Message};
use ratel_host::helper_process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// The ids of a process and of a thread.
pub type ThreadId = (i32, i32);

/// The connection to one host process.
struct Connection {
    socket: OwnedFd,
    /// As the program sees it.
    pid: i32,
    /// As this process sees it.
    own_view: i32,
}

/// How to reach a stopped thread: the number of a connection, and the id of the stop.
type Route = (u64, u64);

pub struct Stopped {
    /// `None` for a thread that is running its `vfork` child.
    route: Option<Route>,
    pub reason: Reason,
    pub registers: Registers,
    pub has_new_registers: bool,
    /// Whether gdb has heard of the reason, or need not.
    pub is_reported: bool,
    /// What the thread is to be resumed with, or 0.
    pub signal: u32,
}

/// What gdb has asked of a thread.
#[derive(Clone, PartialEq)]
pub enum Action {
    Continue,
    /// It goes on stepping while its pc is in this range.
    Step(Range<u64>),
}

pub struct Thread {
    pub stopped: Option<Stopped>,
    pub action: Option<Action>,
}

/// gdb takes it that it has only one of each kind at an address.
#[derive(Clone, Default)]
pub struct WantedPoints {
    /// With whether gdb takes it for a hardware breakpoint.
    pub breakpoints: std::collections::BTreeSet<(u64, bool)>,
    pub watchpoints: Vec<Watchpoint>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Standing {
    /// gdb has yet to hear of it.
    #[default]
    New,
    Attached,
    Detached,
}

#[derive(Default)]
pub struct Process {
    pub standing: Standing,
    pub threads: BTreeMap<i32, Thread>,
    pub points: WantedPoints,
    /// What its enclave has, if that is known.
    pub installed: Option<Points>,
    /// The process whose enclave it runs in, between `vfork` and `execve`.
    pub vfork_parent: Option<i32>,
    pub wait_status: Option<i32>,
    /// Whether gdb is waiting to hear from it.
    pub is_resumed: bool,
    /// See [`crate::tls`].
    pub module_id_offset: Option<u64>,
}

pub struct Inferiors {
    /// Where the run's processes connect, until all have ended.
    socket: Option<OwnedFd>,
    connections: BTreeMap<u64, Connection>,
    connections_made: u64,
    pub processes: BTreeMap<i32, Process>,
    reply: Option<(Route, Reply)>,
    has_changed: bool,
}

impl Thread {
    /// A thread that gdb has not seen yet is running.
    pub fn new() -> Self {
        Self { stopped: None, action: Some(Action::Continue) }
    }
}

impl Stopped {
    fn new(route: Option<Route>, reason: Reason, registers: Registers) -> Self {
        Self { route, reason, registers, has_new_registers: false, is_reported: false, signal: 0 }
    }

    pub fn pc(&self) -> u64 {
        self.registers.general[17]
    }

    /// The number of the signal that it has stopped for, or 0.
    pub fn own_signal(&self) -> u32 {
        if let Reason::Signal(info) = self.reason { info[0] as u32 } else { 0 }
    }
}

impl Inferiors {
    pub fn new(socket: OwnedFd) -> Self {
        let (connections, processes) = Default::default();
        Self {
            socket: Some(socket),
            connections,
            connections_made: 0,
            processes,
            reply: None,
            has_changed: false,
        }
    }

    /// Before gdb has come: whether there is nothing left to debug.
    pub fn is_over(&self) -> bool {
        let has_connected = self.connections_made > 0 || self.socket.is_none();
        has_connected && !self.connections.contains_key(&0)
    }

    /// False until the first program has stopped at its first instruction.
    pub fn adopt_first(&mut self) -> bool {
        let Some(first) = self.processes.values_mut().next() else { return false };
        first.standing = Standing::Attached;
        first
            .threads
            .values_mut()
            .flat_map(|it| &mut it.stopped)
            .for_each(|it| it.is_reported = true);
        true
    }

    /// Those that gdb knows, and that are alive.
    pub fn attached(&self) -> impl Iterator<Item = (i32, &Process)> {
        let all = self.processes.iter().map(|(pid, process)| (*pid, process));
        all.filter(|(_, it)| it.standing == Standing::Attached && it.wait_status.is_none())
    }

    pub fn threads(&self) -> impl Iterator<Item = (ThreadId, &Thread)> {
        self.attached()
            .flat_map(|(pid, it)| it.threads.iter().map(move |(tid, it)| ((pid, *tid), it)))
    }

    pub fn thread(&mut self, (pid, tid): ThreadId) -> Option<&mut Thread> {
        self.processes.get_mut(&pid)?.threads.get_mut(&tid)
    }

    pub fn stopped(&mut self, id: ThreadId) -> Option<&mut Stopped> {
        self.thread(id)?.stopped.as_mut()
    }

    /// The process whose enclave this one runs in.
    pub fn owner_of(&self, pid: i32) -> i32 {
        self.processes.get(&pid).and_then(|it| it.vfork_parent).unwrap_or(pid)
    }

    pub fn owner(&mut self, pid: i32) -> Option<&mut Process> {
        self.processes.get_mut(&self.owner_of(pid))
    }

    /// The id by which this process can name it.
    pub fn own_view(&self, pid: i32) -> Option<i32> {
        self.connections.values().find(|it| it.pid == pid).map(|it| it.own_view)
    }

    /// For a child of `fork`, which has connected before its parent goes on.
    pub fn may_yet_report(&self, pid: i32) -> bool {
        let has_caller = |socket| {
            poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        };
        self.socket.as_ref().is_some_and(has_caller) || self.own_view(pid).is_some()
    }

    /// Has its threads stop soon, unless the kernel drops the request.
    pub fn interrupt(&self, pid: i32) {
        self.own_view(pid).into_iter().for_each(debugger::interrupt);
    }

    /// A process that a signal has stopped cannot answer.
    pub fn end_job_stop(&self, pid: i32) {
        let status = |pid: &i32| std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        let is_stopped = |it: &i32| {
            status(it).rsplit(|it| *it == b')').next().is_some_and(|it| it.starts_with(b" T"))
        };
        self.own_view(pid)
            .filter(is_stopped)
            .inspect(|it| _ = ratel_host::kill(*it, libc::SIGCONT));
    }

    /// Waits until a process has said something, one of `others` can be read, or the time is up. Says
    /// which of `others` can be read.
    pub fn take_news(&mut self, timeout: Option<Duration>, others: &[BorrowedFd]) -> Vec<bool> {
        let own = self.socket.iter().chain(self.connections.values().map(|it| &it.socket));
        let all = others.iter().copied().chain(own.map(AsFd::as_fd));
        let mut polled = Vec::from_iter(all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let _ = poll(&mut polled, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
        let mut ready = Vec::from_iter(polled.iter().map(|it| !it.revents().is_empty()));
        let mut own = ready.split_off(others.len()).into_iter();
        let has_caller = self.socket.is_some() && own.next() == Some(true);
        let numbers =
            Vec::from_iter(self.connections.keys().zip(own).filter(|it| it.1).map(|it| *it.0));
        if has_caller {
            self.accept();
        }
        numbers.into_iter().for_each(|number| self.read(number));
        ready
    }

    fn accept(&mut self) {
        let Some(socket) = self.socket.as_ref().and_then(|it| helper_process::accept(it.as_fd()))
        else {
            return self.socket = None;
        };
        let peer = rustix::net::sockopt::socket_peercred(&socket);
        if let (Some(Message::Hello(pid)), Ok(peer)) =
            (decode(&helper_process::receive(socket.as_fd())), peer)
        {
            let connection = Connection { socket, pid, own_view: peer.pid.as_raw_pid() };
            self.connections.insert(self.connections_made, connection);
            self.connections_made += 1;
        }
    }

    fn read(&mut self, number: u64) {
        let Connection { socket, pid, .. } = &self.connections[&number];
        let (pid, message) = (*pid, decode(&helper_process::receive(socket.as_fd())));
        let wait_status = match message {
            Some(Message::Reply(stop, bytes)) => {
                return match decode(&bytes) {
                    Some(Reply::Stop(it)) => self.note_stop((number, stop), pid, *it),
                    reply => self.reply = reply.map(|it| ((number, stop), it)),
                };
            }
            Some(Message::Ended(wait_status)) => wait_status,
            _ => libc::SIGKILL,
        };
        self.connections.remove(&number);
        self.note_end(pid, wait_status);
    }

    /// Whether a thread has stopped or a process has ended since the last call. That can also be
    /// found out in the course of a request.
    pub fn take_has_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    fn note_end(&mut self, pid: i32, wait_status: i32) {
        self.has_changed = true;
        // A `vfork` child must give its parent's thread back.
        self.release(pid);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        (process.wait_status, process.vfork_parent) = (Some(wait_status), None);
        process.threads.clear();
        if process.standing == Standing::Detached {
            self.processes.remove(&pid);
        }
    }

    fn note_stop(&mut self, route: Route, enclaves_pid: i32, stop: Stop) {
        self.has_changed = true;
        let Stop { pid, tid, runs_on, mut reason, registers } = stop;
        if let Reason::Vforked(parents) = reason {
            let parent = self.processes.entry(enclaves_pid).or_default();
            parent.threads.entry(runs_on).or_insert_with(Thread::new).stopped =
                Some(Stopped::new(None, Reason::Vforked(parents.clone()), *parents));
            self.processes
                .insert(pid, Process { vfork_parent: Some(enclaves_pid), ..Process::default() });
            reason = Reason::Interrupted;
        }
        let process = self.processes.entry(pid).or_default();
        if reason == Reason::Executed {
            (process.points, process.module_id_offset, process.vfork_parent) = Default::default();
            (process.threads, process.installed) = (BTreeMap::new(), Some(Points::default()));
        }
        let thread = process.threads.entry(tid).or_insert_with(Thread::new);
        thread.stopped = Some(Stopped::new(Some(route), reason, registers));
        if process.standing == Standing::Detached {
            self.release(pid);
        }
    }

    /// Any stopped thread of its enclave will do.
    fn route_to(&self, pid: i32) -> Option<Route> {
        let owner = self.owner_of(pid);
        let sharing = self
            .processes
            .iter()
            .filter(|(it, process)| process.vfork_parent.unwrap_or(**it) == owner);
        sharing.flat_map(|(_, it)| it.threads.values()).find_map(|it| it.stopped.as_ref()?.route)
    }

    fn send(&self, (number, stop): Route, request: &Request) -> Option<()> {
        let record = [&stop.to_ne_bytes()[..], &encode(request)].concat();
        helper_process::send(self.connections.get(&number)?.socket.as_fd(), &record).ok()
    }

    /// `None` if no thread is stopped, or if the process ends or runs another program meanwhile.
    pub fn ask(&mut self, pid: i32, request: &Request) -> Option<Reply> {
        let route = self.route_to(pid)?;
        self.send(route, request)?;
        loop {
            if let Some((_, reply)) = self.reply.take().filter(|(from, _)| *from == route) {
                return Some(reply);
            }
            let mut threads = self.processes.values().flat_map(|it| it.threads.values());
            threads.find(|it| it.stopped.as_ref().is_some_and(|it| it.route == Some(route)))?;
            self.connections.get(&route.0)?;
            self.take_news(None, &[]);
        }
    }

    /// Gives as many of the bytes as there are.
    pub fn read_from(&mut self, pid: i32, source: Source, offset: u64, length: usize) -> Vec<u8> {
        let mut all = Vec::new();
        while all.len() < length {
            let (offset, length) =
                (offset.wrapping_add(all.len() as u64), CHUNK.min(length - all.len()));
            match self.ask(pid, &Request::Read { source, offset, length }) {
                Some(Reply::Bytes(bytes)) if !bytes.is_empty() => all.extend(bytes),
                _ => break,
            }
        }
        all
    }

    pub fn read_all(&mut self, pid: i32, source: Source) -> Vec<u8> {
        self.read_from(pid, source, 0, usize::MAX)
    }

    /// Does nothing to a thread that is not stopped, or that is running its `vfork` child.
    pub fn resume(&mut self, id: ThreadId, how: Resumption) {
        let stopped = self.thread(id).and_then(|it| it.stopped.take_if(|it| it.route.is_some()));
        if let Some(Stopped { route: Some(route), registers, has_new_registers, signal, .. }) =
            stopped
        {
            let registers = has_new_registers.then(|| Box::new(registers));
            self.send(route, &Request::Resume { registers, signal, how });
        }
    }

    /// Lets its stopped threads go for good, each with the signal that it has stopped for.
    pub fn release(&mut self, pid: i32) {
        let tids = Vec::from_iter(
            self.processes.get(&pid).iter().flat_map(|it| it.threads.keys().copied()),
        );
        for id in tids.into_iter().map(|tid| (pid, tid)) {
            let Some(stopped) = self.stopped(id) else { continue };
            let is_debuggers = matches!(stopped.own_signal() as i32, libc::SIGTRAP | libc::SIGINT);
            if stopped.signal == 0 && !(stopped.is_reported && is_debuggers) {
                stopped.signal = stopped.own_signal();
            }
            let unknown_child = stopped.child().filter(|_| !stopped.is_reported);
            unknown_child.into_iter().for_each(|child| self.detach(child));
            self.resume(id, Resumption::Detach);
        }
    }

    pub fn detach(&mut self, pid: i32) {
        self.processes.entry(pid).or_default().standing = Standing::Detached;
        self.release(pid);
    }
}

impl Stopped {
    /// The process that it has just made.
    pub fn child(&self) -> Option<i32> {
        match &self.reason {
            Reason::Forked(child) => Some(*child),
            Reason::Vforked(parents) => Some(parents.general[0] as i32),
            _ => None,
        }
    }
}
