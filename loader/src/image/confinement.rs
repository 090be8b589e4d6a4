//! What `--confine` asks of an image: nothing in it may be able to open a protection key.

use crate::image::clients::Clients;
use crate::image::code::Code;
use crate::image::code::patterns::{self, Kind};
use crate::image::code::symbols::{self, Names};
use crate::image::enclave::Enclave;
use crate::util::failure::Failure;
use ratel_sgx_arch::secinfo;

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
    let parts = [enclave.config.translator_code, enclave.config.translator_file];
    let translator = parts.map(|part| enclave.pages(part)).concat();
    for segment in &enclave.segments {
        let bytes = segment.contents.as_deref().unwrap_or_default();
        let files = match segment.offset {
            offset if enclave.config.clients.range().contains(&offset) => Clients::unpack(bytes),
            offset if offset == enclave.config.translator_file.start => vec![&translator[..]],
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::parts;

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
}
