//! What a shared library gives and takes.

use crate::image::code::Code;
use crate::image::code::symbols::{self, name_at};
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::read::elf::{Dyn, ProgramHeader, Sym};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone)]
pub struct Linkage<'a> {
    pub exports: BTreeMap<&'a [u8], &'a Sym64<LE>>,
    pub imports: Vec<Import<'a>>,
    /// Those of DT_NEEDED.
    pub libraries: BTreeSet<&'a [u8]>,
    pub own_name: Option<&'a [u8]>,
    pub relocates_code: bool,
}

#[derive(Clone)]
pub struct Import<'a> {
    pub name: &'a [u8],
    pub index: usize,
    pub is_weak: bool,
}

impl<'a> Linkage<'a> {
    pub fn of(code: &Code<'a>) -> Option<Self> {
        let (entries, strings) = symbols::table(code, elf::SHT_DYNSYM)?;
        let segment = code.segments.iter().find(|segment| segment.p_type(LE) == elf::PT_DYNAMIC)?;
        let dynamic = segment.dynamic(LE, code.bytes).ok()??;
        let values = |tag| {
            let entries = dynamic.iter().take_while(|entry| entry.d_tag(LE) != elf::DT_NULL);
            entries.filter(move |entry| entry.d_tag(LE) == tag).map(|entry| entry.d_val(LE))
        };
        let names = |tag| values(tag).map(|offset| name_at(strings, offset as usize));
        let mut linkage = Self {
            exports: BTreeMap::new(),
            imports: Vec::new(),
            libraries: names(elf::DT_NEEDED).collect(),
            own_name: names(elf::DT_SONAME).next(),
            relocates_code: values(elf::DT_TEXTREL).next().is_some(),
        };
        for (index, entry) in entries.iter().enumerate().skip(1) {
            let name = name_at(strings, entry.st_name(LE) as usize);
            if entry.is_undefined(LE) {
                linkage.imports.push(Import { name, index, is_weak: entry.is_weak() });
            } else {
                linkage.exports.insert(name, entry);
            }
        }
        Some(linkage)
    }

    /// For a library that is built in, or has been found compatible.
    pub fn of_known(file: &'a [u8]) -> Self {
        Code::parse(file).ok().and_then(|code| Self::of(&code)).expect("a sound library")
    }

    pub fn uses(&self, name: &str, library: &Linkage) -> bool {
        self.libraries.contains(name.as_bytes())
            || self.imports.iter().any(|import| library.exports.contains_key(import.name))
    }
}
