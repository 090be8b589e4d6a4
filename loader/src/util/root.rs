//! The folder that a program takes for `/`, such as an unpacked container image.

use crate::util::failure::Failure;
use crate::util::resolve_path::PathResolution;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// A root has only places to mount these.
pub const KERNELS_OWN: [&str; 3] = ["/dev", "/proc", "/sys"];

/// The default is the host's own.
#[derive(Clone, Default)]
pub struct Root {
    folder: Option<PathBuf>,
    /// Inside. Where a relative path starts.
    directory: PathBuf,
}

pub fn is_kernels_own(path: &Path) -> bool {
    KERNELS_OWN.iter().any(|top| path.starts_with(top))
}

/// Whether a directory's children belong to many programs, as those of `/` do.
pub fn is_common(directory: &Path) -> bool {
    const PARENTS: [&str; 5] = ["/", "/home", "/usr", "/usr/local", "/var"];
    let is_among = |parent: &Path| PARENTS.iter().any(|it| parent == Path::new(it));
    directory.parent().is_none_or(is_among) && directory != Path::new("/usr/include")
        || directory.ends_with("lib/x86_64-linux-gnu")
}

impl Root {
    pub fn new(folder: PathBuf, directory: PathBuf) -> Self {
        Self { folder: Some(folder), directory }
    }

    /// For `--root`. A user who is somewhere in the folder stays there.
    pub fn open(folder: Option<&Path>) -> Result<Self, Failure> {
        let Some(folder) = folder else { return Ok(Self::default()) };
        let real = fs::canonicalize(folder.join("")).map_err(|error| {
            Failure::new(
                format_args!("cannot use {} as the root: {error}", folder.display()),
                "give --root a directory; unpack an image's archive with `tar -xf` first",
            )
        })?;
        let root = Self::new(real, "/".into());
        let directory = env::current_dir().ok().and_then(|path| root.inside(&path));
        Ok(Self { directory: directory.unwrap_or("/".into()), ..root })
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Empty for the host's own.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// For a real path of the host's. `None` if it lies outside.
    pub fn inside(&self, on_host: &Path) -> Option<PathBuf> {
        let rest = on_host.strip_prefix(self.folder().unwrap_or("/".as_ref())).ok()?;
        Some(Path::new("/").join(rest).components().collect())
    }

    /// For an absolute path that leads through no link.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        match self.folder().filter(|_| !is_kernels_own(path)) {
            Some(folder) => folder.iter().chain(path.iter().skip(1)).collect(),
            None => path.into(),
        }
    }

    pub fn resolve_path(&self, path: &Path, follows_last: bool) -> PathResolution {
        PathResolution::of(&self.directory.join(path), follows_last, |next| {
            fs::read_link(self.on_host(next))
        })
    }

    /// A path by which the host reaches the same file as the program does by `path`.
    pub fn locate(&self, path: &Path, follows_last: bool) -> PathBuf {
        match self.folder {
            Some(_) => self.on_host(&self.resolve_path(path, follows_last).end),
            None => path.into(),
        }
    }
}
