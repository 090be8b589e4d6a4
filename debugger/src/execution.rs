//! gdb's all-stop mode: when one thread has something to report, all stop. What others have found
//! meanwhile is kept until gdb resumes them.

use crate::inferiors::{Action, Inferiors, Standing, ThreadId};
use ratel_abi::debugger::{Points, Reason, Reply, Request, Resumption};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// A thread that has not stopped by then is in a wait that nothing cuts short.
const TIME_TO_STOP: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum Event {
    /// For the thread's own reason.
    Stopped(ThreadId),
    /// By Ctrl-C.
    Interrupted(ThreadId),
    /// With the wait status.
    Ended(i32, i32),
    /// The threads that gdb has resumed have all ended, and others are stopped.
    NoneResumed,
}

/// One part of a `vCont` packet. An id of -1 stands for all.
pub struct Order {
    pub whom: ThreadId,
    pub action: Action,
    pub signal: u32,
}

impl Inferiors {
    /// Whether there is one, and then whether gdb takes it for a hardware breakpoint.
    pub fn breakpoint_at(&self, pid: i32, pc: u64) -> Option<bool> {
        let all = &self.processes.get(&self.owner_of(pid))?.points.breakpoints;
        all.range((pc, false)..=(pc, true)).next().map(|it| it.1)
    }

    /// gdb takes all points out at each stop, so the enclave hears only of what has changed in the end.
    /// A single step passes over breakpoints, so those can stay if `only_steps`.
    fn install_points(&mut self, pid: i32, only_steps: bool) {
        let Some(process) = self.owner(pid) else { return };
        let breakpoints = process.points.breakpoints.iter().map(|it| it.0).collect();
        let mut wanted = Points { breakpoints, watchpoints: process.points.watchpoints.clone() };
        wanted.watchpoints.sort_by_key(|it| (it.address, it.length, it.accesses));
        let will_do =
            |old: &Points| *old == wanted || only_steps && old.watchpoints == wanted.watchpoints;
        if !process.installed.as_ref().is_some_and(will_do)
            && self.ask(pid, &Request::SetPoints(wanted.clone())).is_some()
        {
            self.owner(pid).into_iter().for_each(|it| it.installed = Some(wanted.clone()));
        }
    }

    /// Notes what gdb has asked for. [`Self::next_event`] then resumes the threads.
    pub fn give_orders(&mut self, orders: &[Order]) {
        let concerns = |wanted: i32, id: i32| wanted == -1 || wanted == id;
        for (pid, process) in
            self.processes.iter_mut().filter(|it| it.1.standing == Standing::Attached)
        {
            process.is_resumed = orders.iter().any(|it| concerns(it.whom.0, *pid));
            for (tid, thread) in &mut process.threads {
                let order =
                    orders.iter().find(|it| concerns(it.whom.0, *pid) && concerns(it.whom.1, *tid));
                let was_stepping = matches!(thread.action, Some(Action::Step(_)));
                thread.action = order.map(|it| it.action.clone());
                let Some((order, stopped)) = order.zip(thread.stopped.as_mut()) else { continue };
                if order.signal != 0 {
                    stopped.signal = order.signal;
                }
                let has_returned = matches!(stopped.reason, Reason::Forked(_) | Reason::VforkDone);
                if has_returned
                    && stopped.is_reported
                    && was_stepping
                    && order.action != Action::Continue
                {
                    // The call has returned already, which is all that the step was to do.
                    (stopped.reason, stopped.is_reported) = (Reason::Stepped, false);
                }
            }
        }
        let detached = self.processes.iter().filter(|it| it.1.standing == Standing::Detached);
        Vec::from_iter(detached.map(|it| *it.0)).into_iter().for_each(|pid| self.release(pid));
    }

