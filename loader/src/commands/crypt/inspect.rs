//! `ratel crypt list` and `ratel crypt check`.

use super::failure;
use super::source::{Item, Source};
use crate::commands::print;
use crate::image::code::printable_path;
use crate::util::failure::Failure;
use ratel_volume::MasterKey;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

fn open(key: &MasterKey, named: &Path, verb: &str) -> Result<(Source, Vec<Item>), Failure> {
    let mut source = Source::open(std::slice::from_ref(key), named, verb)?;
    let mut items = source.items().map_err(|error| failure(verb, named, error))?;
    if source.volume.generation_and_epoch().0 == 0 && items.iter().all(|it| it.inode.is_directory())
    {
        return Err(Failure::new(
            format_args!("cannot {verb} {}: it holds no encrypted file", printable_path(named)),
            "check the path",
        ));
    }
    items.sort_by(|left, right| left.path.cmp(&right.path));
    Ok((source, items))
}

fn printable(bytes: &[u8]) -> String {
    printable_path(Path::new(OsStr::from_bytes(bytes)))
}

pub fn list(key: &MasterKey, named: &Path) -> Result<u8, Failure> {
    let ((mut source, items), mut text) = (open(key, named, "list")?, String::new());
    for Item { path, inode } in &items {
        let (kind, target) = match inode.kind() {
            libc::S_IFDIR => ('d', None),
            libc::S_IFIFO => ('p', None),
            libc::S_IFSOCK => ('s', None),
            libc::S_IFLNK => ('l', source.volume.target(inode).ok()),
            _ => ('-', None),
        };
        let target = target.map(|it| format!(" -> {}", printable(&it))).unwrap_or_default();
        text += &format!(
            "{kind} {:04o} {:>12} {}{target}\n",
            inode.mode & 0o7777,
            inode.size,
            printable(&path[1..])
        );
    }
    if !text.is_empty() {
        print(&text)?;
    }
    if source.volume.damage_count() == 0 {
        Ok(0)
    } else {
        Err(failure("list all of", named, ratel_volume::Error::Damaged))
    }
}

pub fn check(key: &MasterKey, named: &Path) -> Result<u8, Failure> {
    let ((mut source, items), mut problems) = (open(key, named, "check")?, Vec::new());
    for item in items.iter().filter(|it| it.inode.kind() == libc::S_IFREG) {
        if source.read(&item.inode, |_, _| Ok(())) != Ok(true) {
            problems.push(format!(
                "{}: it was changed or damaged",
                printable_path(&source.shown(item))
            ));
        }
    }
    if !source.volume.is_tree_whole() {
        problems.push(format!(
            "{}: some names, attributes or latest changes are lost",
            printable_path(named)
        ));
    }
    problems.extend(
        source
            .strays()
            .iter()
            .map(|it| format!("{}: it is no part of the encrypted directory", printable_path(it))),
    );
    if !problems.is_empty() {
        return print(&problems.join("\n")).map(|_| 1);
    }
    let commit = match source.volume.generation_and_epoch() {
        (0, _) => "format 1".into(),
        (generation, epoch) => format!("generation {generation}, epoch {epoch}"),
    };
    print(&format!("{} is whole ({commit})", printable_path(named)))
}
