//! How a parent's enclave hands a new process to its child's.

use super::channel::{Broken, Channel};
use super::{Heritage, SETTINGS, exec, fork, own, settings};
use crate::calls::limits;
use crate::manifest::secrets;
use crate::policy::{self, evidence};
use crate::threads::Local;
use crate::{host, profile, signals};
use alloc::{boxed::Box, format};
use ratel_abi::messages::Settings;
use ratel_abi::ocall::Op;
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    pub heritage: Heritage,
    pub blocked_signals: u64,
    pub work: Work,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    /// The pages follow.
    GoOn(Box<fork::Copy>),
    Execute(Box<exec::Spawn>),
}

/// The child runs only if this succeeds.
pub(super) fn give(
    handover: &Handover,
    send_pages: impl FnOnce(&mut Channel) -> Result<(), Broken>,
) -> Result<(), Errno> {
    let warrant = evidence::for_child();
    let outcome = Channel::to_child().and_then(|mut channel| {
        channel.send_message(&(settings(), secrets::all(), &warrant, handover))?;
        send_pages(&mut channel)?;
        channel.receive_message::<()>()?;
        channel.finish()
    });
    host::request(Op::HangUp, &[outcome.is_err().into()]);
    warrant.filter(|_| outcome.is_ok()).inspect(evidence::note_child);
    outcome.map_err(|broken| {
        host::log(format!("cannot hand over to a child's enclave: {broken}").as_bytes());
        Errno::ENOMEM
    })
}

/// The start of a child's enclave.
pub fn take(local: &mut Local) {
    try_take(local).unwrap_or_else(|broken| {
        host::abort(format_args!("cannot take over from the parent's enclave: {broken}"))
    });
}

fn try_take(local: &mut Local) -> Result<(), Broken> {
    let mut channel = Channel::to_parent()?;
    let (settings, secrets, warrant, handover): (Settings, _, _, Handover) =
        channel.receive_message()?;
    SETTINGS.call_once(|| settings);
    secrets::inherit(secrets);
    policy::begin();
    profile::begin();
    own().inherit(handover.heritage);
    if let Work::GoOn(copy) = &handover.work {
        fork::receive_pages(copy, &mut channel)?;
    }
    channel.finish()?;
    channel.receive_message::<()>()?;
    host::request(Op::HangUp, &[0]);

    evidence::take_over(warrant);
    limits::apply_to_memory();
    match handover.work {
        Work::GoOn(copy) => {
            copy.go_on(local);
            profile::note_phase(true);
        }
        Work::Execute(spawn) => spawn.launch(local),
    }
    signals::set_mask(handover.blocked_signals);
    Ok(())
}
