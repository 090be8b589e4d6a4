//! `--trace`: a line for each call and each signal.

use alloc::format;
use core::sync::atomic::Ordering::Relaxed;
use ratel_syscalls::{Call, trace};
use ratel_task::{Observer, Task, signals::SigInfo};

pub struct Trace;

fn log(task: Task, line: &str) {
    let is_first = task.process().fresh.is_first.load(Relaxed) && task.tid() == task.pid();
    let line = if is_first { format!("{line}\n") } else { format!("[{}] {line}\n", task.tid()) };
    task.host.log(line.as_bytes());
}

impl Observer for Trace {
    fn on_result(&self, task: Task, call: &Call, result: Option<i64>) {
        log(task, &trace::call(&task.memory(), call, result));
    }

    fn on_signal(&self, task: Task, info: &SigInfo) {
        log(task, &format!("--- signal {}, code {} ---", info.number, info.code));
    }
}
