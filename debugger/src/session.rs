//! Answers gdb's packets about processes and threads, and reports their stops.

use crate::execution::{Event, Order};
use crate::files::{Locate, Opened};
use crate::inferiors::{Action, Inferiors, Standing, ThreadId};
use crate::packets::{Gdb, Input, PACKET_SIZE, escape, frame};
use crate::target::Selected;
use crate::{registers, signals, tls};
use maud::html;
use ratel_abi::debugger::{Reason, Source, Watchpoint};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use zerocopy::IntoBytes;

const FEATURES: &str = "QStartNoAckMode+;multiprocess+;swbreak+;hwbreak+;fork-events+;vfork-events+;\
    exec-events+;vContSupported+;no-resumed+;QPassSignals+;qXfer:features:read+;qXfer:auxv:read+;\
    qXfer:exec-file:read+;qXfer:threads:read+;qXfer:siginfo:read+";

/// How often it looks whether all resumed threads have ended. They do not report that.
const STANDSTILL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Session {
    gdb: Gdb,
    inferiors: Inferiors,
    locate: Locate,
    files: BTreeMap<u32, Opened>,
    /// The thread that gdb's requests are about.
    selected: ThreadId,
    last_stopped: ThreadId,
    /// The signals that gdb need not hear of.
    passed: BTreeSet<u32>,
    xfrm: u64,
}

fn number(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok()
}

/// A part that is missing or stands for "any" is given as -1.
fn thread_id(text: &str) -> Option<ThreadId> {
    let part = |it| i32::from_str_radix(it, 16).ok().map(|it| if it == 0 { -1 } else { it });
    match text.strip_prefix('p') {
        Some(both) => both
            .split_once('.')
            .map_or(Some((both, "-1")), Some)
            .and_then(|(pid, tid)| part(pid).zip(part(tid))),
        None => Some((-1, part(text)?)),
    }
}

fn shown((pid, tid): ThreadId) -> String {
    format!("p{pid:x}.{tid:x}")
}

fn order(text: &str) -> Option<Order> {
    let (action, whom) = text.split_once(':').unwrap_or((text, "-1"));
    let signal = |text| number(text).map(|it| signals::from_gdb(it as u32));
    let (action, signal) = match action.split_at_checked(1)? {
        ("c", "") => (Action::Continue, 0),
        ("C", rest) => (Action::Continue, signal(rest)?),
        ("s", "") => (Action::Step(0..0), 0),
        ("S", rest) => (Action::Step(0..0), signal(rest)?),
        ("r", rest) => (
            rest.split_once(',').and_then(|(a, b)| Some(Action::Step(number(a)?..number(b)?)))?,
            0,
        ),
        _ => return None,
    };
    Some(Order { whom: thread_id(whom)?, action, signal })
}

impl Session {
    pub fn new(gdb: Gdb, inferiors: Inferiors, locate: Locate) -> Self {
        let first = inferiors
            .threads()
            .find_map(|(id, it)| Some((id, it.stopped.as_ref()?.registers.xfrm)));
        let ((selected, xfrm), (files, passed)) = (first.unwrap_or_default(), Default::default());
        Self { gdb, inferiors, locate, files, selected, last_stopped: selected, passed, xfrm }
    }

    /// Until gdb hangs up. The threads that are still stopped then go on.
    pub fn run(mut self) {
        loop {
            match self.gdb.next() {
                Some(Input::Packet(packet)) => {
                    let reply = self.answer(&packet).unwrap_or(b"E01".into());
                    self.gdb.write(&frame(&reply));
                }
                Some(Input::Spoilt | Input::Interrupt) => {}
                None if self.listen(None) => {}
                None => break,
            }
        }
        let all = Vec::from_iter(self.inferiors.processes.keys().copied());
        all.into_iter().for_each(|pid| self.inferiors.detach(pid));
    }

    /// To gdb and to the processes. False if gdb has hung up.
    fn listen(&mut self, timeout: Option<Duration>) -> bool {
        !self.inferiors.take_news(timeout, &[self.gdb.as_fd()])[0] || self.gdb.fill()
    }

    fn find(&self, (pid, tid): ThreadId) -> Option<ThreadId> {
        let fits = |it: &ThreadId| [-1, it.0].contains(&pid) && [-1, it.1].contains(&tid);
        let selected = self.inferiors.threads().map(|it| it.0).filter(|it| *it == self.selected);
        selected.chain(self.inferiors.threads().map(|it| it.0)).find(fits)
    }

