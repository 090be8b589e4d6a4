//! A signed image, as a file:
//!
//! ```text
//! "RATELIMG" | version: u32 | length of the head: u32 | checksum of the rest but the catalog
//!            | head | the bytes of each segment | catalog
//! ```
//!
//! The checksum only tells damage. Against the host, EINIT and the stub vouch for the segments, and
//! they for the catalog. Nothing vouches for the hints.

use crate::image::enclave::Enclave;
use crate::util::failure::Failure;
use crate::util::{file_kinds, whole_files};
use ratel_abi::config::Config;
use ratel_abi::messages;
use ratel_host::image::Segment;
use ratel_sgx_arch::PAGE_SIZE;
use serde::{Deserialize, Serialize};
use sgx_isa::Sigstruct;
use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use zerocopy::{FromBytes, IntoBytes};

const MAGIC: [u8; 8] = *b"RATELIMG";
/// In version 1, all that has contents is measured.
const VERSION: u32 = 2;
/// DynamoRIO alone is larger, so smaller files need not be opened.
const SMALLEST: u64 = 1 << 20;

/// Gives the bytes from which the segments borrow.
type Keep = fn(&'static [u8]) -> Option<&'static [u8]>;

pub struct ImageFile {
    pub hints: Hints,
    pub sigstruct: Sigstruct,
    pub enclave: Enclave,
    pub catalog: &'static [u8],
    /// The names of the signer's own files that lay in trusted directories, such as the manifest's.
    pub left_out: Vec<Vec<u8>>,
}

/// What the host needs to know of the manifest.
#[derive(Serialize, Deserialize)]
pub struct Hints {
    /// The manifest's folder, from the image's.
    pub base_directory: Vec<u8>,
    pub encrypted_directories: Vec<String>,
    pub private_folders: u32,
    /// Its addresses, with commas between them.
    pub key_server: Option<String>,
    pub log_directory: Option<String>,
    pub translator_flags: Vec<String>,
    pub entries: Vec<Listed>,
    /// It is stored at the end of the head.
    #[serde(skip)]
    pub user: Option<ratel_host::User>,
}

impl Hints {
    /// Of the manifest's entries.
    pub fn places_on_host(&self, base: &Path) -> Vec<PathBuf> {
        self.entries.iter().map(|it| base.join(it.host.as_ref().unwrap_or(&it.path))).collect()
    }
}

/// One of the manifest's files or directories.
#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub key: String,
    pub path: String,
    pub host: Option<String>,
}

/// A new field goes last, and means nothing if it is zero.
#[derive(Serialize, Deserialize)]
struct Head<H> {
    hints: H,
    sigstruct: Vec<u8>,
    config: Vec<u8>,
    /// The offset, the size, SECINFO's flags, and how many bytes are stored.
    segments: Vec<(u64, u64, u64, Option<u64>)>,
    catalog_size: u64,
    left_out: Vec<Vec<u8>>,
    /// The offsets of the segments whose bytes are stored, but not measured.
    unmeasured: Vec<u64>,
    user: Option<ratel_host::User>,
}

/// For each of many files.
pub fn is_image(path: &Path, found: &Metadata) -> bool {
    found.is_file() && found.len() >= SMALLEST && is_at(path)
}

/// Even a damaged one.
pub fn is_at(path: &Path) -> bool {
    file_kinds::starts_with(path, &MAGIC)
}

impl ImageFile {
    /// Where its relative paths start. `path` is its own.
    pub fn base(&self, path: &Path, chosen: Option<&Path>) -> Result<PathBuf, Failure> {
        let real_path = fs::canonicalize(path).unwrap_or(path.into());
        let beside = whole_files::folder_of(&real_path);
        let usual = beside.join(OsStr::from_bytes(&self.hints.base_directory));
        // An image with no relative paths can be moved by itself.
        let base = chosen.unwrap_or(if usual.is_dir() { &usual } else { beside });
        fs::canonicalize(base.join(".")).map_err(|error| {
            Failure::new(
                format_args!("cannot use the directory {}: {error}", base.display()),
                "give --base the directory that has the image's files",
            )
        })
    }

