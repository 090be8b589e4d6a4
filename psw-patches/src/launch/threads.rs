//! The life of a host thread, which serves one enclave thread's OCALLs one after another.

use super::dispatch::{self, Step};
use super::process::Process;
use super::{exitless, fork, vfork};
use crate::enclave::threads::HostThread;
use crate::os::{area::Area, errno, relay};
use crate::services::{ledger::Ledger, profile::recorder::Recorder};
use ratel_abi::ocall::{MAX_THREADS, area};
use std::sync::Arc;
use std::{io, mem};

pub fn run_first(process: &'static Process, area: Area) -> ! {
    run(process, process.host().threads.add_first(), area, true);
    unreachable!("the first thread stays")
}

/// Gives the new thread's id, and its area's address and size.
pub fn spawn(process: &'static Process, index: u64, blocked: u64) -> io::Result<(i32, [u64; 2])> {
    let host = process.host();
    if index >= MAX_THREADS as u64 {
        return errno(libc::EAGAIN);
    }
    let place = host.ledger.map(Ledger::add_thread).transpose()?;
    let area = match &process.sandbox.broker {
        Some(broker) => broker.new_area(index)?,
        None => Area::new()?.open_to(host.runner()?.enclave.thread_key())?,
    };
    area.set(area::BLOCKED, blocked);
    let extent = area.extent();
    let thread = host.threads.start(index, move |thread| {
        relay::attach(&area);
        if host.runner.is_some() {
            thread.wait_for_wake();
        }
        run(process, thread, area, false);
    })?;
    mem::forget(place);
    Ok((thread.tid(), extent))
}

/// The process is named after its leader, so that one never returns.
fn run(
    mut process: &'static Process,
    mut thread: Arc<HostThread>,
    mut area: Area,
    mut is_leader: bool,
) {
    loop {
        let (host, step) = (process.host(), serve(process, &thread, &mut area));
        relay::detach();
        if let Step::End = step {
            host.ledger.inspect(|ledger| ledger.remove_thread());
            thread.track.release(host.recording);
        }
        match step {
            Step::Born(birth) => {
                mem::forget(area);
                let channel;
                (process, area, channel) = fork::grow_up(process, birth);
                (thread, is_leader) = (process.host().threads.add_first(), true);
                thread.channel.connect(channel);
            }
            Step::BecomeLeader if !is_leader => return host.threads.hand_to_leader(thread, area),
            _ if is_leader => {
                drop(area);
                relay::pass_all_signals_on();
                (thread, area) = host.threads.wait_for_next_leader();
                relay::attach(&area);
            }
            _ => return,
        }
    }
}

/// Returns when the enclave's thread is no longer this host thread's to run.
fn serve(process: &'static Process, thread: &Arc<HostThread>, area: &mut Area) -> Step {
    let (host, mut lent, mut is_lent) = (process.host(), None, false);
    let mut caller = (process.helpers.most > 0).then(exitless::Caller::default);
    // A jail records the calls of its broker.
    let ids = [std::process::id() as i32, thread.tid()];
    let mut recorder = host.runner.as_ref().and_then(|_| Recorder::start(host, thread, ids));
    loop {
        match &process.sandbox.broker {
            None => host.run_to_ocall(thread, area, |_, _| {}),
            Some(broker) if broker.wait_for_ocall(host, thread, area, is_lent) => {}
            Some(_) => return Step::End,
        }
        // The enclave looks at a lent area once more after the loan has ended.
        lent.take_if(|_| !is_lent);
        recorder.iter_mut().for_each(|it| it.begin(area, lent.as_ref().unwrap_or(area)));
        let step = match &mut lent {
            Some(lent) => vfork::serve(process, thread, lent),
            None => {
                relay::apply_mask(area);
                match &mut caller {
                    Some(caller) => caller.serve(process, thread, area, recorder.as_mut()),
                    None => dispatch::serve(process, thread, area, false),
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