    /// `None` for an error. An empty reply says that the packet is unknown.
    fn answer(&mut self, packet: &[u8]) -> Option<Vec<u8>> {
        if b"mMXgGzZ".contains(packet.first()?) || packet.starts_with(b"vFile:") {
            let Self { inferiors, locate, files, selected, .. } = self;
            return Selected { inferiors, thread: *selected, locate, files }.answer(packet);
        }
        let text = str::from_utf8(packet).ok()?;
        let (name, rest) = match text.starts_with(['q', 'Q', 'v']) {
            true => text.split_once([':', ';']).unwrap_or((text, "")),
            false => text.split_at_checked(1)?,
        };
        let reply = match name {
            "qSupported" => format!("PacketSize={PACKET_SIZE:x};{FEATURES}"),
            "?" => self.describe_stop(self.last_stopped, libc::SIGTRAP as u32, ""),
            "qC" => format!("QC{}", shown(self.selected)),
            // So gdb kills the program when it quits, as it does one that it has started.
            "qAttached" => "0".into(),
            "vCont?" => "vCont;c;C;s;S;r".into(),
            "vCont" => self.resume(&rest.split(';').map(order).collect::<Option<Vec<_>>>()?)?,
            "qSymbol" => self.learn_symbol(rest),
            "qGetTLSAddr" => {
                let [thread, offset, link_map] = Vec::from_iter(rest.split(','))[..] else {
                    return None;
                };
                let address = tls::address(
                    &mut self.inferiors,
                    thread_id(thread)?,
                    number(offset)?,
                    number(link_map)?,
                );
                format!("{:x}", address?)
            }
            // Without an error, gdb would try an older packet that has no reply.
            "vRun" => return None,
            "qXfer" => return self.transfer(rest),
            _ => if self.obey(name, rest)? { "OK" } else { "" }.into(),
        };
        Some(reply.into())
    }

    /// For the packets that need no more than an OK. False if it is none of them.
    fn obey(&mut self, name: &str, rest: &str) -> Option<bool> {
        match name {
            "QStartNoAckMode" => self.gdb.acknowledges = false,
            "H" if rest.starts_with('g') => self.selected = self.find(thread_id(&rest[1..])?)?,
            "H" | "!" => {}
            "T" => self.find(thread_id(rest)?).map(drop)?,
            "QPassSignals" => {
                self.passed = rest
                    .split(';')
                    .filter_map(number)
                    .map(|it| signals::from_gdb(it as u32))
                    .collect()
            }
            "D" => {
                self.detach(
                    rest.strip_prefix(';').map_or(Some(self.selected.0 as u64), number)? as i32
                )
            }
            "vKill" => self.kill(number(rest)? as i32),
            _ => return Some(false),
        }
        Some(true)
    }

    fn detach(&mut self, pid: i32) {
        match self.inferiors.processes.get_mut(&pid) {
            // Only its thread can read the parent's memory, so it stays until that is resumed.
            Some(process) if process.vfork_parent.is_some() => {
                process.standing = Standing::Detached
            }
            Some(process) if process.wait_status.is_none() => self.inferiors.detach(pid),
            _ => _ = self.inferiors.processes.remove(&pid),
        }
    }

    fn kill(&mut self, pid: i32) {
        let is_attached = |inferiors: &Inferiors| inferiors.attached().any(|it| it.0 == pid);
        if let Some(own_view) =
            self.inferiors.own_view(pid).filter(|_| is_attached(&self.inferiors))
        {
            // gdb would never hear of a child that it has made meanwhile.
            let unknown = self.inferiors.processes[&pid]
                .threads
                .values()
                .filter_map(|it| it.stopped.as_ref());
            let unknown =
                Vec::from_iter(unknown.filter(|it| !it.is_reported).filter_map(|it| it.child()));
            let children = unknown.into_iter().filter_map(|it| self.inferiors.own_view(it));
            children.for_each(|child| _ = ratel_host::kill(child, libc::SIGKILL));
            while ratel_host::kill(own_view, libc::SIGKILL).is_ok() && is_attached(&self.inferiors)
            {
                self.inferiors.take_news(Some(STANDSTILL_INTERVAL), &[]);
            }
        }
        self.inferiors.processes.remove(&pid);
    }

    /// gdb offers to look symbols up whenever it has read another file.
    fn learn_symbol(&mut self, answer: &str) -> String {
        let (pid, Some((value, _))) =
            (self.selected.0, answer.split_once(':').filter(|_| answer != ":"))
        else {
            return format!("qSymbol:{}", hex::encode(tls::MODULE_ID_SYMBOL));
        };
        let described =
            number(value).and_then(|it| tls::Memory(&mut self.inferiors, pid).read::<[u32; 3]>(it));
        if let Some((process, [.., offset])) = self.inferiors.processes.get_mut(&pid).zip(described)
        {
            process.module_id_offset = Some(offset.into());
        }
        "OK".into()
    }

