//! A file whose hashes were signed. Each chunk is checked after it has been copied in. Programs
//! take an errno for the end of a file, or for its absence, so any failure to read one ends the
//! run.

use super::cache;
use alloc::{boxed::Box, sync::Arc, vec, vec::Vec};
use ratel_abi::config::defence;
use ratel_catalog::walk::ResolvedPath;
use ratel_catalog::{CHUNK, Catalog, hash};
use ratel_mm::map::{FileIdentity, MappedFile, Prot};
use ratel_mm::view::View;
use ratel_mm::{MapRequest, MapSource};
use ratel_platform::{Loader, Mutex, Save, Saver, Stat, saved_fields, shown};
use ratel_syscalls::Errno;
use ratel_vfs::{Caller, Descriptor, File, Vfs, io};
use ratel_volume::{BLOCK as PAGE, FileIo};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Flaw {
    Changed,
    /// With the host's errno.
    Unreadable(u16),
}

pub struct Contents {
    vfs: &'static Vfs,
    path: Vec<u8>,
    signed: ratel_catalog::File,
    is_carried: bool,
    /// What was wrong when it was opened. It counts only if the program wants the contents.
    flaw: Mutex<Option<Flaw>>,
    /// The last chunk that was read and its offset, since the next read often starts in it.
    latest: Mutex<(u64, Vec<u8>)>,
}

saved_fields!(Contents { path, signed, is_carried, flaw }
    fresh |from| { vfs: from.context(), latest: Mutex::default() });

impl Contents {
    /// `opened` is the host's descriptor for it.
    pub fn note_opened(&self, opened: Result<i32, Errno>) {
        let host = self.vfs.host;
        *self.flaw.lock(host) = match opened.and_then(|fd| host.fstat(fd)) {
            Ok(found) if found.size == self.signed.size || !host.defends(defence::FILE_HASHES) => {
                None
            }
            Ok(_) => Some(Flaw::Changed),
            Err(Errno(errno)) => Some(Flaw::Unreadable(errno)),
        };
    }

    pub fn is_sound(&self) -> bool {
        self.flaw.lock(self.vfs.host).is_none()
    }

    fn end_run(&self, flaw: Flaw) -> ! {
        let (host, path) = (self.vfs.host, shown(&self.path));
        match flaw {
            Flaw::Changed => host.end_run(format_args!(
                "the trusted file {path} has changed since it was signed; put the signed one back, \
                 or sign again"
            )),
            Flaw::Unreadable(errno) => host.end_run(format_args!(
                "the host cannot read the trusted file {path}: {}; `ratel check IMAGE` says where \
                 it must be",
                Errno(errno)
            )),
        }
    }

    /// For what the host does on the way to the contents.
    pub fn require<T>(&self, outcome: Result<T, Errno>) -> T {
        let flaw = *self.flaw.lock(self.vfs.host);
        flaw.inspect(|flaw| self.end_run(*flaw));
        outcome.unwrap_or_else(|Errno(errno)| self.end_run(Flaw::Unreadable(errno)))
    }

    /// As [`File::read_at`]. `fetch` fills a buffer from the host's file. `checked` is shown each
    /// chunk of that, with its offset.
    fn read(
        &self,
        offset: u64,
        length: usize,
        fetch: impl FnOnce(u64, &mut [u8]) -> Result<(), Errno>,
        mut checked: impl FnMut(u64, &[u8]),
    ) -> Vec<u8> {
        self.require(Ok(()));
        let (host, mut catalog, signed) = (self.vfs.host, &self.vfs.catalog, self.signed);
        let end = offset.saturating_add(length.min(io::CHUNK) as u64).min(signed.size);
        if end <= offset {
            return Vec::new();
        }
        let start = offset - offset % CHUNK as u64;
        let wanted = (offset - start) as usize..(end - start) as usize;
        let mut latest = self.latest.lock(host);
        if let Some(bytes) = latest.1.get(wanted.clone()).filter(|_| latest.0 == start) {
            return bytes.into();
        }
        let stop = end.next_multiple_of(CHUNK as u64).min(signed.size);
        let mut bytes = if self.is_carried {
            catalog.read_uncached(signed.offset + start..signed.offset + stop)
        } else {
            let mut bytes = vec![0; (stop - start) as usize];
            self.require(fetch(start, &mut bytes));
            bytes
        };
        for (index, chunk) in (start / CHUNK as u64..).zip(bytes.chunks(CHUNK)) {
            if !self.is_carried
                && hash(chunk) != catalog.chunk_hash(signed, index)
                && host.defends(defence::FILE_HASHES)
            {
                self.end_run(Flaw::Changed);
            }
            checked(index * CHUNK as u64, chunk);
        }
        let last = (bytes.len() - 1) / CHUNK * CHUNK;
        *latest = (start + last as u64, bytes[last..].into());
        bytes.truncate(wanted.end);
        bytes.drain(..wanted.start);
        bytes
    }
}

