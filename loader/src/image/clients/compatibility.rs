//! Whether a client can run in an enclave. This catches mistakes, which DynamoRIO would meet with
//! a crash. It is no defence: a client is measured and trusted, as the runtime is.

use super::linkage::{Import, Linkage};
use crate::image::code::symbols::{self, Names};
use crate::image::code::{Code, instructions, printable};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use object::LittleEndian as LE;
use object::elf;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use std::collections::{BTreeSet, HashSet};
use std::ops::RangeInclusive;

/// What is wrong, and the remedy.
type Incompatible = (String, &'static str);

const USE_THE_KIT: &str = "build it with the Makefile that `ratel client-kit DIR` writes";
const NO_LIBC: &str = "a client has no libc: use DynamoRIO's functions, such as dr_printf and \
    dr_global_alloc, and the Makefile that `ratel client-kit DIR` writes";
const NO_THREAD_LOCALS: &str = "use drmgr_register_tls_field in place of a thread-local variable";

/// DynamoRIO's OLDEST_COMPATIBLE_VERSION and its own.
const VERSIONS: RangeInclusive<i32> = 1100..=1190;
const LARGEST_IMAGE: u64 = 256 << 20;
const MOST_NAMES_SHOWN: usize = 8;

/// DynamoRIO's loader binds these to functions of its own, with libc's meaning.
const SUPPLIED: [&str; 19] = [
    "calloc",
    "free",
    "malloc",
    "memcmp",
    "memcpy",
    "memmove",
    "memset",
    "realloc",
    "strcasecmp",
    "strchr",
    "strcmp",
    "strdup",
    "strlen",
    "strncat",
    "strncmp",
    "strncpy",
    "strrchr",
    "strstr",
    "wcslen",
];

/// The beginnings of the names of functions that DynamoRIO exports, but that cannot work here.
const UNSUPPORTED: [(&str, &str); 7] = [
    ("dr_register_signal_event", SIGNALS),
    ("drmgr_register_signal_event", SIGNALS),
    ("dr_set_itimer", SIGNALS),
    ("dr_register_nudge_event", SIGNALS),
    ("dr_nudge_client", SIGNALS),
    ("dr_create_client_thread", "do the work in the program's threads, from an event"),
    ("dr_load_aux_library", "link that library's code into the client, so that it is measured"),
];
const SIGNALS: &str = "signals, timers and nudges are the runtime's, and never reach a client";

pub fn check<'a>(
    file: &'a [u8],
    translator: &Linkage,
    extensions: &[(&str, Linkage)],
) -> Result<Linkage<'a>, Incompatible> {
    let code = Code::parse(file).map_err(|why| (why.into(), USE_THE_KIT))?;
    let has = |kind| code.segments.iter().any(|segment| segment.p_type(LE) == kind);
    if code.header.e_type(LE) != elf::ET_DYN || has(elf::PT_INTERP) {
        return Err(("it is a program, not a shared library".into(), USE_THE_KIT));
    }
    let linkage =
        Linkage::of(&code).ok_or(("it has no section of dynamic symbols".into(), USE_THE_KIT))?;
    if has(elf::PT_TLS) {
        return Err((
            format!("it has thread-local variables{}", thread_locals(&code)),
            NO_THREAD_LOCALS,
        ));
    }
    check_imports(&code, &linkage, translator, extensions)?;
    check_exports(&code, &linkage)?;
    check_memory(&code, &linkage)?;
    check_instructions(&code)?;
    Ok(linkage)
}

/// From its first segment to the end of its last.
pub fn memory_size(code: &Code) -> u64 {
    let end = code.loads().map(|load| load.p_vaddr(LE) + load.p_memsz(LE)).max();
    end.unwrap_or(0) - code.loads().map(|load| load.p_vaddr(LE)).min().unwrap_or(0)
}

fn listed<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> String {
    let names: BTreeSet<_> = names.into_iter().collect();
    let shown = names.iter().take(MOST_NAMES_SHOWN).map(|name| format!("`{}`", printable(name)));
    let more = names.len().checked_sub(MOST_NAMES_SHOWN).filter(|more| *more > 0);
    shown.chain(more.map(|more| format!("and {more} more"))).collect::<Vec<_>>().join(", ")
}

