//! Tells a few kinds of file by their first bytes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// False for what is no regular file, or cannot be read.
pub fn starts_with(path: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == magic
}

pub fn is_ciphertext(path: &Path) -> bool {
    starts_with(path, &ratel_volume::MAGIC)
}

pub fn is_sqlite_database(path: &Path) -> bool {
    starts_with(path, b"SQLite format 3\0")
}
