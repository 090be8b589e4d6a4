//! Moves AMX's registers to memory and back. The entry code does the same when a thread parks.

use super::{cpu, image};
use alloc::boxed::Box;
use core::arch::asm;
use ratel_sgx_arch::xfrm;
use ratel_x86::tiles::Tiles;

pub fn exist() -> bool {
    image::config().allows_amx() && cpu::xcr0() & xfrm::AMX != 0
}

/// The other components count as initial.
pub fn save(tiles: &mut Tiles, components: u64) {
    assert!(exist());
    // SAFETY: every CPU with AMX has XSAVEC, and `Tiles` is its image of these components.
    unsafe {
        asm!("xsavec64 [{}]", in(reg) tiles, in("eax") (components & xfrm::AMX) as u32, in("edx") 0);
    }
}

/// `None` if all of them are in their initial state.
pub fn get() -> Option<Box<Tiles>> {
    exist().then_some(())?;
    let in_use: u32;
    // SAFETY: every CPU with AMX has XGETBV's second register.
    unsafe {
        asm!("xgetbv", in("ecx") 1, out("eax") in_use, out("edx") _, options(nomem, nostack))
    };
    (u64::from(in_use) & xfrm::AMX != 0).then(|| {
        let mut tiles = Tiles::new(0);
        save(&mut tiles, xfrm::AMX);
        tiles
    })
}

pub fn set(tiles: Option<&Tiles>) {
    // SAFETY: the CPU has them, the compiler uses none, and `Tiles` keeps its header valid.
    unsafe {
        match tiles {
            _ if !exist() => {}
            Some(tiles) => {
                asm!("xrstor64 [{}]", in(reg) tiles, in("eax") xfrm::AMX as u32, in("edx") 0)
            }
            None => asm!("tilerelease", options(nomem, nostack)),
        }
    }
}
