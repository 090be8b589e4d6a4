//! A runtime whose program memory is an array, and whose host is Linux or a closure.

use proptest::test_runner::{Config, RngAlgorithm, RngSeed};
use ratel_syscalls::{
    Call, Errno, Failure, Guest, Interruption, Lie, ProgramMemory, Watches, host,
};
use std::collections::BTreeSet;
use std::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PAGE: u64 = 4096;
/// The program's memory: read-write pages, then one that is read-only.
pub const START: u64 = 0x10_0000;
pub const READ_ONLY: u64 = START + 8 * PAGE;
pub const END: u64 = READ_ONLY + PAGE;
pub const LIMIT: i32 = 1000;
/// What the parameter buffer holds at first.
pub const STALE: u8 = 0xa5;
const CAPACITY: usize = 1 << 16;

pub const FS_IOC_FIEMAP: u64 = linux_raw_sys::ioctl::FS_IOC_FIEMAP as u64;
pub const FIDEDUPERANGE: u64 = linux_raw_sys::ioctl::FIDEDUPERANGE as u64;

/// Those of libc, and some that are newer than it.
#[allow(non_upper_case_globals)]
pub mod numbers {
    pub use libc::*;
    use linux_raw_sys::general::{
        __NR_getxattrat, __NR_listmount, __NR_setxattrat, __NR_statmount,
    };

    pub const SYS_statmount: i64 = __NR_statmount as i64;
    pub const SYS_listmount: i64 = __NR_listmount as i64;
    pub const SYS_setxattrat: i64 = __NR_setxattrat as i64;
    pub const SYS_getxattrat: i64 = __NR_getxattrat as i64;
}

/// `call!(SYS_read, fd, address, 10)`
macro_rules! call {
    ($number:ident $(, $arg:expr)*) => {{
        let given: &[u64] = &[$(i128::try_from($arg).unwrap() as u64),*];
        let mut args = [0; 6];
        args[..given.len()].copy_from_slice(given);
        ratel_syscalls::Call { number: $crate::mock::numbers::$number as u64, args }
    }};
}

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_algorithm: RngAlgorithm::XorShift,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

pub type Reply = Result<i64, Interruption>;
type Host = Box<dyn FnMut(&Call, &mut [u8]) -> Reply>;

pub struct Mock {
    pub memory: std::cell::RefCell<Vec<u8>>,
    pub written: std::cell::RefCell<Vec<Range<u64>>>,
    pub buffer: Vec<u8>,
    pub open: BTreeSet<i32>,
    pub requests: Vec<Call>,
    pub mask: Option<u64>,
    pub host: Host,
    watches: Watches,
    unused: u64,
}

pub fn linux(request: &Call, buffer: &mut [u8]) -> Reply {
    let resolved = host::resolve(request, buffer).expect("the halves agree");
    let Call { number, args: [a, b, c, d, e, f] } = resolved.call();
    // SAFETY: `resolve` let through only pointers into `buffer`, into `resolved` or to page zero.
    let result = unsafe { libc::syscall(number as i64, a, b, c, d, e, f) };
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap();
    resolved.finish(buffer);
    Ok(if result == -1 { -i64::from(errno) } else { result })
}

pub fn poke<T: IntoBytes + Immutable>(buffer: &mut [u8], offset: u64, value: T) {
    value.write_to_prefix(&mut buffer[offset as usize..]).unwrap();
}

pub fn peek<T: FromBytes>(buffer: &[u8], offset: u64) -> T {
    T::read_from_prefix(&buffer[offset as usize..]).unwrap().0
}

impl Mock {
    pub fn on_linux() -> Self {
        Self { open: BTreeSet::new(), ..Self::with_host(linux) }
    }

    /// Descriptors 3 and 4 count as open.
    pub fn with_host(host: impl FnMut(&Call, &mut [u8]) -> Reply + 'static) -> Self {
        Self {
            memory: vec![0; (END - START) as usize].into(),
            written: Vec::new().into(),
            buffer: vec![STALE; CAPACITY],
            open: [3, 4].into(),
            requests: Vec::new(),
            mask: None,
            host: Box::new(host),
            watches: Watches::new(),
            unused: START,
        }
    }