fn thread_locals(code: &Code) -> String {
    let tables = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].map(|kind| symbols::table(code, kind));
    let names = listed(tables.into_iter().flatten().flat_map(|(entries, strings)| {
        let variables = entries.iter().filter(|entry| entry.st_type() == elf::STT_TLS);
        variables.map(|entry| symbols::name_at(strings, entry.st_name(LE) as usize))
    }));
    if names.is_empty() { names } else { format!(": {names}") }
}

fn check_imports(
    code: &Code,
    client: &Linkage,
    translator: &Linkage,
    extensions: &[(&str, Linkage)],
) -> Result<(), Incompatible> {
    let is_ours = |library: &[u8]| {
        library == b"libdynamorio.so"
            || extensions.iter().any(|(name, _)| name.as_bytes() == library)
    };
    let is_exported = |name: &[u8]| {
        translator.exports.contains_key(name)
            || extensions.iter().any(|(_, extension)| extension.exports.contains_key(name))
    };
    let is_supplied = |name: &[u8]| SUPPLIED.iter().any(|supplied| supplied.as_bytes() == name);
    let absent = client
        .imports
        .iter()
        .filter(|import| !is_exported(import.name) && !is_supplied(import.name));
    let tested = tested_imports(code);
    let is_optional = |import: &Import| import.is_weak && tested.contains(&import.index);
    let missing: Vec<_> =
        absent.filter(|import| !is_optional(import)).map(|import| import.name).collect();

    if missing.contains(&&b"__stack_chk_fail"[..]) {
        let what = "it imports `__stack_chk_fail`, and the stack protector needs a thread-local";
        return Err((what.into(), "compile it with -fno-stack-protector"));
    }
    let foreign = listed(client.libraries.iter().copied().filter(|library| !is_ours(library)));
    match (listed(missing), foreign) {
        (missing, foreign) if missing.is_empty() && foreign.is_empty() => {}
        (missing, foreign) if missing.is_empty() => {
            return Err((format!("it needs {foreign}"), "link it with -nostdlib and no -l option"));
        }
        (missing, foreign) => {
            let needs = if foreign.is_empty() { foreign } else { format!("needs {foreign} and ") };
            let what =
                format!("it {needs}imports {missing}, which DynamoRIO and its extensions lack");
            return Err((what, NO_LIBC));
        }
    }
    if let Some(name) = client.own_name.filter(|name| is_ours(name)) {
        return Err((format!("its soname {} is one of DynamoRIO's", listed([name])), "rename it"));
    }
    for Import { name, .. } in &client.imports {
        if let Some((_, help)) =
            UNSUPPORTED.iter().find(|(start, _)| name.starts_with(start.as_bytes()))
        {
            return Err((
                format!("it imports {}, which Ratel does not support", listed([*name])),
                help,
            ));
        }
    }
    Ok(())
}

/// The symbols whose address the code compares with null, as it does before it uses a weak one.
fn tested_imports(code: &Code) -> HashSet<usize> {
    let (mut tested, mut loaded) = (HashSet::new(), [None; 16]);
    let slot_of = |register: Register| {
        (register as usize).checked_sub(Register::RAX as usize).filter(|at| *at < 16)
    };
    instructions::sweep(code, &symbols::all(code), |_, instruction| {
        let place =
            instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address());
        match (instruction.mnemonic(), slot_of(instruction.op0_register())) {
            (Mnemonic::Cmp | Mnemonic::Test, None) => tested.extend(place),
            (Mnemonic::Cmp | Mnemonic::Test, Some(slot)) => tested.extend(loaded[slot]),
            (Mnemonic::Mov, Some(slot)) => loaded[slot] = place,
            (Mnemonic::Call | Mnemonic::Ret, _) => loaded = [None; 16],
            (_, Some(slot)) => loaded[slot] = None,
            (_, None) => {}
        }
    });
    // `.rela.dyn` comes first. Those after it are for calls alone.
    let relocations = code.sections.iter().find_map(|section| section.rela(LE, code.bytes).ok()?);
    (relocations.map_or(&[][..], |(relocations, _)| relocations).iter())
        .filter(|relocation| tested.contains(&relocation.r_offset.get(LE)))
        .map(|relocation| relocation.r_sym(LE, false) as usize)
        .collect()
}

