//! A process beside the run, which keeps its times and asks for its receipts. It is no child of the
//! program, and out of its reach.

use crate::os::descriptors::HiddenFds;
use crate::os::{call, cmdline, errno, process, relay};
use crate::services::shared_usage::{Entry, SharedUsage, Total};
use ratel_abi::ocall::tick;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::HashMap;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

const NAME: &std::ffi::CStr = c"ratel-limits";
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// How long the processes have for their last receipts.
const GRACE: Duration = Duration::from_secs(1);

/// The calling thread must be the process's only one.
pub fn start(
    shared_usage: &SharedUsage,
    interval: Option<Duration>,
    hidden: &HiddenFds,
) -> io::Result<()> {
    let Some(child) = process::fork_hidden()? else {
        match process::fork_hidden() {
            Ok(None) => monitor(shared_usage, interval, hidden),
            Ok(Some(_)) => shared_usage.total(Total::HasMonitor).store(1, SeqCst),
            Err(_) => {}
        }
        call::exit(0)
    };
    process::wait_for_hidden(child);
    if shared_usage.total(Total::HasMonitor).load(SeqCst) == 0 {
        errno(libc::EAGAIN)
    } else {
        Ok(())
    }
}

fn monitor(shared_usage: &SharedUsage, interval: Option<Duration>, hidden: &HiddenFds) {
    relay::pass_all_signals_on();
    process::close_all_but(&[hidden.message_descriptor()], 0..RawFd::MAX);
    // It can do its work without any of these.
    let _ = process::raise_descriptor_limit();
    let _ =
        (rustix::process::setsid(), rustix::process::chdir("/"), rustix::thread::set_name(NAME));
    let _ = cmdline::show(NAME.to_bytes_with_nul().into(), NAME.count_bytes() as u64 + 1);

    let (began, mut running) = (Instant::now(), Running::default());
    let (mut asked, mut over_since) = (began, None);
    while running.wait(shared_usage) {
        shared_usage.entries().for_each(|entry| _ = shared_usage.read_cpu_time(entry));
        let cpu_time = Duration::from_nanos(shared_usage.total(Total::CpuTime).load(SeqCst));
        let exceeds =
            |time, limit: Option<u64>| limit.is_some_and(|it| time >= Duration::from_millis(it));
        let is_out_of_cpu = exceeds(cpu_time, shared_usage.limits.cpu_time);
        if shared_usage.is_over()
            || is_out_of_cpu
            || exceeds(began.elapsed(), shared_usage.limits.wall_time)
        {
            shared_usage.end_run(if is_out_of_cpu { "CPU time" } else { "wall time" }, |text| {
                hidden.say(text)
            });
            if over_since.get_or_insert_with(Instant::now).elapsed() > GRACE {
                running.pids().for_each(|pid| _ = process::kill(pid, libc::SIGKILL));
            }
        } else if interval.is_some_and(|interval| asked.elapsed() >= interval)
            && shared_usage.total(Total::IsReady).load(SeqCst) != 0
        {
            asked = Instant::now();
            running.pids().for_each(|pid| relay::send_tick(pid, tick::RECEIPT));
        }
    }
}

/// By their ids, the processes of the run. One that has ended has no descriptor.
#[derive(Default)]
struct Running(HashMap<i32, (Entry, Option<OwnedFd>)>);

impl Running {
    fn pids(&self) -> impl Iterator<Item = i32> {
        self.0.iter().filter(|(_, (_, fd))| fd.is_some()).map(|(pid, _)| *pid)
    }

    /// False once the run has no process left.
    fn wait(&mut self, shared_usage: &SharedUsage) -> bool {
        shared_usage.sweep();
        self.0.retain(|pid, (entry, _)| entry.pid() == Some(*pid));
        let mut is_unsure = false;
        for entry in shared_usage
            .entries()
            .filter(|it| it.pid().is_none_or(|pid| !self.0.contains_key(&pid)))
            .collect::<Vec<_>>()
        {
            let open =
                |pid| Some((pid, pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?));
            match entry.pid().and_then(open) {
                Some((pid, fd)) => _ = self.0.insert(pid, (entry, Some(fd))),
                None => is_unsure = true,
            }
        }
        let open = self
            .0
            .iter()
            .filter_map(|(pid, (_, fd))| Some((*pid, PollFd::new(fd.as_ref()?, PollFlags::IN))));
        let (pids, mut polled): (Vec<_>, Vec<_>) = open.unzip();
        if pids.is_empty() && !is_unsure {
            return false;
        }
        // After a failure, nothing seems to have ended.
        let _ = poll(&mut polled, Some(&POLL_INTERVAL));
        let ended =
            pids.into_iter().zip(polled).filter(|(_, polled_fd)| !polled_fd.revents().is_empty());
        for pid in Vec::from_iter(ended.map(|(pid, _)| pid)) {
            let (entry, fd) = self.0.get_mut(&pid).expect("it was listed");
            *fd = None;
            if entry.pid() == Some(pid) {
                entry.note_end();
            }
        }
        true
    }
}
