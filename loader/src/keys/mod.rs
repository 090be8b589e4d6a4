//! Makes, reads and uses keys: those that sign enclaves, encrypt files or open audit logs.

pub mod audit;
pub mod certificate;
pub mod key_file;
pub mod signature_cache;
pub mod signing;
pub mod user_keys;
