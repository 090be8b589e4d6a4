//! Format 1, in which each file of the program's was one of the host's, under its own name. It is
//! only read: to be migrated, or where it lies if its directory cannot be written.

mod file;
mod migration;

pub use file::File;
pub(crate) use migration::Migration;

/// The hash of a path.
pub type Tag = [u8; 16];

pub fn tag_of(path: &[u8]) -> Tag {
    *blake3::hash(path).as_bytes().first_chunk().expect("a hash is longer")
}

/// Whether a file could have this size on the host, unless a write to it was cut short.
pub fn is_usual_size(stored_size: u64) -> bool {
    // A symbolic link has one byte more.
    matches!((stored_size % crate::BLOCK_SIZE).checked_sub(file::HEADER_SIZE), Some(0 | 1))
}

/// A file had such a name until its header was whole.
pub fn is_unfinished(name: &[u8]) -> bool {
    name.starts_with(b".ratel-new-")
}