    /// Puts a value in the program's memory, with a gap after it, and returns its address.
    pub fn place<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> u64 {
        let address = self.room(size_of_val(value) as u64);
        self.set(address, value);
        address
    }

    pub fn room(&mut self, len: u64) -> u64 {
        let address = self.unused;
        self.unused += len.next_multiple_of(8) + 8;
        address
    }

    pub fn set<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        value.write_to_prefix(&mut self.memory.borrow_mut()[(address - START) as usize..]).unwrap();
    }

    pub fn value<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        self.read_value(address).unwrap()
    }

    pub fn bytes(&self, address: u64, len: u64) -> Vec<u8> {
        self.memory.borrow()[(address - START) as usize..][..len as usize].to_vec()
    }

    pub fn run(&mut self, call: Call) -> Result<u64, Failure> {
        ratel_syscalls::forward(self, &call)
    }

    #[track_caller]
    pub fn ok(&mut self, call: Call) -> u64 {
        self.run(call).unwrap()
    }

    #[track_caller]
    pub fn errno(&mut self, call: Call) -> Errno {
        match self.run(call) {
            Err(Failure::Errno(errno)) => errno,
            other => panic!("{other:?}"),
        }
    }
}

fn prefix(address: u64, len: u64, end: u64) -> u64 {
    if (START..end).contains(&address) { len.min(end - address) } else { 0 }
}

impl ProgramMemory for Mock {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        let len = into.len() as u64;
        if self.readable(address, len.max(1)) < len.max(1) {
            return Err(Errno::EFAULT);
        }
        into.copy_from_slice(&self.bytes(address, len));
        Ok(())
    }

    fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
        let len = from.len() as u64;
        if self.writable(address, len.max(1)) < len.max(1) {
            return Err(Errno::EFAULT);
        }
        self.written.borrow_mut().push(address..address + len);
        self.set(address, from);
        Ok(())
    }

    fn readable(&self, address: u64, len: u64) -> u64 {
        prefix(address, len, END)
    }

    fn writable(&self, address: u64, len: u64) -> u64 {
        prefix(address, len, READ_ONLY)
    }
}

impl Guest for Mock {
    fn capacity(&self) -> u64 {
        CAPACITY as u64
    }

    fn put(&mut self, offset: u64, bytes: &[u8]) {
        self.buffer[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn get(&mut self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.buffer[offset as usize..][..into.len()]);
    }

    fn copy_out(&mut self, offset: u64, address: u64, len: u64) -> Result<(), Errno> {
        let mut bytes = vec![0; len as usize];
        self.read(address, &mut bytes)?;
        self.put(offset, &bytes);
        Ok(())
    }

    fn copy_in(&mut self, address: u64, offset: u64, len: u64) -> Result<(), Errno> {
        self.write(address, &self.buffer[offset as usize..][..len as usize])
    }

    fn call_host(&mut self, request: &Call) -> Reply {
        self.requests.push(*request);
        (self.host)(request, &mut self.buffer)
    }

    fn call_host_to_end(&mut self, request: &Call) -> i64 {
        loop {
            if let Ok(reply) = self.call_host(request) {
                return reply;
            }
        }
    }

    fn path(&mut self, address: u64) -> Result<Vec<u8>, Errno> {
        self.read_c_string(address, 4095)
    }

    fn check_descriptor(&self, fd: i32) -> Result<(), Errno> {
        if self.open.contains(&fd) { Ok(()) } else { Err(Errno::EBADF) }
    }

    fn opened(&mut self, fd: i32, _copy_of: Option<i32>) -> Result<(), Lie> {
        let is_fresh = (0..LIMIT).contains(&fd) && self.open.insert(fd);
        if is_fresh { Ok(()) } else { Err(Lie::new("a descriptor that is not fresh")) }
    }

    fn replaced(&mut self, fd: i32, _copy_of: i32) {
        self.open.insert(fd);
    }

    fn closing(&mut self, fds: std::ops::RangeInclusive<i32>) {
        self.open.retain(|fd| !fds.contains(fd));
    }

    fn descriptor_limit(&self) -> i32 {
        LIMIT
    }

    fn with_watches<R>(&mut self, action: impl FnOnce(&mut Watches) -> R) -> R {
        action(&mut self.watches)
    }

    fn wait_mask(&mut self, mask: u64) {
        self.mask = Some(mask);
    }
}
