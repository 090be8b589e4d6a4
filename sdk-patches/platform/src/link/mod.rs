//! A process's way to the state that it shares with the rest of its run.
//!
//! Until it has a child, the process holds that state itself. It then hands it to the coordinator,
//! which is an enclave of its own. Callers cannot tell the difference.

mod handle;
mod server;
mod spill;
mod storage;

pub use handle::{Export, Handle};
pub use server::serve;
pub use spill::most_pages;
pub use storage::{HostStorage, SharedStorage, shadow_path, watcher_path};

use crate::{Host, Loader, Mutex, Saver, syscall};
use alloc::{boxed::Box, collections::BTreeMap, sync::Arc, vec, vec::Vec};
use core::marker::PhantomData;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use linux_raw_sys::general::{__NR_clock_gettime, CLOCK_MONOTONIC};
use ratel_abi::config::defence;
use ratel_abi::ocall::{ReceiveReply, SendRequest, Sleep, Wake, timeout};
use ratel_coordinator::{Asker, Cancel, Coordinator, Id, Message, Request, decode_reply, wire};
use ratel_coordinator::{members::Leave, objects};
use ratel_syscalls::Errno;
use spill::SpillFile;
use zerocopy::{IntoBytes, transmute};
use zeroize::Zeroizing;

/// In [`Asker::thread`]: it is the service thread, whose replies the host brings by a way of their
/// own.
const IS_SERVICE: u16 = 1 << 15;

type RunKey = Zeroizing<[u8; 32]>;

fn keys_of(host: &Host, run_key: &RunKey, member: Id) -> wire::Keys {
    let both = || transmute!(*blake3::keyed_hash(run_key, member.as_bytes()).as_bytes());
    wire::Keys { both: host.defends(defence::REQUEST_CIPHER).then(both).map(Zeroizing::new) }
}

#[derive(Default)]
struct State {
    /// The number of the next request.
    ticket: u64,
    /// `None` once the coordinator has it.
    own: Option<(Box<Coordinator>, Arc<SpillFile>)>,
    /// The same, in a signed run.
    storage: Option<Arc<HostStorage>>,
    /// Those that it has given meanwhile, by thread.
    replies: BTreeMap<u16, Vec<u8>>,
}

pub struct Link {
    pub host: &'static Host,
    /// This process's id there.
    pub member: Id,
    run_key: RunKey,
    keys: wire::Keys,
    /// It is taken after every other lock, and held while a request is sent, to keep their order.
    state: Mutex<State>,
    /// The id of the coordinator's process, or 0.
    coordinator: AtomicI32,
    /// How many grants of pages are in place.
    pub grants: AtomicU64,
    /// How many [`Export`]s have begun, and how many have ended.
    exports: [AtomicU64; 2],

    /// The index of the thread that is ending the process, plus 1.
    leaver: AtomicUsize,
}

/// A request whose reply has not been taken. Until then its thread can only [`Link::tell`].
#[must_use]
pub struct Pending<R> {
    link: &'static Link,
    ticket: u64,
    reply: PhantomData<R>,
}

/// As [`Sleep`] has it.
pub type Deadline = (u64, i64);

pub const NEVER: Deadline = (timeout::NONE, 0);

