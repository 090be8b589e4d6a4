//! What a new image means for the data that earlier ones have sealed, and will go on opening.

use crate::config::manifest::schema::Schema;
use crate::image::image_file::{self, ImageFile};
use crate::keys::signing;
use crate::util::failure::{Failure, say};
use crate::util::whole_files::folder_of;
use std::fs;
use std::path::Path;

/// What an image's sealing keys depend on.
#[derive(Clone, Copy)]
pub struct Identity {
    mrenclave: [u8; 32],
    mrsigner: Option<[u8; 32]>,
    product_id: u16,
    security_version: u16,
    is_debug: bool,
}

impl Identity {
    pub fn of(ImageFile { sigstruct, .. }: &ImageFile) -> Self {
        Self {
            mrenclave: sigstruct.enclavehash,
            mrsigner: signing::mrsigner(sigstruct),
            product_id: sigstruct.isvprodid,
            security_version: sigstruct.isvsvn,
            is_debug: signing::is_debug(sigstruct),
        }
    }

    /// Rust 1.95 misaligns the stack if a page-aligned SIGSTRUCT is inlined into an iterator's loop.
    #[inline(never)]
    pub fn at(path: &Path) -> Option<Self> {
        ImageFile::read(path).ok().as_ref().map(Self::of)
    }

    fn opens_the_data_of(self, new: Self) -> bool {
        (self.product_id, self.is_debug) == (new.product_id, new.is_debug)
            && (self.mrsigner == new.mrsigner || new.mrsigner.is_none())
            && self.security_version >= new.security_version
    }
}

/// The image that is there may be the only one that opens its sealed files.
pub fn check_signer(
    replaced: Option<Identity>,
    new: Identity,
    output: &Path,
) -> Result<(), Failure> {
    match (replaced.and_then(|it| it.mrsigner), new.mrsigner) {
        (Some(old), Some(new)) if old != new => Err(Failure::new(
            format_args!(
                "{} was signed with another key, and the new image could not open what that one has sealed",
                output.display()
            ),
            "give that key with --key; or choose another name with -o, or add --force",
        )),
        _ => Ok(()),
    }
}

/// Those that lie beside the new one count too.
pub fn warn_of_older_images(
    schema: &Schema,
    replaced: Option<Identity>,
    new: Identity,
    output: &Path,
) {
    let mut keys = schema.encrypted.iter().map(|line| &line.get_ref().0.key);
    if keys.all(|key| key.as_ref().is_some_and(|key| key.0.eq_ignore_ascii_case("mrenclave"))) {
        return;
    }
    let beside = fs::read_dir(folder_of(output)).into_iter().flatten().flatten();
    let beside =
        beside.filter(|it| Some(&*it.file_name()) != output.file_name()).map(|it| it.path());
    let beside = beside.filter(|path| image_file::is_at(path));
    let beside = beside.filter_map(|path| Some((path.display().to_string(), Identity::at(&path)?)));
    let mut all = replaced
        .map(|it| (format!("the earlier {}", output.display()), it))
        .into_iter()
        .chain(beside);
    if let Some((name, old)) =
        all.find(|(_, it)| it.mrenclave != new.mrenclave && it.opens_the_data_of(new))
    {
        say(format_args!(
            "warning: {name} will still open what the new image encrypts\n  \
             help: if it has a flaw, sign again with: security_version = {}",
            u32::from(old.security_version) + 1
        ));
    }
}
