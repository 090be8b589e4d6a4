//! The code is only decoded here. `tests/programs/insn_random_code.c` runs it.

use super::*;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::cell::RefCell;
use std::collections::HashMap;

const CODE: u64 = 0x7000_0000_0000;
/// Within reach of the cache, below 2 GiB, and neither.
const PLACES: [u64; 3] = [CODE - (1 << 30), 0x40_0000, 0x1234_0000_0000];
const BASE_SLOTS: [u32; 2] = [0x100, 0x108];
const BASES: [u64; 2] = [0x1111_0000_0000, 0x2222_0000_0000];
const OPTIONS: Options = Options {
    is_debugged: false,
    short_gate: Some((8, 0x1000)),
    has_timestamp: true,
    uses_loop: false,
    counter: None,
    mask: None,
};

/// One page of a program.
struct Program(u64, RefCell<Vec<u8>>);

impl System for Program {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let page = self.1.borrow();
        page[(address - self.0) as usize..]
            .get(..into.len())
            .map(|it| into.copy_from_slice(it))
            .is_some()
    }

    fn values<T: Copy + Default>(&self, _: u64, count: usize) -> &'static mut [T] {
        vec![T::default(); count].leak()
    }

    fn commit(&self, _: u64, _: u64, _: bool) {}

    fn plan_checks(&self, _: &[Step], _: &mut [Plan]) {
        unreachable!("nothing here isolates")
    }
}

fn new_cache(options: Options) -> Cache<Program> {
    let setup = Setup {
        code: [CODE, CODE + (256 << 10)],
        heap: [1 << 40, (1 << 40) + (1 << 20)],
        miss: CODE - 0x1000,
        segment_bases: BASE_SLOTS,
        program_end: CODE,
    };
    Cache::new(Program(0, RefCell::default()), setup, options)
}

/// The rest of the page is INT3, which is special.
fn load(cache: &mut Cache<Program>, page: u64, code: &[u8]) {
    let mut bytes = code.to_vec();
    bytes.resize(PAGE_SIZE as usize, 0xcc);
    cache.system = Program(page, bytes.into());
    cache.clear();
    cache.admit(page, Access::Watched).unwrap();
}

fn enter(cache: &mut Cache<Program>, pc: u64) -> Option<u64> {
    match cache.resolve(Miss::Entry(pc)).1 {
        Outcome::Code(code) => Some(code),
        _ => None,
    }
}

fn decoded(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter()
}

fn translation(cache: &Cache<Program>, code: u64) -> impl Iterator<Item = Instruction> {
    decoded(&cache.code[(code - cache.code.start) as usize..], code)
}

/// Enough of a CPU for the instructions that translation adds around a memory operand.
#[derive(Clone, PartialEq)]
struct Machine {
    registers: Registers,
    slots: HashMap<u32, u64>,
}

impl Machine {
    fn new() -> Self {
        let general = core::array::from_fn(|number| 0x10_0001 << number);
        Self {
            registers: Registers { general, flags: 0 },
            slots: BASE_SLOTS.into_iter().zip(BASES).collect(),
        }
    }

    fn address(&self, instruction: &Instruction) -> Option<u64> {
        let operand =
            (0..instruction.op_count()).find(|it| instruction.op_kind(*it) == OpKind::Memory)?;
        instruction.virtual_address(operand, 0, |register, _, _| {
            Some(match register {
                Register::FS => BASES[0],
                Register::GS => BASES[1],
                _ if register.is_gpr() => self.registers.general[register.full_register().number()],
                _ if register.is_segment_register() => 0,
                // A vector of indices.
                _ => register.number() as u64,
            })
        })
    }

    fn run_added(&mut self, instruction: &Instruction) {
        let (slot, general) = (instruction.memory_displacement32(), self.registers.general);
        let value = match (instruction.mnemonic(), instruction.op1_kind()) {
            (Mnemonic::Mov, OpKind::Register) => {
                self.slots.insert(slot, general[instruction.op1_register().number()]);
                return;
            }
            (Mnemonic::Mov, OpKind::Memory) => self.slots[&slot],
            (Mnemonic::Mov, _) => instruction.immediate64(),
            _ => self.address(instruction).unwrap(),
        };
        self.registers.general[instruction.op0_register().number()] = value;
    }
}

