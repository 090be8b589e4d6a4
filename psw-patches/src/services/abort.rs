//! Ends a process or a run that cannot go on.

use super::{Host, debugger};
use crate::os::{call, core_flag, death_watch};
use ratel_abi::exit_status::RATEL_FAILED;
use std::fs::File;
use std::sync::Mutex;

/// Where the statistics go. The first thread that ends the process takes the lock for good.
pub static ENDING: Mutex<Option<File>> = Mutex::new(None);

pub fn end_process(host: &Host, status: u8, message: &str) -> ! {
    let _ending = ENDING.lock();
    death_watch::end_jail();
    host.clean_up();
    host.hidden.say(message);
    debugger::note_end(host, i32::from(status) << 8);
    call::exit(status)
}

/// Outside a signed image, only this process ends.
pub fn end_run(host: &Host, message: &str) -> ! {
    let Some(run) = &host.run else { end_process(host, RATEL_FAILED, message) };
    let _ending = ENDING.lock();
    death_watch::end_jail();
    run.end(|| host.hidden.say(message));
    host.private_files.as_ref().inspect(|files| files.remove(host.hidden));
    debugger::note_end(host, i32::from(RATEL_FAILED) << 8);
    call::exit(RATEL_FAILED)
}

pub fn stop_for_violation(host: &Host, message: &str) -> ! {
    let _ending = ENDING.lock();
    host.hidden.say(message);
    core_flag::die_as(libc::SIGSYS);
    call::exit(128 + libc::SIGSYS as u8)
}
