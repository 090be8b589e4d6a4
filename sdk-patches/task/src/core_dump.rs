//! Gives the host the core of a process that a signal kills. If the manifest names a key, the core
//! is encrypted to that, and also lists the paths that were denied.

use crate::debugger::registers;
use crate::lifecycle::CORE_FLAG;
use crate::signals::{Boundary, SigInfo, Signal};
use crate::stop_the_world::{self, LONG_SLEEP};
use crate::{Task, ThreadState, forced_access, remote_memory};
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};
use ratel_abi::core_dump::{CHUNK, Mapping, Process, Record};
use ratel_abi::messages::encode;
use ratel_abi::ocall::{OpenCore, WriteCore};
use ratel_mm::map::{Backing, Marks, Region, size};
use ratel_platform::{Host, Mutex};
use ratel_secrets::records::{Records, TAG_SIZE};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::{Errno, ProgramMemory};
use zerocopy::transmute;

/// How many times the crashed thread sleeps for the others to stop: about two seconds.
const PATIENCE: usize = 2000;
/// ELF_PRARGSZ
const SHOWN_ARGUMENTS: u64 = 80;
/// A larger mapping of an encrypted file, such as a database's, is left out.
const LARGEST_ENCRYPTED: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct State {
    is_under_way: AtomicBool,
    /// Those that have stopped for it.
    threads: Mutex<Vec<Record>>,
}

fn state(task: Task) -> &'static State {
    &task.kernel.process.fresh.dump
}

pub(crate) fn is_wanted(task: Task, signal: Signal) -> bool {
    task.kernel.run.settings.dumps_cores && signal.dumps_core()
}

pub(crate) fn is_under_way(task: Task) -> bool {
    state(task).is_under_way.load(SeqCst)
}

fn describe_thread(task: Task, local: &mut ThreadState, boundary: Boundary) -> Record {
    let registers = registers::get(task, local, boundary);
    Record::Thread { tid: task.tid(), blocked_signals: task.thread.mask(), registers }
}

fn wait_for_end(task: Task) {
    while is_under_way(task) {
        stop_the_world::end_if_told(task);
        stop_the_world::sleep(task, 10 * LONG_SLEEP);
    }
}

/// For a thread that has been asked to stop. False if that was for a debugger.
pub(crate) fn join(task: Task, local: &mut ThreadState, boundary: Boundary) -> bool {
    if is_under_way(task) {
        let thread = (!task.is_vfork_child()).then(|| describe_thread(task, local, boundary));
        state(task).threads.lock(task.host).extend(thread);
        wait_for_end(task);
    } else if task.kernel.run.settings.is_debugged {
        return false;
    }
    task.thread.must_stop.store(false, SeqCst);
    true
}

/// Says whether the host has taken a core.
pub(crate) fn write(task: Task, local: &mut ThreadState, info: &SigInfo, how: Boundary) -> bool {
    let (state, is_alone) = (state(task), task.is_vfork_child());
    if !is_wanted(task, info.signal()) {
        return false;
    } else if !is_alone && state.is_under_way.swap(true, SeqCst) {
        // Another thread has crashed first.
        join(task, local, how);
        return false;
    }
    let outcome = Stream::open(task, info.number).and_then(|mut stream| {
        let mut threads = Vec::from([describe_thread(task, local, how)]);
        if !is_alone {
            threads.extend(stop_others(task));
        }
        stream.record(&Record::Process(describe_process(task, info)))?;
        threads.iter().try_for_each(|thread| stream.record(thread))?;
        write_memory(task, &mut stream)?;
        stream.close()
    });
    // The translator needs all threads for its clients' exit events.
    if !is_alone && task.kernel.translator.has_clients() {
        state.is_under_way.store(false, SeqCst);
    }
    outcome.is_ok()
}

/// A process that fails without a core still tells the owner what it was denied.
pub(crate) fn before_exit(task: Task, wait_status: u64) {
    // Only a crash may cut another thread's core short.
    if wait_status & 0xff == 0 {
        wait_for_end(task);
    }
    let has_failed = wait_status != 0 && wait_status & CORE_FLAG == 0 && !is_under_way(task);
    if has_failed && !task.kernel.vfs.denied.lock(task.host).is_empty() {
        let _ = Stream::open(task, 0).and_then(Stream::close);
    }
}

fn stop_others(task: Task) -> Vec<Record> {
    let stopped = || state(task).threads.lock(task.host);
    let others = || stop_the_world::others(task).filter(|it| it.vfork_child().is_none()).count();
    for _ in (0..PATIENCE).take_while(|_| others() > stopped().len()) {
        stop_the_world::ask_to_stop(task);
        stop_the_world::sleep(task, LONG_SLEEP);
    }
    core::mem::take(&mut *stopped())
}

