//! The mode `host-words`: finds accesses to host memory that are not made of aligned words. On some
//! CPUs, those leak stale data (INTEL-SA-00615 and -00657).

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, OpAccess, Register};

use super::registers::{Cpu, RCX};

/// The address and the size of such an operand of the next instruction.
pub fn narrow_access(
    code: &[u8],
    cpu: &Cpu,
    is_inside: impl Fn(u64) -> bool,
) -> Option<(u64, u64)> {
    let instruction = Decoder::with_ip(64, code, cpu.rip, DecoderOptions::NONE).decode();
    let is_string = instruction.is_string_instruction();
    if is_string && instruction.has_rep_prefix() && cpu.gprs[RCX] == 0 {
        return None;
    }
    let value_of = |register: Register, _, _| match register {
        Register::FS => Some(cpu.fs_base),
        Register::GS => Some(cpu.gs_base),
        _ if register.is_segment_register() => Some(0),
        _ => register.is_gpr().then(|| cpu.gprs[register.number() % 16]),
    };
    let mut factory = InstructionInfoFactory::new();
    factory.info(&instruction).used_memory().iter().find_map(|operand| {
        let size = if is_string { instruction.memory_size() } else { operand.memory_size() };
        let (address, size) = (operand.virtual_address(0, value_of)?, size.size() as u64);
        let is_narrow = !(address | size).is_multiple_of(8);
        (is_narrow && operand.access() != OpAccess::NoMemAccess && !is_inside(address))
            .then_some((address, size))
    })
}
