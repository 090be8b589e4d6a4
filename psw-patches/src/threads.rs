//! One host thread for each of the enclave's, which serves its OCALLs one after another.

use crate::ocalls::{self, Step};
use crate::os::{area::Area, call, channel::Channel, relay};
use crate::policy::ledger::Ledger;
use crate::profile::recorder::{Recorder, Track};
use crate::{Host, Role, children, errno, exitless, lending, lock};
use ratel_abi::ocall::{MAX_THREADS, area};
use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::{Arc, Condvar, Mutex};
use std::{io, mem, thread};

const STACK_SIZE: usize = 256 << 10;

#[derive(Default)]
pub struct HostThread {
    pub index: u64,
    tid: AtomicI32,
    /// In a jail: the id of the broker's thread that serves this one.
    pub twin: AtomicI32,
    /// In a broker: the jail's thread is waiting.
    pub owes_answer: AtomicBool,
    /// 1 after a wake-up that the thread has not yet taken.
    pub event: AtomicU32,
    pub must_yield: AtomicBool,
    /// To its parent or its newest child, while the one hands over to the other.
    pub channel: Channel,
    pub child: AtomicI32,
    pub track: Track,
}

impl HostThread {
    pub fn tid(&self) -> i32 {
        self.tid.load(SeqCst)
    }

    pub fn wake(&self) {
        self.event.store(1, SeqCst);
        call::wake(&self.event);
    }

    pub fn wait_for_wake(&self) {
        while self.event.swap(0, SeqCst) == 0 {
            call::sleep_through_signals(&self.event);
        }
    }

    pub fn interrupt(&self) {
        relay::interrupt(self.tid());
    }

    pub fn ask_to_yield(&self) {
        self.must_yield.store(true, SeqCst);
        self.interrupt();
    }
}

type Handover = (Arc<HostThread>, Area);

#[derive(Default)]
pub struct Table {
    /// The newest host thread for each index.
    newest: Mutex<HashMap<u64, Arc<HostThread>>>,
    /// A thread that is to go on as the process's first.
    next_leader: Mutex<Option<Handover>>,
    has_next_leader: Condvar,
    has_started_one: AtomicBool,
}

impl Table {
    fn add(&self, index: u64) -> Arc<HostThread> {
        let thread = Arc::new(HostThread { index, ..HostThread::default() });
        lock(&self.newest).insert(index, thread.clone());
        thread
    }

    /// The new thread starts with its signals blocked.
    pub fn start(
        &self,
        index: u64,
        main: impl FnOnce(Arc<HostThread>) + Send + 'static,
    ) -> io::Result<Arc<HostThread>> {
        self.has_started_one.store(true, SeqCst);
        let thread = self.add(index);
        let (builder, own) = (thread::Builder::new().stack_size(STACK_SIZE), thread.clone());
        let handle = relay::with_all_blocked(|| builder.spawn(|| main(own)))?;
        thread.tid.store(call::id_of(&handle), SeqCst);
        Ok(thread)
    }

    pub fn get(&self, index: u64) -> io::Result<Arc<HostThread>> {
        let thread = lock(&self.newest).get(&index).cloned();
        thread.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))
    }

    pub fn has_had_only_one(&self) -> bool {
        !self.has_started_one.load(SeqCst)
    }

    pub fn all(&self) -> Vec<Arc<HostThread>> {
        lock(&self.newest).values().cloned().collect()
    }

    fn wait_for_next_leader(&self) -> Handover {
        let next = self.has_next_leader.wait_while(lock(&self.next_leader), |next| next.is_none());
        next.expect("a panic ends the process").take().expect("the wait is over")
    }
}

pub fn run_first(host: &'static Host, area: Area) -> ! {
    run(host, first_thread(host), area, true);
    unreachable!("the first thread stays")
}

fn first_thread(host: &'static Host) -> Arc<HostThread> {
    let thread = host.threads.add(0);
    thread.tid.store(std::process::id() as i32, SeqCst);
    thread
}

