//! The plain and encrypted files beside a manifest with a `container`, for runs on this machine.

use super::container_output::{Item, first_contents};
use crate::container::folder::{VOLUMES, make_searchable, unfinished};
use crate::container::user::can_become;
use crate::image::comparison::Comparison;
use crate::image::image_file::ImageFile;
use crate::util::failure::{Failure, say};
use crate::util::whole_files::{cannot_write, folder_of};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

/// Each tree that `to` lacks appears there in one step.
fn move_missing(from: &Path, to: &Path) -> io::Result<()> {
    if to.symlink_metadata().is_err() {
        return fs::rename(from, to);
    } else if from.is_symlink() || !from.is_dir() {
        return Ok(());
    }
    let names =
        fs::read_dir(from)?.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.iter().try_for_each(|name| move_missing(&from.join(name), &to.join(name)))
}

/// What is there already stays. `root` has the container image's files.
pub fn prepare(image: &ImageFile, base: &Path, root: &Path) -> Result<(), Failure> {
    let mut places = Comparison::new(image, "".as_ref()).places();
    places.retain(|it| it.host.starts_with(VOLUMES));
    if places.is_empty() {
        return Ok(());
    }
    let top = base.join(VOLUMES);
    let prepare = || {
        let lock = make_searchable(&top).and_then(|()| File::open(&top))?;
        lock.lock()?;
        // Any other run keeps the rights of whoever starts it.
        let (new, real) = (unfinished(&top)?, top.canonicalize()?);
        let user = image.hints.user.as_ref().filter(|it| can_become(it, &real));
        let (old, missing): (Vec<_>, Vec<_>) =
            places.iter().partition(|it| base.join(&it.host).symlink_metadata().is_ok());
        for (path, item) in missing.iter().flat_map(|it| first_contents(it, base, Some(root))) {
            let to = new.path().join(path);
            make_searchable(folder_of(&to))?;
            match item {
                Item::File(from) => _ = fs::copy(from, &to)?,
                Item::Link(target) if !to.is_symlink() => symlink(target, &to)?,
                Item::Link(_) => {}
                _ => make_searchable(&to)?,
            }
            user.map(|it| lchown(&to, Some(it.id), Some(it.group))).transpose()?;
        }
        for (path, user) in old.iter().filter_map(|it| Some((base.join(&it.host), user?))) {
            if user.id != 0 && path.symlink_metadata()?.uid() != user.id {
                say(format_args!(
                    "warning: {path:?} does not belong to the manifest's `user`\n  help: run: chown -R {}:{} {path:?}",
                    user.id, user.group
                ));
            }
        }
        move_missing(&new.path().join(VOLUMES), &top)
    };
    prepare().map_err(cannot_write(&top))
}
