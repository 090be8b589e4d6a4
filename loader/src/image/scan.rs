//! What `ratel scan` finds in one file.

use crate::image::code::patterns::{self, Pattern};
use crate::image::code::symbols::{self, Names};
use crate::image::code::{Code, instructions};
use iced_x86::Instruction;
use std::collections::BTreeMap;

pub struct Scan<'a> {
    /// In the file's order.
    pub findings: Vec<(Pattern, Role)>,
    pub rewritten: BTreeMap<&'static str, u64>,
    pub names: Names<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Intended,
    /// It starts within this instruction, and may end in a later one.
    Inside(Instruction),
    Data,
}

impl<'a> Scan<'a> {
    pub fn of(code: &Code<'a>) -> Self {
        let symbols = symbols::all(code);
        let mut findings: Vec<_> =
            patterns::find(code).into_iter().map(|pattern| (pattern, Role::Data)).collect();
        let mut rewritten = BTreeMap::new();
        let mut waiting = findings.iter_mut().peekable();
        instructions::sweep(code, &symbols, |place, instruction| {
            if let Some(name) = instructions::rewritten(instruction) {
                *rewritten.entry(name).or_default() += 1;
            }
            while let Some((pattern, role)) = waiting.next_if(|(next, _)| next.offset < place.end) {
                match code.bytes.get(place.start..pattern.offset) {
                    None => {}
                    Some([]) => *role = Role::Intended,
                    Some(_) if instruction.is_invalid() => {}
                    Some(before) if before.iter().all(is_prefix) => *role = Role::Intended,
                    Some(_) => *role = Role::Inside(*instruction),
                }
            }
        });
        let names = Names::new(if findings.is_empty() { &[] } else { &symbols });
        Self { findings, rewritten, names }
    }
}

fn is_prefix(byte: &u8) -> bool {
    matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67)
}
