//! Keeps a program that has the wrong key from starting afresh over the files that it cannot read.

use super::{Aside, Encrypted, entries};
use crate::files::hidden::{self, HiddenFile};
use crate::namespace::{catalog::Checked, lookup, plain};
use crate::{enclave, manifest};
use alloc::collections::VecDeque;
use linux_raw_sys::general::*;
use ratel_abi::config::defence;
use ratel_catalog::walk::ResolvedPath;
use ratel_core::directory::Entry;
use ratel_vault::Error;

/// The start must not take longer with the directory's size.
const MOST_PLACES: usize = 1024;

/// As [`Encrypted::wrong_key`].
fn wrong_key(place: &ResolvedPath) -> Result<Option<Error>, Error> {
    let pin = plain::pin(place)?;
    let status = hidden::status(pin.descriptor())?;
    if status.kind() != S_IFREG {
        return Err(Error::NotEncrypted);
    }
    Encrypted::wrong_key(Aside::open(pin.descriptor(), status.key(), false)?.descriptor(), place)
}

/// For a file that is about to be replaced. One that is only damaged may be.
pub fn check_key(place: &ResolvedPath) {
    if let Ok(Some(error)) = wrong_key(place)
        && enclave::defends(defence::DIRECTORY_KEYS)
    {
        Encrypted::new(place, (0, 0)).end_run(error);
    }
}

/// Before the program starts. A directory passes if one of its first files opens, or it has none.
pub fn check_keys() {
    for path in &manifest::get().encrypted_directories {
        let top = lookup::place(AT_FDCWD, &[path, &b"/."[..]].concat(), true);
        if let Some(foreign) = top.ok().and_then(first_if_all_are_foreign) {
            check_key(&foreign);
        }
    }
}

fn first_if_all_are_foreign(top: ResolvedPath) -> Option<ResolvedPath> {
    let (mut pending, mut room, mut first) = (VecDeque::from([top]), MOST_PLACES, None);
    while let Some(place) = pending.pop_front() {
        match wrong_key(&place) {
            Ok(None) => return None,
            Ok(Some(_)) => first = first.or(Some(place)),
            Err(_) => {
                let (root, rest) = plain::host_parts(&place);
                let opened = HiddenFile::beneath(&root, &rest, O_DIRECTORY, 0);
                let mut listed =
                    opened.and_then(|it| entries(it.descriptor(), &place)).unwrap_or_default();
                listed.sort_by_key(|entry| entry.kind == DT_DIR);
                // Half of the room stays for what lies deeper.
                listed.truncate(room.div_ceil(2));
                room -= listed.len();
                let step = |entry: &Entry| place.step(&mut Checked, &entry.name);
                pending.extend(
                    listed
                        .iter()
                        .map(step)
                        .filter(|it| it.root() == place.root() && it.mount() == place.mount()),
                );
            }
        }
    }
    first
}
