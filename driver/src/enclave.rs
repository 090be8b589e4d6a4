//! One enclave on either backend: the locking, retries and decoding that the kernel's interface
//! leaves to its user.

use std::io;
use std::ops::Range;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rangemap::RangeSet;
use ratel_sgx_arch::{PAGE_SIZE, leaf, page_fault, vector, xfrm};
use sgx_isa::{Secs, Sigstruct};

use crate::confine::Confined;
use crate::device::{
    AddPages, Device, ModifyTypes, PAGE_MEASURE, RemovePages, RestrictPermissions, Run, errno,
};
use crate::mapping::{Buffer, Mapping, length};
use crate::vmas::Vmas;
use crate::{BadExit, Confinement, Platform, SgxVersion, ThreadKey, Transitions, signals};

/// Contents that are not whole pages pass through an aligned buffer of this size.
const STAGING_SIZE: u64 = 16 * PAGE_SIZE;

/// With this many mappings more than their protections need, they are made anew. Each of their pages
/// then faults once more.
const MOST_SURPLUS_MAPPINGS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaf {
    Enter,
    Resume,
}

impl Leaf {
    /// The leaf's number, and the registers to run it with.
    pub(crate) fn with(self, registers: [u64; 5]) -> (u32, [u64; 5]) {
        match self {
            Self::Enter => (leaf::EENTER, registers),
            // An AEX zeroes R8, so this value comes back only if ERESUME itself faults.
            Self::Resume => (leaf::ERESUME, [u64::MAX; 5]),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// EEXIT, with RDI, RSI, RDX, R8 and R9.
    Exited([u64; 5]),
    /// An AEX by an exception: CSSA grew. `address` is that of the page, and 0 unless for #PF.
    Exception { vector: u8, error_code: u16, address: u64 },
    /// An AEX by a host signal whose handler returned `AfterSignal::Interrupt`.
    Interrupted,
    /// EENTER itself faulted, or ERESUME where that can be told.
    EntryFault { vector: u8, error_code: u16, address: u64 },
}

impl Exit {
    /// An exception at the ENCLU, with `function` in EAX.
    pub(crate) fn of_fault(
        function: u32,
        r8: u64,
        vector: u8,
        error_code: u16,
        address: u64,
    ) -> Self {
        if function == leaf::ERESUME && r8 == 0 {
            Self::Exception { vector, error_code, address }
        } else {
            Self::EntryFault { vector, error_code, address }
        }
    }
}

/// Ranges and TCS are addresses; only `add_pages` takes an offset from the base.
pub struct Enclave {
    device: Box<dyn Device>,
    range: Range<u64>,
    can_grow: bool,
    /// The offsets that have been added. The driver refuses concurrent ioctls, so each holds this.
    added: Mutex<RangeSet<u64>>,
    vmas: Mutex<Vmas>,
    confined: Option<Confined>,
}

impl Enclave {
    /// Reserves ELRANGE, bar any part below 0x10000, and runs ECREATE. `file` is from
    /// [`Platform::open_device_file`].
    pub fn create(platform: &Platform, file: OwnedFd, secs: &Secs) -> io::Result<Self> {
        let mut device = platform.device(file)?;
        let refused = "ECREATE refused the size, base, SSA frame size or attributes";
        device.create(secs).map_err(explain(libc::EIO, refused))?;
        Ok(Self::of(platform, device, secs))
    }

    /// The enclave that another process has given to [`Self::hand_over`]. It must be mapped again.
    pub fn take_over(platform: &Platform, file: OwnedFd, secs: &Secs) -> io::Result<Self> {
        let mut device = platform.device(file)?;
        device.take_over(secs).map(|()| Self::of(platform, device, secs))
    }

    fn of(platform: &Platform, device: Box<dyn Device>, secs: &Secs) -> Self {
        let (range, (added, vmas)) = (secs.baseaddr..secs.baseaddr + secs.size, Default::default());
        let can_grow = platform.version == SgxVersion::Two;
        Self { device, range, can_grow, added, vmas, confined: None }
    }

    /// This process must not enter or change the enclave afterwards.
    pub fn hand_over(&self) -> io::Result<OwnedFd> {
        self.device.hand_over()
    }

    /// The same for an enclave that only [`enter_confined`](Self::enter_confined) can enter. This
    /// catches the `FAULT_SIGNALS`, on either backend.
    pub fn create_confined(
        platform: &Platform,
        file: OwnedFd,
        secs: &Secs,
        confinement: Confinement,
    ) -> io::Result<Self> {
        if secs.attributes.xfrm & xfrm::PKRU != 0 {
            let refused = "an enclave whose XFRM has bit 9 cannot be confined, since XRSTOR or \
                           ERESUME would load its own PKRU; sign it without that bit";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, refused));
        }
        let mut enclave = Self::create(platform, file, secs)?;
        enclave.device.confine(confinement.common_key())?;
        enclave.confined = Some(Confined::new(confinement)?);
        Ok(enclave)
    }