pub struct TrustedFile {
    pub contents: Arc<Contents>,
    stat: Stat,
    is_led_by_host: bool,
}

saved_fields!(TrustedFile { stat, is_led_by_host } shared { contents });

impl TrustedFile {
    pub fn new(cx: &Caller, path: &ResolvedPath, signed: ratel_catalog::File, stat: Stat) -> Self {
        let (ResolvedPath { is_carried, is_led_by_host, .. }, (flaw, latest)) =
            (path, Default::default());
        let (path, is_carried) = (path.path.clone(), *is_carried);
        let contents = Arc::new(Contents { vfs: cx.vfs, path, signed, is_carried, flaw, latest });
        Self { contents, stat, is_led_by_host: *is_led_by_host }
    }

    /// As [`File::read_at`], if all of the bytes are in the cache.
    fn cached(&self, cx: &Caller, mut at: u64, length: usize) -> Option<Vec<u8>> {
        self.contents.require(Ok(()));
        let end = at.saturating_add(length.min(io::CHUNK) as u64).min(self.stat.size);
        let mut bytes = Vec::new();
        while at < end {
            let skipped = at % CHUNK as u64;
            let chunk = cache(cx).get((self.stat.inode, at - skipped))?;
            let part = &chunk[skipped as usize..chunk.len().min((end - at + skipped) as usize)];
            bytes.reserve_exact((end - at) as usize);
            bytes.extend_from_slice(part);
            at += part.len() as u64;
        }
        Some(bytes)
    }
}

impl File for TrustedFile {
    fn stat(&self, _: &Caller, _: &Descriptor) -> Result<Stat, Errno> {
        Ok(self.stat)
    }

    fn read_at(
        &self,
        cx: &Caller,
        fd: &Descriptor,
        at: u64,
        length: usize,
    ) -> Result<Vec<u8>, Errno> {
        let fetch = |at, into: &mut [u8]| {
            cx.open_all_on_host();
            cx.host.io_batch(fd.number, &mut [FileIo::Read(at, into)])
        };
        let keep = |at, chunk: &[u8]| cache(cx).note_read(cx.host, (self.stat.inode, at), chunk);
        Ok(self
            .cached(cx, at, length)
            .unwrap_or_else(|| self.contents.read(at, length, fetch, keep)))
    }

    fn map(&self, cx: &Caller, fd: &Descriptor, prot: Prot) -> MapSource<'static> {
        let (host, fd, contents, (device, inode)) =
            (cx.host, fd.number, self.contents.clone(), self.stat.key());
        if prot.contains(Prot::EXEC)
            && self.is_led_by_host
            && let Err(errno) = cx.vfs.check_plain_code(&contents.path)
        {
            return MapSource::refused(errno);
        }
        MapSource::Inside(Box::new(move |request| {
            if request.is_shared && request.prot.contains(Prot::WRITE) {
                return Err(Errno::EACCES.into());
            }
            let offsets = 0..contents.signed.size.max(1);
            let whole = MapRequest { offsets, prot: Prot::READ, is_shared: false };
            let view =
                (!contents.is_carried).then(|| contents.require(View::open(host, fd, whole)));
            let identity =
                FileIdentity { device, inode, path: contents.path.clone(), writable: false };
            Ok(Arc::new(TrustedMapping { identity, contents, view }))
        }))
    }
}

/// Each page is checked as it comes in.
pub struct TrustedMapping {
    identity: FileIdentity,
    contents: Arc<Contents>,
    /// It costs no descriptor. A carried file needs none.
    view: Option<View>,
}

impl Save for TrustedMapping {
    fn save(&self, to: &mut Saver) {
        let Self { identity, contents, view } = self;
        to.put(identity);
        to.shared(contents);
        to.each(view, Saver::put);
    }

    fn load(from: &mut Loader) -> Self {
        Self { identity: from.get(), contents: from.shared(), view: from.each(Loader::get).pop() }
    }
}

impl MappedFile for TrustedMapping {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn view(&self) -> Option<u64> {
        self.view.as_ref()?.view()
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let fetch = |start, into: &mut [u8]| {
            let mut pages = vec![0; into.len().next_multiple_of(PAGE)];
            self.view.as_ref().ok_or(Errno::EIO)?.read(start, &mut pages);
            into.copy_from_slice(&pages[..into.len()]);
            Ok(())
        };
        io::fill_pages(offset, into, |offset, length| {
            self.contents.read(offset, length, fetch, |_, _| {})
        })
    }
}
