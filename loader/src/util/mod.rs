//! What every layer needs: failures, and the host's files and paths.

pub mod digest;
pub mod encrypted_directory;
pub mod failure;
pub mod file_kinds;
pub mod lookup;
pub mod resolve_path;
pub mod root;
#[cfg(test)]
pub mod testing;
pub mod tls;
pub mod whole_files;
