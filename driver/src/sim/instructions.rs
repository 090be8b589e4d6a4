//! Tells apart the few instructions that behave differently inside an enclave.

pub const MAX_LENGTH: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Enclu {
        length: u64,
    },
    /// Raises #UD in any enclave.
    Illegal,
    /// RDTSC or RDTSCP, which raise #UD on SGX1.
    Timestamp,
    PushFlags,
    Other,
}

pub fn classify(bytes: &[u8]) -> Kind {
    let is_ignored =
        |byte: &u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64 | 0x65 | 0x67);
    let is_prefix = |byte: &&u8| is_ignored(byte) || matches!(byte, 0x66 | 0xf0 | 0xf2 | 0xf3);
    let (prefixes, opcode) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    let extension = |modrm: &u8| modrm >> 3 & 7;
    match opcode {
        [0x0f, 0x01, 0xd7, ..] if prefixes.iter().all(is_ignored) => {
            Kind::Enclu { length: prefixes.len() as u64 + 3 }
        }
        [0x0f, 0x31, ..] | [0x0f, 0x01, 0xf9, ..] => Kind::Timestamp,
        [0x9c, ..] => Kind::PushFlags,
        // SYSCALL, RDPMC, SYSENTER, GETSEC, CPUID; VMCALL, VMFUNC, prefixed ENCLU, VMMCALL.
        [0x0f, 0x05 | 0x33 | 0x34 | 0x37 | 0xa2, ..]
        | [0x0f, 0x01, 0xc1 | 0xd4 | 0xd7 | 0xd9, ..]
        // IN, OUT, INS, OUTS; far RET, INT3, INT n, INTO, IRET.
        | [0x6c..=0x6f | 0xe4..=0xe7 | 0xec..=0xef | 0xca..=0xcf, ..]
        // Loads of segment registers.
        | [0x8e, ..]
        | [0x0f, 0xa1 | 0xa9 | 0xb2 | 0xb4 | 0xb5, ..] => Kind::Illegal,
        // SLDT and STR; SGDT and SIDT; SMSW; far CALL and JMP.
        [0x0f, 0x00, modrm, ..] if extension(modrm) < 2 => Kind::Illegal,
        [0x0f, 0x01, modrm @ ..=0xbf, ..] if extension(modrm) < 2 => Kind::Illegal,
        [0x0f, 0x01, modrm, ..] if extension(modrm) == 4 => Kind::Illegal,
        [0xff, modrm, ..] if matches!(extension(modrm), 3 | 5) => Kind::Illegal,
        _ => Kind::Other,
    }
}
