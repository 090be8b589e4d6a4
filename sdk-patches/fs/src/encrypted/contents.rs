//! The contents of one encrypted file: its keys, its transactions, and what its errors mean.

use super::EncryptedFs;
use super::locks::{HostFileId, LOCKED_BYTE};
use alloc::{format, vec::Vec};
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use linux_raw_sys::general::PATH_MAX;
use ratel_abi::config::defence;
use ratel_catalog::{Key, Mount, walk::ResolvedPath};
use ratel_coordinator::members::Ping;
use ratel_platform::{Mutex, Stat, saved_fields, shown};
use ratel_syscalls::Errno;
use ratel_vault::{Error, File, FileIo, KeyRequest, KeySource, Metadata, Session, Store};
use ratel_vault::{MOST_AT_ONCE, MasterKey, master_key};
use ratel_vfs::Caller;

const KEY_PURPOSE: &[u8; 32] = b"Ratel: encrypted files, format 1";

pub struct OnHost<'a> {
    file_system: &'a EncryptedFs,
    fd: i32,
    /// `None` for the run's own.
    key: Option<&'a Key>,
}

impl Store for OnHost<'_> {
    fn run(&mut self, steps: &mut [FileIo]) -> Result<(), Errno> {
        self.file_system.host.io_batch(self.fd, LOCKED_BYTE, steps)
    }

    fn key_request(&self) -> KeyRequest {
        let sealed = |source: KeySource| {
            let (enclave_version, cpu_version) = self.file_system.host.versions();
            KeyRequest { source: source as u16, enclave_version, cpu_version }
        };
        match self.key {
            Some(Key::Signer) => sealed(KeySource::Signer),
            Some(Key::Enclave) => sealed(KeySource::Enclave),
            Some(Key::Provisioned(_)) => KeyRequest::unsealed(KeySource::Provisioned),
            None => KeyRequest::unsealed(KeySource::Run),
        }
    }

    fn key(&self, request: &KeyRequest) -> Result<MasterKey, Error> {
        let EncryptedFs { host, run, sealing_key, .. } = self.file_system;
        match (self.key, &*sealing_key.lock(host)) {
            (None, _) => return Ok(run.secrets().run_key(b"private files")),
            (Some(Key::Provisioned(name)), _) => return Ok(master_key(run.provisioned(name))),
            (_, Some((known, key))) if known == request => return Ok(key.clone()),
            _ if request.enclave_version > host.versions().0 => return Err(Error::NewerEnclave),
            _ => {}
        }
        let versions = (request.enclave_version, request.cpu_version);
        let key = host.seal_key(request.source, versions, KEY_PURPOSE);
        let key = master_key(&*key.ok_or(Error::NewerCpu)?);
        *sealing_key.lock(host) = Some((*request, key.clone()));
        Ok(key)
    }

    fn random(&self, into: &mut [u8]) {
        self.file_system.host.fill_with_random(into);
    }
}

/// In each method, `fd` is a descriptor of the host's for the file.
pub struct Contents {
    pub file_system: &'static EncryptedFs,
    pub path: Vec<u8>,
    pub host_file: HostFileId,
    key: Option<Key>,
    /// What it was when it was opened, for a child.
    origin: Option<([u8; 16], u64)>,
    file: Mutex<File>,
    is_changed: AtomicBool,
}

saved_fields!(Contents { path, host_file, key, origin } fresh |from| {
    file_system: from.context(), file: Mutex::default(), is_changed: AtomicBool::new(false)
});

/// What the program is shown, from the host's own.
pub fn stat_of(&Metadata { size, mode, .. }: &Metadata, on_host: Stat) -> Stat {
    // Each write is a transaction, so the C library should gather large ones.
    Stat { size, mode, block_size: MOST_AT_ONCE as u64, ..on_host }
}

impl Contents {
    pub fn new(
        file_system: &'static EncryptedFs,
        path: &ResolvedPath,
        host_file: HostFileId,
    ) -> Self {
        let key =
            if let Some(Mount::Encrypted(key)) = path.mount() { Some(key.clone()) } else { None };
        let (path, (file, is_changed)) = (path.path.clone(), Default::default());
        Self { file_system, path, host_file, key, origin: None, file, is_changed }
    }

    pub fn create(self, fd: i32, metadata: Metadata, bytes: &[u8]) -> Result<(), Errno> {
        self.with(fd, |_, store| File::create(store, metadata))?;
        if !bytes.is_empty() {
            self.change(fd, |session| session.write(0, bytes))?;
            self.trim(fd);
        }
        Ok(())
    }

    /// The caller must see that it has the right name.
    pub fn open(&mut self, fd: i32) -> Result<Metadata, Errno> {
        let metadata = self.metadata(fd)?;
        self.origin = self.file.get_mut().id_and_generation;
        Ok(metadata)
    }

    /// Unlike its inode, this is not the host's word.
    pub fn id(&self) -> Option<u128> {
        self.origin.map(|(id, _)| u128::from_ne_bytes(id))
    }

    /// Why the file's key is not this enclave's. `None` if it is, and an error if nothing tells.
    pub fn wrong_key(&self, fd: i32) -> Result<Option<Error>, Error> {
        match self.attempt(fd, |file, store| file.look(store, |_| Ok(()))) {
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
        let file_system = self.file_system;
        let (_locked, mut file) = (file_system.lock_files(), self.file.lock(file_system.host));
        file.id_and_generation = file.id_and_generation.or(self.origin);
        action(&mut file, &mut OnHost { file_system, fd, key: self.key.as_ref() })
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
        let link = self.file_system.run.link;
        // A process that has been declared dead gets no reply.
        if link.coordinator().is_some() && link.host.defends(defence::EPOCHS) {
            link.get(Ping);
        }
        self.is_changed.store(true, Relaxed);
        self.with(fd, |file, store| file.change(store, change))
    }

    pub fn metadata(&self, fd: i32) -> Result<Metadata, Errno> {
        self.look(fd, |session| Ok(session.metadata()))
    }

    pub fn stat(&self, fd: i32) -> Result<Stat, Errno> {
        Ok(stat_of(&self.metadata(fd)?, self.file_system.host.fstat(fd)?))
    }

    /// `None` if it is no link.
    pub fn link_target(&self, fd: i32) -> Result<Option<Vec<u8>>, Errno> {
        self.look(fd, |session| {
            session.metadata().is_link().then(|| session.read(0, PATH_MAX as usize)).transpose()
        })
    }

    pub fn truncate(&self, cx: &Caller, fd: i32, size: u64) -> Result<(), Errno> {
        self.write_back_copies(cx);
        self.change(fd, |session| session.truncate(size))?;
        self.reload_copies(cx, size..u64::MAX);
        cx.memory.space.lock().truncate_file(self.host_file, size);
        Ok(())
    }

    /// Frees the room that journals took. Nothing is lost if this fails.
    pub fn trim(&self, fd: i32) {
        if self.is_changed.swap(false, Relaxed) {
            let _ = self.with(fd, |file, store| file.change(store, |session| session.trim()));
        }
    }

    pub fn write_back_copies(&self, cx: &Caller) {
        if cx.memory.space.may_have_shared_copies() {
            cx.memory.space.lock().write_back_file(Some(self.host_file));
        }
    }

    pub fn reload_copies(&self, cx: &Caller, offsets: Range<u64>) {
        if cx.memory.space.may_have_shared_copies() {
            cx.memory.space.lock().reload_file(Some(self.host_file), offsets);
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
        self.file_system
            .host
            .end_run(format_args!("the encrypted file {path} {cause}\nhelp: {help}"))
    }
}
