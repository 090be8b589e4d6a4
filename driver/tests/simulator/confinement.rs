//! What a confined enclave can reach. Most of these tests need protection keys.

use std::io::{Read, Write, pipe};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ratel_driver::signals::{self, AfterSignal};
use ratel_driver::{BadExit, Confinement, Exit, SgxVersion, ThreadKey, simulator_findings};
use ratel_sgx_arch::{page_fault, vector, xfrm};

use crate::fixture::*;

/// Returns the word at RDI.
fn reader() -> &'static [u8] {
    code!("mov rdi, [rdi]")
}

/// Adds one to the word at RDI.
fn writer() -> &'static [u8] {
    code!("inc qword ptr [rdi]")
}

/// A page of host memory that starts with the word 7, and is never unmapped.
#[derive(Clone, Copy)]
struct Page(u64);

impl Page {
    fn new() -> Self {
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks the address.
        let page = Self(unsafe { libc::mmap(0 as _, PAGE as usize, RW, flags, -1, 0) } as u64);
        page.word().store(7, SeqCst);
        page
    }

    fn of(key: &ThreadKey) -> Self {
        let page = Self::new();
        // SAFETY: the page holds only a test's word.
        unsafe { key.grant(page.range()) }.unwrap();
        page
    }

    fn published() -> Self {
        let page = Self::new();
        // SAFETY: the page holds only a test's word.
        unsafe { Confinement::new(&platform("")).unwrap().publish(page.range(), RW) }.unwrap();
        page
    }

    fn range(self) -> Range<u64> {
        self.0..self.0 + PAGE
    }

    fn word(self) -> &'static AtomicU64 {
        // SAFETY: the page stays mapped.
        unsafe { AtomicU64::from_ptr(self.0 as _) }
    }
}

/// Whether the keys let `key`'s thread write to the page.
fn reaches(key: &ThreadKey, page: Page) -> bool {
    let before = page.word().load(SeqCst);
    let exit = confined("", writer()).run_confined(key, page.0).unwrap();
    let reached = page.word().load(SeqCst) != before;
    assert!(if reached { matches!(exit, Exit::Exited(_)) } else { is_closed(exit) }, "{exit:x?}");
    reached
}

fn is_closed(exit: Exit) -> bool {
    matches!(exit, Exit::Exception { vector: vector::PF, error_code, .. }
        if u32::from(error_code) & page_fault::PROTECTION_KEY != 0)
}

#[test]
fn without_confinement_the_enclave_reads_and_writes_the_host() {
    let secret = AtomicU64::new(7);
    assert_eq!(results(sgx2(reader()).run(secret.as_ptr() as u64))[0], 7);
    results(sgx2(writer()).run(secret.as_ptr() as u64));
    assert_eq!(secret.load(SeqCst), 8);
}

#[test]
fn the_hosts_stack_heap_data_and_code_are_closed() {
    static DATA: AtomicU64 = AtomicU64::new(7);
    require("confinement");
    let (stack, heap) = (AtomicU64::new(7), Box::new(AtomicU64::new(7)));
    let attack = |body, address| {
        let guest = confined("", body);
        guest.run_confined(&guest.key(), address).unwrap()
    };
    for secret in [&stack, &heap, &DATA] {
        assert!(is_closed(attack(reader(), secret.as_ptr() as u64)));
        assert!(is_closed(attack(writer(), secret.as_ptr() as u64)));
        assert_eq!(secret.load(SeqCst), 7);
    }
    assert!(is_closed(attack(reader(), reader as *const () as u64)));
}

#[test]
fn a_thread_reaches_its_own_buffer_and_the_window_but_not_anothers() {
    require("confinement");
    let guest = confined("", reader());
    let keys = [guest.key(), guest.key()];
    let (buffers, window) = (keys.each_ref().map(Page::of), Page::published());
    for (own, other) in [(0, 1), (1, 0)] {
        assert!(reaches(&keys[own], buffers[own]) && reaches(&keys[own], window));
        assert!(!reaches(&keys[own], buffers[other]));
    }
    assert!(is_closed(guest.run_confined(&keys[0], buffers[1].0).unwrap()));
    // The same attack on an enclave that is not confined.
    assert_eq!(results(sgx2(reader()).run(buffers[1].0))[0], 8);
}

