//! Everything that needs `unsafe`: entry and exit, ENCLU, raw memory and the heap.

pub mod cpu;
pub mod enclu;
pub mod entry;
pub mod heap;
pub mod image;
mod intrinsics;
mod lock;
pub mod notification;
mod primary;
pub mod raw;
pub mod reuse;
mod ssa;
pub mod thread;
pub mod tiles;
pub mod vdso;