    /// Adds `contents`, padded with zeros to `size` and measured, or else unmeasured pages.
    pub fn add_pages(
        &self,
        offset: u64,
        size: u64,
        secinfo_flags: u64,
        contents: Option<&[u8]>,
    ) -> io::Result<()> {
        self.add(offset, size, secinfo_flags, contents, PAGE_MEASURE)
    }

    /// Adds `contents`, padded likewise, and measures only where they are and their rights.
    pub fn add_unmeasured(
        &self,
        offset: u64,
        size: u64,
        secinfo_flags: u64,
        contents: &[u8],
    ) -> io::Result<()> {
        self.add(offset, size, secinfo_flags, Some(contents), 0)
    }

    fn add(
        &self,
        offset: u64,
        size: u64,
        secinfo_flags: u64,
        contents: Option<&[u8]>,
        flags: u64,
    ) -> io::Result<()> {
        if offset.checked_add(size).is_none() || contents.is_some_and(|it| it.len() as u64 > size) {
            return errno(libc::EINVAL);
        }
        let mut added = lock(&self.added);
        let secinfo = [secinfo_flags, 0, 0, 0, 0, 0, 0, 0];
        let mut add = |src: u64, offset: u64, length: u64, flags: u64| {
            retry_range(offset..offset + length, &[libc::EINTR], |at, length| {
                let (src, secinfo) = (src + (at - offset), secinfo.as_ptr() as u64);
                let mut arguments = AddPages { src, offset: at, length, secinfo, flags, count: 0 };
                // SAFETY: each caller passes a live mapping of `length` bytes at `src`.
                let outcome = unsafe {
                    match contents {
                        Some(_) => self.device.add_pages(&mut arguments),
                        None => self.device.add_blank_pages(&mut arguments),
                    }
                };
                // After a signal, even a stop signal, Linux can restart the call at its first page.
                let is_busy =
                    outcome.as_ref().is_err_and(|it| it.raw_os_error() == Some(libc::EBUSY));
                let was_restarted = is_busy && !added.contains(&(at + arguments.count));
                let count = arguments.count + u64::from(was_restarted) * PAGE_SIZE;
                added.extend((count > 0).then_some(at..at + count));
                (if was_restarted { Ok(()) } else { outcome }, count)
            })
        };
        let Some(contents) = contents else {
            let zeros = Mapping::new(size, libc::PROT_READ)?;
            return add(zeros.start(), offset, size, 0);
        };
        if contents.len() as u64 == size && (contents.as_ptr() as u64).is_multiple_of(PAGE_SIZE) {
            return add(contents.as_ptr() as u64, offset, size, flags);
        }
        let mut staging = Buffer::populated(size.min(STAGING_SIZE))?;
        let mut chunks = contents.chunks(STAGING_SIZE as usize);
        for done in (0..size).step_by(STAGING_SIZE as usize) {
            let (chunk, bytes) = (chunks.next().unwrap_or_default(), staging.bytes());
            bytes[..chunk.len()].copy_from_slice(chunk);
            bytes[chunk.len()..].fill(0);
            add(bytes.as_ptr() as u64, offset + done, STAGING_SIZE.min(size - done), flags)?;
        }
        Ok(())
    }

