//! The files that an enclave is made of, embedded in the command.

use std::ops::Range;

/// The driver takes whole, aligned pages as they are.
#[repr(C, align(4096))]
struct Pages<T: ?Sized>(T);

macro_rules! embedded {
    ($($name:ident),*) => {$(
        pub static $name: &[u8] = {
            static PAGES: &Pages<[u8]> =
                &Pages(*include_bytes!(concat!(env!("OUT_DIR"), "/", stringify!($name))));
            &PAGES.0
        };
    )*};
}

embedded!(RUNTIME, MONITORS, TRANSLATOR, SSE_STUB, AVX2_STUB, AVX512_STUB);

// EXTENSIONS, TOOLS and KIT: lists of names and contents.
include!(env!("CLIENT_PARTS"));

static HASHES: &[(&[u8], Range<usize>, [u8; 32])] =
    include!(concat!(env!("OUT_DIR"), "/hashes.rs"));

pub fn translator(debug: bool) -> &'static [u8] {
    if debug { ratel_dynamorio::DEBUG } else { TRANSLATOR }
}

/// Of the bytes and the zeros that fill their last page. The build knows it for the large pieces.
pub fn hash(bytes: &[u8]) -> [u8; 32] {
    let known = HASHES.iter().find(|(file, part, _)| std::ptr::eq(&file[part.clone()], bytes));
    known.map(|(.., hash)| *hash).unwrap_or_else(|| {
        let padding = &[0; 4096][..bytes.len().next_multiple_of(4096) - bytes.len()];
        blake3::Hasher::new().update(bytes).update(padding).finalize().into()
    })
}
