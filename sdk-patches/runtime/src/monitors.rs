//! What happens when the program breaks a monitor's rule, and the rule on where it may jump.

use crate::arch::lock::Mutex;
use crate::enclave;
use crate::host::{self, Area};
use crate::memory::{self, GuestMemory};
use crate::process::vfork;
use crate::signals::translator as handover;
use crate::threads::{Local, lifecycle};
use alloc::collections::BTreeSet;
use alloc::{format, string::String, vec};
use ratel_abi::config::{Mode, flags};
use ratel_abi::gate::{self, transfer};
use ratel_abi::isolation::Step;
use ratel_abi::ocall::{Op, area};
use ratel_core::branch;
use ratel_core::isolation::{self, Bounds};
use ratel_core::signal::Signal;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use zerocopy::IntoBytes;

const LONGEST_TEXT: usize = 512;
const LONGEST_BLOCK: u64 = 4096;
const END_OF_USER_SPACE: u64 = 1 << 47;

/// What has been logged, and where.
static LOGGED: Mutex<BTreeSet<(Place, String)>> = Mutex::new(BTreeSet::new());

#[derive(Default)]
pub struct LocalMonitors {
    /// A `vfork` child has been stopped, and dies as soon as the translator lets go of it.
    pub is_stopped: bool,
    /// How, from where and to where the runtime last moved the program.
    last_transfer: Option<(&'static str, u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    At(u64),
    Before(u64),
    Unknown,
}

/// The gate's calls that concern the monitors.
pub fn call(local: &mut Local, call: &Call) -> Result<u64, Errno> {
    let [first, second, third, fourth, ..] = call.args;
    match call.number {
        gate::VIOLATION => {
            let what = format!("`{}`", text_at(second));
            violation(local, &text_at(first), &what, Place::At(third), fourth != 0);
            Ok(0)
        }
        gate::FOREIGN_TARGET => Ok(refuses_target(local, first, second, third, fourth).into()),
        gate::PLAN_CHECKS => plan_checks(first, second, third),
        _ => Err(Errno::ENOSYS),
    }
}

fn plan_checks(steps_address: u64, plans_address: u64, count: u64) -> Result<u64, Errno> {
    let mut steps = vec![Step::default(); count as usize];
    GuestMemory::Translator.read(steps_address, steps.as_mut_bytes())?;
    let bounds = Bounds::new(enclave::config());
    GuestMemory::Translator.write(plans_address, isolation::plan(&steps, bounds).as_bytes())?;
    Ok(bounds.mask)
}

/// For `execve`.
pub fn forget() {
    LOGGED.lock().clear();
}

/// The runtime has just changed the program's pc, which was `from`.
pub fn note_transfer(local: &mut Local, how: &'static str, from: u64) {
    local.monitors.last_transfer = Some((how, from, local.context.registers.rip));
}

/// A client's text, kept to one line.
fn text_at(address: u64) -> String {
    let bytes = GuestMemory::Translator.read_c_string(address, LONGEST_TEXT).unwrap_or_default();
    let mut text = String::new();
    for character in String::from_utf8_lossy(&bytes).chars() {
        if character.is_control() {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

fn refuses_target(local: &mut Local, target: u64, kind: u64, block: u64, rsp: u64) -> bool {
    if handover::is_detour_at(local, target) {
        return false;
    }
    let Some(owner) = owner_of(target) else { return true };
    let mode = Mode::of_exit_target(enclave::config().flags);
    if mode != Mode::Off {
        let (how, place) = source_of(local, target, kind, block, rsp);
        let what = format!("{how} to {owner} ({target:#x})");
        violation(local, "exit-target", &what, place, mode == Mode::Stop);
    }
    // To translate code is to read it.
    mode == Mode::Stop || enclave::has(flags::ISOLATE)
}

/// `None` where a jump faults as it would on Linux. The host's map is unknown, so all that can be
/// the host's counts as its own.
fn owner_of(address: u64) -> Option<&'static str> {
    let config = enclave::config();
    match address {
        _ if address < config.code_cache.start || memory::is_public(address) => None,
        _ if address < config.code_cache.end => Some("the code cache"),
        _ if address < config.translator_heap.end => Some("the translator"),
        _ if address < config.enclave_size => Some("the runtime"),
        _ if address < END_OF_USER_SPACE => Some("host memory"),
        _ => None,
    }
}

fn source_of(local: &Local, target: u64, kind: u64, block: u64, rsp: u64) -> (&'static str, Place) {
    let program = GuestMemory::Program;
    match kind {
        transfer::RETURN => return ("`ret`", Place::Unknown),
        transfer::INDIRECT_JUMP => return ("`jmp`", Place::Unknown),
        transfer::INDIRECT_CALL => {
            return ("`call`", program.read_value(rsp).map_or(Place::Unknown, Place::Before));
        }
        _ => {}
    }
    let mut code = vec![0; program.readable(block, LONGEST_BLOCK) as usize];
    let direct = program.read(block, &mut code).ok();
    let direct = direct.and_then(|()| branch::leaving_run(&code, block, target));
    let noted = local.monitors.last_transfer.filter(|(.., to)| *to == target);
    direct
        .or(noted.map(|(how, from, _)| (how, from)))
        .map_or(("a jump", Place::Unknown), |(how, from)| (how, Place::At(from)))
}

/// If it stops the program, this returns only in a `vfork` child, whose thread must live on.
fn violation(local: &mut Local, monitor: &str, what: &str, place: Place, stops: bool) {
    let verdict = format!("monitor {monitor} {}", if stops { "stopped" } else { "saw" });
    let text = format!("{verdict} {what}");
    if stops || LOGGED.lock().insert((place, text.clone())) {
        match place {
            _ if !enclave::allows_diagnostics() => {
                host::log(format!("{verdict} the program").as_bytes());
            }
            Place::At(pc) => log_with_place(format!("{text} at "), pc),
            Place::Before(pc) => log_with_place(format!("{text} just before "), pc),
            Place::Unknown => host::log(text.as_bytes()),
        }
    }
    if stops {
        if !vfork::is_child() {
            lifecycle::exit_by_signal(Signal::SYS);
        }
        local.monitors.is_stopped = true;
        handover::abandon_program();
    }
}

pub fn log_with_place(text: String, pc: u64) {
    let file = memory::lock().region(pc).and_then(|(_, region)| region.backing.file().cloned());
    let Some(source) = file else {
        return host::log(format!("{text}{pc:#x}").as_bytes());
    };
    let path = &source.file.identity().path;
    Area::current().put(area::SERVICE, &[text.as_bytes(), path].concat());
    host::request(Op::LogPlace, &[text.len() as u64, path.len() as u64, source.offset_of(pc)]);
}
