//! How a parent's enclave gives a new process to its child's. All of the child's state is in one
//! message, which [`send`] writes and [`receive`] reads, in the same order.

use super::ForkState;
use super::channel::Channel;
use crate::Linux;
use crate::calls::SyscallContext;
use crate::exec::Spawn;
use alloc::{boxed::Box, format};
use ratel_abi::manifest::Manifest;
use ratel_abi::ocall::{HangUp, StartCoordinator};
use ratel_mm::Locked;
use ratel_platform::attestation::handshake::Broken;
use ratel_platform::link::{self, Export};
use ratel_platform::{Host, Loader, Run, Saver};
use ratel_syscalls::Errno;
use ratel_task::children::Child;
use ratel_task::{ProcessSnapshot, Task, ThreadState, checked_id, limits, signals};
use zerocopy::IntoBytes;

pub(crate) enum Work<'a, 'b> {
    /// The pages follow the message.
    Continue(&'a ForkState, &'a mut Locked<'b>),
    Execute(&'a Spawn),
}

enum Received {
    Continue(Box<ForkState>),
    Execute(Box<Spawn>),
}

/// Before a process's first child, unless the two will have nothing in common.
pub(crate) fn start_coordinator(task: Task) -> Result<(), Errno> {
    let (host, link) = (task.host, task.link());
    link.hand_over(task.kernel.run.is_coordinated(), |kept, save| {
        let count = host.put(kept.as_bytes()) / size_of::<i32>();
        let pid =
            host.call(StartCoordinator { member: link.member, count }).or(Err(Errno::EAGAIN))?;
        let to = &mut Saver::new(host);
        to.put(&true);
        save(to);
        let outcome = Channel::to_child(host).and_then(|mut channel| {
            channel.send_message(to.bytes())?;
            channel.receive_message()
        });
        host.call_unchecked(HangUp { kills_child: false });
        outcome.map(|_| checked_id(host, pid)).map_err(|broken| {
            host.log(format!("cannot hand over to the run's coordinator: {broken}").as_bytes());
            Errno::ENOMEM
        })
    })
}

/// The child runs only if this succeeds.
pub(crate) fn send(
    &SyscallContext { linux, task, .. }: &SyscallContext,
    child: Child,
    process: ProcessSnapshot,
    blocked_signals: u64,
    work: Work,
) -> Result<(), Errno> {
    let (host, to, export) = (task.host, &mut child.saver(task), Export::begin(task.link()));
    let audit_keys = linux.policy.keys_for_child();
    to.put(&false);
    task.kernel.run.save(to, child.member);
    task.kernel.vfs.save(to);
    to.put(&process);
    to.put(&(audit_keys.clone(), blocked_signals, matches!(work, Work::Continue(..))));
    match &work {
        Work::Continue(state, _) => state.save(task, to),
        Work::Execute(spawn) => to.put(*spawn),
    }
    child.inherit(task, to);
    drop(export);
    let outcome = Channel::to_child(host).and_then(|mut channel| {
        channel.send_message(to.bytes())?;
        if let Work::Continue(state, memory) = work {
            state.send_pages(memory, &mut channel)?;
        }
        channel.receive_message()?;
        channel.finish()
    });
    if outcome.is_err() {
        child.abandon(task);
    }
    host.call_unchecked(HangUp { kills_child: outcome.is_err() });
    audit_keys.filter(|_| outcome.is_ok()).inspect(|keys| linux.policy.note_child(keys));
    outcome.map_err(|broken| {
        host.log(format!("cannot hand over to a child's enclave: {broken}").as_bytes());
        Errno::ENOMEM
    })
}

/// The start of a child's enclave. `build` puts the layers together, unless it is to be the
/// coordinator's.
pub fn receive(
    host: &'static Host,
    manifest: Option<Manifest>,
    pid: i32,
    local: &mut ThreadState,
    before_serving: impl FnOnce(),
    build: impl FnOnce(Run) -> &'static Linux,
) {
    let fail = |broken: Broken| -> ! {
        host.abort(format_args!("cannot take over from the parent's enclave: {broken}"))
    };
    let mut channel = Channel::to_parent(host).unwrap_or_else(|broken| fail(broken));
    let message = channel.receive_message().unwrap_or_else(|broken| fail(broken));
    let mut from = Loader::new(host, message);
    let is_coordinator = from.get();
    if is_coordinator {
        before_serving();
        channel.finish().unwrap_or_else(|broken| fail(broken));
        host.call_unchecked(HangUp { kills_child: false });
        link::serve(from);
    }
    let from = &mut from;
    let linux = build(Run::load(from, manifest, pid));
    let task = linux.kernel.current();
    task.kernel.vfs.load(from);
    task.kernel.process.begin(task, pid, from.get());
    let (audit_keys, blocked_signals, continues) = from.get();
    let work = match continues {
        true => Received::Continue(Box::new(ForkState::load(task, from))),
        false => Received::Execute(Box::new(from.get())),
    };
    let mut receive_rest = || {
        if let Received::Continue(state) = &work {
            state.receive_pages(task, &mut channel)?;
        }
        channel.finish()?;
        channel.receive_message()
    };
    receive_rest().unwrap_or_else(|broken| fail(broken));
    host.call_unchecked(HangUp { kills_child: false });

    linux.policy.continue_evidence(task, audit_keys);
    limits::apply_to_memory(task);
    match work {
        Received::Continue(state) => state.resume(task, local),
        Received::Execute(spawn) => {
            // The enclave may have pages of an earlier child's.
            task.kernel.space.lock().clear();
            spawn.launch(task, local);
        }
    }
    signals::set_mask(task, blocked_signals);
}
