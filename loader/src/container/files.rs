//! An OCI layout or what `docker save` writes, as a folder or an archive.

use super::cache::{self, Cache};
use super::{check_size, invalid};
use crate::util::resolve_path::PathResolution;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

const MOST_ENTRIES: usize = 100_000;

pub enum Files {
    Folder(PathBuf),
    /// Each file's offset and size, and each link's target. The paths start with a slash.
    Archive(File, HashMap<PathBuf, (u64, u64)>, HashMap<PathBuf, PathBuf>),
}

fn from_top(path: &Path) -> PathBuf {
    Path::new("/").join(path).components().collect()
}

impl Files {
    pub fn open(path: &Path, cache: &Cache) -> io::Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        let mut file = File::open(path)?;
        check_size(file.metadata()?.len())?;
        let (contents, is_compressed) = cache::uncompressed(BufReader::new(file.try_clone()?))?;
        if is_compressed || !file.metadata()?.is_file() {
            file = tempfile::tempfile_in(&cache.0)?;
            cache::copy_archive(contents, &file)?;
        }
        file.rewind()?;
        let (mut files, mut links) = (HashMap::new(), HashMap::new());
        for entry in tar::Archive::new(&file).entries_with_seek()?.take(MOST_ENTRIES) {
            let entry = entry.map_err(|_| invalid("it is no tar archive, or is cut short"))?;
            let path = from_top(&entry.path()?);
            check_size(entry.size())?;
            match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_hard_link() => {
                    _ = links.insert(path, from_top(&target))
                }
                Some(target) => _ = links.insert(path, target.into()),
                None => _ = files.insert(path, (entry.raw_file_position(), entry.size())),
            }
        }
        Ok(Self::Archive(file, files, links))
    }

    pub fn read(&self, name: &str) -> io::Result<io::Take<File>> {
        let missing = || io::Error::new(io::ErrorKind::NotFound, format!("it lacks {name}"));
        let resolve = |read_link: &dyn Fn(&Path) -> io::Result<PathBuf>| {
            PathResolution::of(&from_top(name.as_ref()), true, read_link).end
        };
        match self {
            Self::Folder(top) => {
                let path = top
                    .join(resolve(&|_| Err(missing())).strip_prefix("/").map_err(|_| missing())?);
                let size =
                    path.metadata().ok().filter(|it| it.is_file()).ok_or_else(missing)?.len();
                Ok(File::open(path)?.take(size))
            }
            Self::Archive(file, files, links) => {
                let path = resolve(&|path| links.get(path).cloned().ok_or_else(missing));
                let (&(offset, size), mut file) =
                    (files.get(&path).ok_or_else(missing)?, file.try_clone()?);
                file.seek(SeekFrom::Start(offset)).map(|_| file.take(size))
            }
        }
    }
}
