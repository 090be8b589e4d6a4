//! `fork`: the child is a second enclave, with a copy of the program and of the translator.

mod channel;
pub mod transfer;

use crate::calls::{SyscallContext, host_names::note_namespace};
use channel::Channel;
use linux_raw_sys::general::*;
use ratel_abi::debugger::Reason;
use ratel_mm::Locked;
use ratel_mm::map::Outline;
use ratel_platform::attestation::handshake::Broken;
use ratel_platform::{Loader, Saver, SysResult};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;
use ratel_task::{CloneRequest, debugger, signals::admission, vfork};
use ratel_task::{Task, ThreadSnapshot, ThreadState, children, clocks, service, stop_the_world};
use ratel_vfs::HostCall;
use transfer::Work;

pub(crate) fn clone(cx: &mut SyscallContext, request: CloneRequest) -> SysResult {
    let task = cx.task;
    admission::note_child(task, request.exit_signal);
    task.caller().prepare_directory(request.has(CLONE_FS));
    if !request.has(CLONE_VFORK) {
        return fork(cx, request);
    }
    // Such a child closes most files before it has an enclave of its own.
    prepare(task, !task.kernel.run.is_coordinated())?;
    vfork::begin(task, cx.local, request)
        .inspect(|_| note_namespace(task, request.changes_to_fork()))
}

fn prepare(task: Task, shares_files: bool) -> Result<(), Errno> {
    task.kernel.vfs.prepare_fork(&task.caller());
    if shares_files {
        task.caller().share_files();
    }
    transfer::start_coordinator(task)
}

/// What a forked child gets that a `vfork` child does not. The process's image and the translator's
/// state go with it.
pub(crate) struct ForkState {
    request: CloneRequest,
    thread: ThreadSnapshot,
    outline: Outline,
}

fn fork(cx: &mut SyscallContext, request: CloneRequest) -> SysResult {
    let task = cx.task;
    let alone = stop_the_world::stop_others(task)?;
    prepare(task, true)?;
    let mut memory = task.kernel.space.lock();
    memory.write_back_file(None);
    // None can be given up while the map is locked.
    memory.return_all_pages();
    let (process, child) = children::fork_on_host(task, &request, None)?;
    let thread = ThreadSnapshot::of(task, cx.local);
    let state = ForkState { request, thread, outline: memory.outline() };
    let pidfd = request.open_pidfd(task, child.pid);
    let work = Work::Continue(&state, &mut memory);
    let sent = transfer::send(cx, child, process, task.thread.mask(), work);
    drop((memory, alone));
    if let (Err(_), Some(Ok(fd))) = (&sent, &pidfd) {
        HostCall::new(task.caller()).go_to_the_end().close(*fd);
    }
    sent?;
    request.tell_parent(task, child.pid, pidfd);
    debugger::note(task, cx.local, Reason::Forked(child.pid));
    Ok(child.pid as u64)
}

impl ForkState {
    fn save(&self, task: Task, to: &mut Saver) {
        let Self { request, thread, outline } = self;
        to.put(request);
        to.put(thread);
        outline.save(to, &task.kernel.vfs.types.mappings);
        to.put(&task.kernel.process.image);
        task.kernel.translator.save(to);
    }

    fn load(task: Task, from: &mut Loader) -> Self {
        let (request, thread) = (from.get(), from.get());
        let outline = Outline::load(from, &task.kernel.vfs.types.mappings);
        *task.kernel.process.image.lock(task.host) = from.get();
        task.kernel.translator.restore(from);
        Self { request, thread, outline }
    }

    fn send_pages(&self, memory: &mut Locked, channel: &mut Channel) -> Result<(), Broken> {
        memory.copy_out(&self.outline, |address, page| {
            channel.push(&[&address.to_ne_bytes(), page])
        })?;
        channel.finish()
    }

    fn receive_pages(&self, task: Task, channel: &mut Channel) -> Result<(), Broken> {
        let mut memory = task.kernel.space.lock();
        memory.begin_copy(&self.outline);
        channel.receive_all(|record| {
            for entry in record.as_chunks::<{ 8 + PAGE_SIZE as usize }>().0 {
                let (address, page) =
                    entry.split_first_chunk().expect("an entry starts with a word");
                memory.copy_in(u64::from_ne_bytes(*address), page);
            }
        })
    }

    fn resume(self, task: Task, local: &mut ThreadState) {
        task.kernel.space.lock().finish_copy(&self.outline);
        self.thread.restore(task, local);
        service::require(task);
        self.request.begin_child(task, local);
        note_namespace(task, self.request.changes_to_fork());
        clocks::forget(task);
        debugger::note(task, local, Reason::Interrupted);
        task.observe(|observer| observer.on_phase(task, true));
    }
}