fn check_exports(code: &Code, client: &Linkage) -> Result<(), Incompatible> {
    let export = |name: &str, help| {
        client.exports.get(name.as_bytes()).ok_or((format!("it does not export `{name}`"), help))
    };
    export(
        "dr_client_main",
        "define DR_EXPORT void dr_client_main(client_id_t, int, const char *[])",
    )?;
    let help = "include the dr_api.h that `ratel client-kit DIR` writes";
    let address = export("_USES_DR_VERSION_", help)?.st_value(LE);
    let bytes = code.loads().find_map(|load| load.data_range(LE, code.bytes, address, 4).ok()?);
    match bytes.and_then(<[u8]>::first_chunk).map_or(0, |bytes| i32::from_le_bytes(*bytes)) {
        version if VERSIONS.contains(&version) => Ok(()),
        version => {
            let (oldest, newest) = VERSIONS.into_inner();
            Err((format!("its `_USES_DR_VERSION_` is {version}, not {oldest} to {newest}"), help))
        }
    }
}

fn check_memory(code: &Code, client: &Linkage) -> Result<(), Incompatible> {
    if client.relocates_code {
        return Err(("its code has relocations".into(), "compile it with -fPIC"));
    }
    if code.loads().any(|load| load.p_flags(LE).contains(elf::PF_W | elf::PF_X)) {
        return Err(("a segment is both writable and executable".into(), USE_THE_KIT));
    }
    if memory_size(code) > LARGEST_IMAGE {
        let what = format!("its segments take more than {}M", LARGEST_IMAGE >> 20);
        return Err((what, "allocate large arrays with dr_global_alloc"));
    }
    Ok(())
}

fn check_instructions(code: &Code) -> Result<(), Incompatible> {
    let (symbols, mut first) = (symbols::all(code), None);
    instructions::sweep(code, &symbols, |place, instruction| {
        if first.is_none() {
            first = remedy_for(instruction).map(|help| (place.start, *instruction, help));
        }
    });
    let Some((offset, instruction, help)) = first else { return Ok(()) };
    let symbol = Names::new(&symbols).at(offset).map(|symbol| format!(" ({symbol})"));
    let (text, symbol) = (instructions::text(&instruction), symbol.unwrap_or_default());
    Err((format!("its code holds `{text}` at {:#x}{symbol}", instruction.ip()), help))
}

fn remedy_for(instruction: &Instruction) -> Option<&'static str> {
    if instruction.segment_prefix() == Register::FS {
        let is_gate = instruction.mnemonic() == Mnemonic::Jmp
            && instruction.op0_kind() == OpKind::Memory
            && instruction.memory_base() == Register::None
            && instruction.memory_displacement64() == 0;
        return (!is_gate).then_some(
            "FS is the runtime's: use no thread-local variable, and compile with -fno-stack-protector",
        );
    }
    instructions::rewritten(instruction).map(|name| match name {
        "syscall" => "a client runs untranslated: use DynamoRIO's functions, such as dr_open_file",
        "cpuid" => "a client runs untranslated: use proc_has_feature",
        "rdtsc" | "rdtscp" => "a client runs untranslated: use dr_get_microseconds",
        _ => "a client runs untranslated, and an enclave cannot run this instruction: remove it",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::parts;

    /// They use the signal event, which does no harm: it never comes.
    #[test]
    fn the_extensions_are_otherwise_fit() {
        let all: Vec<_> =
            parts::EXTENSIONS.iter().map(|(name, file)| (*name, Linkage::of_known(file))).collect();
        for (debug, (name, file)) in [false, true]
            .into_iter()
            .flat_map(|debug| parts::EXTENSIONS.iter().map(move |extension| (debug, extension)))
        {
            let (code, mut linkage) = (Code::parse(file).unwrap(), Linkage::of_known(file));
            linkage.own_name = None;
            linkage.imports.retain(|import| !import.name.ends_with(b"_register_signal_event"));
            let translator = Linkage::of_known(parts::translator(debug));
            assert_eq!(check_imports(&code, &linkage, &translator, &all), Ok(()), "{name}");
            assert_eq!(
                check_memory(&code, &linkage).and(check_instructions(&code)),
                Ok(()),
                "{name}"
            );
        }
    }
}
