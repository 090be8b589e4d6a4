//! What watches a program for its user. A release image has none of it.

pub mod profile;
mod stack;
pub mod statistics;
mod trace;

use alloc::vec::Vec;
use ratel_abi::messages::Settings;
use ratel_linux::leak;
use ratel_platform::Host;
use ratel_task::Observer;

pub fn wanted_by(host: &Host, settings: &Settings) -> Vec<&'static dyn Observer> {
    let all: [(bool, &'static dyn Observer); 4] = [
        (host.allows_diagnostics(), leak(statistics::Statistics::new())),
        (settings.trace_calls, &trace::Trace),
        (settings.is_profiled, leak(profile::Profiler::new())),
        (settings.shows_backtrace, &stack::Backtrace),
    ];
    all.into_iter().filter(|(is_wanted, _)| *is_wanted).map(|(_, observer)| observer).collect()
}
