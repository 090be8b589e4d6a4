//! The process's protection keys, and PKRU.

use std::arch::asm;
use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::device::check;
use crate::mapping::length;

const DISABLE_ACCESS: u32 = 1;
const DISABLE_WRITE: u32 = 2;

static KEYS: OnceLock<Option<Keys>> = OnceLock::new();
/// The bits of PKRU that belong to [`KEYS`].
pub static TAKEN_BITS: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u32);

impl Key {
    pub const HOST: Self = Self(0);

    /// A new key, closed to this thread.
    pub fn allocate() -> Option<Self> {
        // SAFETY: the call takes no pointers.
        let key = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0u64, u64::from(DISABLE_ACCESS)) };
        (key > 0).then_some(Self(key as u32))
    }

    /// Its two bits in PKRU.
    pub fn bits(self) -> u32 {
        (DISABLE_ACCESS | DISABLE_WRITE) << (2 * self.0)
    }

    /// The one of them that forbids reading.
    pub fn access_bit(self) -> u32 {
        DISABLE_ACCESS << (2 * self.0)
    }
}

pub struct Keys {
    pub common: Key,
    pub read_only: Key,
    pub threads: Vec<Key>,
}

impl Keys {
    /// Takes every free key for good, so that none is allocated later: a new key would be closed to
    /// the threads that exist by then. `None` if there are too few.
    pub fn take() -> Option<&'static Self> {
        let take = || {
            let (common, read_only) = (Key::allocate()?, Key::allocate()?);
            let threads = Vec::from_iter(std::iter::from_fn(Key::allocate));
            let all = threads.iter().chain([&common, &read_only]);
            TAKEN_BITS.store(all.map(|key| key.bits()).sum(), SeqCst);
            (!threads.is_empty()).then_some(Self { common, read_only, threads })
        };
        KEYS.get_or_init(take).as_ref()
    }

    pub fn taken() -> Option<&'static Self> {
        KEYS.get()?.as_ref()
    }

    pub fn pkru_inside(&self, thread: Key) -> u32 {
        !(self.common.bits() | thread.bits() | self.read_only.access_bit())
    }
}

/// `mprotect`, which also changes the key if one is given.
///
/// # Safety
/// Nothing may rely on an access that this takes away.
pub unsafe fn assign(key: Option<Key>, range: &Range<u64>, prot: i32) -> io::Result<()> {
    let (call, key) = key.map_or((libc::SYS_mprotect, 0), |key| (libc::SYS_pkey_mprotect, key.0));
    // SAFETY: the caller vouches for the range.
    check(unsafe { libc::syscall(call, range.start, length(range), prot, key) })
}

/// Assembly that opens the taken keys, if any, given [`TAKEN_BITS`] as `taken_bits`. Signal handlers
/// run it first, since the kernel starts them with key 0 alone. It changes RAX, RCX, R8 and the flags.
macro_rules! open_taken_keys {
    () => {
        "cmp dword ptr [rip + {taken_bits}], 0
         je 9f
         mov r8, rdx
         xor ecx, ecx
         rdpkru
         or eax, [rip + {taken_bits}]
         xor eax, [rip + {taken_bits}]
         wrpkru
         mov rdx, r8
         9:"
    };
}
pub(crate) use open_taken_keys;

pub fn open_to_host() {
    // SAFETY: no key is taken unless the instructions exist, and this closes none.
    unsafe {
        asm!(open_taken_keys!(), taken_bits = sym TAKEN_BITS, out("rax") _, out("rcx") _, out("r8") _)
    };
}

/// # Safety
/// The kernel must have enabled protection keys.
pub unsafe fn read_pkru() -> u32 {
    let pkru;
    // SAFETY: the caller knows that the instruction exists.
    unsafe { asm!("rdpkru", in("ecx") 0, out("eax") pkru, out("edx") _, options(nostack)) };
    pkru
}

/// # Safety
/// The kernel must have enabled protection keys, and `pkru` must leave key 0 open.
pub unsafe fn write_pkru(pkru: u32) {
    // SAFETY: the caller knows that the instruction exists, and Rust's memory stays open.
    unsafe { asm!("wrpkru", in("eax") pkru, in("ecx") 0, in("edx") 0, options(nostack)) };
}