/// Gives whether the instruction is one whose operand has to be moved.
fn check_operand(cache: &mut Cache<Program>, pc: u64, bytes: &[u8]) -> bool {
    let original = decoded(bytes, pc).next().unwrap();
    let is_moved = original.is_ip_rel_memory_operand()
        || matches!(original.segment_prefix(), Register::FS | Register::GS);
    let (start, mut machine) = (Machine::new(), Machine::new());
    if original.is_invalid() || original.flow_control() != FlowControl::Next || !is_moved {
        return false;
    }
    load(cache, pc, &bytes[..original.len()]);
    let Some(code) = enter(cache, pc) else { return false };
    let step = cache.steps_of(0).next().unwrap();
    let all = Vec::from_iter(translation(cache, code).take_while(|it| it.ip() < code + step.size));
    let own = all.len().saturating_sub(2);
    for (index, instruction) in all.iter().enumerate() {
        let mut registers = machine.registers;
        let recovered =
            cache.recover(instruction.ip(), &mut registers, &|slot| machine.slots[&slot]);
        assert_eq!(recovered.pc, if index > own { original.next_ip() } else { pc }, "{bytes:x?}");
        assert_eq!(registers, start.registers, "{bytes:x?}");
        if index != own {
            machine.run_added(instruction);
            continue;
        }
        assert_eq!(instruction.code(), original.code(), "{bytes:x?}");
        for operand in 0..original.op_count() {
            assert_eq!(
                instruction.op_register(operand),
                original.op_register(operand),
                "{bytes:x?}"
            );
            assert_eq!(
                instruction.try_immediate(operand).ok(),
                original.try_immediate(operand).ok()
            );
            let register = original.op_register(operand).full_register();
            let is_kept = |number: usize| {
                machine.registers.general[number] == start.registers.general[number]
            };
            assert!(!register.is_gpr() || is_kept(register.number()), "{bytes:x?}");
        }
        if !matches!(original.mnemonic(), Mnemonic::Lea | Mnemonic::Nop | Mnemonic::Reservednop) {
            assert_eq!(machine.address(instruction), start.address(&original), "{bytes:x?}");
        }
    }
    assert_eq!(machine.registers, start.registers, "{bytes:x?}");
    true
}

#[test]
fn a_moved_operand_names_the_same_memory_and_can_be_undone_at_each_instruction() {
    let (mut cache, mut random, mut checked) = (new_cache(OPTIONS), fastrand::Rng::with_seed(1), 0);
    let escapes: [&[u8]; 8] =
        [b"", b"\x0f", b"\x48", b"\x47\x0f", b"\x66\x0f\x38", b"\xc5", b"\xc4", b"\x62"];
    for _ in 0..60_000 {
        let prefix = random.choice([&b""[..], b"\x64", b"\x65"]).unwrap();
        let escape = random.choice(escapes).unwrap();
        let mut rest = [0; 15].map(|_| random.u8(..));
        let modrm = match escape {
            b"\xc5" => 2,
            b"\xc4" => (rest[0] = rest[0] & 0xe0 | random.u8(1..4), 3).1,
            b"\x62" => (rest[0] = rest[0] & 0xf0 | random.u8(1..4), 4).1,
            _ => 1,
        };
        if prefix.is_empty() {
            rest[modrm] = rest[modrm] & 0x38 | 5;
        }
        let bytes = [prefix, escape, &rest].concat();
        checked += usize::from(check_operand(&mut cache, random.choice(PLACES).unwrap(), &bytes));
    }
    assert!(checked > 8000, "only {checked} were moved");
}

/// Functions of 64 bytes, each of which gives its number.
fn functions(count: u8) -> Vec<u8> {
    (0..count)
        .flat_map(|number| [&[0xb8, number, 0, 0, 0, 0xc3][..], &[0xcc; 58]].concat())
        .collect()
}

