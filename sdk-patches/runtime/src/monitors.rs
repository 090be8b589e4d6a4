//! What happens when the program breaks a monitor's rule.

use crate::enclave;
use crate::host::{self, Area};
use crate::memory::{self, GuestMemory};
use crate::threads::{Local, lifecycle};
use alloc::{format, string::String};
use linux_raw_sys::general::SIGSYS;
use ratel_abi::gate;
use ratel_abi::ocall::{Op, area};
use ratel_core::signal::Signal;
use ratel_syscalls::{Call, Errno, ProgramMemory};

const LONGEST_TEXT: usize = 512;

/// The gate's calls that concern the monitors.
pub fn call(_: &mut Local, call: &Call) -> Result<u64, Errno> {
    let [monitor, what, pc, stops, ..] = call.args;
    let text = |address| {
        let bytes = GuestMemory::Translator.read_c_string(address, LONGEST_TEXT);
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    };
    if call.number != gate::VIOLATION {
        return Err(Errno::ENOSYS);
    }
    report(&text(monitor), &text(what), pc, stops != 0);
    if stops != 0 {
        lifecycle::exit_by_signal(Signal::new(SIGSYS.into()).expect("a signal's number"));
    }
    Ok(0)
}

fn report(monitor: &str, what: &str, pc: u64, stops: bool) {
    let verdict = format!("monitor {monitor} {}", if stops { "stopped" } else { "saw" });
    if !enclave::allows_diagnostics() {
        return host::log(format!("{verdict} the program").as_bytes());
    }
    let file = memory::lock().region(pc).and_then(|(_, region)| region.backing.file().cloned());
    let Some(source) = file else {
        return host::log(format!("{verdict} `{what}` at {pc:#x}").as_bytes());
    };
    let (text, path) = (format!("{verdict} `{what}` at "), &source.file.identity().path);
    Area::current().put(area::SERVICE, &[text.as_bytes(), path].concat());
    host::request(Op::LogPlace, &[text.len() as u64, path.len() as u64, source.offset_of(pc)]);
}
