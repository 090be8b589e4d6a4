//! What happens when the program breaks a monitor's rule, and the rule on where it may jump.

use super::DYNAMORIO;
use alloc::collections::BTreeSet;
use alloc::{format, string::String, vec};
use ratel_abi::config::{Mode, flags};
use ratel_abi::gate::{self, transfer};
use ratel_abi::isolation::Step;
use ratel_abi::ocall;
use ratel_platform::Mutex;
use ratel_syscalls::{Call, Errno, ProgramMemory};
use ratel_task::signals::{Signal, translator};
use ratel_task::{Task, ThreadState, lifecycle};
use ratel_x86::branch;
use ratel_x86::isolation::{self, Bounds};
use zerocopy::IntoBytes;

const LONGEST_TEXT: usize = 512;
const LONGEST_BLOCK: u64 = 4096;
const END_OF_USER_SPACE: u64 = 1 << 47;

/// What has been logged, and where.
pub type Logged = Mutex<BTreeSet<(Place, String)>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    At(u64),
    Before(u64),
    Unknown,
}

/// The gate's calls that concern the monitors.
pub fn call(task: Task, local: &mut ThreadState, call: &Call) -> Result<u64, Errno> {
    let [first, second, third, fourth, ..] = call.args;
    match call.number {
        gate::VIOLATION => {
            let what = format!("`{}`", text_at(task, second));
            violation(task, local, &text_at(task, first), &what, Place::At(third), fourth != 0);
            Ok(0)
        }
        gate::FOREIGN_TARGET => {
            Ok(refuses_target(task, local, first, second, third, fourth).into())
        }
        gate::PLAN_CHECKS => plan_checks(task, first, second, third),
        _ => Err(Errno::ENOSYS),
    }
}

fn plan_checks(
    task: Task,
    steps_address: u64,
    plans_address: u64,
    count: u64,
) -> Result<u64, Errno> {
    let mut steps = vec![Step::default(); count as usize];
    task.translator_memory().read(steps_address, steps.as_mut_bytes())?;
    let bounds = Bounds::new(task.host.config);
    task.translator_memory().write(plans_address, isolation::plan(&steps, bounds).as_bytes())?;
    Ok(bounds.mask)
}

/// A client's text, kept to one line.
fn text_at(task: Task, address: u64) -> String {
    let bytes = task.translator_memory().read_c_string(address, LONGEST_TEXT).unwrap_or_default();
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

fn refuses_target(
    task: Task,
    local: &mut ThreadState,
    target: u64,
    kind: u64,
    block: u64,
    rsp: u64,
) -> bool {
    if translator::is_trampoline_at(task, local, target) {
        return false;
    }
    let Some(owner) = owner_of(task, target) else { return true };
    let mode = Mode::of_exit_target(task.host.config.flags);
    if mode != Mode::Off {
        let (how, place) = source_of(task, local, target, kind, block, rsp);
        let what = format!("{how} to {owner} ({target:#x})");
        violation(task, local, "exit-target", &what, place, mode == Mode::Stop);
    }
    // To translate code is to read it.
    mode == Mode::Stop || task.host.has(flags::ISOLATE)
}

/// `None` where a jump faults as it would on Linux. The host's map is unknown, so all that can be
/// the host's counts as its own.
fn owner_of(task: Task, address: u64) -> Option<&'static str> {
    let config = task.host.config;
    match address {
        _ if address < config.code_cache.start || task.host.is_public(address) => None,
        _ if address < config.code_cache.end => Some("the code cache"),
        _ if address < config.translator_heap.end => Some("the translator"),
        _ if address < config.enclave_size => Some("the runtime"),
        _ if address < END_OF_USER_SPACE => Some("host memory"),
        _ => None,
    }
}

fn source_of(
    task: Task,
    local: &ThreadState,
    target: u64,
    kind: u64,
    block: u64,
    rsp: u64,
) -> (&'static str, Place) {
    let program = task.memory();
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
    let noted = local.last_transfer.filter(|(.., to)| *to == target);
    direct
        .or(noted.map(|(how, from, _)| (how, from)))
        .map_or(("a jump", Place::Unknown), |(how, from)| (how, Place::At(from)))
}

/// If it stops the program, this returns only in a `vfork` child, whose thread must live on.
fn violation(
    task: Task,
    local: &mut ThreadState,
    monitor: &str,
    what: &str,
    place: Place,
    stops: bool,
) {
    let verdict = format!("monitor {monitor} {}", if stops { "stopped" } else { "saw" });
    let text = format!("{verdict} {what}");
    if stops || DYNAMORIO.logged.lock(task.host).insert((place, text.clone())) {
        match place {
            _ if !task.host.allows_diagnostics() => {
                task.host.log(format!("{verdict} the program").as_bytes());
            }
            Place::At(pc) => log_with_place(task, format!("{text} at "), pc),
            Place::Before(pc) => log_with_place(task, format!("{text} just before "), pc),
            Place::Unknown => task.host.log(text.as_bytes()),
        }
    }
    if stops {
        if !task.host.is_vfork_child() {
            lifecycle::exit_by_signal(task, Signal::SYS);
        }
        local.is_stopped = true;
        translator::abandon_program(task);
    }
}

pub fn log_with_place(task: Task, text: String, pc: u64) {
    let file =
        task.kernel.space.lock().region(pc).and_then(|(_, region)| region.backing.file().cloned());
    let Some(source) = file else {
        return task.host.log(format!("{text}{pc:#x}").as_bytes());
    };
    let path = &source.file.identity().path;
    task.host.put(&[text.as_bytes(), path].concat());
    task.host.call_unchecked(ocall::LogPlace {
        text_length: text.len(),
        path_length: path.len(),
        offset: source.offset_of(pc),
    });
}
