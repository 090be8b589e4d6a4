//! The container image that `init` watches. The run has a copy, so it leaves nothing in the image's
//! files.

use super::Options;
use crate::config::manifest::schema::User;
use crate::container::folder::Scratch;
use crate::container::{self, Container, Owners, user};
use crate::image::manifest::Source;
use crate::util::failure::Failure;
use crate::util::resolve_path::relative_path;
use crate::util::root::Root;
use crate::util::whole_files::folder_of;
use rustix::process::geteuid;
use std::path::Path;

pub struct Watched {
    pub image: Container,
    /// As the manifest is to name it, if an option has.
    pub source: Option<String>,
    pub user: Option<User>,
    pub root: Root,
    _scratch: Scratch,
}

/// A relative path in a manifest starts at that.
fn from_manifest(source: &str, output: &Path) -> String {
    let Some((path, tag)) =
        container::as_path(source, "".as_ref()).filter(|it| Path::new(it.0).is_relative())
    else {
        return source.into();
    };
    let [from, to] =
        [folder_of(output), ".".as_ref()].map(|it| it.canonicalize().unwrap_or_default());
    let path: std::path::PathBuf =
        Path::new(".").join(relative_path(&from, &to)).join(path).components().collect();
    format!("{}{}", path.display(), tag.map(|it| format!(":{it}")).unwrap_or_default())
}

impl Watched {
    pub fn of(options: &Options, earlier: Option<&Source>) -> Result<Option<Self>, Failure> {
        let given = options.container.as_ref().map(|it| Container::fetch(it, "".as_ref(), None));
        let Some(image) = given.or_else(|| earlier?.container()).transpose()? else {
            return match options.entrypoint {
                Some(_) => Err(Failure::new(
                    "--entrypoint is for a container image",
                    "add --container, or name the program",
                )),
                None => Ok(None),
            };
        };
        let scratch = Scratch::new()?;
        image.unpack(&scratch.root(), Owners::Own)?;
        scratch.add_hosts_files()?;
        let kept = earlier.filter(|_| options.container.is_none()).map(|it| &it.schema);
        // What root was seen doing may need root.
        let named = image.user().or(geteuid().is_root().then_some("0:0"));
        let user = match kept {
            Some(schema) => schema.user.as_ref().map(|it| it.0.clone()),
            None => named.map(|it| user::find(&scratch.root(), it).map(User)).transpose()?,
        };
        let directory = kept
            .and_then(|it| it.directory.as_ref())
            .map_or(image.directory(), |it| it.get_ref()[..].into());
        let root = Root::new(
            scratch.root(),
            Root::new(scratch.root(), "/".into()).resolve_path(&directory, true).end,
        );
        let source = options.container.as_ref().map(|it| from_manifest(it, &options.output));
        Ok(Some(Self { image, source, user, root, _scratch: scratch }))
    }
}
