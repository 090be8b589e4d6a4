//! A tiny enclave that runs a test's few instructions, and lets the test look inside.

use std::io;
use std::ops::Range;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use ratel_driver::{
    Backend, BadExit, Confinement, Enclave, Exit, Leaf, Measurement, Platform, SgxVersion,
    ThreadKey, Transitions, device::Device, simulator_findings,
};
use ratel_sgx_arch::secinfo::{PENDING, R, REG, TCS, W, X};
use ratel_sgx_arch::{ExInfo, GprSgx, enclu_page_loop, leaf, vector};
use sgx_isa::{Attributes, AttributesFlags, Miscselect, Secs, Sigstruct, Tcs};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use crate::harness::{backend, skip};
use crate::signer;

pub const PAGE: u64 = 4096;
pub const RW: i32 = PROT_READ | PROT_WRITE;
pub const RWX: i32 = RW | PROT_EXEC;
pub const FRESH: u64 = REG | R | W | PENDING;

// Offsets in the enclave.
pub const CODE: u64 = 0x10000;
pub const BODY: u64 = CODE + 0x100;
/// FS points here.
pub const DATA: u64 = 0x11000;
/// GS points here.
pub const STACK: u64 = 0x12000;
pub const FIRST_TCS: u64 = 0x13000;
pub const SSA: u64 = 0x14000;
pub const SECOND_TCS: u64 = 0x16000;
pub const UNMEASURED: u64 = 0x19000;
/// From here on pages are absent, and mapped RWX.
pub const HEAP: u64 = 0x20000;

/// Assembles a test's code, and an EEXIT after it. It starts with the enclave's base in R12, a stack
/// of its own, and CSSA in RAX; R13 to R15 hold the way out.
macro_rules! code {
    ($($line:expr),* $(,)?) => {{
        let (start, end): (*const u8, *const u8);
        // SAFETY: only the two LEAs run here, and their labels enclose constant bytes.
        unsafe {
            std::arch::asm!(
                "lea {0}, [rip + 90f]", "lea {1}, [rip + 91f]", ".pushsection .rodata", "90:",
                $($line,)*
                "mov rbp, r13; mov rsp, r14; mov rbx, r15; mov eax, 4; enclu",
                "91:", ".popsection", out(reg) start, out(reg) end,
            );
            std::slice::from_raw_parts(start, end as usize - start as usize)
        }
    }};
}

/// R9 picks what an entry does: 1 copies, 2 runs the page loop, and all else the test's code.
fn entry_code() -> &'static [u8] {
    code!(
        "8: lea r12, [rip + 8b - 0x10000]; mov r13, rbp; mov r14, rsp; mov r15, rcx",
        "lea rsp, [r12 + 0x13000]; lea r10, [r9 - 1]; cmp r10, 2; jae 8b + 0x100",
        "cld; cmp r9, 1; jne 4f; mov rcx, rdx; rep movsb; jmp 5f",
        "4: mov r8, [rdi]; mov rbx, [rdi + 8]; mov rcx, [rdi + 16]; mov r9, [rdi + 24]",
        "jmp 6f",
        enclu_page_loop!(),
        "mov rdi, rax; mov rsi, rcx",
        "5:",
    )
}

pub struct Builder {
    pub platform: Platform,
    pub secs: Secs,
    pub tcs: Tcs,
    pub body: &'static [u8],
    pub signer: u64,
    pub isvsvn: u16,
    pub confinement: Option<Confinement>,
}

