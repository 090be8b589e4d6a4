//! The end of a run: statistics, a note on refused calls, and the program's own status.

use crate::os::{call, core_flag, death_watch, lock, relay};
use crate::sandbox::{Sandbox, policy};
use crate::services::{Host, abort::ENDING, debugger};
use ratel_abi::exit_status::RATEL_FAILED;
use ratel_abi::messages::Report;
use serde_json::{Map, Value, json};
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;

const STATS_VERSION: u32 = 1;

/// As opposed to success, or to a stop that somebody has asked for.
fn is_failure(wait_status: i32) -> bool {
    const STOPS: [i32; 6] =
        [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGKILL, libc::SIGPIPE, libc::SIGTERM];
    // A shell or a JVM adds 128 to the signal's number.
    let signal = match libc::WIFSIGNALED(wait_status) {
        true => libc::WTERMSIG(wait_status),
        false => libc::WEXITSTATUS(wait_status) - 128,
    };
    wait_status != 0 && !STOPS.contains(&signal) && !relay::was_asked_to_stop()
}

fn name_likely_causes(Sandbox { host, denials, .. }: &Sandbox, report: &Report) {
    denials.show(host);
    for call in &report.unsupported {
        if let Some(reason) = &call.reason {
            let name = &call.name;
            host.hidden.say(&format!("the program failed after Ratel refused {name}: {reason}"));
        }
    }
    if host.run.as_ref().is_some_and(|run| run.is_first_process() && run.has_denied())
        && !host.core.has_sealed_any()
    {
        host.hidden.say(
            "the program failed, and the manifest had denied it a path, which may be the cause\n\
             help: to see which, sign a test image with: explain_denials = true\n\
             help: or, if the manifest has a `core_key`, run with --core FILE",
        );
    }
}

pub fn finish(sandbox: &Sandbox, wait_status: i32, report: &Report) -> ! {
    let host = sandbox.host;
    let stats = lock(&ENDING);
    host.run.as_ref().inspect(|run| run.follow_if_ending());
    let is_failure = is_failure(wait_status);
    let wait_status = policy::ocalls::note_end(host, wait_status);
    death_watch::end_jail();
    host.clean_up();
    if let Some((idle, runner)) =
        host.idle_enclaves().zip(host.runner.as_ref().filter(|it| it.is_wiped()))
    {
        idle.give(host.hidden, || runner.enclave.hand_over());
    }
    if is_failure {
        name_likely_causes(sandbox, report);
    }
    if let Some(mut file) = stats.as_ref()
        && let Err(error) = file.write_all(format!("{:#}\n", statistics(host, report)).as_bytes())
    {
        host.hidden.say(&format!("cannot write the statistics: {error}"));
        call::exit(RATEL_FAILED);
    }
    debugger::note_end(host, wait_status);
    if libc::WIFSIGNALED(wait_status) {
        core_flag::die_as(wait_status);
        // The first process of a namespace cannot kill itself, so do as a shell would.
        call::exit(128 + libc::WTERMSIG(wait_status) as u8);
    }
    call::exit(libc::WEXITSTATUS(wait_status) as u8)
}

fn statistics(host: &Host, report: &Report) -> Value {
    let syscalls = report.syscalls.iter().map(|(name, count)| (name.clone(), json!(count)));
    let unsupported = report.unsupported.iter().map(|call| (call.name.clone(), json!(call.count)));
    let exitless = host.counters.exitless.load(Relaxed);
    let counts = host.totals.counts();
    let mut run = Map::from_iter(counts.named().map(|(name, count)| (name.into(), json!(count))));
    run.insert("seconds_on_hardware".into(), json!(counts.nanoseconds_on_hardware() / 1e9));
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
        "run": run,
        "stray_illegal_instructions": report.stray_illegal_instructions,
        "syscalls": syscalls.collect::<Map<_, _>>(),
        "unsupported": unsupported.collect::<Map<_, _>>(),
    })
}
