//! Applies the run's policies to the program's calls. The host applies them too, and sees to their
//! limits, which span processes.

mod addresses;
mod evidence;
mod paths;
mod usage;

use crate::task_of;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::{string::String, vec, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_abi::messages::encode;
use ratel_abi::ocall::{self, area, incident};
use ratel_platform::{Host, Mutex, Run};
use ratel_policy::{
    Action, Bundle, Effects, Found, Incident, Matcher, Origin, Rules, Topic, calls,
};
use ratel_secrets::evidence::Event;
use ratel_syscalls::files::FileCall;
use ratel_syscalls::{Call, Errno, ProgramMemory, row, trace};
use ratel_task::signals::{self, Signal};
use ratel_task::{Task, lifecycle};
use ratel_vfs::HostCall;
use spin::Once;

/// How many of the things that it has told or asked the host a process keeps, not to repeat them.
const REMEMBERED: usize = 1000;
const LONGEST_ADDRESS: usize = 128;

pub struct Policy {
    host: &'static Host,
    /// `None` if the run has no policy.
    matcher: Option<Matcher>,
    /// Whether the host is writing a policy from what the program does.
    learns: bool,
    pub usage: usage::Usage,
    evidence: Once<evidence::Evidence>,
    told: Mutex<BTreeSet<(u64, Incident)>>,
    /// The host's, as it last was, which is enough for a guess.
    working_directory: Mutex<Option<Vec<u8>>>,
    /// Where the host has said that its paths of trusted files lead.
    trusted_paths: Mutex<BTreeMap<Vec<u8>, Found>>,
}

/// A thread's view of a policy that is in force.
#[derive(Clone, Copy)]
struct Enforcer<'a> {
    task: Task,
    policy: &'a Policy,
    matcher: &'a Matcher,
}

impl Policy {
    pub(crate) fn new(host: &'static Host, run: &Run, measured: &[u8]) -> Self {
        let measured = (!measured.is_empty()).then_some((measured, Origin::Manifest));
        let given = run.settings.policies.iter().map(|bytes| (&bytes[..], Origin::Host));
        let rules = Vec::from_iter(measured.into_iter().chain(given).map(|(bytes, origin)| {
            let bundle = Bundle::parse(bytes).unwrap_or_else(|| host.lied("a malformed policy"));
            let rules = Rules::new(bundle, origin);
            let keeps_secrets = origin == Origin::Host && !host.allows_diagnostics();
            if keeps_secrets { rules.for_release_image() } else { rules }
        }));
        let matcher = (!rules.is_empty()).then(|| Matcher::new(rules));
        Self {
            host,
            learns: run.settings.learns,
            usage: usage::Usage::new(matcher.as_ref()),
            matcher,
            evidence: Once::new(),
            told: Mutex::default(),
            working_directory: Mutex::default(),
            trusted_paths: Mutex::default(),
        }
    }

    #[inline]
    fn in_force(&self) -> Option<&Matcher> {
        self.matcher.as_ref().filter(|_| self.host.defends(defence::POLICY))
    }