impl Builder {
    pub fn new(version: SgxVersion, modes: &str, body: &'static [u8]) -> Self {
        static NEXT_BASE: AtomicU64 = AtomicU64::new(1 << 44);
        let platform = platform_of(version, modes);
        let secs = Secs {
            size: 1 << 32,
            baseaddr: NEXT_BASE.fetch_add(1 << 32, Ordering::Relaxed),
            ssaframesize: 1,
            miscselect: Miscselect::from_bits_truncate((version == SgxVersion::Two).into()),
            attributes: Attributes {
                flags: AttributesFlags::MODE64BIT,
                xfrm: platform.xfrm & 0xe7,
            },
            ..Secs::default()
        };
        let tcs = Tcs {
            ossa: SSA,
            nssa: 2,
            oentry: CODE,
            ofsbasgx: DATA,
            ogsbasgx: STACK,
            ..Tcs::default()
        };
        Self { platform, secs, tcs, body, signer: 0, isvsvn: 5, confinement: None }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn open_device(&self) -> Box<dyn Device> {
        self.platform.device(self.platform.open_device_file().unwrap()).unwrap()
    }

    pub fn create(&self) -> io::Result<Enclave> {
        let (platform, file) = (&self.platform, self.platform.open_device_file()?);
        match self.confinement {
            Some(confinement) => Enclave::create_confined(platform, file, &self.secs, confinement),
            None => Enclave::create(platform, file, &self.secs),
        }
    }

    pub fn add_pages(&self) -> (Guest, Measurement) {
        let enclave = self.create().unwrap();
        let mut measurement = Measurement::new(self.secs.ssaframesize, self.secs.size);
        let mut code = entry_code().to_vec();
        code.resize((BODY - CODE) as usize, 0);
        code.extend(self.body);
        let second = Tcs { ossa: SECOND_TCS + PAGE, ..self.tcs.clone() };
        let base = self.secs.baseaddr;
        for (offset, pages, flags, contents) in [
            (CODE, 1, REG | R | X, Some(&code[..])),
            (DATA, 2, REG | R | W, Some(&[][..])),
            (FIRST_TCS, 1, TCS, Some(self.tcs.as_ref())),
            (SSA, 2, REG | R | W, Some(&[][..])),
            (SECOND_TCS, 1, TCS, Some(second.as_ref())),
            (SECOND_TCS + PAGE, 2, REG | R | W, Some(&[][..])),
            (UNMEASURED, 2, REG | R | W, None),
        ] {
            enclave.add_pages(offset, pages * PAGE, flags, contents).unwrap();
            let padded =
                contents.map(|bytes| std::array::from_fn(|at| bytes.get(at).map_or(0, |it| *it)));
            for page in 0..pages {
                measurement.add_page(offset + page * PAGE, flags, padded.as_ref());
            }
            let prot = if flags == TCS { RW } else { flags as i32 & RWX };
            enclave.map(base + offset..base + offset + pages * PAGE, prot).unwrap();
        }
        enclave.map(base + HEAP..base + self.secs.size, RWX).unwrap();
        (Guest { enclave, base }, measurement)
    }

    /// Everything but EINIT and the signature.
    pub fn load(&self) -> (Guest, Sigstruct) {
        let (guest, measurement) = self.add_pages();
        let unsigned = signer::unsigned(&self.secs, measurement.finish());
        (guest, Sigstruct { isvsvn: self.isvsvn, ..unsigned })
    }

    pub fn build(&self) -> Guest {
        let (guest, mut sigstruct) = self.load();
        signer::sign(&mut sigstruct, self.signer);
        guest.enclave.init(&sigstruct).unwrap();
        guest
    }
}

pub fn sgx2(body: &'static [u8]) -> Guest {
    in_mode("", body)
}

pub fn sgx1(body: &'static [u8]) -> Guest {
    Builder::new(SgxVersion::One, "", body).build()
}

pub fn in_mode(modes: &str, body: &'static [u8]) -> Guest {
    Builder::new(SgxVersion::Two, modes, body).build()
}

pub fn platform(modes: &str) -> Platform {
    platform_of(SgxVersion::Two, modes)
}

fn platform_of(version: SgxVersion, modes: &str) -> Platform {
    if backend() == Backend::Sim {
        return Platform::simulated(version, modes.parse().unwrap()).unwrap();
    } else if !modes.is_empty() {
        simulator_only("it needs one of its modes");
    }
    let has_sgx2 = Platform::open(Backend::Sgx, SgxVersion::Two).is_ok();
    let platform =
        Platform::open(Backend::Sgx, if has_sgx2 { SgxVersion::Two } else { SgxVersion::One });
    let platform = platform.unwrap_or_else(|obstacle| panic!("{obstacle}"));
    if platform.version != version {
        skip("it is for a CPU with another version of SGX");
    }
    platform
}

pub fn simulator_only(reason: &str) {
    if backend() == Backend::Sgx {
        skip(&format!("only the simulator can run this: {reason}"));
    }
}

/// A confined enclave. Where there are no protection keys, only its exits are checked.
pub fn confined(modes: &str, body: &'static [u8]) -> Guest {
    let confinement = Confinement::new(&platform(modes)).unwrap_or(Confinement::without_keys());
    Builder::new(SgxVersion::Two, modes, body).with(|it| it.confinement = Some(confinement)).build()
}

pub struct Guest {
    pub enclave: Enclave,
    pub base: u64,
}

impl Guest {
    pub fn pages(&self, offset: u64, count: u64) -> Range<u64> {
        self.base + offset..self.base + offset + count * PAGE
    }

