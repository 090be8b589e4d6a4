//! The names under which the host keeps files.

use crate::Tag;
use alloc::{format, vec::Vec};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

/// A file has such a name until its header is whole. The program never sees it.
const UNFINISHED: &str = ".ratel-new-";

pub fn unfinished(random: u64) -> Vec<u8> {
    format!("{UNFINISHED}{random:016x}").into()
}

pub fn is_unfinished(name: &[u8]) -> bool {
    name.starts_with(UNFINISHED.as_bytes())
}

fn mask(key: &[u8; 32], tag: &Tag, name: &mut [u8]) {
    let mut stream = alloc::vec![0; name.len()];
    blake3::Hasher::new_keyed(key).update(b"mask").update(tag).finalize_xof().fill(&mut stream);
    name.iter_mut().zip(stream).for_each(|(byte, mask)| *byte ^= mask);
}

fn tag(key: &[u8; 32], name: &[u8]) -> Tag {
    let mut tag = Tag::default();
    blake3::Hasher::new_keyed(key).update(b"name").update(name).finalize_xof().fill(&mut tag);
    tag
}

/// A private file's name for the host: its keyed hash, which is also the nonce, and its ciphertext.
pub fn hide(key: &[u8; 32], name: &[u8]) -> Vec<u8> {
    let (tag, mut name) = (tag(key, name), Vec::from(name));
    mask(key, &tag, &mut name);
    BASE64_URL_SAFE_NO_PAD.encode([&tag[..], &name].concat()).into()
}

pub fn reveal(key: &[u8; 32], hidden: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = BASE64_URL_SAFE_NO_PAD.decode(hidden).ok()?;
    let (claimed, name) = bytes.split_first_chunk_mut()?;
    mask(key, claimed, name);
    (tag(key, name) == *claimed).then(|| name.into())
}
