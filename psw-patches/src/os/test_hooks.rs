//! The ways in which a test build's host is to misbehave, as `RATEL_TEST_HOST` lists them.

use std::sync::LazyLock;

static BEHAVIOURS: LazyLock<String> =
    LazyLock::new(|| std::env::var("RATEL_TEST_HOST").unwrap_or_default());

pub fn does(behaviour: &str) -> bool {
    BEHAVIOURS.split(',').any(|name| name == behaviour)
}

/// The value of a behaviour that is written `name=value`.
pub fn setting(name: &str) -> Option<&'static str> {
    BEHAVIOURS.split(',').find_map(|behaviour| behaviour.strip_prefix(name)?.strip_prefix('='))
}