    /// Decides whether gdb must hear why a thread is stopped. Otherwise it is ready to go on.
    fn has_news(&mut self, id: ThreadId, passed: &BTreeSet<u32>) -> bool {
        let Some(thread) = self.thread(id) else { return false };
        let Some((action, stopped)) = thread.action.clone().zip(thread.stopped.as_ref()) else {
            return false;
        };
        let (pc, signal, is_reported) = (stopped.pc(), stopped.own_signal(), stopped.is_reported);
        let (reason, has_signal) = (stopped.reason.clone(), stopped.signal != 0);
        let is_in_call = stopped.registers.orig_rax >= 0 || matches!(reason, Reason::Vforked(_));
        let at_breakpoint = self.breakpoint_at(id.0, pc).is_some();
        let is_news = match (&reason, &action) {
            _ if is_reported => false,
            (Reason::Interrupted, _) => false,
            (Reason::Breakpoint, _) => at_breakpoint,
            (Reason::Watchpoint(it), Action::Continue) => {
                self.owner(id.0).is_some_and(|owner| owner.points.watchpoints.contains(it))
            }
            (Reason::Stepped, Action::Continue) => false,
            (Reason::Stepped, Action::Step(range)) => at_breakpoint || !range.contains(&pc),
            (Reason::Signal(_), Action::Continue) => !passed.contains(&signal),
            _ => true,
        };
        let stopped = self.stopped(id).expect("it was there a moment ago");
        if !is_news && !is_reported && signal != 0 {
            (stopped.signal, stopped.is_reported) = (signal, true);
        } else if !is_news
            && action != Action::Continue
            && at_breakpoint
            && !has_signal
            && !is_in_call
        {
            // On Linux the step would run the breakpoint's own instruction.
            (stopped.reason, stopped.is_reported) = (Reason::Breakpoint, false);
            return true;
        }
        is_news
    }

    /// A step's end comes first, since gdb forgets the step at any other event.
    fn find_event(&mut self, passed: &BTreeSet<u32>, last: ThreadId) -> Option<Event> {
        let steps = |action: &Option<Action>| matches!(action, Some(Action::Step(_)));
        // The others take turns, so that no thread's events starve another's.
        let mut ids =
            Vec::from_iter(self.threads().map(|(id, it)| (!steps(&it.action), id <= last, id)));
        ids.sort();
        let stopped = ids.into_iter().map(|it| it.2).find(|id| self.has_news(*id, passed));
        let mut awaited = self
            .processes
            .iter()
            .filter(|(_, it)| it.standing == Standing::Attached && it.is_resumed);
        stopped
            .map(Event::Stopped)
            .or_else(|| awaited.find_map(|(pid, it)| Some(Event::Ended(*pid, it.wait_status?))))
    }

    /// Brings the list of its threads up to date, and says whether all of them are stopped.
    fn list_threads(&mut self, pid: i32, stops: bool) -> bool {
        let listed = self.ask(pid, &Request::Threads { stops });
        if let (Some(Reply::Threads(tids)), Some(process)) = (&listed, self.processes.get_mut(&pid))
        {
            process.threads.retain(|tid, it| it.stopped.is_some() || tids.contains(tid));
            for tid in tids {
                process.threads.entry(*tid).or_insert_with(crate::inferiors::Thread::new);
            }
        }
        let is_stopped = self
            .threads()
            .all(|((it, _), thread)| self.owner_of(it) != pid || thread.stopped.is_some());
        if stops && listed.is_none() && !is_stopped {
            self.interrupt(pid);
        }
        is_stopped
    }

    fn with_enclaves(&self) -> Vec<i32> {
        self.attached().filter(|(_, it)| it.vfork_parent.is_none()).map(|it| it.0).collect()
    }

