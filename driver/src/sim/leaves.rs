//! The ENCLU leaves that stay inside the enclave.

use std::arch::global_asm;
use std::ops::Range;
use std::slice;

use ratel_sgx_arch::secinfo::{MODIFIED, PENDING, PR, R, REG, TCS, TRIM, W};
use ratel_sgx_arch::{PAGE_SIZE, enclu_page_loop, leaf};
use sgx_isa::{ErrorCode, Keyrequest, Targetinfo};

use super::driver::is_write_only;
use super::encls::{Outcome, State};
use super::epc::{PAGE_TYPE, Page, RIGHTS};
use super::fault::{Fault, require};
use super::guards::OpenKey;
use super::registers::{Cpu, R8, R9, RAX, RBX, RCX, RDX, flag};
use super::tcs::Tcs;

global_asm!(
    ".pushsection .rodata",
    ".globl ratel_page_loop, ratel_page_loop_end",
    ".hidden ratel_page_loop, ratel_page_loop_end",
    "ratel_page_loop:",
    enclu_page_loop!(),
    "ratel_page_loop_end:",
    ".popsection",
);

fn page_loop() -> &'static [u8] {
    unsafe extern "C" {
        static ratel_page_loop: u8;
        static ratel_page_loop_end: u8;
    }
    let (start, end) = (&raw const ratel_page_loop, &raw const ratel_page_loop_end);
    // SAFETY: the two symbols above enclose constant bytes.
    unsafe { slice::from_raw_parts(start, end as usize - start as usize) }
}

/// One ENCLU that `cpu` is about to run. The caller moves RIP.
pub struct Leaf<'a> {
    pub state: &'a mut State,
    pub key: &'a OpenKey,
    pub cpu: &'a mut Cpu,
}

