//! The lower layers' traits for the CPU, each answered by [`crate::arch`].

use crate::arch::raw::{self, Source, Target};
use crate::arch::thread::{self, Unstarted};
use crate::arch::{cpu, enclu, entry, heap, tiles, vdso};
use crate::{gate, host, instructions, reuse, tcs};
use alloc::{boxed::Box, vec::Vec};
use ratel_abi::ocall::REPORT_SIZE;
use ratel_mm::RawAccess;
use ratel_mm::map::{Memory, Pager};
use ratel_platform::{Hardware, HostAddress, HostThread};
use ratel_syscalls::Errno;
use ratel_task::{Cpu, NewThread, Thread, ThreadState};
use ratel_x86::{context::Context, tiles::Tiles};

pub struct Machine;

pub static MACHINE: Machine = Machine;

fn stop_at_fault(outcome: Result<(), Errno>) {
    outcome.unwrap_or_else(|_| entry::stop());
}

impl Hardware for Machine {
    fn thread(&self) -> Option<&'static HostThread> {
        thread::current().map(|thread| &thread.host)
    }

    fn exit_for_ocall(&self) {
        entry::exit_for_ocall();
    }

    fn exit_for_good(&self) -> ! {
        reuse::wipe_rest(host());
        entry::exit_for_good()
    }

    fn refuse_entries(&self) {
        entry::refuse_entries();
    }

    fn stop(&self) -> ! {
        entry::stop()
    }

    fn load_word(&self, address: HostAddress) -> u64 {
        raw::load_host_word(address.get())
    }

    fn store_words(&self, address: HostAddress, words: &[u64]) {
        (address.get()..)
            .step_by(8)
            .zip(words)
            .for_each(|(at, word)| raw::store_host_word(at, *word));
    }

    fn copy_from_host(&self, address: HostAddress, into: &mut [u8]) {
        stop_at_fault(raw::copy_from_host(into.into(), address.get()));
    }

    fn copy_to_host(&self, address: HostAddress, bytes: &[u8]) {
        stop_at_fault(raw::copy_to_host(address.get(), bytes.into()));
    }

    fn speculation_barrier(&self) {
        cpu::speculation_barrier();
    }

    fn random(&self) -> u64 {
        cpu::random()
    }

    fn timestamp(&self) -> (u64, u32) {
        cpu::timestamp()
    }

    fn report(&self, target: &[u8], data: &[u8]) -> [u8; REPORT_SIZE] {
        enclu::report(target, data)
    }

    fn key(&self, request: &[u8]) -> Option<[u8; 16]> {
        enclu::key(request)
    }

    fn pages_accepted(&self) -> u64 {
        enclu::pages_accepted()
    }
}

/// For a copy that has host memory on both sides.
fn copy_in_stages(to: u64, from: u64, length: u64) -> Result<(), Errno> {
    let mut buffer = [0; 4096];
    (0..length).step_by(buffer.len()).try_for_each(|done| {
        let part = &mut buffer[..(length - done).min(4096) as usize];
        raw::copy_from_host((&mut *part).into(), from + done)?;
        raw::copy_to_host(to + done, (&*part).into())
    })
}

impl RawAccess for Machine {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        if host().is_public(address) {
            return raw::copy_from_host(into.into(), address);
        }
        let from = Source::foreign(address, into.len() as u64);
        raw::copy(into.into(), from)
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        match host().is_public(address) {
            true => raw::copy_to_host(address, from.into()),
            false => raw::copy(Target::foreign(address, from.len() as u64), from.into()),
        }
    }

    fn copy_to_host(&self, to: HostAddress, from: u64, length: u64) -> Result<(), Errno> {
        match host().is_public(from) {
            true => copy_in_stages(to.get(), from, length),
            false => raw::copy_to_host(to.get(), Source::foreign(from, length)),
        }
    }

    fn copy_from_host(&self, to: u64, from: HostAddress, length: u64) -> Result<(), Errno> {
        match host().is_public(to) {
            true => copy_in_stages(to, from.get(), length),
            false => raw::copy_from_host(Target::foreign(to, length), from.get()),
        }
    }

    fn update_word(&self, address: u64, change: &dyn Fn(u32) -> Option<u32>) -> Result<u32, Errno> {
        raw::update_part(address, 4, |old| change(old as u32).map(u64::from)).map(|old| old as u32)
    }
}

impl Cpu for Machine {
    fn current(&self) -> &'static Thread {
        thread::current().expect("only the first entry runs without a thread")
    }

    fn threads(&self) -> Vec<&'static Thread> {
        thread::alive().collect()
    }

    fn new_thread(&self, state: ThreadState) -> Option<Box<dyn NewThread>> {
        Some(Box::new(Unstarted::new(state)?))
    }

    fn provide_tcs(&self, threads: usize) {
        tcs::provide_for(host(), threads);
    }

    fn save_whole_context(&self, context: &mut Context) {
        entry::save_whole_context(context);
    }

    fn tiles(&self) -> Option<Box<Tiles>> {
        tiles::get()
    }

    fn set_tiles(&self, new: Option<&Tiles>) {
        tiles::set(new);
    }

    fn set_gs_base(&self, base: u64) {
        cpu::set_gs_base(base);
    }

    fn cpuid(&self, leaf: u32, ecx: u32) -> [u32; 4] {
        instructions::cpuid(host(), leaf, ecx)
    }

    fn instructions_run(&self) -> u64 {
        heap::instructions_run()
    }

    fn wipe_for_reuse(&self, memory: &mut Memory<dyn Pager>) {
        reuse::wipe_memory(host(), memory);
    }

    fn vdso(&self) -> &'static [u8] {
        vdso::image()
    }
}

impl NewThread for Unstarted {
    fn thread(&self) -> &'static Thread {
        Unstarted::thread(self)
    }

    fn start(self: Box<Self>) {
        Unstarted::start(*self, gate::on_pending_work);
    }

    fn start_as_service(self: Box<Self>) {
        extern "C" fn main(_: &mut ThreadState) {
            ratel_task::service::run(crate::current())
        }
        Unstarted::start(*self, main);
    }

    fn abandon(self: Box<Self>) {
        Unstarted::abandon(*self);
    }
}
