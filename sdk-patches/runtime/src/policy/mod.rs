//! Applies the run's policies to the program's calls. The host applies them too, and sees to their
//! limits, which span processes.

pub mod evidence;
pub mod places;
pub mod usage;

use crate::arch::{image, lock::Mutex};
use crate::calls::link::Link;
use crate::host::{self, Area};
use crate::process::{self, vfork};
use crate::threads::lifecycle;
use crate::{enclave, signals};
use alloc::{collections::BTreeSet, string::String, vec::Vec};
use core::sync::atomic::Ordering::Relaxed;
use ratel_abi::config::defence;
use ratel_abi::messages::encode;
use ratel_abi::ocall::{Op, area, incident};
use ratel_core::signal::Signal;
use ratel_policy::{Action, Bundle, Effects, Incident, Matcher, Origin, Rules, Topic, calls};
use ratel_secrets::evidence::Event;
use ratel_syscalls::files::FileCall;
use ratel_syscalls::{Call, Errno, Failure, row, trace};
use spin::Once;

/// How many of the things that it has told the host a process knows that it need not tell again.
const REMEMBERED: usize = 1000;

static JUDGE: Once<Matcher> = Once::new();

/// Once the settings are there.
pub fn begin() {
    let (settings, is_release) = (process::settings(), !enclave::allows_diagnostics());
    let measured = Some(image::policy()).filter(|bytes| !bytes.is_empty());
    let given = settings.policies.iter().map(|bytes| (&bytes[..], Origin::Host));
    let all = measured.map(|bytes| (bytes, Origin::Manifest)).into_iter().chain(given);
    let rules = Vec::from_iter(all.map(|(bytes, origin)| {
        let bundle = Bundle::parse(bytes).unwrap_or_else(|| host::lied("a malformed policy"));
        let rules = Rules::new(bundle, origin);
        if is_release && origin == Origin::Host { rules.keeping_secrets() } else { rules }
    }));
    if !rules.is_empty() {
        usage::begin(JUDGE.call_once(|| Matcher::new(rules)));
    }
}

fn judge() -> Option<&'static Matcher> {
    JUDGE.get().filter(|_| enclave::defends(defence::POLICY))
}

fn learns() -> bool {
    process::settings().learns
}

/// Whether the rules on calls have nothing to say of this one.
pub fn ignores(call: &Call) -> bool {
    judge().is_none_or(|judge| judge.call(calls::judged_as(call)).are_none() && !learns())
}

pub fn refuses(call: &Call) -> bool {
    judge().is_some_and(|judge| judge.call(calls::judged_as(call)).refusal.is_some())
}

/// Applies those rules. `link` has the arguments that the call is going to use.
pub fn check_call(link: &Link, call: &Call) -> Result<(), Errno> {
    let Some(judge) = judge() else { return Ok(()) };
    let mut effects = judge.call(calls::judged_as(call));
    if link.is_repeat() && FileCall::of(call).is_none() {
        (effects.logs, effects.notifies) = (false, false);
    }
    enforce(effects, call.number, |may_show| {
        let line = || String::from(trace::call(link, call, None).trim_end_matches(" = ?"));
        Topic::Call((may_show && !effects.are_none()).then(line))
    })
}

/// For a call that is forwarded by `make`.
pub fn forward(
    link: &mut Link,
    call: &Call,
    mut make: impl FnMut(&mut Link) -> Result<u64, Failure>,
) -> Result<u64, Failure> {
    let Some(judge) = judge() else { return make(link) };
    if !ignores(call) {
        places::pin(link, call);
        check_call(link, call)?;
    }
    places::forward(judge, link, call, make)
}

fn tell(incident: &Incident, how: u64) -> i64 {
    let bytes = encode(incident);
    let bytes = &bytes[..bytes.len().min(area::SERVICE_SIZE as usize)];
    Area::current().put(area::SERVICE, bytes);
    host::request(Op::Incident, &[bytes.len() as u64, how])
}

fn tell_once(incident: Incident, how: u64) {
    static TOLD: Mutex<BTreeSet<(u64, Incident)>> = Mutex::new(BTreeSet::new());
    let mut told = TOLD.lock();
    if told.len() >= REMEMBERED {
        told.clear();
    }
    if told.insert((how, incident.clone())) {
        drop(told);
        tell(&incident, how);
    }
}

/// `topic` is told whether the hearer may know what the enclave keeps from the host.
fn enforce(effects: Effects, number: u64, topic: impl Fn(bool) -> Topic) -> Result<(), Errno> {
    if effects.are_none() && !learns() {
        return Ok(());
    }
    let name = row(number).map_or("an unknown call", |row| row.name);
    let about = |may_show| Incident { call: name.into(), topic: topic(may_show) };
    let for_host = about(enclave::allows_diagnostics());
    if effects.notifies {
        tell(&for_host, incident::NOTIFY);
    }
    let ask = || match tell(&for_host, incident::TRAP) as u64 {
        0 => Action::Allow,
        incident::KILL => Action::Kill,
        code @ ..4096 if Errno(code as u16).name().is_some() => Action::Deny(code as u16),
        _ => Action::Deny(Errno::EPERM.0),
    };
    let outcome = effects.refusal.or_else(|| effects.traps.then(ask)).unwrap_or_default();
    if evidence::has_log() && !effects.are_none() {
        evidence::record(Event::Judged(about(true), outcome));
    } else if effects.logs {
        tell(&for_host, incident::LOGGED);
    }
    match outcome {
        Action::Deny(code) => {
            tell_once(for_host, incident::DENIED);
            Err(Errno(code))
        }
        Action::Kill => {
            tell(&for_host, incident::KILLED);
            Err(stop())
        }
        _ if learns() => {
            tell_once(for_host, incident::LEARN);
            Ok(())
        }
        _ => Ok(()),
    }
}

/// This returns only in a `vfork` child, whose thread must live on.
fn stop() -> Errno {
    if !vfork::is_child() {
        lifecycle::exit_by_signal(Signal::SYS);
    }
    process::current().is_stopped.store(true, Relaxed);
    signals::kill_process();
    Errno::EPERM
}
