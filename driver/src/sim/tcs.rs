//! A thread control structure. Its page is never accessible, so the fields live here.

use zerocopy::FromBytes;

pub const DBGOPTIN: u64 = 1;
pub const AEXNOTIFY: u64 = 2;

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Tcs {
    /// Non-zero while a thread is inside.
    pub state: u64,
    pub flags: u64,
    pub ossa: u64,
    pub cssa: u32,
    pub nssa: u32,
    pub oentry: u64,
    aep: u64,
    pub ofsbase: u64,
    pub ogsbase: u64,
    limits: [u32; 2],
}

impl Tcs {
    /// Returns `None` if reserved bytes are set.
    pub fn parse(page: &[u8; 4096]) -> Option<Self> {
        let (tcs, reserved) = Self::read_from_prefix(page).ok()?;
        reserved.iter().all(|&byte| byte == 0).then_some(tcs)
    }

    /// What EACCEPT asks of a TCS that the enclave wrote.
    pub fn is_fresh(&self) -> bool {
        self.state == 0 && self.aep == 0 && self.flags & DBGOPTIN == 0 && self.cssa < self.nssa
    }
}