    pub fn write(&self, path: &Path) -> Result<(), Failure> {
        whole_files::replace(path, &self.to_bytes()).map_err(whole_files::cannot_write(path))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let segments = &self.enclave.segments;
        let describe = |it: &Segment| {
            (it.offset, it.size, it.secinfo_flags, it.contents.as_ref().map(|it| it.len() as u64))
        };
        let mut checked = messages::encode(&Head {
            hints: &self.hints,
            sigstruct: <[u8]>::to_vec(self.sigstruct.as_ref()),
            config: self.enclave.config.as_bytes().into(),
            segments: segments.iter().map(describe).collect(),
            catalog_size: self.catalog.len() as u64,
            left_out: self.left_out.clone(),
            user: self.hints.user.clone(),
            unmeasured: segments
                .iter()
                .filter(|it| it.contents.is_some() && !it.is_measured)
                .map(|it| it.offset)
                .collect(),
        });
        let numbers = [VERSION, checked.len() as u32];
        segments.iter().flat_map(|it| &it.contents).for_each(|bytes| checked.extend(&bytes[..]));
        [&MAGIC, numbers.as_bytes(), blake3::hash(&checked).as_bytes(), &checked, self.catalog]
            .concat()
    }

    pub fn read(path: &Path) -> Result<Self, Failure> {
        Self::read_with(path, Some)
    }

    /// Each child's enclave is then built from the same bytes, whatever happens to the file.
    pub fn read_to_run(path: &Path) -> Result<Self, Failure> {
        Self::read_with(path, |bytes| ratel_host::keep_copy(bytes).ok())
    }

    fn read_with(path: &Path, keep: Keep) -> Result<Self, Failure> {
        let failure = |cause: &str, help: &str| {
            Failure::new(format_args!("cannot use the image {}: {cause}", path.display()), help)
        };
        const OTHER: &str = "name a file that `ratel sign` wrote";
        path.metadata().map_err(|error| failure(&error.to_string(), OTHER))?;
        if !is_at(path) {
            return Err(failure("it is no image, or cannot be read", OTHER));
        }
        let bytes = File::open(path).and_then(|file| ratel_host::map_file(&file));
        let bytes = bytes.map_err(|error| failure(&error.to_string(), OTHER))?;
        match bytes.get(MAGIC.len()..).and_then(|rest| u32::read_from_prefix(rest).ok()) {
            Some((version, _)) if version > VERSION => {
                Err(failure("it has a newer format", "use a newer Ratel"))
            }
            _ => Self::parse(bytes, keep).ok_or_else(|| {
                failure("it is cut short or damaged", "copy it again, or sign again")
            }),
        }
    }

    pub fn parse(bytes: &'static [u8], keep: Keep) -> Option<Self> {
        let ([version, head_size], rest) =
            <[u32; 2]>::read_from_prefix(bytes.strip_prefix(&MAGIC)?).ok()?;
        let (checksum, rest) = rest.split_first_chunk::<32>()?;
        let head: Head<Hints> =
            messages::decode(&[rest.get(..head_size as usize)?, &[0; 3]].concat())?;
        let (checked, catalog) = rest.split_at(rest.len().checked_sub(head.catalog_size as usize)?);
        let checked = keep(checked)?;
        ((1..=VERSION).contains(&version) && blake3::hash(checked) == *checksum).then_some(())?;

        // An older image has fewer fields, and a newer one more.
        let padded = [&head.config[..], &[0; size_of::<Config>()]].concat();
        let config = Config::read_from_prefix(&padded).ok()?.0;
        let (mut stored, mut segments) = (checked.get(head_size as usize..)?, Vec::new());
        for (offset, size, secinfo_flags, length) in head.segments {
            let contents = match length {
                Some(length) => Some(Cow::Borrowed(stored.split_off(..length as usize)?)),
                None => None,
            };
            let fits = offset.checked_add(size)? <= config.enclave_size && length <= Some(size);
            (fits && (offset | size).is_multiple_of(PAGE_SIZE)).then_some(())?;
            let is_measured = contents.is_some() && !head.unmeasured.contains(&offset);
            segments.push(Segment { offset, size, secinfo_flags, is_measured, contents });
        }
        let sigstruct = Sigstruct::try_copy_from(&head.sigstruct)?;
        let enclave = Enclave { config, segments };
        let hints = Hints { user: head.user, ..head.hints };
        Some(Self { hints, sigstruct, enclave, catalog, left_out: head.left_out })
    }
}