    fn transfer(&mut self, request: &str) -> Option<Vec<u8>> {
        let [object, "read", annex, range] = Vec::from_iter(request.split(':'))[..] else {
            return Some(Vec::new());
        };
        let whole = match object {
            "features" => registers::description(self.xfrm).into(),
            "threads" => self.list_threads().into(),
            "auxv" => self.inferiors.read_all(self.selected.0, Source::AuxiliaryVector),
            "exec-file" => {
                let pid = number(annex).map_or(self.selected.0, |it| it as i32);
                self.inferiors.read_all(pid, Source::ProgramPath)
            }
            "siginfo" => match self.inferiors.stopped(self.selected)?.reason {
                Reason::Signal(info) => info.as_bytes().into(),
                ref reason => signals::info_for(reason).as_bytes().into(),
            },
            _ => return Some(Vec::new()),
        };
        let (offset, length) = range.split_once(',')?;
        let rest = whole.get(number(offset)? as usize..).unwrap_or_default();
        let part = &rest[..rest.len().min(number(length)? as usize).min(PACKET_SIZE / 4)];
        Some([if part.len() < rest.len() { b"m" } else { b"l" }, &escape(part)[..]].concat())
    }

    /// gdb would give up at a thread whose registers it cannot read, so one that has not stopped is
    /// left out.
    fn list_threads(&self) -> String {
        let name = |(pid, tid): ThreadId| {
            let name = fs::read(format!("/proc/{}/task/{tid}/comm", self.inferiors.own_view(pid)?))
                .ok()?;
            Some(
                String::from_utf8_lossy(&name)
                    .replace(|it: char| it.is_control() || it > '\u{fffd}', ""),
            )
        };
        let stopped = self.inferiors.threads().filter(|it| it.1.stopped.is_some());
        html! { threads { @for (id, _) in stopped { thread id=(shown(id)) name=[name(id)] {} } } }
            .into_string()
    }

    /// Gives the reply for the next stop.
    fn resume(&mut self, orders: &[Order]) -> Option<String> {
        self.inferiors.give_orders(orders);
        let (mut is_interrupted, mut last_look) = (false, Instant::now());
        let event = loop {
            if let Some(event) =
                self.inferiors.next_event(&self.passed, self.last_stopped, is_interrupted)
            {
                break event;
            } else if last_look.elapsed() >= STANDSTILL_INTERVAL {
                last_look = Instant::now();
                if let Some(event) = self.inferiors.find_standstill() {
                    break event;
                }
            }
            is_interrupted =
                std::iter::from_fn(|| self.gdb.next()).any(|it| it == Input::Interrupt);
            if !is_interrupted && !self.inferiors.take_has_changed() {
                self.listen(Some(STANDSTILL_INTERVAL)).then_some(())?;
            }
        };
        match event {
            Event::Stopped(id) => self.describe_event(id),
            Event::Interrupted(id) => Some(self.describe_stop(id, libc::SIGINT as u32, "")),
            Event::Ended(pid, status) if libc::WIFSIGNALED(status) => Some(format!(
                "X{:02x};process:{pid:x}",
                signals::to_gdb(libc::WTERMSIG(status) as u32)
            )),
            Event::Ended(pid, status) => {
                Some(format!("W{:02x};process:{pid:x}", libc::WEXITSTATUS(status)))
            }
            Event::NoneResumed => Some("N".into()),
        }
    }

    fn describe_event(&mut self, id: ThreadId) -> Option<String> {
        let stopped = self.inferiors.stopped(id)?;
        let (pc, signal, child) =
            (stopped.pc(), stopped.own_signal(), stopped.child().map(|it| shown((it, it))));
        let detail = match stopped.reason.clone() {
            Reason::Signal(_) => return Some(self.describe_stop(id, signal, "")),
            Reason::Interrupted | Reason::Stepped => String::new(),
            Reason::Breakpoint if self.inferiors.breakpoint_at(id.0, pc)? => "hwbreak:;".into(),
            Reason::Breakpoint => "swbreak:;".into(),
            Reason::Watchpoint(Watchpoint { address, accesses, .. }) => match accesses {
                Watchpoint::WRITES => format!("watch:{address:x};"),
                Watchpoint::READS => format!("rwatch:{address:x};"),
                _ => format!("awatch:{address:x};"),
            },
            Reason::Executed => {
                format!("exec:{};", hex::encode(self.inferiors.read_all(id.0, Source::ProgramPath)))
            }
            Reason::Forked(_) => format!("fork:{};", child?),
            Reason::Vforked(_) => format!("vfork:{};", child?),
            Reason::VforkDone => "vforkdone:;".into(),
        };
        Some(self.describe_stop(id, libc::SIGTRAP as u32, &detail))
    }

    fn describe_stop(&mut self, id: ThreadId, signal: u32, detail: &str) -> String {
        (self.selected, self.last_stopped) = (id, id);
        let general = self.inferiors.stopped(id).map(|it| it.registers.general);
        let expedited = general.iter().flat_map(|general| {
            registers::EXPEDITED.map(|(number, at)| {
                format!("{number:02x}:{};", hex::encode(general[at].to_le_bytes()))
            })
        });
        let (signal, expedited) = (signals::to_gdb(signal), String::from_iter(expedited));
        format!("T{signal:02x}{detail}{expedited}thread:{};", shown(id))
    }
}
