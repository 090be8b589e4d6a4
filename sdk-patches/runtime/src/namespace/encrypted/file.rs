//! One encrypted file that is open: its keys, its transactions, and what its errors mean.

use super::locks;
use crate::arch::lock::Mutex;
use crate::files::hidden;
use crate::host::{self, shown};
use crate::manifest::{self, secrets};
use crate::namespace::steps;
use crate::{attestation, enclave, memory, random};
use alloc::{format, vec::Vec};
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use ratel_abi::config::defence;
use ratel_catalog::{Key, Mount, walk::ResolvedPath};
use ratel_core::status::Status;
use ratel_syscalls::Errno;
use ratel_vault::{Error, File, FileIo, KeyRequest, KeySource, Metadata, Session, Store};
use ratel_vault::{MOST_AT_ONCE, master_key, tag_of};
use serde::{Deserialize, Serialize};

const KEY_PURPOSE: &[u8; 32] = b"Ratel: encrypted files, format 1";

pub struct OnHost<'a> {
    fd: i32,
    /// `None` for the run's own.
    key: Option<&'a Key>,
}

impl Store for OnHost<'_> {
    fn run(&mut self, steps: &mut [FileIo]) -> Result<(), Errno> {
        steps::run(self.fd, steps)
    }

    fn key_request(&self) -> KeyRequest {
        let sealed = |source: KeySource| {
            let (enclave_version, cpu_version) = attestation::versions();
            KeyRequest { source: source as u16, enclave_version, cpu_version }
        };
        match self.key {
            Some(Key::Signer) => sealed(KeySource::Signer),
            Some(Key::Enclave) => sealed(KeySource::Enclave),
            Some(Key::Provisioned(_)) => KeyRequest::unsealed(KeySource::Provisioned),
            None => KeyRequest::unsealed(KeySource::Run),
        }
    }

    fn key(&self, request: &KeyRequest) -> Result<[u8; 32], Error> {
        static LATEST: Mutex<Option<(KeyRequest, [u8; 32])>> = Mutex::new(None);
        match (self.key, *LATEST.lock()) {
            (None, _) => return Ok(secrets::run_key(b"private files")),
            (Some(Key::Provisioned(name)), _) => return Ok(master_key(secrets::provisioned(name))),
            (_, Some((known, key))) if known == *request => return Ok(key),
            _ if request.enclave_version > attestation::versions().0 => {
                return Err(Error::NewerEnclave);
            }
            _ => {}
        }
        let versions = (request.enclave_version, request.cpu_version);
        let key = attestation::seal_key(request.source, versions, KEY_PURPOSE);
        let key = master_key(&key.ok_or(Error::NewerCpu)?);
        *LATEST.lock() = Some((*request, key));
        Ok(key)
    }

    fn random(&self, into: &mut [u8]) {
        random::fill_bytes(into);
    }
}

/// `fd` is always a descriptor of the host's for it.
#[derive(Serialize, Deserialize)]
pub struct Encrypted {
    pub path: Vec<u8>,
    /// The host's device and inode.
    pub host_file: (u64, u64),
    key: Option<Key>,
    /// What it was when it was opened, for a child.
    origin: Option<([u8; 16], u64)>,
    #[serde(skip)]
    file: Mutex<File>,
    #[serde(skip)]
    is_changed: AtomicBool,
}

fn key_of(place: &ResolvedPath) -> Option<Key> {
    if let Some(Mount::Encrypted(key)) = place.mount() { Some(key.clone()) } else { None }
}

pub fn has_name(metadata: &Metadata, place: &ResolvedPath) -> bool {
    // A later version may have moved the directory, so only one that is still there is foreign.
    let mut others = manifest::get().encrypted_directories.iter().filter(|it| *it != place.root());
    let is_foreign = others.any(|other| tag_of(other) == metadata.home);
    metadata.names.contains(&tag_of(place.beneath())) && !is_foreign
        || !enclave::defends(defence::FILE_NAMES)
}

impl Encrypted {
    pub fn new(place: &ResolvedPath, host_file: (u64, u64)) -> Self {
        let (path, key, (file, is_changed)) =
            (place.path.clone(), key_of(place), Default::default());
        Self { path, host_file, key, origin: None, file, is_changed }
    }

    pub fn create(fd: i32, place: &ResolvedPath, mode: u32, contents: &[u8]) -> Result<(), Errno> {
        let file = Self::new(place, (0, 0));
        let metadata = Metadata::new(mode, tag_of(place.root()), place.beneath());
        file.with(fd, |_, store| File::create(store, metadata))?;
        if !contents.is_empty() {
            file.change(fd, |session| session.write(0, contents))?;
            file.trim(fd);
        }
        Ok(())
    }

    /// The caller must see that it has the right name.
    pub fn open(
        fd: i32,
        place: &ResolvedPath,
        on_host: &Status,
    ) -> Result<(Self, Metadata), Errno> {
        let mut file = Self::new(place, on_host.key());
        let metadata = file.metadata(fd)?;
        file.origin = file.file.get_mut().id_and_generation;
        Ok((file, metadata))
    }