/// Gives the new thread's id, and its area's address and size.
pub fn spawn(host: &'static Host, index: u64, blocked: u64) -> io::Result<(i32, [u64; 2])> {
    if index >= MAX_THREADS as u64 {
        return errno(libc::EAGAIN);
    }
    let place = host.ledger().map(Ledger::add_thread).transpose()?;
    let area = match &host.role {
        Role::Broker(broker) => broker.new_area(index)?,
        Role::Whole(inside) | Role::Jail(inside) => {
            Area::new()?.open_to(inside.enclave.thread_key())?
        }
    };
    area.set(area::BLOCKED, blocked);
    let extent = area.extent();
    let thread = host.threads.start(index, move |thread| {
        relay::attach(&area);
        if let Role::Whole(_) = host.role {
            thread.wait_for_wake();
        }
        run(host, thread, area, false);
    })?;
    mem::forget(place);
    Ok((thread.tid(), extent))
}

/// The life of a host thread. The process is named after its leader, so that one never returns.
fn run(mut host: &'static Host, mut thread: Arc<HostThread>, mut area: Area, mut is_leader: bool) {
    loop {
        let step = serve(host, &thread, &mut area);
        relay::detach();
        if let Step::End = step {
            host.ledger().inspect(|ledger| ledger.remove_thread());
            thread.track.release(host);
        }
        match step {
            Step::Born(birth) => {
                mem::forget(area);
                let channel;
                (host, area, channel) = children::grow_up(host, birth);
                (thread, is_leader) = (first_thread(host), true);
                thread.channel.connect(channel);
            }
            Step::BecomeLeader if !is_leader => {
                *lock(&host.threads.next_leader) = Some((thread, area));
                return host.threads.has_next_leader.notify_one();
            }
            _ if is_leader => {
                drop(area);
                relay::pass_all_signals_on();
                (thread, area) = host.threads.wait_for_next_leader();
                thread.tid.store(std::process::id() as i32, SeqCst);
                relay::attach(&area);
            }
            _ => return,
        }
    }
}

/// Returns when the enclave's thread is no longer this host thread's to run.
fn serve(host: &'static Host, thread: &Arc<HostThread>, area: &mut Area) -> Step {
    let (mut lent, mut is_lent) = (None, false);
    let mut caller = (host.most_helpers > 0).then(exitless::Caller::default);
    // A jail records the calls of its broker.
    let ids = [std::process::id() as i32, thread.tid()];
    let mut recorder = host.inside().ok().and_then(|_| Recorder::start(host, thread, ids));
    loop {
        match &host.role {
            Role::Whole(inside) | Role::Jail(inside) => inside.run_to_ocall(host, thread, area),
            Role::Broker(broker) if broker.wait_for_ocall(host, thread, area, is_lent) => {}
            Role::Broker(_) => return Step::End,
        }
        // The enclave looks at a lent area once more after the loan has ended.
        lent.take_if(|_| !is_lent);
        recorder.iter_mut().for_each(|it| it.begin(area, lent.as_ref().unwrap_or(area)));
        let step = match &mut lent {
            Some(lent) => lending::serve(host, thread, lent),
            None => {
                relay::apply_mask(area);
                match &mut caller {
                    Some(caller) => caller.serve(host, thread, area, recorder.as_mut()),
                    None => ocalls::serve(host, thread, area, None),
                }
            }
        };
        match (&step, &mut recorder) {
            // The ring is the parent's.
            (Step::Born(_), _) | (_, None) => {}
            (Step::End | Step::BecomeLeader, _) => {
                recorder.take().into_iter().for_each(|it| it.stop(area))
            }
            (_, Some(recorder)) => recorder.end(lent.as_ref().unwrap_or(area)),
        }
        match step {
            Step::Continue => {}
            Step::Lend(area) => (lent, is_lent) = (Some(area), true),
            Step::Reclaim => is_lent = false,
            step => return step,
        }
    }
}