fn describe_process(task: Task, info: &SigInfo) -> Process {
    let (program, pid) = (task.program(), task.pid());
    let (start, length) = (program.stack.arguments.start, size(&program.stack.arguments));
    let arguments = remote_memory::read(task, pid, start, length.min(SHOWN_ARGUMENTS));
    Process {
        pid,
        uid: task.real_uid(),
        signal: transmute!(*info),
        path: program.real_path.clone(),
        arguments: arguments.unwrap_or_default(),
        auxiliary: program.auxiliary.clone(),
    }
}

/// As under Linux's default `coredump_filter`: what no file holds, and the headers of ELF files. gdb
/// cannot read an encrypted file either.
fn dumped_size(task: Task, range: &Range<u64>, region: &Region) -> u64 {
    let is_anonymous = |path: &[u8]| !path.starts_with(b"/") || path.ends_with(b" (deleted)");
    let is_elf = || task.memory().read_value(range.start) == Ok(*b"\x7fELF");
    // The parent's other threads run on beside a `vfork` child, so its rights must stay as they are.
    let is_hidden =
        || task.is_vfork_child() || task.kernel.space.lock().current_parts(range).is_empty();
    match region.backing.file() {
        _ if region.marks.contains(Marks::DONT_DUMP) || region.backing == Backing::Withheld => 0,
        _ if region.prot.is_empty() && is_hidden() => 0,
        Some(it) if it.in_memory().is_some() && size(range) <= LARGEST_ENCRYPTED => size(range),
        None => size(range),
        Some(_) if region.marks.intersects(Marks::CHANGED | Marks::PRIVATE) => size(range),
        Some(it) if region.is_shared() && is_anonymous(&it.file.identity().path) => size(range),
        Some(it) if it.offset_of(range.start) == 0 && is_elf() => PAGE_SIZE,
        Some(_) => 0,
    }
}

fn write_memory(task: Task, stream: &mut Stream) -> Result<(), Errno> {
    let (space, mut parts) = (task.kernel.space, Vec::new());
    let regions = Vec::from_iter(space.lock().program_regions().map(|(at, it)| (at, it.clone())));
    for (range, region) in regions {
        let (start, dumped) = (range.start, dumped_size(task, &range, &region));
        let file = region.backing.file();
        let file = file.map(|it| (it.file.identity().path.clone(), it.offset_of(start)));
        let prot = region.granted().bits();
        stream.record(&Record::Mapping(Mapping {
            start,
            size: size(&range),
            dumped,
            prot,
            file,
        }))?;
        match region.backing {
            Backing::Zeros(_) => parts.extend(space.lock().current_parts(&(start..start + dumped))),
            _ => parts.push(start..start + dumped),
        }
    }
    for address in parts.into_iter().flat_map(|part| part.step_by(PAGE_SIZE as usize)) {
        // A page past the end of its file stays zeros.
        if let Some(page) = forced_access::read(task, address, PAGE_SIZE) {
            stream.record(&Record::Memory { address, length: page.len() as u32 })?;
            stream.push(&page)?;
        }
    }
    Ok(())
}

struct Stream {
    host: &'static Host,
    cipher: Option<Records>,
    chunk: Vec<u8>,
}

impl Stream {
    fn open(task @ Task { host, .. }: Task, signal: u32) -> Result<Self, Errno> {
        let (key, chunk) = (task.kernel.run.core_key(), Vec::with_capacity(CHUNK + TAG_SIZE));
        host.call(OpenCore { signal, tid: task.tid(), is_sealed: key.is_some() })?;
        let Some(key) = key else { return Ok(Self { host, cipher: None, chunk }) };
        let begun = ratel_secrets::cores::begin(key, move |into| host.fill_with_random(into));
        let (header, cipher) = begun.expect("the signer has checked the key");
        host.call(WriteCore { length: host.put(&header) })?;
        let mut stream = Self { host, cipher: Some(cipher), chunk };
        let denied = task.kernel.vfs.denied.lock(host).clone();
        denied
            .into_iter()
            .try_for_each(|(path, kind)| stream.record(&Record::Denied(path, kind)))?;
        Ok(stream)
    }

    fn push(&mut self, mut bytes: &[u8]) -> Result<(), Errno> {
        while let Some(part) = bytes.split_off(..CHUNK - self.chunk.len()) {
            self.chunk.extend(part);
            if let Some(cipher) = &mut self.cipher {
                self.chunk.extend([0; TAG_SIZE]);
                cipher.seal(&mut self.chunk);
            }
            self.host.call(WriteCore { length: self.host.put(&self.chunk) })?;
            self.chunk.clear();
        }
        self.chunk.extend(bytes);
        Ok(())
    }

    fn record(&mut self, record: &Record) -> Result<(), Errno> {
        let bytes = encode(record);
        self.push(&(bytes.len() as u32).to_le_bytes()).and_then(|()| self.push(&bytes))
    }

    fn close(mut self) -> Result<(), Errno> {
        self.record(&Record::End)?;
        self.push(&alloc::vec![0; CHUNK - self.chunk.len()])?;
        self.host.call(WriteCore { length: 0 }).map(drop)
    }
}
