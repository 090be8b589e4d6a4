//! What the two halves agree on besides the table: special offsets, and structures with pointers.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const PAGE_SIZE: u64 = 4096;

/// Stands for a pointer that the program cannot use. Like null, the host passes it on unchanged.
pub const FAULT: u64 = 8;
/// Lower offsets are addresses on page zero, not places in the buffer.
pub const FIRST_OFFSET: u64 = 16;

/// Linux shortens any one transfer to this.
pub const MAX_RW_COUNT: u64 = 0x7fff_f000;
/// The most pieces in a vector, and the most messages in one call.
pub const MAX_PIECES: u64 = linux_raw_sys::general::UIO_MAXIOV as u64;

/// `struct iovec`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Piece {
    pub start: u64,
    pub len: u64,
}

/// `struct ifconf` and `struct sock_fprog`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct List {
    pub count: u64,
    pub start: u64,
}

/// `struct xattr_args`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Attribute {
    pub value: u64,
    pub size: u32,
    pub flags: u32,
}

/// `struct mmsghdr`, which is `struct msghdr` and one more word.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub name: u64,
    pub name_len: u32,
    pub padding_1: u32,
    pub pieces: u64,
    pub piece_count: u64,
    pub control: u64,
    pub control_len: u64,
    pub flags: u32,
    pub padding_2: u32,
    pub transferred: u32,
    pub padding_3: u32,
}

impl Header {
    pub const SIZE: u64 = size_of::<Self>() as u64;
    pub const MSGHDR_SIZE: u64 = core::mem::offset_of!(Self, transferred) as u64;
}

/// The value at `at`, which the caller knows to lie within `bytes`.
pub fn field<T: FromBytes>(bytes: &[u8], at: usize) -> T {
    T::read_from_prefix(&bytes[at..]).expect("the field lies within its structure").0
}
