//! The ways in which a test build's host is to misbehave, as `RATEL_TEST_HOST` lists them.

use std::sync::LazyLock;

static MISDEEDS: LazyLock<String> =
    LazyLock::new(|| std::env::var("RATEL_TEST_HOST").unwrap_or_default());

pub fn does(misdeed: &str) -> bool {
    MISDEEDS.split(',').any(|name| name == misdeed)
}

/// The value of a misdeed that is written `name=value`.
pub fn setting(name: &str) -> Option<&'static str> {
    MISDEEDS.split(',').find_map(|misdeed| misdeed.strip_prefix(name)?.strip_prefix('='))
}