impl Link {
    fn with(host: &'static Host, member: Id, run_key: RunKey, coordinator: i32) -> &'static Self {
        Box::leak(Box::new(Self {
            host,
            member,
            keys: keys_of(host, &run_key, member),
            run_key,
            state: Mutex::default(),
            coordinator: coordinator.into(),
            grants: 0.into(),
            exports: Default::default(),

            leaver: 0.into(),
        }))
    }

    /// For a process that shares nothing yet.
    pub fn first(host: &'static Host, pid: i32, commit_limit: u64) -> &'static Self {
        let link = Self::with(host, host.random_id(), host.random_key().into(), 0);
        let (mut own, spill) =
            (Coordinator::new(link.member, pid), SpillFile::new(host, commit_limit));
        spill.attach(&mut own, false);
        link.state.lock(host).own = Some((own.into(), spill));
        link
    }

    /// `member` is the child's id, or 0 if there is no coordinator.
    pub fn save_for_child(&self, to: &mut Saver, member: Id) {
        to.put(
            &(member != 0).then(|| (member, self.run_key.clone(), self.coordinator.load(Relaxed))),
        );
    }

    pub(crate) fn load(from: &mut Loader, pid: i32, commit_limit: u64) -> &'static Self {
        match from.get() {
            Some((member, run_key, coordinator)) => {
                Self::with(from.host, member, run_key, coordinator)
            }
            None => Self::first(from.host, pid, commit_limit),
        }
    }

    /// In the first process of a signed run. `encrypted` are in the order of the manifest.
    pub fn mount(&self, storage: SharedStorage, encrypted: Vec<ratel_volume::Volume>) {
        let state = &mut *self.state.lock(self.host);
        let (own, _) = state.own.as_mut().expect("it has no child yet");
        own.attach_storage(Box::new(storage.clone()));
        (0..).zip(encrypted).for_each(|(number, volume)| own.mount(number, volume));
        state.storage = Some(storage.0);
    }

    /// Whether this process itself has files of a volume's open on the host.
    pub fn has_own_volumes(&self) -> bool {
        self.state.lock(self.host).own.as_ref().is_some_and(|(own, _)| own.has_volumes())
    }

    /// One that all members have, and that nothing else uses. `None` turns the cipher off.
    pub(crate) fn key_for_all(&self) -> Option<[u8; 16]> {
        keys_of(self.host, &self.run_key, objects::RUN).both.map(|both| both[0])
    }

    /// The id of its process, if there is one.
    pub fn coordinator(&self) -> Option<i32> {
        Some(self.coordinator.load(Relaxed)).filter(|pid| *pid != 0)
    }

    /// Starts the coordinator, unless there is one, or there is no object and it is not `wanted`.
    /// `start` is given the descriptors to keep and the message for [`serve`], and gives its id.
    pub fn hand_over(
        &self,
        wanted: bool,
        start: impl FnOnce(&[i32], &mut dyn FnMut(&mut Saver)) -> Result<i32, Errno>,
    ) -> Result<(), Errno> {
        let state = &mut *self.state.lock(self.host);
        let Some((own, spill)) = state.own.as_mut().filter(|it| wanted || it.0.is_in_use()) else {
            return Ok(());
        };
        own.shrink_volumes();
        let of_volumes = state.storage.iter().flat_map(|it| it.descriptors());
        let pid = start(&Vec::from_iter(of_volumes.chain(spill.descriptor())), &mut |to| {
            to.put(&(self.run_key.clone(), self.member, state.ticket));
            to.put(&**own);
            to.put(&**spill);
            to.each(&state.storage, Saver::shared);
        })?;
        self.coordinator.store(pid, Relaxed);
        state.storage = None;
        // Each must now listen to the host.
        let waiting = state.own.take().into_iter().flat_map(|(own, _)| own.waiting_threads());
        waiting.for_each(|thread| self.wake(thread));
        Ok(())
    }

    fn thread(&self) -> u16 {
        let thread = self.host.thread();
        thread.index as u16 | if thread.is_service.load(Relaxed) { IS_SERVICE } else { 0 }
    }

    fn wake(&self, thread: u16) {
        self.host.call_unchecked(Wake { thread: (thread & !IS_SERVICE).into(), others: 0 });
    }

    fn send(&self, wants_reply: bool, message: Message) -> u64 {
        let (host, thread) = (self.host, self.thread());
        let state = &mut *self.state.lock(host);
        let ticket = state.ticket;
        state.ticket += 1;
        let Some((own, _)) = &mut state.own else {
            let text = wire::request_text(thread, wants_reply, &message);
            for record in self.keys.request(ticket).seal(&text) {
                let sent = host.call(SendRequest { length: host.put(&record) });
                sent.unwrap_or_else(|errno| self.cut_off(errno));
            }
            return ticket;
        };
        let asker = Asker { member: self.member, thread, ticket: wants_reply.then_some(ticket) };
        for (asker, reply) in own.serve(asker, message) {
            state.replies.insert(asker.thread, reply);
            if asker.thread != thread {
                self.wake(asker.thread);
            }
        }
        ticket
    }

    fn cut_off(&self, errno: Errno) -> ! {
        // Another thread is ending the process, and the coordinator may have ended first.
        while ![0, self.host.thread().index + 1].contains(&self.leaver.load(Relaxed)) {
            self.host.call_unchecked(Sleep::default());
        }
        self.host.end_run(format_args!(
            "cannot reach the run's coordinator, which keeps what its processes share: {errno}\n\
             help: do not kill the process named ratel-coord; if it has run out of memory, raise --size"
        ))
    }

    /// It can fail with EINTR or ETIMEDOUT between two records, so `parts` outlives it.
    fn receive(
        &self,
        parts: &mut wire::Parts,
        (clock, nanoseconds): Deadline,
        is_interruptible: bool,
    ) -> Result<Vec<u8>, Errno> {
        let (host, thread) = (self.host, self.thread());
        let is_service = thread & IS_SERVICE != 0;
        loop {
            let mut state = self.state.lock(host);
            if let Some(reply) = state.replies.remove(&thread) {
                return Ok(reply);
            }
            let is_own = state.own.is_some();
            drop(state);
            let request = ReceiveReply { is_service, is_interruptible, clock, nanoseconds };
            let outcome = match (is_own, is_interruptible) {
                (true, true) => host.wait(Sleep { clock, nanoseconds }),
                (true, false) => Ok(host.call(Sleep { clock, nanoseconds })),
                (false, true) => host.wait(request),
                (false, false) => Ok(host.call(request)),
            };
            match outcome.or(Err(Errno::EINTR))? {
                Err(Errno::ETIMEDOUT) if clock != timeout::NONE => return Err(Errno::ETIMEDOUT),
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                _ if is_own => {}
                Err(errno) => self.cut_off(errno),
                Ok(length) => {
                    let mut record = vec![0; length as usize];
                    host.get(&mut record);
                    match parts.open(record) {
                        Ok(None) => {}
                        Ok(Some(reply)) => return Ok(reply),
                        Err(_) => {
                            host.lied("a reply of the coordinator's is altered or out of place")
                        }
                    }
                }
            }
        }
    }

    fn await_reply(
        &self,
        ticket: u64,
        until: Deadline,
        is_interruptible: bool,
    ) -> Result<Vec<u8>, Errno> {
        let parts = &mut self.keys.reply(ticket);
        self.receive(parts, self.fix(until), is_interruptible).or_else(|cause| {
            self.tell(Cancel);
            let reply = self.receive(parts, NEVER, false)?;
            if Cancel::has_ended(&reply) { Err(cause) } else { Ok(reply) }
        })
    }

    /// For a request that never waits, and whose outcome does not matter.
    pub fn tell(&self, request: impl Request) {
        self.send(false, request.into());
    }

    pub fn begin<R: Request>(&'static self, request: R) -> Pending<R> {
        Pending { link: self, ticket: self.send(true, request.into()), reply: PhantomData }
    }

    /// No signal cuts it short.
    pub fn ask<R: Request>(&'static self, request: R) -> Result<R::Reply, Errno> {
        self.begin(request).wait_through_signals(NEVER)
    }

    /// For a request that cannot fail.
    pub fn get<R: Request>(&'static self, request: R) -> R::Reply {
        self.ask(request).expect("it cannot fail")
    }

    /// The process's last request.
    pub fn leave(&'static self, wait_status: u32, is_hosts_doing: bool) {
        self.state.lock(self.host).own.iter_mut().for_each(|(own, _)| own.close_volumes());
        if self.coordinator().is_some()
            && self.leaver.swap(self.host.thread().index + 1, Relaxed) == 0
            && self.get(Leave { member: self.member, wait_status, is_hosts_doing })
        {
            // The run is over only when the coordinator's process is too.
            while self.host.call(ReceiveReply::default()) == Err(Errno::EAGAIN) {}
        }
    }

    /// Gives a deadline that stays the same however often it is used.
    pub fn fix(&self, (clock, nanoseconds): Deadline) -> Deadline {
        if clock != timeout::RELATIVE {
            return (clock, nanoseconds);
        }
        let mut now = [0i64; 2];
        let _ = syscall!(self.host, __NR_clock_gettime, CLOCK_MONOTONIC, now.as_mut_bytes());
        let now = now[0].saturating_mul(1_000_000_000).saturating_add(now[1]);
        (timeout::MONOTONIC, now.saturating_add(nanoseconds))
    }
}

impl<R: Request> Pending<R> {
    /// It fails with EINTR if the thread has work pending, or with ETIMEDOUT. The request has then
    /// had no effect.
    pub fn wait(self, deadline: Deadline) -> Result<R::Reply, Errno> {
        decode_reply::<R>(&self.link.await_reply(self.ticket, deadline, true)?)
    }

    pub fn wait_through_signals(self, deadline: Deadline) -> Result<R::Reply, Errno> {
        decode_reply::<R>(&self.link.await_reply(self.ticket, deadline, false)?)
    }
}