    pub fn enter(&self, registers: [u64; 5]) -> Exit {
        self.enclave.enter(self.base + FIRST_TCS, Leaf::Enter, registers)
    }

    /// Runs the test's code with `argument` in RDI.
    pub fn run(&self, argument: u64) -> Exit {
        self.enter([argument, 0, 0, 0, 0])
    }

    pub fn resume(&self) -> Exit {
        self.enclave.enter(self.base + FIRST_TCS, Leaf::Resume, [0; 5])
    }

    pub fn transitions(&self) -> Transitions {
        simulator_only("it counts transitions");
        self.enclave.transitions().unwrap()
    }

    pub fn key(&self) -> ThreadKey {
        self.enclave.thread_key().unwrap()
    }

    pub fn run_confined(&self, key: &ThreadKey, argument: u64) -> Result<Exit, BadExit> {
        self.enclave.enter_confined(key, self.base + FIRST_TCS, Leaf::Enter, [argument, 0, 0, 0, 0])
    }

    pub fn resume_confined(&self, key: &ThreadKey) -> Result<Exit, BadExit> {
        self.enclave.enter_confined(key, self.base + FIRST_TCS, Leaf::Resume, [0; 5])
    }

    /// Has the enclave copy bytes. After a fault, the TCS is unwound for the next call.
    pub fn copy(&self, to: u64, from: u64, size: usize) -> Exit {
        self.service([to, from, size as u64, 0, 1])
    }

    /// Uses the second TCS, so that the first keeps its state.
    fn service(&self, registers: [u64; 5]) -> Exit {
        let tcs = self.base + SECOND_TCS;
        let exit = self.enclave.enter(tcs, Leaf::Enter, registers);
        if let Exit::Exception { .. } = exit {
            // Sends the faulting code to the EEXIT at the end of the entry code.
            let rip = self.base + CODE + entry_code().len() as u64 - 17;
            let slot = tcs + 2 * PAGE - 184 + 136;
            results(self.enclave.enter(tcs, Leaf::Enter, [slot, &raw const rip as u64, 8, 0, 1]));
            results(self.enclave.enter(tcs, Leaf::Resume, [0; 5]));
        }
        exit
    }

    pub fn try_read(&self, offset: u64) -> Exit {
        self.copy(self.base + STACK, self.base + offset, 1)
    }

    pub fn try_write(&self, offset: u64) -> Exit {
        self.copy(self.base + offset, self.base + STACK, 1)
    }

    pub fn peek<T: FromBytes + IntoBytes>(&self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        results(self.copy(
            value.as_mut_bytes().as_mut_ptr() as u64,
            self.base + offset,
            size_of::<T>(),
        ));
        value
    }

    pub fn poke<T: IntoBytes + Immutable + ?Sized>(&self, offset: u64, value: &T) {
        results(self.copy(
            self.base + offset,
            value.as_bytes().as_ptr() as u64,
            size_of_val(value),
        ));
    }

    /// The registers in the first SSA frame.
    pub fn frame(&self) -> GprSgx {
        self.peek(SSA + PAGE - 184)
    }

    pub fn edit_frame(&self, change: impl FnOnce(&mut GprSgx)) {
        let mut frame = self.frame();
        change(&mut frame);
        self.poke(SSA + PAGE - 184, &frame);
    }

    pub fn exinfo(&self) -> ExInfo {
        self.peek(SSA + PAGE - 200)
    }

