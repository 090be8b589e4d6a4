//! What `--confine` asks of an image: nothing in it may be able to open a protection key.

use crate::clients::Clients;
use crate::code::Code;
use crate::code::patterns::{self, Kind};
use crate::code::symbols::{self, Names};
use crate::enclave::Enclave;
use crate::failure::Failure;
use ratel_sgx_arch::{secinfo, xfrm};
use sgx_isa::Sigstruct;

/// For one of the measured files.
pub fn check_code(name: &str, file: &[u8]) -> Result<(), Failure> {
    let code = Code::parse(file).map_err(|_| {
        Failure::new(
            format_args!("cannot confine the enclave: {name} is no ELF file"),
            "sign again",
        )
    })?;
    let found = patterns::find(&code).into_iter().find(|pattern| pattern.kind == Kind::Wrpkru);
    let Some(pattern) = found else { return Ok(()) };
    let symbol = Names::new(&symbols::all(&code)).at(pattern.offset);
    Err(Failure::new(
        format_args!(
            "cannot confine the enclave: {name} holds the bytes of WRPKRU at offset {:#x}{}, and a \
             jump to them would open every protection key",
            pattern.offset,
            symbol.map(|symbol| format!(" ({symbol})")).unwrap_or_default(),
        ),
        "`ratel scan` shows each place; change the code there, or leave out --confine",
    ))
}

/// For an image, whose parts need not be this build's.
pub fn check_segments(enclave: &Enclave) -> Result<(), Failure> {
    for segment in &enclave.segments {
        let bytes = segment.contents.as_deref().unwrap_or_default();
        let files = match segment.offset {
            offset if enclave.config.clients.range().contains(&offset) => Clients::unpack(bytes),
            offset if offset == enclave.config.translator_file.start => vec![bytes],
            offset if offset == enclave.config.monitors_file.start => vec![bytes],
            _ => Vec::new(),
        };
        files.into_iter().try_for_each(|file| check_code("a library in the image", file))?;
        let is_code = segment.secinfo_flags & secinfo::X != 0;
        if is_code && memchr::memmem::find(bytes, b"\x0f\x01\xef").is_some() {
            return Err(Failure::new(
                "cannot confine the enclave: the image's runtime holds the bytes of WRPKRU",
                "sign it with an unchanged Ratel, or leave out --confine",
            ));
        }
    }
    Ok(())
}

/// With XFRM bit 9, XRSTOR would load PKRU. The host may set any bit that the mask leaves out.
pub fn check_signature(sigstruct: &Sigstruct) -> Result<(), Failure> {
    let [_, xfrm_mask] = sigstruct.attributemask;
    if (sigstruct.attributes.xfrm | !xfrm_mask) & xfrm::PKRU == 0 {
        return Ok(());
    }
    Err(Failure::new(
        "cannot confine the enclave: its SIGSTRUCT allows XFRM bit 9, with which XRSTOR would open \
         every protection key",
        "sign it with that bit clear in XFRM and set in the mask",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parts;

    #[test]
    fn the_shipped_parts_are_clean() {
        let core = [
            ("runtime", parts::RUNTIME),
            ("monitors", parts::MONITORS),
            ("release", parts::translator(false)),
            ("debug", parts::translator(true)),
        ];
        for (name, file) in core.iter().chain(parts::EXTENSIONS).chain(parts::TOOLS) {
            check_code(name, file).unwrap();
        }
    }

    #[test]
    fn bit_9_must_be_both_clear_and_checked() {
        for (bits, mask, passes) in
            [(0x3, !0xe4, true), (0x203, !0xe4, false), (0x3, !0x2e4, false), (0x3, 0, false)]
        {
            let mut sigstruct = Sigstruct { attributemask: [!0, mask], ..Sigstruct::default() };
            sigstruct.attributes.xfrm = bits;
            assert_eq!(check_signature(&sigstruct).is_ok(), passes, "{bits:#x} {mask:#x}");
        }
    }
}
