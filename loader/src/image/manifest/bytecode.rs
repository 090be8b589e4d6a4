//! Python's cached bytecode. Python takes a cache for current if it has its source's time and size. An
//! image has no real times, so it holds the caches that are current, with the time that it does have.

use memchr::memmem;
use ratel_catalog::tree::{Item, Tree};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const DIRECTORY: &str = "__pycache__";

// A header's flags.
const HAS_HASH: u32 = 1;
const CHECKS_HASH: u32 = 2;

/// As PEP 552 has it, since Python 3.7. With [`HAS_HASH`], a hash takes the last two words.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: u32,
    flags: u32,
    time: u32,
    size: u32,
}

/// `a.py` for `a.cpython-311.pyc` and for `a.cpython-311.opt-1.pyc`.
fn source_of(cache: &[u8]) -> Option<Vec<u8>> {
    let name = str::from_utf8(cache).ok()?.strip_suffix(".pyc")?;
    let name = name.rsplit_once(".opt-").map_or(name, |(rest, _)| rest);
    Some([name.rsplit_once('.')?.0, ".py"].concat().into())
}

/// Takes the caches out of a listed directory, so that none is trusted as the host has it.
pub fn leave_out(directory: &mut Tree) {
    let Some(caches) = directory.children.get_mut(DIRECTORY.as_bytes()) else { return };
    caches
        .children
        .retain(|name, it| !name.ends_with(b".pyc") || matches!(it.item, Item::Mount(_)));
    if caches.children.is_empty() && matches!(caches.item, Item::Directory | Item::Passage) {
        directory.children.remove(DIRECTORY.as_bytes());
    }
}

/// Adds the current caches of the directory's trusted sources. `host` is the directory's path as the
/// manifest has it, from `base`.
pub fn embed(directory: &mut Tree, base: &Path, host: &Path, time: u32) {
    let is_source = |name: &[u8], it: &Tree| {
        name.ends_with(b".py") && matches!(it.item, Item::File { .. } | Item::Link(_))
    };
    let Some((_, first)) = directory.children.iter().find(|(name, it)| is_source(name, it)) else {
        return;
    };
    let own = first.host.as_ref().and_then(|file| Path::new(OsStr::from_bytes(file)).parent());
    let host = own.unwrap_or(host).to_owned();
    for cache in fs::read_dir(base.join(&host).join(DIRECTORY)).into_iter().flatten().flatten() {
        let name = cache.file_name().into_vec();
        let carried = source_of(&name).and_then(|source| {
            let node = directory.children.get(&source).filter(|it| is_source(&source, it))?;
            let path = node
                .host
                .as_ref()
                .map_or(host.join(OsStr::from_bytes(&source)), |it| OsStr::from_bytes(it).into());
            let bytes = if_current(&cache.path(), &base.join(&path).metadata().ok()?, time)?;
            Some(without_checkout(bytes, base, &path))
        });
        let Some(bytes) = carried else { continue };
        let caches = directory.children.entry(DIRECTORY.into()).or_default();
        if matches!(caches.item, Item::Directory | Item::Passage) {
            caches.item = Item::Directory;
            caches.host.get_or_insert_with(|| host.join(DIRECTORY).into_os_string().into_vec());
            caches
                .children
                .entry(name)
                .or_insert(Tree { item: Item::Carried(bytes), ..Tree::default() });
        }
    }
}

fn if_current(cache: &Path, source: &Metadata, time: u32) -> Option<Vec<u8>> {
    let found = cache.metadata().ok().filter(Metadata::is_file)?;
    let mut bytes = fs::read(cache).ok()?;
    let mut header = Header::read_from_prefix(&bytes).ok()?.0;
    // The header has whole seconds, in which a source can change once more.
    let is_current = (header.time, header.size) == (source.mtime() as u32, source.len() as u32)
        && found.modified().ok()? >= source.modified().ok()?;
    match header.flags & !CHECKS_HASH {
        0 if is_current => header.time = time,
        HAS_HASH => header.flags |= CHECKS_HASH,
        _ => return None,
    }
    header.write_to_prefix(&mut bytes).ok().map(|()| bytes)
}

/// A cache names its source as Python found it, and Python replaces that name as it loads the cache.
/// So a path of the checkout can give way to the relative one, and the measurement is the same
/// elsewhere.
fn without_checkout(mut bytes: Vec<u8>, base: &Path, source: &Path) -> Vec<u8> {
    /// `marshal` has short ASCII strings as a type, a length and the bytes. The type may have a flag.
    const TYPES: [u8; 4] = [b'z', b'Z', 0x80 | b'z', 0x80 | b'Z'];
    let relative = source.strip_prefix(".").unwrap_or(source).as_os_str().as_bytes();
    let ending = [b"/", relative].concat();
    // The checkout may have moved since, so any path with that ending counts.
    let whole_string = |at: usize| {
        let end = at + ending.len();
        let is_start = |start: &usize| {
            usize::from(bytes[start - 1]) == end - start
                && TYPES.contains(&bytes[start - 2])
                && b"/.".contains(&bytes[*start])
        };
        (end.saturating_sub(u8::MAX.into()).max(2)..=at).find(is_start).map(|start| start - 1..end)
    };
    let found =
        source.is_relative().then(|| memmem::find_iter(&bytes, &ending).find_map(whole_string));
    // Otherwise the string might be one of the program's constants.
    let is_only_the_name =
        || fs::read(base.join(source)).is_ok_and(|it| memmem::find(&it, &ending).is_none());
    if let Some(range) = found.flatten().filter(|_| is_only_the_name()) {
        bytes.splice(range, [&[relative.len() as u8], relative].concat());
    }
    bytes
}