#[test]
fn a_change_gives_up_only_the_runs_whose_bytes_differ() {
    let (mut cache, page) = (new_cache(OPTIONS), PLACES[0]);
    load(&mut cache, page, &functions(64));
    let mut rewrite = |function: usize, value| {
        cache.invalidate(page..page + 1);
        cache.system.1.borrow_mut()[64 * function + 1] = value;
        assert_eq!(cache.resolve(Miss::Entry(page)).1, Outcome::NeedsPage(page));
        cache.admit(page, Access::Watched).unwrap();
        let all = Vec::from_iter((0..64).map(|it| enter(&mut cache, page + 64 * it).unwrap()));
        assert_eq!(translation(&cache, all[function]).next().unwrap().immediate32(), value.into());
        all
    };
    rewrite(0, 100);
    let (before, after) = (rewrite(1, 101), rewrite(7, 107));
    assert_eq!(Vec::from_iter((0..64).filter(|it| before[*it] != after[*it])), [7]);
}

#[test]
fn a_full_cache_says_so_and_has_room_once_it_is_cleared() {
    let (mut cache, page) = (new_cache(OPTIONS), PLACES[0]);
    load(&mut cache, page, &functions(1));
    let failure = (0..100_000u32).find_map(|value| {
        cache.invalidate(page..page + 1);
        cache.system.1.borrow_mut()[1..5].copy_from_slice(&value.to_le_bytes());
        cache.admit(page, Access::Watched).unwrap();
        Some(cache.resolve(Miss::Entry(page)).1).filter(|it| !matches!(it, Outcome::Code(_)))
    });
    assert_eq!(failure, Some(Outcome::Full));
    load(&mut cache, page, &functions(1));
    assert!(enter(&mut cache, page).is_some());
}

fn any_instruction() -> impl Strategy<Value = Vec<u8>> {
    let whole: &[&[u8]] = &[
        b"\x90",
        b"\x48\x01\xc8",
        b"\x48\x8b\x05\x10\0\0\0",
        b"\x64\x48\x8b\x04\x25\x28\0\0\0",
        b"\xc3",
        b"\xc2\x08\0",
        b"\xff\xd0",
        b"\xff\x24\xc8",
        b"\xe8\x40\0\0\0",
        b"\x0f\x05",
        b"\x0f\xa2",
    ];
    let branch = (prop::sample::select(&[0x74, 0xeb, 0xe3][..]), any::<u8>());
    prop_oneof![
        3 => prop::sample::select(whole).prop_map(<[u8]>::to_vec),
        1 => branch.prop_map(|(opcode, distance)| vec![opcode, distance]),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_branch_leaves_the_cache_and_each_lands_on_an_instruction(
        program in prop::collection::vec(any_instruction(), 1..120),
        (uses_loop, counts, is_writable) in any::<(bool, bool, bool)>(),
        page in prop::sample::select(&PLACES[..]),
    ) {
        let mut cache = new_cache(Options { uses_loop, counter: counts.then_some(16), ..OPTIONS });
        let bytes = program.concat();
        load(&mut cache, page, &bytes);
        cache.admit(page, if is_writable { Access::Writable } else { Access::Watched }).unwrap();
        let starts = Vec::from_iter(decoded(&bytes, page).map(|it| it.ip()));
        for pc in starts.iter().step_by(5) {
            cache.resolve(Miss::Indirect(*pc));
        }
        for link in 0..cache.links.len() as u32 {
            if starts.contains(&cache.links[link as usize].target()) {
                cache.resolve(Miss::Link(link));
            }
        }
        let all = Vec::from_iter(translation(&cache, cache.code.start));
        // The NOPs between two runs are never run.
        let may_run = |it: &&Instruction| it.ip() >= cache.routines.end && it.mnemonic() != Mnemonic::Nop;
        for instruction in all.iter().filter(may_run) {
            let is_copied = ![Mnemonic::Ret, Mnemonic::Call, Mnemonic::Syscall, Mnemonic::Cpuid]
                .contains(&instruction.mnemonic());
            prop_assert!(is_copied, "{:?}", instruction.code());
            if instruction.op0_kind() == OpKind::NearBranch64 {
                let target = instruction.near_branch_target();
                let is_stub = (cache.stubs.start..cache.stubs.end()).contains(&target);
                prop_assert!(is_stub || all.binary_search_by_key(&target, Instruction::ip).is_ok());
            }
            let mut registers = Registers { general: [page; 16], flags: 0 };
            let pc = cache.recover(instruction.ip(), &mut registers, &|_| page).pc;
            prop_assert!(pc.abs_diff(page) < 2 * PAGE_SIZE || pc == 0x1000);
        }
    }
}