    #[inline]
    fn enforcer(&self, host_call: &HostCall) -> Option<Enforcer<'_>> {
        self.in_force().map(|matcher| Enforcer {
            task: task_of(&host_call.cx),
            policy: self,
            matcher,
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.matcher.is_none()
    }

    /// Whether the rules on calls have nothing to say of this one.
    pub(crate) fn ignores(&self, call: &Call) -> bool {
        self.in_force()
            .is_none_or(|it| it.call(calls::rule_number(call)).are_none() && !self.learns)
    }

    pub(crate) fn refuses(&self, call: &Call) -> bool {
        self.in_force().is_some_and(|it| it.call(calls::rule_number(call)).refusal.is_some())
    }

    /// Applies those rules. `host_call` has the arguments that the call is going to use.
    pub(crate) fn check_call(
        &self,
        host_call: &HostCall,
        call: &Call,
        is_repeat: bool,
    ) -> Result<(), Errno> {
        let Some(enforcer) = self.enforcer(host_call) else { return Ok(()) };
        let mut effects = enforcer.matcher.call(calls::rule_number(call));
        if is_repeat && FileCall::of(call).is_none() {
            (effects.logs, effects.notifies) = (false, false);
        }
        enforcer.enforce(effects, call.number, |may_show| {
            let line = || String::from(trace::call(host_call, call, None).trim_end_matches(" = ?"));
            Topic::Call((may_show && !effects.are_none()).then(line))
        })
    }

    /// The rules on calls, and those on new and listening sockets.
    #[inline]
    pub(crate) fn check_forwarded_call(
        &self,
        host_call: &mut HostCall,
        call: &Call,
        is_repeat: bool,
    ) -> Result<(), Errno> {
        let Some(enforcer) = self.enforcer(host_call) else { return Ok(()) };
        if !self.ignores(call) {
            pin_arguments(host_call, call);
            self.check_call(host_call, call, is_repeat)?;
        }
        enforcer.check_socket(call)
    }

    fn tell(&self, incident: &Incident, kind: u64) -> i64 {
        let bytes = encode(incident);
        let length = self.host.put(&bytes[..bytes.len().min(area::SERVICE_SIZE as usize)]);
        self.host.call_unchecked(ocall::Incident { length, kind })
    }

    fn tell_once(&self, incident: Incident, kind: u64) {
        let mut told = self.told.lock(self.host);
        if told.len() >= REMEMBERED {
            told.clear();
        }
        if told.insert((kind, incident.clone())) {
            drop(told);
            self.tell(&incident, kind);
        }
    }
}

/// Reads the call's paths and its address once and for all.
fn pin_arguments(host_call: &mut HostCall, call: &Call) {
    let file = FileCall::of(call);
    let subjects = file.iter().flat_map(|file| [file.subject].into_iter().chain(file.destination));
    for address in subjects.filter_map(|subject| Some(call.args[subject.path?])) {
        if let Ok(path) = host_call.read_c_string(address, PATH_MAX as usize - 1) {
            host_call.pin(address, path);
        }
    }
    let [address, length] = match (call.number as u32, call.args) {
        (__NR_connect | __NR_bind, [_, address, length, ..]) => [address, length],
        (__NR_sendto, [.., address, length]) => [address, length],
        _ => return,
    };
    let mut bytes = vec![0; LONGEST_ADDRESS.min(length as u32 as usize)];
    if host_call.read(address, &mut bytes).is_ok() {
        host_call.pin(address, bytes);
    }
}

impl Enforcer<'_> {
    /// `topic` is told whether the hearer may know what the enclave keeps from the host.
    fn enforce(
        self,
        effects: Effects,
        number: u64,
        topic: impl Fn(bool) -> Topic,
    ) -> Result<(), Errno> {
        let policy = self.policy;
        if effects.are_none() && !policy.learns {
            return Ok(());
        }
        let name = row(number).map_or("an unknown call", |row| row.name);
        let about = |may_show| Incident { call: name.into(), topic: topic(may_show) };
        let for_host = about(policy.host.allows_diagnostics());
        if effects.notifies {
            policy.tell(&for_host, incident::NOTIFY);
        }
        let ask = || match policy.tell(&for_host, incident::TRAP) as u64 {
            0 => Action::Allow,
            incident::KILL => Action::Kill,
            code @ ..4096 if Errno(code as u16).name().is_some() => Action::Deny(code as u16),
            _ => Action::Deny(Errno::EPERM.0),
        };
        let outcome = effects.refusal.or_else(|| effects.traps.then(ask)).unwrap_or_default();
        if policy.has_log() && !effects.are_none() {
            policy.record(Event::Judged(about(true), outcome));
        } else if effects.logs {
            policy.tell(&for_host, incident::LOGGED);
        }
        match outcome {
            Action::Deny(code) => {
                policy.tell_once(for_host, incident::DENIED);
                Err(Errno(code))
            }
            Action::Kill => {
                policy.tell(&for_host, incident::KILLED);
                Err(stop(self.task))
            }
            _ if policy.learns => {
                policy.tell_once(for_host, incident::LEARN);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

/// This returns only in a `vfork` child, whose thread must live on.
pub(crate) fn stop(task: Task) -> Errno {
    if !task.is_vfork_child() {
        lifecycle::exit_by_signal(task, Signal::SYS);
    }
    stop_after_call(task)
}

/// The process dies of SIGSYS before the thread's next instruction, where a core has its registers.
pub(crate) fn stop_after_call(task: Task) -> Errno {
    task.process().fresh.is_stopped.store(true, Relaxed);
    signals::kill_process(task);
    Errno::EPERM
}
