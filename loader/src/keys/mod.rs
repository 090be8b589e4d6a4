//! Makes, reads and uses keys: those that sign enclaves, encrypt files or open audit logs and cores.

pub mod certificate;
pub mod key_file;
pub mod pair;
pub mod signature_cache;
pub mod signing;
pub mod user_keys;
