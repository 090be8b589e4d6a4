//! Builds and takes down the frame that Linux puts on the stack for a signal handler.

use super::{SigAction, SigInfo};
use alloc::boxed::Box;
use core::mem::offset_of;
use linux_raw_sys::general::{MINSIGSTKSZ, SA_ONSTACK, SS_AUTODISARM, SS_DISABLE, SS_ONSTACK};
use ratel_sgx_arch::xfrm::{AMX, TILE_CONFIG, TILE_DATA, X87_SSE};
use ratel_syscalls::{Errno, ProgramMemory};
use ratel_x86::context::{
    Context, DIRECTION_FLAG, ExtendedState, Registers, XSAVE_MASK, XSAVE_SIZE,
};
use ratel_x86::tiles::{self, Tiles};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const RED_ZONE: u64 = 128;
const XSTATE_MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
const LEGACY_STATE_SIZE: usize = 512;
/// What Linux allows for a frame, besides its XSAVE image.
const FRAME_OVERHEAD: u64 = 944;
/// UC_FP_XSTATE, UC_SIGCONTEXT_SS and UC_STRICT_RESTORE_SS.
const UC_FLAGS: u64 = 7;
/// Linux's user CS in the first word, and its SS in the fourth.
const SELECTORS: [u16; 4] = [0x33, 0, 0, 0x2b];
/// CF, PF, AF, ZF, SF, DF, OF and AC: what a frame may change. An enclave cannot set TF.
const RESTORED_FLAGS: u64 = 0x4_0cd5;

/// `stack_t`
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AlternateStack {
    pub base: u64,
    pub flags: u32,
    padding: u32,
    pub size: u64,
}

impl AlternateStack {
    fn holds(&self, rsp: u64) -> bool {
        rsp > self.base && rsp - self.base <= self.size
    }

    /// As `sigaltstack` reports it to a thread at `rsp`.
    pub fn seen_from(&self, rsp: u64) -> Self {
        let state = match self.size {
            0 => SS_DISABLE,
            _ if self.is_in_use(rsp) => SS_ONSTACK,
            _ => 0,
        };
        Self { flags: state | self.flags, ..*self }
    }

    /// A stack that disarms itself is by definition never in use.
    fn is_in_use(&self, rsp: u64) -> bool {
        self.flags & SS_AUTODISARM == 0 && self.holds(rsp)
    }

    pub fn replace(&mut self, new: Self, rsp: u64) -> Result<(), Errno> {
        if self.is_in_use(rsp) {
            return Err(Errno::EPERM);
        }
        *self = match new.flags & !SS_AUTODISARM {
            SS_DISABLE => Self::default(),
            0 | SS_ONSTACK if new.size < MINSIGSTKSZ.into() => return Err(Errno::ENOMEM),
            0 | SS_ONSTACK => Self { flags: new.flags & SS_AUTODISARM, padding: 0, ..new },
            _ => return Err(Errno::EINVAL),
        };
        Ok(())
    }
}

/// What a frame says about the exception that caused it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trap {
    pub vector: u8,
    pub error_code: u32,
    pub address: u64,
}

/// `ucontext_t`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UserContext {
    flags: u64,
    link: u64,
    stack: AlternateStack,
    registers: [u64; 18],
    selectors: [u16; 4],
    error_code: u64,
    vector: u64,
    old_mask: u64,
    fault_address: u64,
    extended_state: u64,
    reserved: [u64; 8],
    mask: u64,
}

impl UserContext {
    pub fn registers(&self) -> Registers {
        let mut registers = Registers::default();
        for (register, value) in in_frame_order(&mut registers).into_iter().zip(self.registers) {
            *register = value;
        }
        registers
    }

    pub fn set_registers(&mut self, mut registers: Registers) {
        self.registers = in_frame_order(&mut registers).map(|register| *register);
    }