#[test]
fn a_second_buffer_can_be_granted_and_revoked() {
    require("confinement");
    let key = confined("", writer()).key();
    let (own, second) = (Page::of(&key), Page::of(&key.clone()));
    assert!(reaches(&key, own) && reaches(&key, second));
    // SAFETY: the page was granted.
    unsafe { key.revoke(second.range()) }.unwrap();
    assert!(reaches(&key, own) && !reaches(&key, second));
}

#[test]
fn keys_are_shared_only_when_they_run_out_and_then_come_back() {
    require("confinement");
    let guest = confined("", writer());
    // Of 16, the host has one, confinement two, and the simulator one.
    let mut keys = Vec::from_iter((0..12).map(|_| guest.key()));
    let buffers = Vec::from_iter(keys.iter().map(Page::of));
    let reached = |key: &ThreadKey| Vec::from_iter((0..12).filter(|&at| reaches(key, buffers[at])));
    assert_eq!([reached(&keys[0]), reached(&keys[11])], [[0], [11]]);
    let extra = [guest.key(), guest.key()];
    assert_eq!(extra.each_ref().map(reached), [[0], [1]]);
    keys.remove(5);
    assert_eq!(reached(&guest.key()), [5]);
}

#[test]
fn the_window_keeps_its_key_through_mprotect_and_mremap() {
    require("confinement");
    let (key, window, target) = (confined("", writer()).key(), Page::published(), Page::new());
    let (size, flags) = (PAGE as usize, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    // SAFETY: both pages are this test's, and the first is not used again.
    unsafe {
        libc::mprotect(window.0 as _, size, libc::PROT_NONE);
        libc::mremap(window.0 as _, size, size, flags, target.0);
        libc::mprotect(target.0 as _, size, RW);
    }
    assert!(reaches(&key, target));
}

#[test]
fn handlers_new_threads_and_the_kernel_reach_the_buffers() {
    static BUFFER: AtomicU64 = AtomicU64::new(0);
    require("confinement");
    let post = |_, _: &_, _: &mut _| {
        Page(BUFFER.load(SeqCst)).word().fetch_add(1, SeqCst);
        AfterSignal::Resume
    };
    signals::install(&platform(""), 47, post).unwrap();
    // It waits for the handler, and then tries the host's memory.
    let guest = confined(
        "aex=1,aex-signal=47,aex-focus=4096",
        code!("mov rax, [rdi]; 2: cmp rax, [rdi]; je 2b; mov rax, [r15]"),
    );
    let key = guest.key();
    let buffer = Page::of(&key);
    BUFFER.store(buffer.0, SeqCst);
    // SAFETY: the call takes no pointers.
    unsafe { libc::raise(47) };
    assert_eq!(buffer.word().load(SeqCst), 8);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(buffer.word().load(SeqCst), 8);
            assert!(is_closed(guest.run_confined(&key, buffer.0).unwrap()));
            let (mut from, mut to) = pipe().unwrap();
            // SAFETY: the page is mapped, and nothing else uses it now.
            let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.0 as *mut u8, 8) };
            to.write_all(bytes).unwrap();
            from.read_exact(bytes).unwrap();
        });
    });
}

#[test]
fn the_host_stays_closed_after_a_leaf_and_syscalls_stay_illegal() {
    require("confinement");
    let guest = confined(
        "",
        code!(
            "lea rbx, [r12 + 0x11000]; mov rcx, rbx; lea rdx, [rbx + 512]; enclu; mov rax, [r15]"
        ),
    );
    assert!(is_closed(guest.run_confined(&guest.key(), 0).unwrap()));
    let guest = confined("", code!("mov eax, 39; syscall"));
    assert_eq!(guest.run_confined(&guest.key(), 0), Ok(UD));
}

/// With an rseq area, the kernel would kill the thread as it came back from a preemption.
#[test]
fn a_confined_thread_survives_preemption() {
    require("confinement");
    let guest = confined("", code!("inc qword ptr [rdi + 8]; 2: cmp qword ptr [rdi], 7; je 2b"));
    let key = guest.key();
    let buffer = Page::of(&key);
    // SAFETY: the set is a local, and all zeros are a valid one.
    unsafe {
        let mut one: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&one), &one), 0);
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while Page(buffer.0 + 8).word().load(SeqCst) == 0 {
                std::thread::yield_now();
            }
            buffer.word().store(0, SeqCst);
        });
        results(guest.run_confined(&key, buffer.0).unwrap());
    });
}

