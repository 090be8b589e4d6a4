"""Instructions of every kind that iced-x86 knows a 64-bit program to run."""

import contextlib

from iced_x86 import (
    Code,
    Decoder,
    Encoder,
    Instruction,
    OpCodeInfo,
    OpCodeOperandKind,
    OpKind,
    Register,
)

PC = 0x1000_0000


def names(enumeration):
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


CODES, OPERAND_KINDS = names(Code), names(OpCodeOperandKind)
# The base, index, scale, displacement and segment. EVEX can shorten the first displacement.
ADDRESSES = [
    (Register.R13, Register.R9, 4, -128, Register.NONE),
    (Register.RSP, Register.NONE, 1, 0x12345, Register.FS),
    (Register.RIP, Register.NONE, 1, PC + 0x4321, Register.NONE),
]
# By the start of an operand kind's name. Each operand adds its own number.
REGISTERS = {
    "R8_": Register.AL,
    "R16_": Register.AX,
    "R32_": Register.R8D,
    "R64_": Register.R8,
    "XMM": Register.XMM8,
    "YMM": Register.YMM8,
    "ZMM": Register.ZMM8,
    "TMM": Register.TMM0,
    "MM_": Register.MM0,
    "KP1": Register.K2,
    "K_": Register.K2,
    "STI": Register.ST1,
    "ST0": Register.ST0,
    "SEG_REG": Register.DS,
    "BND": Register.BND0,
}
STRINGS = {
    "SEG_RSI": OpKind.MEMORY_SEG_RSI,
    "SEG_RDI": OpKind.MEMORY_SEG_RDI,
    "ES_RDI": OpKind.MEMORY_ESRDI,
}
IMMEDIATES = {
    "IMM4_M2Z": OpKind.IMMEDIATE8,
    "IMM8_CONST_1": OpKind.IMMEDIATE8,
    "IMM8SEX16": OpKind.IMMEDIATE8TO16,
    "IMM8SEX32": OpKind.IMMEDIATE8TO32,
    "IMM8SEX64": OpKind.IMMEDIATE8TO64,
    "IMM32SEX64": OpKind.IMMEDIATE32TO64,
    **{f"IMM{bits}": getattr(OpKind, f"IMMEDIATE{bits}") for bits in (8, 16, 32, 64)},
}


def set_memory(instruction, kind, address):
    base, index, scale, displacement, segment = address
    if "VSIB" in kind:
        index = getattr(Register, f"{kind[-1]}MM3")
    elif kind == "SEG_RBX_AL":
        base, index, scale, displacement = Register.RBX, Register.AL, 1, 0
    elif kind == "MEM_OFFS":
        base, index, scale = Register.NONE, Register.NONE, 1
    instruction.memory_base, instruction.memory_index = base, index
    instruction.memory_index_scale, instruction.segment_prefix = scale, segment
    instruction.memory_displacement = displacement % (1 << 64)
    instruction.memory_displ_size = 8 if kind == "MEM_OFFS" else int(displacement != 0)


def set_operand(instruction, number, kind, address):
    is_memory = kind.startswith("MEM") or kind in ("SIBMEM", "SEG_RBX_AL")
    if is_memory or ("_OR_MEM" in kind and address):
        instruction.set_op_kind(number, OpKind.MEMORY)
        set_memory(instruction, kind, address or ADDRESSES[0])
    elif kind in STRINGS:
        instruction.set_op_kind(number, STRINGS[kind])
    elif kind in IMMEDIATES:
        is_second = number and instruction.op_kind(number - 1) in IMMEDIATES.values()
        instruction.set_op_kind(number, OpKind.IMMEDIATE8_2ND if is_second else IMMEDIATES[kind])
        instruction.set_immediate_u32(number, 1)
    elif kind.startswith(("BR", "XBEGIN")):
        instruction.set_op_kind(number, OpKind.NEAR_BRANCH64)
        instruction.near_branch64 = PC + 16
    else:
        start = next((it for it in REGISTERS if kind.startswith(it)), None)
        added = 0 if start in ("ST0", "SEG_REG") else number % 4 if "P3" not in kind else 4
        first = REGISTERS[start] + added if start else getattr(Register, kind)
        instruction.set_op_register(number, first)


def encode(code, address):
    info, instruction, encoder = OpCodeInfo(code), Instruction(), Encoder(64)
    instruction.code = code
    for number, kind in enumerate(info.op_kinds()):
        set_operand(instruction, number, OPERAND_KINDS[kind], address)
    if info.can_use_op_mask_register:
        instruction.op_mask = Register.K1
    forms = [False, True] if address and info.can_broadcast else [False]
    for instruction.is_broadcast in forms:
        # Some instructions cannot have some of the addresses.
        with contextlib.suppress(ValueError):
            encoder.encode(instruction, PC)
            yield encoder.take_buffer()
        encoder = Encoder(64)


def decode(data):
    return Decoder(64, data, ip=PC).decode()


def of_code(code):
    """Empty for what today's CPUs decode as another instruction, or as none."""
    found = {data for address in [None, *ADDRESSES] for data in encode(code, address)}
    return sorted(data for data in found if decode(data).code == code)


def every_code():
    infos = (OpCodeInfo(code) for code in CODES)
    wanted = (it for it in infos if it.is_instruction and it.mode64 and it.cpl3)
    return [it.code for it in wanted if not it.is_privileged and it.decoder_option == 0]