    /// Why the file's key is not this enclave's. `None` if it is, and an error if nothing tells.
    pub fn wrong_key(fd: i32, place: &ResolvedPath) -> Result<Option<Error>, Error> {
        let file = Self::new(place, (0, 0));
        match file.attempt(fd, |file, store| file.look(store, |_| Ok(()))) {
            Ok(()) | Err(Error::Altered) => Ok(None),
            Err(error @ (Error::Host(_) | Error::NotEncrypted)) => Err(error),
            Err(error) => Ok(Some(error)),
        }
    }

    fn with<T>(
        &self,
        fd: i32,
        action: impl FnOnce(&mut File, &mut OnHost) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        self.attempt(fd, action).map_err(|error| match error {
            Error::Host(errno) => errno,
            _ => self.end_run(error),
        })
    }

    fn attempt<T>(
        &self,
        fd: i32,
        action: impl FnOnce(&mut File, &mut OnHost) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (_turn, mut file) = (locks::take_turn(), self.file.lock());
        file.id_and_generation = file.id_and_generation.or(self.origin);
        action(&mut file, &mut OnHost { fd, key: self.key.as_ref() })
    }

    pub fn look<T>(
        &self,
        fd: i32,
        look: impl Fn(&mut Session<OnHost>) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        self.with(fd, |file, store| file.look(store, |session| look(session)))
    }

    pub fn read(&self, fd: i32, offset: u64, length: usize) -> Vec<u8> {
        let outcome = self.look(fd, |session| session.read(offset, length));
        outcome.unwrap_or_else(|errno| self.end_run(errno.into()))
    }

    pub fn change<T>(
        &self,
        fd: i32,
        change: impl FnOnce(Session<OnHost>) -> Result<T, Error>,
    ) -> Result<T, Errno> {
        self.is_changed.store(true, Relaxed);
        self.with(fd, |file, store| file.change(store, change))
    }

    pub fn metadata(&self, fd: i32) -> Result<Metadata, Errno> {
        self.look(fd, |session| Ok(session.metadata()))
    }

    pub fn status(&self, fd: i32) -> Result<Status, Errno> {
        let Metadata { size, mode, .. } = self.metadata(fd)?;
        // Each write is a transaction, so the C library should gather large ones.
        Ok(Status { size, mode, block_size: MOST_AT_ONCE as u64, ..hidden::status(fd)? })
    }

    pub fn truncate(&self, fd: i32, size: u64) -> Result<(), Errno> {
        i64::try_from(size).or(Err(Errno::EINVAL))?;
        self.write_back_copies();
        self.change(fd, |session| session.truncate(size))?;
        self.reload_copies(size..u64::MAX);
        memory::lock().truncate_file(self.host_file, size);
        Ok(())
    }

    /// Frees the room that journals took. Nothing is lost if this fails.
    pub fn trim(&self, fd: i32) {
        if self.is_changed.swap(false, Relaxed) {
            let _ = self.with(fd, |file, store| file.change(store, |session| session.trim()));
        }
    }

    pub fn write_back_copies(&self) {
        if memory::lock().may_have_shared_copies() {
            memory::lock().write_back_file(Some(self.host_file));
        }
    }

    pub fn reload_copies(&self, offsets: Range<u64>) {
        if memory::lock().may_have_shared_copies() {
            memory::lock().reload_file(Some(self.host_file), offsets);
        }
    }

    /// A program would take an errno for the file's absence, and write a new one in its place.
    pub fn end_run(&self, error: Error) -> ! {
        const ELSEWHERE: &str = "sealed files open only on the machine that wrote them; for data \
            that moves, use a provisioned key from `ratel keyserver`";
        let (cause, help) = match (error, &self.key) {
            (Error::Host(errno), _) => (&*format!("cannot be read: {errno}"), "check the disk"),
            (Error::NotEncrypted, _) => {
                ("is not encrypted", "move it away, or encrypt it with `ratel crypt`")
            }
            (Error::NewerFormat, _) => ("has a newer format", "sign with a newer Ratel"),
            (Error::OtherSource, _) => (
                "needs another kind of key",
                "give its directory the `key` that it was written with",
            ),
            (Error::NewerEnclave, _) => {
                ("was written by a higher security version", "run that version, or a later one")
            }
            (Error::NewerCpu, _) => {
                ("was sealed on another CPU, or under newer firmware", ELSEWHERE)
            }
            (Error::WrongKey, Some(Key::Signer)) => (
                "was sealed on another machine, or by another signer, product or debug setting",
                ELSEWHERE,
            ),
            (Error::WrongKey, Some(Key::Enclave)) => {
                ("was sealed on another machine, or by another enclave", ELSEWHERE)
            }
            (Error::WrongKey, _) => {
                ("was written under another key", "check the key server's file")
            }
            (Error::Altered, _) => ("was changed, moved or damaged", "restore it from a backup"),
        };
        let path = if self.key.is_some() { shown(&self.path) } else { "of this run".into() };
        host::end_run(format_args!("the encrypted file {path} {cause}\nhelp: {help}"))
    }
}