#[test]
fn a_forked_child_confines_an_enclave_of_its_own() {
    require("confinement");
    assert_finished(&in_own_process(|| {
        let guest = confined("", writer());
        let (keys, window) = (Vec::from_iter((0..20).map(|_| guest.key())), Page::published());
        assert!(reaches(&keys[0], window));
        let child = || {
            let own = confined("", writer());
            let [key, other] = [own.key(), own.key()];
            reaches(&key, window)
                && reaches(&key, Page::of(&key))
                && !reaches(&key, Page::of(&other))
                && !reaches(&key, Page::new())
        };
        let mut status = -1;
        // SAFETY: the only other thread waits for this one, and holds no lock.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(if child() { 0 } else { 1 }),
                pid => libc::waitpid(pid, &mut status, 0),
            };
        }
        assert_eq!((status, window.word().load(SeqCst)), (0, 9));
    }));
}

/// Kills the process at any other call by this thread.
fn allow_only(calls: &[i64]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.extend([
            step(BPF_JMP | BPF_JEQ, call as u32, 1),
            step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ]);
    }
    steps.push(step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0));
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter is a local, which the kernel copies.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

#[test]
fn a_new_thread_needs_only_the_documented_calls() {
    use libc::*;
    const CONFINEMENT: [i64; 8] = [
        SYS_pkey_mprotect,
        SYS_rseq,
        SYS_sigaltstack,
        SYS_rt_sigprocmask,
        SYS_rt_sigreturn,
        SYS_mmap,
        SYS_mprotect,
        SYS_munmap,
    ];
    const SIMULATOR: [i64; 4] = [SYS_madvise, SYS_prctl, SYS_arch_prctl, SYS_getpid];
    const THIS_TEST: [i64; 4] = [SYS_gettid, SYS_tgkill, SYS_futex, SYS_exit];
    assert_finished(&in_own_process(|| {
        signals::install(&platform(""), 48, |_, _, _| AfterSignal::Interrupt).unwrap();
        let guest = confined("aex=1,aex-signal=48", writer());
        let work = || {
            allow_only(&[&CONFINEMENT[..], &SIMULATOR, &THIS_TEST].concat());
            let key = guest.key();
            let buffer = Page::of(&key);
            for _ in 0..20 {
                let mut exit = guest.run_confined(&key, buffer.0);
                while exit == Ok(Exit::Interrupted) {
                    exit = guest.resume_confined(&key);
                }
            }
            buffer.word().load(SeqCst)
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(work).join().unwrap()), 27);
    }));
}

/// The keys hold only while the enclave's code has no WRPKRU. Exits are checked even so.
#[test]
fn wrpkru_in_the_enclave_defeats_the_keys() {
    require("confinement");
    let body = code!(
        "xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; inc qword ptr [rdi]; mov r15, rdi"
    );
    let (guest, secret) = (confined("", body), Page::new());
    assert_eq!(
        guest.run_confined(&guest.key(), secret.0),
        Err(BadExit::Target { target: secret.0 })
    );
    assert_eq!(secret.word().load(SeqCst), 8);
}

#[test]
fn an_enclave_that_may_load_pkru_is_refused() {
    let builder =
        Builder::new(SgxVersion::Two, "", &[]).with(|it| it.secs.attributes.xfrm |= xfrm::PKRU);
    let made = builder.with(|it| it.confinement = Some(Confinement::without_keys())).create();
    assert!(made.err().unwrap().to_string().contains("XFRM has bit 9"));
}

#[test]
fn a_machine_without_keys_gets_a_refusal() {
    let refusal = Confinement::new(&platform("no-pkeys")).err().unwrap().to_string();
    assert!(refusal.contains("without protection keys\n  help: take `no-pkeys` out"), "{refusal}");

    let finding = simulator_findings().into_iter().find(|it| it.name == "confinement").unwrap();
    let refusal = Confinement::new(&platform("")).err();
    assert_eq!(refusal.map(|it| format!("{}: {}", it.cause, it.help)), finding.remedy);
    assert!(!finding.ok || std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("ospke"));
}