    pub fn init(&self, sigstruct: &Sigstruct) -> io::Result<()> {
        let _lock = lock(&self.added);
        let refused = "EINIT refused the SIGSTRUCT: its signature, hash or attributes do not fit \
                       this enclave; sign the enclave again";
        loop {
            match self.device.init(sigstruct) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map_err(explain(libc::EPERM, refused)),
            }
        }
    }

    /// Maps the device. Absent pages may be included; `prot` may not exceed what the others were
    /// added with.
    pub fn map(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        let refused = "cannot map the enclave: either /dev is mounted noexec (run `sudo mount -o \
                       remount,exec /dev`), or the range starts below 0x10000";
        let mut vmas = lock(&self.vmas);
        self.device.mmap(range.clone(), prot).map_err(explain(libc::EPERM, refused))?;
        vmas.note_mmap(range, prot);
        Ok(())
    }

    /// Changes the host's page tables, which can only narrow what the EPCM allows.
    pub fn protect(&self, range: Range<u64>, prot: i32) -> io::Result<()> {
        let mut vmas = lock(&self.vmas);
        let mut outcome = self.device.mprotect(range.clone(), prot);
        let has_run_out = outcome.as_ref().is_err_and(|it| it.raw_os_error() == Some(libc::ENOMEM));
        if outcome.is_ok() {
            vmas.note_mprotect(range.clone(), prot);
        }
        if has_run_out || vmas.surplus() > MOST_SURPLUS_MAPPINGS {
            for (run, prot) in vmas.split_runs() {
                self.device.mmap(run.clone(), prot)?;
                vmas.note_mmap(run, prot);
            }
        }
        if has_run_out {
            outcome = self.device.mprotect(range.clone(), prot);
            outcome.iter().for_each(|()| vmas.note_mprotect(range.clone(), prot));
        }
        outcome
    }

    /// Drops a page's entry in the page tables. If a thread touches a page while the driver removes
    /// it, that entry outlives the page, and no new one can be added there.
    pub fn refresh(&self, page: u64) -> io::Result<()> {
        let mut vmas = lock(&self.vmas);
        for (piece, prot) in vmas.pieces(&(page..page.saturating_add(PAGE_SIZE))) {
            self.device.mmap(piece.clone(), prot)?;
            vmas.note_mmap(piece, prot);
        }
        Ok(())
    }

    pub fn restrict_permissions(&self, range: Range<u64>, rights: u64) -> io::Result<()> {
        self.edmm(range, |offset, length| {
            let mut arguments =
                RestrictPermissions { offset, length, permissions: rights, ..Default::default() };
            (self.device.restrict_permissions(&mut arguments), arguments.count)
        })
    }

    /// `page_type_flags` is `secinfo::TCS` or `secinfo::TRIM`.
    pub fn modify_types(&self, range: Range<u64>, page_type_flags: u64) -> io::Result<()> {
        self.edmm(range, |offset, length| {
            let page_type = page_type_flags.rotate_right(8);
            let mut arguments = ModifyTypes { offset, length, page_type, ..Default::default() };
            (self.device.modify_types(&mut arguments), arguments.count)
        })
    }

    pub fn remove_pages(&self, range: Range<u64>) -> io::Result<()> {
        self.edmm(range, |offset, length| {
            let mut arguments = RemovePages { offset, length, count: 0 };
            (self.device.remove_pages(&mut arguments), arguments.count)
        })
    }

    /// `registers` are RDI, RSI, RDX, R8 and R9. The enclave sees the same RSP and RBP at every
    /// entry by one thread, whatever the caller's depth. A signal handler must not call this.
    pub fn enter(&self, tcs: u64, leaf: Leaf, registers: [u64; 5]) -> Exit {
        assert!(self.confined.is_none(), "a confined enclave needs `enter_confined`");
        match self.enter_once(tcs, leaf, registers) {
            exit if self.may_be_spurious(exit) => self.enter_once(tcs, Leaf::Resume, [0; 5]),
            exit => exit,
        }
    }

    /// Of two threads that fault on one absent page, the driver adds it for one and refuses the other.
    fn may_be_spurious(&self, exit: Exit) -> bool {
        matches!(exit, Exit::Exception { vector: vector::PF, error_code, address }
            if self.can_grow
                && u32::from(error_code) & page_fault::PRESENT == 0
                && self.range.contains(&address)
                && lock(&self.vmas).pieces(&(address..address + 1)).iter().any(|it| it.1 != 0))
    }

    fn enter_once(&self, tcs: u64, leaf: Leaf, registers: [u64; 5]) -> Exit {
        let (function, mut registers) = leaf.with(registers);
        let mut run = Run::new(tcs);
        let (result, interrupted) =
            signals::interruptible(|| self.device.enter(function, &mut registers, &mut run));
        assert_eq!(result, 0, "the vDSO refuses only a bad leaf or reserved bytes");
        let vector = run.exception_vector as u8;
        let (error_code, address) = (run.exception_error_code, run.exception_addr);
        match run.function {
            leaf::EEXIT if interrupted => Exit::Interrupted,
            leaf::EEXIT => Exit::Exited(registers),
            function => Exit::of_fault(function, registers[3], vector, error_code, address),
        }
    }

    /// The key for a new thread of a confined enclave: a free one, or else the least used.
    pub fn thread_key(&self) -> Option<ThreadKey> {
        self.confined.as_ref().map(Confined::thread_key)
    }

    /// Like [`enter`](Self::enter), but the thread reaches only the enclave, what is published and
    /// what `key` was granted, and its exit is checked. The RSP that it is given is not writable.
    pub fn enter_confined(
        &self,
        key: &ThreadKey,
        tcs: u64,
        leaf: Leaf,
        registers: [u64; 5],
    ) -> Result<Exit, BadExit> {
        let confined = self.confined.as_ref().expect("`create_confined` made the enclave");
        let enter =
            |leaf| confined.enter(key, tcs, leaf, registers, |it| self.device.enter_confined(it));
        match enter(leaf)? {
            exit if self.may_be_spurious(exit) => enter(Leaf::Resume),
            exit => Ok(exit),
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.device.descriptor()
    }

    /// For a forked child, which has this value but not the enclave, and must never use or drop it.
    pub fn leave_to_parent(&self) {
        // SAFETY: the device that owns the descriptor and the range is never used or dropped after
        // this. A mapping that another thread had only just made has come along.
        unsafe {
            libc::close(self.descriptor());
            libc::munmap(self.range.start as _, length(&self.range));
        }
    }

    /// The transitions so far. Only the simulator can count them.
    pub fn transitions(&self) -> Option<Transitions> {
        self.device.transitions()
    }

    /// For the tests of what this type hides.
    #[cfg(feature = "test-hooks")]
    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    fn edmm(
        &self,
        range: Range<u64>,
        ioctl: impl FnMut(u64, u64) -> (io::Result<()>, u64),
    ) -> io::Result<()> {
        let base = self.range.start;
        if range.start < base || range.is_empty() {
            return errno(libc::EINVAL);
        }
        let _lock = lock(&self.added);
        let offsets = range.start - base..range.end - base;
        retry_range(offsets, &[libc::EINTR, libc::EAGAIN, libc::EBUSY], ioctl)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Repeats an ioctl, which takes an offset and a length and reports its progress, until done.
fn retry_range(
    mut offsets: Range<u64>,
    transient: &[i32],
    mut ioctl: impl FnMut(u64, u64) -> (io::Result<()>, u64),
) -> io::Result<()> {
    while !offsets.is_empty() {
        let (result, count) = ioctl(offsets.start, offsets.end - offsets.start);
        offsets.start += count;
        if let Err(error) = result
            && !error.raw_os_error().is_some_and(|code| transient.contains(&code))
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Says what the driver means by an errno whose usual text would mislead.
fn explain(code: i32, meaning: &'static str) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        if error.raw_os_error() == Some(code) {
            io::Error::new(error.kind(), meaning)
        } else {
            error
        }
    }
}
