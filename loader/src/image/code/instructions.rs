//! The instructions that a file's author meant: a linear sweep, which starts again at each section
//! and symbol.

use super::Code;
use super::symbols::Symbol;
use iced_x86::{Decoder, DecoderOptions, FastFormatter, Instruction, Mnemonic, Register};
use object::LittleEndian as LE;
use object::elf;
use object::read::elf::{FileHeader, SectionHeader};
use rangemap::{RangeMap, RangeSet};
use std::ops::Range;

/// Shows each instruction with its bytes, in the file's order. They end early at a symbol.
pub fn sweep(code: &Code, symbols: &[Symbol], mut visit: impl FnMut(Range<usize>, &Instruction)) {
    let segments: RangeMap<usize, u64> =
        code.executable_segments().map(|segment| (code.part(&segment), segment.bias)).collect();
    let sections: Vec<Range<usize>> = (code.sections.iter())
        .filter(|section| section.sh_flags(LE).contains(elf::SHF_EXECINSTR))
        .filter_map(|section| {
            let size = section.data(LE, code.bytes).ok()?.len();
            let start = section.sh_offset(LE) as usize;
            (size > 0).then(|| start..start + size)
        })
        .collect();
    let mut text: RangeSet<usize> = match sections[..] {
        [] => segments.iter().map(|(part, _)| part.clone()).collect(),
        _ => sections.iter().cloned().collect(),
    };
    for symbol in symbols.iter().filter(|symbol| symbol.is_data && symbol.has_size) {
        text.remove(symbol.extent.clone());
    }

    let entry = code.header.e_entry(LE);
    let holder = code.executable_segments().find(|segment| segment.addresses.contains(&entry));
    let mut restarts: Vec<usize> = (sections.iter().map(|section| section.start))
        .chain(symbols.iter().map(|symbol| symbol.extent.start))
        .chain(holder.map(|segment| entry.wrapping_sub(segment.bias) as usize))
        .collect();
    restarts.sort_unstable();
    let mut restarts = restarts.into_iter().peekable();

    let mut decoder = Decoder::new(64, code.bytes, DecoderOptions::NONE);
    let mut instruction = Instruction::default();
    for (part, bias) in segments.iter() {
        for range in text.overlapping(part) {
            let (mut at, end) = (range.start.max(part.start), range.end.min(part.end));
            while at < end {
                while restarts.next_if(|restart| *restart <= at).is_some() {}
                decoder.set_position(at).expect("the range lies in the file");
                decoder.set_ip(bias.wrapping_add(at as u64));
                decoder.decode_out(&mut instruction);
                let length = if instruction.is_invalid() { 1 } else { instruction.len() };
                let next = (at + length).min(end).min(*restarts.peek().unwrap_or(&end));
                visit(at..next, &instruction);
                at = next;
            }
        }
    }
}

/// The name of an instruction that never runs as it is. `docs/internals/translator.md` lists them.
pub fn rewritten(instruction: &Instruction) -> Option<&'static str> {
    use Mnemonic::*;
    let is_segment = |register| (Register::ES..=Register::GS).contains(&register);
    let is_far = || {
        use iced_x86::Code::*;
        [Jmp_m1616, Jmp_m1632, Jmp_m1664, Call_m1616, Call_m1632, Call_m1664]
            .contains(&instruction.code())
    };
    Some(match instruction.mnemonic() {
        Syscall => "syscall",
        Cpuid => "cpuid",
        Rdtsc => "rdtsc",
        Rdtscp => "rdtscp",
        Rdfsbase => "rdfsbase",
        Rdgsbase => "rdgsbase",
        Wrfsbase => "wrfsbase",
        Wrgsbase => "wrgsbase",
        Mov | Pop if is_segment(instruction.op0_register()) => "segment load",
        Lss | Lfs | Lgs => "segment load",
        Sgdt => "sgdt",
        Sidt => "sidt",
        Sldt => "sldt",
        Str => "str",
        Smsw => "smsw",
        In | Insb | Insw | Insd => "in",
        Out | Outsb | Outsw | Outsd => "out",
        Rdpmc => "rdpmc",
        Sysret | Sysretq => "sysret",
        Sysexit | Sysexitq => "sysexit",
        Sysenter => "sysenter",
        Int | Int1 => "int",
        Enclu => "enclu",
        Encls => "encls",
        Enclv => "enclv",
        Getsec | Getsecq => "getsec",
        Vmcall => "vmcall",
        Vmmcall => "vmmcall",
        Vmfunc => "vmfunc",
        Rdpkru => "rdpkru",
        Wrpkru => "wrpkru",
        Xrstor | Xrstor64 => "xrstor",
        Iret | Iretd | Iretq => "iret",
        Retf => "far transfer",
        Jmp | Call if is_far() => "far transfer",
        _ => return None,
    })
}

pub fn text(instruction: &Instruction) -> String {
    let (mut formatter, mut text) = (FastFormatter::new(), String::new());
    let options = formatter.options_mut();
    options.set_use_hex_prefix(true);
    options.set_uppercase_hex(false);
    options.set_space_after_operand_separator(true);
    formatter.format(instruction, &mut text);
    text
}
