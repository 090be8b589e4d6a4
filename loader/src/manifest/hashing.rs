//! Lists the trusted directories, and hashes the trusted files.

use crate::failure::Failure;
use crate::image_file;
use crate::root::KERNELS_OWN;
use indicatif::{ProgressBar, ProgressStyle};
use ratel_catalog::tree::{Item, Tree};
use ratel_catalog::{CHUNK, hash};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOST_ENTRIES: u64 = 2_000_000;
const READ_SIZE: usize = 16 * CHUNK;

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

/// Gives the number of files and of their bytes.
pub fn fill(tree: &mut Tree, base: &Path, left_out: &Identities) -> Result<(u64, u64), Failure> {
    let (mut entries, mut files, mut bytes) = (0, 0, 0);
    visit(tree, base, Path::new("/"), &mut |node, on_host| {
        entries += 1;
        match node.item {
            _ if entries > MOST_ENTRIES => {
                let message = format!("with it there are more than {MOST_ENTRIES} trusted files");
                return Err(io::Error::other(message));
            }
            Item::Directory => list(node, on_host, left_out)?,
            Item::File { size, .. } => (files, bytes) = (files + 1, bytes + size),
            _ => {}
        }
        Ok(())
    })?;

    let style = ProgressStyle::with_template("ratel: hashing {wide_bar} {bytes} of {total_bytes}");
    let bar = ProgressBar::new(bytes).with_style(style.expect("the template is well formed"));
    let mut buffer = Vec::with_capacity(READ_SIZE);
    visit(tree, base, Path::new("/"), &mut |node, on_host| {
        let Item::File { size, hashes, .. } = &mut node.item else { return Ok(()) };
        let (file, mut length) = (File::open(on_host)?, 0);
        while (&file).take(READ_SIZE as u64).read_to_end(&mut buffer)? > 0 {
            hashes.extend(buffer.chunks(CHUNK).map(hash));
            length += buffer.len() as u64;
            bar.inc(buffer.len() as u64);
            buffer.clear();
        }
        if length == *size { Ok(()) } else { Err(io::Error::other("its size changed meanwhile")) }
    })?;
    bar.finish_and_clear();
    Ok((files, bytes))
}

/// A parent comes before its children.
fn visit(
    node: &mut Tree,
    base: &Path,
    inherited: &Path,
    action: &mut impl FnMut(&mut Tree, &Path) -> io::Result<()>,
) -> Result<(), Failure> {
    let own: Option<PathBuf> = node.host.as_ref().map(|host| base.join(OsStr::from_bytes(host)));
    let on_host = own.as_deref().unwrap_or(inherited);
    action(node, on_host).map_err(|error| {
        Failure::new(
            format_args!("cannot hash {}: {error}", on_host.display()),
            "trust less than its whole directory, or list it in `plain`",
        )
    })?;
    let mut children = node.children.iter_mut();
    children
        .try_for_each(|(name, it)| visit(it, base, &on_host.join(OsStr::from_bytes(name)), action))
}

/// What the manifest has put in the directory stays.
fn list(directory: &mut Tree, on_host: &Path, left_out: &Identities) -> io::Result<()> {
    for entry in fs::read_dir(on_host)? {
        let entry = entry?;
        let (path, found, name) = (entry.path(), entry.metadata()?, entry.file_name().into_vec());
        let is_left_out = left_out.contains(&(found.dev(), found.ino()))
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
