//! Lists the trusted directories, and hashes the trusted files.

use super::bytecode;
use crate::image::image_file;
use crate::util::failure::Failure;
use crate::util::root::KERNELS_OWN;
use indicatif::{ProgressBar, ProgressStyle};
use ratel_catalog::tree::{Item, Tree};
use ratel_catalog::{CHUNK, hash};
use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOST_ENTRIES: u64 = 2_000_000;
const READ_SIZE: usize = 16 * CHUNK;
/// From 2000 to 2020. The files' time follows from their contents, so that it is the same on every
/// checkout, and yet a cache that goes by it, such as a browser's, notices a new version.
const TIMES: Range<u32> = 946_684_800..1_577_836_800;

pub type Names = BTreeSet<Vec<u8>>;

/// Devices and inodes.
pub type Identities = HashSet<(u64, u64)>;

pub fn identities(paths: &[&Path]) -> Identities {
    paths.iter().filter_map(|path| path.metadata().ok()).map(|it| (it.dev(), it.ino())).collect()
}

/// `None` for what is neither a file nor a directory.
pub fn item_for(found: &Metadata) -> Option<Item> {
    let file = Item::File {
        size: found.len(),
        is_executable: found.mode() & 0o111 != 0,
        hashes: Vec::new(),
    };
    found.is_file().then_some(file).or(found.is_dir().then_some(Item::Directory))
}

/// Gives the names of the files in `left_out` that it has met.
pub fn list_all(tree: &mut Tree, base: &Path, left_out: &Identities) -> Result<Names, Failure> {
    let (mut entries, mut skipped) = (0, Names::new());
    visit(tree, base, Path::new("/"), &mut |node, host| {
        entries += 1;
        match node.item {
            _ if entries > MOST_ENTRIES => Err(io::Error::other(format!(
                "with it there are more than {MOST_ENTRIES} trusted files"
            ))),
            Item::Directory => list(node, &base.join(host), left_out, &mut skipped),
            _ => Ok(()),
        }
    })?;
    visit(tree, base, Path::new("/"), &mut |node, _| {
        bytecode::leave_out(node);
        Ok(())
    })?;
    Ok(skipped)
}

pub struct Hashed {
    pub files: u64,
    pub bytes: u64,
    pub time_of_files: u32,
}

/// After [`list_all`].
pub fn hash_all(tree: &mut Tree, base: &Path) -> Result<Hashed, Failure> {
    let (mut files, mut bytes, mut whole) = (0, 0, blake3::Hasher::new());
    visit(tree, base, Path::new("/"), &mut |node, _| {
        if let Item::File { size, .. } = node.item {
            (files, bytes) = (files + 1, bytes + size);
        }
        Ok(())
    })?;

    let style = ProgressStyle::with_template("ratel: hashing {wide_bar} {bytes} of {total_bytes}");
    let bar = ProgressBar::new(bytes).with_style(style.expect("the template is well formed"));
    let mut buffer = Vec::with_capacity(READ_SIZE);
    visit(tree, base, Path::new("/"), &mut |node, host| {
        let Item::File { size, hashes, .. } = &mut node.item else { return Ok(()) };
        let (file, mut length) = (File::open(base.join(host))?, 0);
        while (&file).take(READ_SIZE as u64).read_to_end(&mut buffer)? > 0 {
            hashes.extend(buffer.chunks(CHUNK).map(hash));
            length += buffer.len() as u64;
            bar.inc(buffer.len() as u64);
            buffer.clear();
        }
        whole.update(hashes.as_flattened());
        if length == *size { Ok(()) } else { Err(io::Error::other("its size changed meanwhile")) }
    })?;
    bar.finish_and_clear();
    let digest =
        u32::from_le_bytes(*whole.finalize().as_bytes().first_chunk().expect("it is longer"));
    let time_of_files = TIMES.start + digest % (TIMES.end - TIMES.start);
    visit(tree, base, Path::new("/"), &mut |node, host| {
        bytecode::embed(node, base, host, time_of_files);
        Ok(())
    })?;
    Ok(Hashed { files, bytes, time_of_files })
}

/// A parent comes before its children. `action` gets the host's path, which may start at `base`.
fn visit(
    node: &mut Tree,
    base: &Path,
    inherited: &Path,
    action: &mut impl FnMut(&mut Tree, &Path) -> io::Result<()>,
) -> Result<(), Failure> {
    let own: Option<PathBuf> = node.host.as_ref().map(|host| OsStr::from_bytes(host).into());
    let host = own.as_deref().unwrap_or(inherited);
    action(node, host).map_err(|error| {
        Failure::new(
            format_args!("cannot hash {}: {error}", base.join(host).display()),
            "trust less than its whole directory, or list it in `plain`",
        )
    })?;
    let mut children = node.children.iter_mut();
    children.try_for_each(|(name, it)| visit(it, base, &host.join(OsStr::from_bytes(name)), action))
}

/// What the manifest has put in the directory stays.
fn list(
    directory: &mut Tree,
    on_host: &Path,
    left_out: &Identities,
    skipped: &mut Names,
) -> io::Result<()> {
    for entry in fs::read_dir(on_host)? {
        let entry = entry?;
        let (path, found, name) = (entry.path(), entry.metadata()?, entry.file_name().into_vec());
        if left_out.contains(&(found.dev(), found.ino())) {
            skipped.insert(name);
            continue;
        }
        let is_left_out = directory.has_pattern_for(&name)
            || KERNELS_OWN.iter().any(|root| path == Path::new(root))
            || image_file::is_image(&path, &found);
        let item = match item_for(&found) {
            _ if is_left_out => continue,
            Some(item) => item,
            None if found.is_symlink() => {
                Item::Link(fs::read_link(path)?.into_os_string().into_vec())
            }
            None => continue,
        };
        let node = directory.children.entry(name).or_default();
        if node.item == Item::Passage && (node.children.is_empty() || item == Item::Directory) {
            node.item = item;
        }
    }
    Ok(())
}