    pub fn trap(&self) -> Trap {
        let (vector, error_code) = (self.vector as u8, self.error_code as u32);
        Trap { vector, error_code, address: self.fault_address }
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    restorer: u64,
    context: UserContext,
    info: SigInfo,
}

/// The registers in the order of `struct sigcontext`.
fn in_frame_order(registers: &mut Registers) -> [&mut u64; 18] {
    let Registers {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rflags,
        rip,
    } = registers;
    [r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, rflags]
}

/// AT_MINSIGSTKSZ
pub fn largest_size(xfrm: u64) -> u64 {
    ExtendedState::size(xfrm) as u64 + FRAME_OVERHEAD
}

/// What a handler is given, and what its frame saves besides the registers.
pub struct Delivery<'a> {
    pub info: &'a SigInfo,
    pub trap: Trap,
    pub action: &'a SigAction,
    /// The mask to restore when the handler returns.
    pub mask: u64,
    pub xfrm: u64,
    /// The frame has room for them only while they are in use.
    pub tiles: Option<&'a Tiles>,
    /// Whether a stack pointer in the alternate stack means that a handler is using it.
    pub may_nest: bool,
}

/// Saves `context` in a frame, and turns it into a call of the handler.
pub fn push(
    memory: &impl ProgramMemory,
    context: &mut Context,
    stack: &mut AlternateStack,
    delivery: &Delivery,
) -> Result<(), Errno> {
    let Delivery { info, trap, action, mask, xfrm, tiles, may_nest } = *delivery;
    let tiles_in_use = tiles.map_or(0, |it| it.components);
    let xfrm = xfrm & XSAVE_MASK | tiles.map_or(0, |_| TILE_CONFIG) | tiles_in_use;
    let rsp = context.registers.rsp;
    let switches = action.has(SA_ONSTACK) && stack.size != 0 && !(may_nest && stack.is_in_use(rsp));
    let top =
        if switches { stack.base.wrapping_add(stack.size) } else { rsp.wrapping_sub(RED_ZONE) };
    let state_size = ExtendedState::size(xfrm);
    let state_address = top.wrapping_sub(state_size as u64 + 4) & !63;
    let address = (state_address.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
    if (switches || stack.is_in_use(rsp)) && !stack.holds(address) {
        return Err(Errno::EFAULT);
    }

    let mut state = context.extended.clone();
    let size = state_size as u32;
    state.description = [0; 12];
    state.description[..5].copy_from_slice(&[XSTATE_MAGIC[0], size + 4, xfrm as u32, 0, size]);
    state.components = state.components & XSAVE_MASK | X87_SSE | tiles_in_use;
    memory.write(state_address, &state.as_bytes()[..state_size.min(XSAVE_SIZE)])?;
    if let Some(tiles) = tiles {
        memory.write(state_address + tiles::CONFIG_OFFSET as u64, &tiles.config)?;
        let data = &tiles.data[..state_size - tiles::DATA_OFFSET];
        memory.write(state_address + tiles::DATA_OFFSET as u64, data)?;
    }
    memory.write_value(state_address + state_size as u64, &XSTATE_MAGIC[1])?;

    let saved = UserContext {
        flags: UC_FLAGS,
        stack: AlternateStack {
            flags: if stack.size == 0 { SS_DISABLE } else { stack.flags },
            ..*stack
        },
        registers: in_frame_order(&mut context.registers).map(|register| *register),
        selectors: SELECTORS,
        error_code: trap.error_code.into(),
        vector: trap.vector.into(),
        old_mask: mask,
        fault_address: trap.address,
        extended_state: state_address,
        mask,
        ..UserContext::new_zeroed()
    };
    memory
        .write_value(address, &Frame { restorer: action.restorer, context: saved, info: *info })?;

    if stack.flags & SS_AUTODISARM != 0 {
        *stack = AlternateStack::default();
    }
    context.extended = ExtendedState::initial();
    context.registers = Registers {
        rip: action.handler,
        rsp: address,
        rax: 0,
        rdi: info.number.into(),
        rsi: address + offset_of!(Frame, info) as u64,
        rdx: address + offset_of!(Frame, context) as u64,
        rflags: context.registers.rflags & !DIRECTION_FLAG,
        ..context.registers
    };
    Ok(())
}

/// `rt_sigreturn`: loads `context` from the frame at its stack pointer, and gives the saved mask
/// and tiles. The frame may be forged, so nothing in it can make XRSTOR fault or reach beyond XFRM.
pub fn pop(
    memory: &impl ProgramMemory,
    context: &mut Context,
    stack: &mut AlternateStack,
    xfrm: u64,
) -> Result<(u64, Option<Box<Tiles>>), Errno> {
    let saved: UserContext = memory.read_value(context.registers.rsp)?;
    let (mut state, mut tiles) = (ExtendedState::initial(), None);
    if saved.extended_state != 0 {
        let (legacy, rest) = state.as_mut_bytes().split_at_mut(LEGACY_STATE_SIZE);
        memory.read(saved.extended_state, legacy)?;
        let magic = &legacy[offset_of!(ExtendedState, description)..][..4];
        if magic == XSTATE_MAGIC[0].as_bytes() {
            let rest = &mut rest[..ExtendedState::size(xfrm & XSAVE_MASK) - LEGACY_STATE_SIZE];
            memory.read(saved.extended_state + LEGACY_STATE_SIZE as u64, rest)?;
        } else {
            state.components = X87_SSE;
        }
        let described = u64::from(state.description[2]);
        tiles = read_tiles(memory, saved.extended_state, state.components & described & xfrm)?;
    }
    let rsp = context.registers.rsp;
    load(context, saved.registers(), state, xfrm)?;
    // As Linux does, keep the stack if the frame's cannot be set.
    let _ = stack.replace(saved.stack, rsp);
    Ok((saved.mask, tiles))
}

/// For registers that the program or a debugger has chosen.
pub(crate) fn load(
    context: &mut Context,
    registers: Registers,
    mut state: ExtendedState,
    xfrm: u64,
) -> Result<(), Errno> {
    if state.mxcsr > 0xffff || state.reserved != [0; 7] {
        return Err(Errno::EINVAL);
    }
    state.components &= xfrm & XSAVE_MASK;
    context.extended = state;
    context.registers =
        Registers { rflags: registers.rflags & RESTORED_FLAGS | 0x202, ..registers };
    Ok(())
}

fn read_tiles(
    memory: &impl ProgramMemory,
    image: u64,
    components: u64,
) -> Result<Option<Box<Tiles>>, Errno> {
    if components & AMX == 0 {
        return Ok(None);
    }
    let mut tiles = Tiles::new(components);
    memory.read(image + tiles::CONFIG_OFFSET as u64, &mut tiles.config)?;
    if components & TILE_DATA != 0 {
        memory.read(image + tiles::DATA_OFFSET as u64, &mut tiles.data)?;
    }
    Ok(Some(tiles))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signals::Signal;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::cell::RefCell;

    const STACK_SIZE: usize = 8192;

    /// Memory from address 0 up.
    struct Stack(RefCell<Vec<u8>>);

    impl ProgramMemory for Stack {
        fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
            let whole = ratel_mm::read_at(&self.0.borrow(), address, into) == into.len();
            if whole { Ok(()) } else { Err(Errno::EFAULT) }
        }

        fn write(&self, address: u64, from: &[u8]) -> Result<(), Errno> {
            self.read(address, &mut from.to_vec())?;
            self.0.borrow_mut()[address as usize..][..from.len()].copy_from_slice(from);
            Ok(())
        }

        fn readable(&self, _: u64, _: u64) -> u64 {
            unreachable!()
        }

        fn writable(&self, _: u64, _: u64) -> u64 {
            unreachable!()
        }
    }

    /// Runs a handler that makes `edits` to its stack, and returns from it.
    fn round_trip(context: &mut Context, xfrm: u64, edits: &[(usize, u8)]) -> Result<u64, Errno> {
        let (memory, mut stack) =
            (Stack(RefCell::new(vec![0; STACK_SIZE])), AlternateStack::default());
        let (info, action) = (SigInfo::fault(Signal::SEGV, 1, 2), SigAction::DEFAULT);
        let delivery = Delivery {
            info: &info,
            trap: Trap::default(),
            action: &action,
            mask: 5,
            xfrm,
            tiles: None,
            may_nest: true,
        };
        push(&memory, context, &mut stack, &delivery)?;
        assert_eq!(context.registers.rsp % 16, 8);
        context.registers.rsp += 8;
        for (offset, byte) in edits {
            memory.0.borrow_mut()[context.registers.rsp as usize + offset] = *byte;
        }
        pop(&memory, context, &mut stack, xfrm).map(|(mask, _)| mask)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_frame_gives_back_what_was_saved(values: [u64; 18], rsp in 4000..8000u64, fill: u8) {
            let mut context = Context::starting_at(0, 0);
            context.registers = Registers { rsp, rflags: 0x203, ..zerocopy::transmute!(values) };
            context.extended.wide.fill(fill);
            let before = context.clone();
            prop_assert_eq!(round_trip(&mut context, XSAVE_MASK, &[]), Ok(5));
            prop_assert_eq!(context.registers, before.registers);
            prop_assert_eq!(context.extended.wide, before.extended.wide);
        }

        #[test]
        fn no_forged_frame_can_fault_xrstor_or_reach_past_xfrm(
            edits in prop::collection::vec((0..1200usize, any::<u8>()), 0..60),
        ) {
            let mut context = Context::starting_at(0, 6000);
            if round_trip(&mut context, 7, &edits).is_ok() {
                let state = &context.extended;
                prop_assert!(state.components & !7 == 0 && state.mxcsr >> 16 == 0);
                prop_assert_eq!(state.reserved, [0; 7]);
                prop_assert_eq!(context.registers.rflags & !RESTORED_FLAGS, 0x202);
            }
        }
    }

    #[test]
    fn a_stack_pointer_that_is_not_trusted_cannot_shorten_the_alternate_stack() {
        let frame_address = |may_nest| {
            let memory = Stack(RefCell::new(vec![0; STACK_SIZE]));
            let mut stack = AlternateStack { size: STACK_SIZE as u64, ..Default::default() };
            let action = &SigAction { flags: SA_ONSTACK.into(), ..SigAction::DEFAULT };
            let (info, trap) = (&SigInfo::fault(Signal::SEGV, 1, 2), Trap::default());
            let mut context = Context::starting_at(0, 2000);
            let delivery = Delivery { info, trap, action, mask: 0, xfrm: 7, tiles: None, may_nest };
            push(&memory, &mut context, &mut stack, &delivery).map(|()| context.registers.rsp)
        };
        assert!(frame_address(true).unwrap() < 2000 && frame_address(false).unwrap() > 6000);
    }

    #[test]
    fn a_frame_holds_the_tiles_that_are_in_use() {
        for (components, size) in [(TILE_CONFIG, 2816), (AMX, 11008)] {
            let (memory, stack) =
                (Stack(RefCell::new(vec![0; 20_000])), &mut AlternateStack::default());
            let (mut context, mut tiles) =
                (Context::starting_at(0, 20_000), Tiles::new(components));
            tiles.config.fill(1);
            tiles.data.fill(u8::from(components == AMX));
            let (info, action) = (&SigInfo::fault(Signal::SEGV, 1, 2), &SigAction::DEFAULT);
            let (trap, xfrm) = (Trap::default(), XSAVE_MASK | AMX);
            let delivery =
                Delivery { info, trap, action, mask: 0, xfrm, tiles: Some(&tiles), may_nest: true };
            push(&memory, &mut context, stack, &delivery).unwrap();
            assert!((size..size + FRAME_OVERHEAD).contains(&(20_000 - context.registers.rsp)));
            context.registers.rsp += 8;
            assert!(pop(&memory, &mut context.clone(), stack, XSAVE_MASK).unwrap().1.is_none());
            let (_, restored) = pop(&memory, &mut context, stack, xfrm).unwrap();
            assert!(restored.unwrap().as_bytes() == tiles.as_bytes());
        }
    }

    #[test]
    fn a_stack_that_is_too_small_is_an_error() {
        assert_eq!(round_trip(&mut Context::starting_at(0, 900), 7, &[]), Err(Errno::EFAULT));
    }
}