impl Leaf<'_> {
    pub fn ereport(&mut self) -> Result<(), Fault> {
        let target = self.operand(RBX, 512, R)?;
        let data = self.operand(RCX, 128, R)?;
        let output = self.operand(RDX, 512, W)?;
        let epc = &self.state.epc;
        let target = Targetinfo::try_copy_from(&epc.read::<[u8; 512]>(self.key, target));
        let target = target.expect("a TARGETINFO has 512 bytes");
        let report = self.state.identity.report(&target, &epc.read(self.key, data));
        epc.write(self.key, output, AsRef::<[u8]>::as_ref(&report));
        Ok(())
    }

    pub fn egetkey(&mut self) -> Result<(), Fault> {
        let request = self.operand(RBX, 512, R)?;
        let output = self.operand(RCX, 16, W)?;
        let request =
            Keyrequest::try_copy_from(&self.state.epc.read::<[u8; 512]>(self.key, request));
        let key = self.state.identity.key(&request.expect("a KEYREQUEST has 512 bytes"))?;
        self.set_status(key.map(|key| self.state.epc.write(self.key, output, &key)));
        Ok(())
    }

    /// EACCEPT, EMODPE or EACCEPTCOPY. Within `enclu_page_loop!` it runs every round, a run of equal
    /// pages at a time, and leaves the registers as the last round or the failing one has them.
    pub fn page_leaf(&mut self, number: u32) -> Result<(), Fault> {
        let end = if self.is_in_page_loop() { self.cpu.gprs[R9] } else { 0 };
        loop {
            let first = self.cpu.gprs[RCX];
            let last = first.max(end.saturating_sub(1) & !(PAGE_SIZE - 1));
            let flags = self.secinfo()?;
            self.address(RCX, PAGE_SIZE)?;
            let run = self.state.epc.run_alike(first..last.saturating_add(PAGE_SIZE));
            let done = match number {
                leaf::EACCEPT => self.eaccept(flags, run)?,
                leaf::EMODPE => Ok(self.emodpe(flags, run)?),
                _ => self.eacceptcopy(flags, run)?,
            };
            if let Ok(next) = done {
                let advance = next.min(last) - first;
                self.cpu.gprs[RCX] += advance;
                self.cpu.gprs[RDX] = self.cpu.gprs[RDX].wrapping_add(advance);
                if next <= last {
                    continue;
                }
            }
            if number != leaf::EMODPE {
                self.set_status(done.map(drop));
            }
            return Ok(());
        }
    }

    fn is_in_page_loop(&self) -> bool {
        let (code, mut buffer) = (page_loop(), [0; 64]);
        self.cpu.gprs[RAX] == u64::from(self.cpu.gprs[R8] as u32)
            && self.cpu.rflags & flag::ZERO == 0
            && self.state.epc.fetch(self.key, self.cpu.rip, &mut buffer[..code.len()]) == code
    }

    /// These three take a run of equal pages, and return how far they got.
    fn eaccept(&mut self, flags: u64, mut run: Range<u64>) -> Outcome<u64> {
        let request = flags & (PENDING | MODIFIED | PR);
        require(match flags & PAGE_TYPE {
            REG => request != 0 && request & MODIFIED == 0,
            TCS | TRIM => request == MODIFIED,
            _ => false,
        })?;
        let page = self.state.epc.walk(run.start, R)?;
        if (page.epcm ^ flags) & !PR != 0 {
            return Ok(Err(ErrorCode::PageAttributesMismatch));
        }
        if page.page_type() == TCS {
            run.end = run.start + PAGE_SIZE;
            let tcs = Tcs::parse(&self.state.epc.read(self.key, run.start)).filter(Tcs::is_fresh);
            self.state.threads.insert(run.start, tcs.ok_or(Fault::GENERAL_PROTECTION)?);
        }
        let end = self.commit(&run, Page { epcm: page.epcm & !(PENDING | MODIFIED | PR), ..page });
        if request == PENDING {
            self.state.epc.populate(run);
        }
        Ok(Ok(end))
    }

    fn emodpe(&mut self, flags: u64, run: Range<u64>) -> Result<u64, Fault> {
        let page = self.state.epc.walk(run.start, R)?;
        if page.page_type() != REG || !page.is_settled() {
            return Err(Fault::epcm(run.start, R));
        }
        let epcm = page.epcm | flags & RIGHTS;
        require(!is_write_only(epcm))?;
        Ok(self.commit(&run, Page { epcm, ..page }))
    }

    fn eacceptcopy(&mut self, flags: u64, mut run: Range<u64>) -> Outcome<u64> {
        require(flags & PAGE_TYPE == REG && !is_write_only(flags))?;
        let source = self.operand(RDX, PAGE_SIZE, R)?;
        let page = self.state.epc.walk(run.start, W)?;
        if page != page.augmented() {
            return Ok(Err(ErrorCode::PageAttributesMismatch));
        }
        run.end = run.end.min(run.start + (self.state.epc.run_end(source) - source));
        let (accepted, alone) =
            (Page { epcm: REG | flags & RIGHTS, ..page }, self.state.threads_inside == 1);
        self.state.epc.copy(self.key, &run, source, alone && accepted.is_accessible());
        Ok(Ok(self.commit(&run, accepted)))
    }

    /// Gives a whole run the state that its first page has reached.
    fn commit(&mut self, run: &Range<u64>, page: Page) -> u64 {
        let epc = &mut self.state.epc;
        let absent = epc.runs(run).filter(|(_, page)| !page.is_present());
        epc.augmented += absent.map(|(run, _)| (run.end - run.start) / PAGE_SIZE).sum::<u64>();
        epc.update(run, |_| page);
        run.end
    }

    fn secinfo(&mut self) -> Result<u64, Fault> {
        let address = self.operand(RBX, 64, R)?;
        let [flags, reserved @ ..] = self.state.epc.read::<[u64; 8]>(self.key, address);
        let known = PAGE_TYPE | RIGHTS | PENDING | MODIFIED | PR;
        require(flags & !known == 0 && reserved == [0; 7]).map(|()| flags)
    }

    fn address(&self, register: usize, alignment: u64) -> Result<u64, Fault> {
        let address = self.cpu.gprs[register];
        require(address.is_multiple_of(alignment) && self.state.epc.contains(address))?;
        Ok(address)
    }

    /// No operand is larger than its alignment, so it lies in one page.
    fn operand(&mut self, register: usize, alignment: u64, access: u64) -> Result<u64, Fault> {
        let address = self.address(register, alignment)?;
        self.state.epc.check(address, access).map(|()| address)
    }

    fn set_status(&mut self, status: Result<(), ErrorCode>) {
        self.cpu.gprs[RAX] = status.err().map_or(0, |code| code as u64);
        self.cpu.rflags &= !flag::ARITHMETIC;
        self.cpu.rflags |= if status.is_err() { flag::ZERO } else { 0 };
    }
}
