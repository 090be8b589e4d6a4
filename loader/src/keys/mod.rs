//! Makes, reads and uses keys: those that sign enclaves, encrypt files or open audit logs.

pub mod auditor;
pub mod certificate;
pub mod key_file;
pub mod own_keys;
pub mod signature_cache;
pub mod signing;