    fn stop_all(&mut self) {
        let (began, mut running) = (Instant::now(), self.with_enclaves());
        // No thread of a process that was not resumed can have made another.
        running.retain(|pid| {
            self.attached().any(|(it, process)| process.is_resumed && self.owner_of(it) == *pid)
        });
        loop {
            running.retain(|pid| !self.list_threads(*pid, true));
            if running.is_empty() || began.elapsed() > TIME_TO_STOP {
                return;
            }
            // Each request interrupts the threads again, so they get some time to answer.
            let (asked, is_waiting) =
                (Instant::now(), |it: &Self| it.threads().any(|it| it.1.stopped.is_none()));
            while asked.elapsed() < RETRY_INTERVAL && is_waiting(self) {
                self.take_news(Some(RETRY_INTERVAL), &[]);
            }
        }
    }

    /// gdb is about to hear of it.
    fn conclude(&mut self, event: Event) -> Event {
        match event {
            Event::Stopped(id) => {
                let stopped = self.stopped(id).expect("it has just been found");
                stopped.is_reported = true;
                stopped.child().into_iter().for_each(|child| self.adopt(id.0, child));
            }
            Event::Ended(pid, _) => _ = self.processes.remove(&pid),
            Event::Interrupted(_) | Event::NoneResumed => {}
        }
        event
    }

    /// As on Linux, a child has its parent's breakpoints until gdb takes them out.
    fn adopt(&mut self, parent: i32, child: i32) {
        while !self.processes.contains_key(&child) && self.may_yet_report(child) {
            self.take_news(Some(RETRY_INTERVAL), &[]);
        }
        let inherited =
            self.processes.get(&parent).map(|it| (it.points.clone(), it.module_id_offset));
        let process = self.processes.entry(child).or_default();
        (process.points, process.module_id_offset) = inherited.unwrap_or_default();
        process.standing = Standing::Attached;
        if process.threads.is_empty() {
            process.wait_status.get_or_insert(libc::SIGKILL);
        }
    }

    /// Resumes the threads that have orders, unless there is something to report. Then all are stopped.
    pub fn next_event(
        &mut self,
        passed: &BTreeSet<u32>,
        last: ThreadId,
        is_interrupted: bool,
    ) -> Option<Event> {
        if is_interrupted {
            self.with_enclaves().into_iter().for_each(|pid| self.end_job_stop(pid));
        }
        if is_interrupted || self.find_event(passed, last).is_some() {
            self.stop_all();
            let resumed = |(_, it): &(_, &crate::inferiors::Thread)| {
                it.action.is_some() && it.stopped.is_some()
            };
            let interrupted =
                self.threads().find(resumed).or(self.threads().next()).filter(|_| is_interrupted);
            let interrupted = interrupted.map(|(id, _)| Event::Interrupted(id));
            if let Some(event) = self.find_event(passed, last).or(interrupted) {
                return Some(self.conclude(event));
            }
        }
        let due = self
            .threads()
            .filter(|(_, it)| it.stopped.is_some())
            .filter_map(|(id, it)| Some((id, it.action.clone()?)));
        let due = Vec::from_iter(due);
        let only_steps = matches!(due[..], [(_, Action::Step(_))])
            && self.threads().all(|it| it.1.stopped.is_some());
        BTreeSet::from_iter(due.iter().map(|it| it.0.0))
            .into_iter()
            .for_each(|pid| self.install_points(pid, only_steps));
        for (id, action) in due {
            // Its process may have run another program meanwhile.
            if !self.has_news(id, passed) {
                self.resume(
                    id,
                    if action == Action::Continue {
                        Resumption::Continue
                    } else {
                        Resumption::Step
                    },
                );
            }
        }
        None
    }

    /// For when nothing has happened for a while.
    pub fn find_standstill(&mut self) -> Option<Event> {
        self.with_enclaves().into_iter().for_each(|pid| _ = self.list_threads(pid, false));
        let has_ended = self.processes.values().any(|it| it.is_resumed && it.wait_status.is_some());
        (!has_ended && self.threads().all(|(_, it)| it.action.is_none()))
            .then_some(Event::NoneResumed)
    }
}
