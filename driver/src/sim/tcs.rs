//! A thread control structure. Its page is never accessible, so the fields live here.

use sgx_isa::TcsFlags;

pub const DBGOPTIN: u64 = TcsFlags::DBGOPTIN.bits();
pub const AEXNOTIFY: u64 = ratel_sgx_arch::aex_notify::TCS_FLAG;

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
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
}

impl Tcs {
    /// Returns `None` if reserved bytes are set.
    pub fn parse(page: &[u8; 4096]) -> Option<Self> {
        let tcs = sgx_isa::Tcs::try_copy_from(page)?;
        // The crate takes STATE and AEP for reserved fields.
        tcs._reserved3.iter().all(|&byte| byte == 0).then_some(Self {
            state: tcs._reserved1,
            flags: tcs.flags.bits(),
            ossa: tcs.ossa,
            cssa: tcs.cssa,
            nssa: tcs.nssa,
            oentry: tcs.oentry,
            aep: tcs._reserved2,
            ofsbase: tcs.ofsbasgx,
            ogsbase: tcs.ogsbasgx,
        })
    }

    /// What EACCEPT asks of a TCS that the enclave wrote.
    pub fn is_fresh(&self) -> bool {
        self.state == 0 && self.aep == 0 && self.flags & DBGOPTIN == 0 && self.cssa < self.nssa
    }
}
