//! The end of a run: statistics, a word on refused calls, and the program's own status.

use crate::os::{call, lifeline, relay};
use crate::{Host, lock, policy};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::messages::Report;
use serde_json::{Map, Value, json};
use std::fs::File;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const STATS_VERSION: u32 = 1;

/// Where the statistics go. The first thread that ends the process takes the lock for good.
pub static ENDING: Mutex<Option<File>> = Mutex::new(None);

#[derive(Default)]
pub struct Counters {
    /// Those that came by an exit, and the others.
    pub ocalls: AtomicU64,
    pub exitless: AtomicU64,
    /// Every EEXIT, those of the primary handler too.
    pub exits: AtomicU64,
    /// Those that the host sees. Interrupts and faults that the kernel mends are not among them.
    pub aex: AtomicU64,
}

impl Counters {
    pub fn each(&self) -> [&AtomicU64; 3] {
        [&self.ocalls, &self.exits, &self.aex]
    }
}

pub fn finish(host: &Host, wait_status: i32, report: &Report) -> ! {
    let stats = lock(&ENDING);
    let wait_status = policy::services::note_end(host, wait_status);
    lifeline::end_jail();
    host.tidy_up();
    if wait_status != 0 {
        for call in &report.unsupported {
            if let Some(reason) = &call.reason {
                host.hidden.say(&format!(
                    "the program failed after Ratel refused {}: {reason}",
                    call.name
                ));
            }
        }
    }
    if let Some(mut file) = stats.as_ref()
        && let Err(error) = file.write_all(format!("{:#}\n", statistics(host, report)).as_bytes())
    {
        host.hidden.say(&format!("cannot write the statistics: {error}"));
        call::exit(RATEL_FAILED);
    }
    if libc::WIFSIGNALED(wait_status) {
        relay::die_of(libc::WTERMSIG(wait_status));
        // The first process of a namespace cannot kill itself, so do as a shell would.
        call::exit(128 + libc::WTERMSIG(wait_status) as u8);
    }
    call::exit(libc::WEXITSTATUS(wait_status) as u8)
}

pub fn abort(host: &Host, status: u8, message: &str) -> ! {
    let _ending = ENDING.lock();
    lifeline::end_jail();
    host.tidy_up();
    host.hidden.say(message);
    call::exit(status)
}

pub fn stop_for_violation(host: &Host, message: &str) -> ! {
    let _ending = ENDING.lock();
    host.hidden.say(message);
    relay::die_of(libc::SIGSYS);
    call::exit(128 + libc::SIGSYS as u8)
}

fn statistics(host: &Host, report: &Report) -> Value {
    let syscalls = report.syscalls.iter().map(|(name, count)| (name.clone(), json!(count)));
    let unsupported = report.unsupported.iter().map(|call| (call.name.clone(), json!(call.count)));
    let exitless = host.counters.exitless.load(Relaxed);
    json!({
        "version": STATS_VERSION,
        "backend": host.platform.backend.to_string(),
        "mrenclave": hex::encode(host.image.sigstruct.enclavehash),
        "enclave_base": 0,
        "enclave_size": host.image.config.enclave_size,
        "committed_bytes": report.committed_bytes,
        "ocalls": host.counters.ocalls.load(Relaxed) + exitless,
        "exitless": exitless,
        "exits": host.counters.exits.load(Relaxed),
        "aex": host.counters.aex.load(Relaxed),
        "pages_accepted": report.pages_accepted,
        "stray_illegal_instructions": report.stray_illegal_instructions,
        "syscalls": syscalls.collect::<Map<_, _>>(),
        "unsupported": unsupported.collect::<Map<_, _>>(),
    })
}
