//! Container images: where they come from, how their layers become a folder, and how a signed image
//! becomes one.

mod cache;
mod files;
pub mod folder;
mod layers;
mod registry;
mod source;
pub mod user;

pub use layers::Owners;
pub use source::as_path;

use crate::util::digest::Digest;
use crate::util::failure::Failure;
use crate::util::lookup::USUAL_SEARCH_PATH;
use oci_spec::image::Config;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// Of an archive, and of all that its layers hold.
const LARGEST_GIB: u64 = 32;

pub struct Container {
    source: String,
    /// Of its manifest for amd64. An older `docker save` has none, and so of its configuration.
    pub digest: Digest,
    config: Config,
    /// In the cache, uncompressed, the lowest first.
    layers: Vec<PathBuf>,
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.to_string())
}

fn check_size(bytes: u64) -> io::Result<()> {
    let cause =
        || io::Error::new(ErrorKind::FileTooLarge, format!("it has more than {LARGEST_GIB} GiB"));
    if bytes > LARGEST_GIB << 30 { Err(cause()) } else { Ok(()) }
}

fn failure(source: &str, error: io::Error) -> Failure {
    let help = match error.kind() {
        ErrorKind::FileTooLarge => "use a smaller image, and keep large data in a volume",
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => "fetch or save the image again",
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            "make room here, in TMPDIR and in XDG_CACHE_HOME"
        }
        ErrorKind::ConnectionRefused => {
            "check the name and the tag, and log in with `docker login` if the registry needs that"
        }
        _ => {
            "name an OCI layout, an archive of one or of `docker save`, or an image in a registry; add :TAG to choose among several"
        }
    };
    let cause = error.to_string().replace(char::is_control, " ");
    Failure::new(format_args!("cannot use the container image {source:?}: {cause}"), help)
}

impl Container {
    /// A relative path in `source` starts at `base`. What is `pinned` and in the cache needs no source.
    pub fn fetch(source: &str, base: &Path, pinned: Option<&Digest>) -> Result<Self, Failure> {
        source::read(source, base, pinned).map_err(|error| failure(source, error))
    }

    /// Into an empty folder.
    pub fn unpack(&self, folder: &Path, owners: Owners) -> Result<(), Failure> {
        layers::apply(&self.layers, folder, &self.directory(), owners)
            .map_err(|error| failure(&self.source, error))
    }

    /// WORKDIR
    pub fn directory(&self) -> PathBuf {
        Path::new("/")
            .join(self.config.working_dir().as_deref().unwrap_or_default())
            .components()
            .collect()
    }

    /// USER, unless it has none.
    pub fn user(&self) -> Option<&str> {
        self.config.user().as_deref().filter(|it| !it.is_empty())
    }

    /// ENV, with what a container runtime adds to it. `folder` has the unpacked files.
    pub fn environment(&self, folder: &Path) -> BTreeMap<String, String> {
        let usual = [("PATH", USUAL_SEARCH_PATH.into()), ("HOME", user::home(folder, self.user()))];
        let own = self
            .config
            .env()
            .iter()
            .flatten()
            .filter(|it| !it.contains('\0'))
            .filter_map(|it| it.split_once('='));
        let own = own.filter(|it| !it.0.is_empty()).map(|(name, value)| (name, value.into()));
        usual.into_iter().chain(own).map(|(name, value)| (name.into(), value)).collect()
    }

    /// As in Docker, arguments take the place of CMD, and another entry point drops CMD too.
    pub fn command<T: From<String> + Clone>(
        &self,
        entrypoint: Option<&str>,
        arguments: &[T],
    ) -> Result<Vec<T>, Failure> {
        let (first, rest) = match entrypoint {
            Some(word) => (Some(vec![word.into()]), None),
            None => (self.config.entrypoint().clone(), self.config.cmd().clone()),
        };
        let first = first.filter(|it| it != &[""]).into_iter().flatten();
        let words = first.chain(rest.filter(|_| arguments.is_empty()).into_iter().flatten());
        let words = Vec::from_iter(words.map(T::from).chain(arguments.iter().cloned()));
        Some(words).filter(|it| !it.is_empty()).ok_or_else(|| {
            Failure::new(
                format_args!("the container image {:?} has no command", self.source),
                "name a program after it",
            )
        })
    }
}
