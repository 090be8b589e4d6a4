//! The life of a host thread, which serves one enclave thread's OCALLs one after another.

use super::batches::BatchClient;
use super::dispatch::{self, Step};
use super::process::Process;
use super::{exitless, fork, vfork};
use crate::enclave::threads::HostThread;
use crate::os::{errno, ocall_buffer::OcallBuffer, relay};
use crate::services::{profile::recorder::Recorder, shared_usage::SharedUsage};
use ratel_abi::ocall::{MAX_THREADS, area};
use std::sync::Arc;
use std::{io, mem};

pub fn run_first(process: &'static Process, buffer: OcallBuffer) -> ! {
    run(process, process.host().threads.add_first(), buffer, true);
    unreachable!("the first thread stays")
}

/// Gives the new thread's id, and its buffer's address and size.
pub fn spawn(process: &'static Process, index: u64, blocked: u64) -> io::Result<(i32, [u64; 2])> {
    let host = process.host();
    if index >= MAX_THREADS as u64 {
        return errno(libc::EAGAIN);
    }
    let reservation = host.shared_usage.map(SharedUsage::add_thread).transpose()?;
    let buffer = match &process.sandbox.broker {
        Some(broker) => broker.new_buffer(index)?,
        None => OcallBuffer::new()?.open_to(host.runner()?.enclave.thread_key())?,
    };
    buffer.set(area::BLOCKED, blocked);
    let extent = buffer.extent();
    let thread = host.threads.start(index, move |thread| {
        relay::attach(&buffer);
        if host.runner.is_some() {
            thread.wait_for_wake();
        }
        run(process, thread, buffer, false);
    })?;
    mem::forget(reservation);
    Ok((thread.tid(), extent))
}

/// The process is named after its leader, so that one never returns.
fn run(
    mut process: &'static Process,
    mut thread: Arc<HostThread>,
    mut buffer: OcallBuffer,
    mut is_leader: bool,
) {
    loop {
        let (host, step) = (process.host(), serve(process, &thread, &mut buffer));
        relay::detach();
        if let Step::End = step {
            host.shared_usage.inspect(|shared_usage| shared_usage.remove_thread());
            thread.track.release(host.recording);
        }
        match step {
            Step::InChild(child_start) => {
                mem::forget(buffer);
                let channel;
                (process, buffer, channel) = fork::start_child(process, child_start);
                (thread, is_leader) = (process.host().threads.add_first(), true);
                thread.channel.connect(channel);
            }
            Step::BecomeLeader if !is_leader => return host.threads.hand_to_leader(thread, buffer),
            _ if is_leader => {
                drop(buffer);
                relay::pass_all_signals_on();
                (thread, buffer) = host.threads.wait_for_next_leader();
                relay::attach(&buffer);
            }
            _ => return,
        }
    }
}

/// Returns when the enclave's thread is no longer this host thread's to run.
fn serve(process: &'static Process, thread: &Arc<HostThread>, buffer: &mut OcallBuffer) -> Step {
    let (host, mut vfork_buffer, mut is_in_vfork) = (process.host(), None, false);
    let mut caller = (process.helpers.most > 0).then(exitless::HelperClient::default);
    // A jail records the calls of its broker.
    let ids = [std::process::id() as i32, thread.tid()];
    let mut recorder = host.runner.as_ref().and_then(|_| Recorder::start(host, thread, ids));
    let batches = host.has_batches.then(|| BatchClient::new(process, thread, buffer));
    let on_interrupt = |buffer: &OcallBuffer| batches.iter().for_each(|it| it.on_interrupt(buffer));
    loop {
        match &process.sandbox.broker {
            None => host.run_to_ocall(thread, buffer, &on_interrupt),
            Some(it) if it.wait_for_ocall(host, thread, buffer, is_in_vfork, &on_interrupt) => {}
            Some(_) => return Step::End,
        }
        batches.iter().for_each(|it| it.empty_queue(buffer));
        // The enclave looks at a `vfork` child's buffer once more after the `vfork` has ended.
        vfork_buffer.take_if(|_| !is_in_vfork);
        recorder
            .iter_mut()
            .for_each(|it| it.begin(buffer, vfork_buffer.as_ref().unwrap_or(buffer)));
        let step = match &mut vfork_buffer {
            Some(vfork_buffer) => vfork::serve(process, thread, vfork_buffer),
            None => {
                relay::apply_mask(buffer);
                let mut serve = |buffer: &mut OcallBuffer| match &mut caller {
                    Some(caller) => caller.serve(process, thread, buffer, recorder.as_mut()),
                    None => dispatch::serve(process, thread, buffer, false),
                };
                match &batches {
                    Some(batches) => batches.around(buffer, serve),
                    None => serve(buffer),
                }
            }
        };
        match (&step, &mut recorder) {
            // The ring is the parent's.
            (Step::InChild(_), _) | (_, None) => {}
            (Step::End | Step::BecomeLeader, _) => {
                recorder.take().into_iter().for_each(|it| it.stop(buffer))
            }
            (_, Some(recorder)) => recorder.end(vfork_buffer.as_ref().unwrap_or(buffer)),
        }
        match step {
            Step::Continue => {}
            Step::BeginVfork(buffer) => (vfork_buffer, is_in_vfork) = (Some(buffer), true),
            Step::EndVfork => is_in_vfork = false,
            step => return step,
        }
    }
}
