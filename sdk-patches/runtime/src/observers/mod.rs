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
    let all: [Option<&'static dyn Observer>; 4] = [
        host.allows_diagnostics().then(|| leak(statistics::Statistics::new()) as _),
        settings.trace_calls.then_some(&trace::Trace),
        settings.is_profiled.then(|| leak(profile::Profiler::new()) as _),
        settings.shows_backtrace.then_some(&stack::Backtrace),
    ];
    all.into_iter().flatten().collect()
}