    /// Runs a leaf with RBX, RCX and RDX at these offsets, and loops while RCX is below `end`.
    /// The results are RAX and RCX.
    pub fn enclu(&self, leaf: u32, [rbx, rcx, rdx]: [u64; 3], end: u64) -> Exit {
        let [rbx, rcx, rdx, end] =
            [rbx, rcx, rdx, end].map(|offset| self.base.wrapping_add(offset));
        let operands = [leaf.into(), rbx, rcx, end];
        self.service([operands.as_ptr() as u64, 0, rdx, 0, 2])
    }

    pub fn page_leaf(&self, leaf: u32, flags: u64, offset: u64, count: u64, source: u64) -> Exit {
        self.poke(STACK + 64, &flags);
        self.enclu(leaf, [STACK + 64, offset, source], offset + count * PAGE)
    }

    /// EACCEPT, which must not fault. Returns its status.
    pub fn accept(&self, flags: u64, offset: u64, count: u64) -> u64 {
        results(self.page_leaf(leaf::EACCEPT, flags, offset, count, 0))[0]
    }

    pub fn resident_pages(&self, offset: u64, count: usize) -> usize {
        simulator_only("it asks which pages are in memory");
        let (start, mut resident) = (self.base + offset, vec![0u8; count]);
        // SAFETY: the vector has a byte for each page.
        let result =
            unsafe { libc::mincore(start as _, count * PAGE as usize, resident.as_mut_ptr()) };
        assert_eq!(result, 0);
        resident.iter().filter(|&byte| byte & 1 != 0).count()
    }

    pub fn page_fault(&self, offset: u64, error_code: u16) -> Exit {
        Exit::Exception { vector: vector::PF, error_code, address: self.base + offset }
    }
}

pub const UD: Exit = Exit::Exception { vector: vector::UD, error_code: 0, address: 0 };
pub const GP: Exit = Exit::Exception { vector: vector::GP, error_code: 0, address: 0 };
pub const ENTRY_GP: Exit = Exit::EntryFault { vector: vector::GP, error_code: 0, address: 0 };

#[track_caller]
pub fn results(exit: Exit) -> [u64; 5] {
    match exit {
        Exit::Exited(registers) => registers,
        other => panic!("the enclave did not exit: {other:x?}"),
    }
}

#[track_caller]
pub fn errno(result: std::io::Result<()>) -> i32 {
    result.unwrap_err().raw_os_error().unwrap()
}

/// Skips the test if this machine lacks one of the simulator's optional checks.
pub fn require(check: &str) {
    if backend() == Backend::Sgx {
        // A CPU with SGX makes all the others.
        if check == "protection-keys" {
            simulator_only("the host's access faults there");
        } else if let ("confinement", Err(obstacle)) = (check, Confinement::new(&platform(""))) {
            skip(&obstacle.cause);
        }
        return;
    }
    let finding = simulator_findings().into_iter().find(|it| it.name == check).unwrap();
    if let Some(remedy) = finding.remedy {
        skip(&remedy);
    }
}

pub fn is_emulated() -> bool {
    std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("QEMU TCG")
}

/// Runs `body`, a closure written in a test function, in a process of its own.
pub fn in_own_process<F: FnOnce()>(body: F) -> Output {
    const MARKER: &str = "RATEL_TEST_CHILD";
    if std::env::var_os(MARKER).is_some() {
        let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a local.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &no_core) };
        body();
        std::process::exit(42);
    }
    let path = std::any::type_name::<F>();
    let test = path.split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture", "--backend", &backend().to_string()]);
    let output = command.env(MARKER, "1").output().unwrap();
    if String::from_utf8_lossy(&output.stdout).contains("1 ignored") {
        skip("it has skipped itself in a process of its own");
    }
    output
}

#[track_caller]
pub fn assert_finished(output: &Output) {
    assert_eq!(output.status.code(), Some(42), "{}", String::from_utf8_lossy(&output.stderr));
}

#[track_caller]
pub fn assert_stopped(output: &Output, message: &str) {
    simulator_only("it stops where hardware would go astray");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(125) && stderr.contains(message), "{output:?}");
}
