//! The host's side of the run's volumes: their directories, and the files in those.
//!
//! A page may be brought in or written back while a call is being staged, so reading and writing
//! leave the call buffer alone.

use crate::key_server::Roots;
use crate::{Host, HostFd, Loader, Mutex, Save, Saver, Stat, shown, syscall};
use alloc::{boxed::Box, collections::BTreeMap, format, sync::Arc, vec, vec::Vec};
use linux_raw_sys::{general::*, ioctl::FIONREAD};
use ratel_abi::config::defence;
use ratel_abi::ocall::{Exit, WaitSignal, area};
use ratel_coordinator::files::{FIRST_PRIVATE, Storage};
use ratel_coordinator::{Id, PAGE};
use ratel_syscalls::Errno;
use ratel_volume::{Access, Commit, Disk, Error, FileIo, Inode, Part, Record, Time, Volume};
use zerocopy::IntoBytes;

/// A run that was killed takes a moment to let go, so about a second passes before the user is told.
const PATIENCE: u64 = 100;
/// For [`Host::pause`]: about 10 ms.
const RETRY_PAUSE: u32 = 11;
/// They cover 1 GiB.
const MOST_OPEN_SEGMENTS: usize = 64;

/// The host's directory for an encrypted one.
pub struct HostDirectory {
    /// The enclave's path, for messages.
    name: Vec<u8>,
    fd: HostFd,
    /// With its lock, and its status. Segments get the same mode and owner.
    root: Mutex<Option<(HostFd, Stat)>>,
    /// O_RDONLY or O_RDWR.
    access: Mutex<u32>,
    /// Those that end the wait for another run.
    fatal_signals: u64,
}

impl Save for HostDirectory {
    fn save(&self, to: &mut Saver) {
        let Self { name, fd, root, access, fatal_signals: _ } = self;
        to.put(name);
        to.put(fd);
        to.put(access);
        to.each(&*root.lock(to.host), |to, (fd, stat)| {
            to.put(fd);
            to.put(stat);
        });
    }

    fn load(from: &mut Loader) -> Self {
        let (name, fd, access) = (from.get(), from.get(), from.get());
        Self {
            name,
            fd,
            access,
            fatal_signals: 0,
            root: Mutex::new(from.each(|from| (from.get(), from.get())).pop()),
        }
    }
}

pub struct HostStorage {
    host: &'static Host,
    private_directory: Vec<u8>,
    /// In the order of the manifest.
    encrypted: Vec<Arc<HostDirectory>>,
    /// `None` if the image has no key server.
    roots: Mutex<Option<Roots>>,
}

impl Save for HostStorage {
    fn save(&self, to: &mut Saver) {
        to.put(&self.private_directory);
        to.each(&self.encrypted, Saver::shared);
        to.put(&self.roots);
    }

    fn load(from: &mut Loader) -> Self {
        Self {
            host: from.host,
            private_directory: from.get(),
            encrypted: from.each(Loader::shared),
            roots: from.get(),
        }
    }
}

/// The file whose opening makes an `inotify` instance readable.
pub fn watcher_path(private_directory: &[u8], number: u32) -> Vec<u8> {
    [private_directory, format!("/0/watcher-{number}").as_bytes()].concat()
}

/// The socket or the FIFO that stands for an inode whose name only the run knows.
pub fn shadow_path(private_directory: &[u8], inode: Id) -> Vec<u8> {
    [private_directory, format!("/0/{inode:x}").as_bytes()].concat()
}

impl HostStorage {
    /// Each encrypted directory has its path in the enclave, and a descriptor of the host's.
    pub fn new(
        host: &'static Host,
        private_directory: &[u8],
        encrypted: Vec<(Vec<u8>, HostFd)>,
        roots: Option<Roots>,
        ignored_signals: u64,
    ) -> Self {
        let fatal_signals =
            [SIGHUP, SIGINT, SIGQUIT, SIGTERM].map(|it| 1 << (it - 1)).iter().sum::<u64>()
                & !ignored_signals;
        let directory = |(name, fd)| {
            Arc::new(HostDirectory {
                name,
                fd,
                root: Mutex::default(),
                access: Mutex::default(),
                fatal_signals,
            })
        };
        Self {
            host,
            private_directory: private_directory.into(),
            encrypted: encrypted.into_iter().map(directory).collect(),
            roots: Mutex::new(roots),
        }
    }

    /// How much of the heap each volume may use.
    pub fn memory(&self) -> usize {
        let share = self.host.config.runtime_heap.size() as usize / 4 / (self.encrypted.len() + 2);
        share.min(64 << 20)
    }

    /// Those that the coordinator must keep.
    pub(super) fn descriptors(&self) -> Vec<i32> {
        let root = |it: &HostDirectory| it.root.lock(self.host).as_ref().map(|(fd, _)| fd.number());
        self.encrypted.iter().flat_map(|it| root(it).into_iter().chain([it.fd.number()])).collect()
    }

    pub fn with_roots<T>(&self, action: impl FnOnce(&mut Roots) -> T) -> Option<T> {
        self.roots.lock(self.host).as_mut().map(action)
    }

    fn describe(&self, volume: u16) -> alloc::string::String {
        match self.encrypted.get(usize::from(volume)) {
            Some(directory) => format!("the encrypted directory {}", shown(&directory.name)),
            None => "a private directory of this run".into(),
        }
    }
}

/// The owner of the run's state has this, and the run's link has it too until that state moves.
#[derive(Clone)]
pub struct SharedStorage(pub Arc<HostStorage>);

impl Storage for SharedStorage {
    fn disk(&self, volume: u16) -> Box<dyn Disk> {
        let directory = self.0.encrypted.get(usize::from(volume)).cloned();
        let path = match &directory {
            Some(directory) => directory.fd.link(),
            None => [&self.0.private_directory, format!("/{}", volume - FIRST_PRIVATE).as_bytes()]
                .concat(),
        };
        Box::new(HostDisk {
            host: self.0.host,
            storage: self.0.clone(),
            volume,
            path,
            directory,
            segments: BTreeMap::new(),
            old: None,
        })
    }

    fn new_private(&self, volume: u16) -> Volume {
        let owner = [__NR_geteuid, __NR_getegid]
            .map(|call| syscall!(self.0.host, call).unwrap_or(0) as u32);
        let top =
            Inode { mode: S_IFDIR | 0o1777, owner, times: [self.now(); 3], ..Inode::default() };
        Volume::private(self.disk(volume), self.0.memory(), &top)
    }

    fn now(&self) -> Time {
        self.0.host.coarse_time()
    }

    fn wake_watcher(&self, number: u32) {
        let _ = HostFd::open(
            self.0.host,
            &watcher_path(&self.0.private_directory, number),
            O_RDONLY,
            0,
        );
    }

    /// If the host fails, `poll` is wrong, which it could always make it.
    fn show_level(&self, queue: Id, pages: Option<u64>) {
        let (host, path) = (self.0.host, shadow_path(&self.0.private_directory, queue));
        let Some(wanted) = pages.map(|pages| pages as usize * PAGE) else {
            let _ = syscall!(host, __NR_unlink, &path[..]);
            return;
        };
        let Ok(fifo) = HostFd::open(host, &path, O_RDWR | O_NONBLOCK, 0) else { return };
        let (fd, mut held) = (fifo.number(), 0u32);
        let _ = syscall!(host, __NR_ioctl, fd, FIONREAD, held.as_mut_bytes());
        let length = wanted.abs_diff(held as usize).min(2 * PAGE);
        let _ = match (vec![0u8; length], wanted > held as usize) {
            (zeros, true) => syscall!(host, __NR_write, fd, &zeros[..], length),
            (mut room, false) => syscall!(host, __NR_read, fd, &mut room[..], length),
        };
    }

    fn set_closing(&self, is_closing: bool) {
        self.0.with_roots(|roots| roots.set_closing(self.0.host, is_closing));
    }

    fn warn(&self, volume: u16, errno: Errno) {
        let what = self.0.describe(volume);
        self.0.host.log_once(format_args!(
            "cannot write to {what}: {errno}\nhelp: check the disk; what was not synced may be lost"
        ));
    }

    fn end_run(&self, volume: u16, error: Error) -> ! {
        let (host, what) = (self.0.host, self.0.describe(volume));
        match error {
            Error::Unreadable(errno) => host.end_run(format_args!("{what} cannot be read: {errno}\nhelp: check the disk")),
            _ if volume >= FIRST_PRIVATE => host.end_run(format_args!(
                "{what} was changed or damaged\nhelp: keep other programs away from the ratel-private-* directories in TMPDIR"
            )),
            _ => host.end_run(format_args!(
                "{what} was changed or damaged\nhelp: restore it from a backup; under a provisioned key, \
                 `ratel crypt decrypt` saves what is left"
            )),
        }
    }
}

struct HostDisk {
    host: &'static Host,
    storage: Arc<HostStorage>,
    volume: u16,
    path: Vec<u8>,
    /// `None` for a private volume.
    directory: Option<Arc<HostDirectory>>,
    segments: BTreeMap<u32, HostFd>,
    /// The file in format 1 that was read last.
    old: Option<(Vec<u8>, HostFd)>,
}

impl HostDisk {
    /// A FIFO must not make this wait.
    fn open(&self, part: Part, flags: u32, mode: u32) -> Result<HostFd, Errno> {
        HostFd::deep_beneath(self.host, &self.path, &part.path(), flags | O_NONBLOCK, mode)
    }

    fn open_segment(&self, number: u32, creates: bool) -> Result<HostFd, Errno> {
        let (host, part) = (self.host, Part::Segment(number));
        let access = self.directory.as_ref().map_or(O_RDWR, |it| *it.access.lock(host));
        match self.open(part, access, 0) {
            Err(Errno::ENOENT) if creates => {}
            outcome => return outcome,
        }
        let like =
            self.directory.as_ref().and_then(|it| it.root.lock(host).as_ref().map(|it| it.1));
        let new = self.open(part, O_RDWR | O_CREAT, 0o600)?;
        // Neither the program's umask nor the user of this run must keep a later run out.
        let _ = syscall!(host, __NR_fchmod, new.number(), like.map_or(0o600, |it| it.mode & 0o666));
        like.inspect(|it| _ = syscall!(host, __NR_fchown, new.number(), it.user, it.group));
        Ok(new)
    }

    fn segment(&mut self, number: u32, creates: bool) -> Result<i32, Errno> {
        if let Some(open) = self.segments.get(&number) {
            return Ok(open.number());
        } else if self.segments.len() >= MOST_OPEN_SEGMENTS {
            let next = self.segments.range(number..).chain(&self.segments).next().map(|it| *it.0);
            next.inspect(|next| _ = self.segments.remove(next));
        }
        let opened = self.open_segment(number, creates).or_else(|errno| {
            self.segments.clear();
            if errno == Errno::EMFILE { self.open_segment(number, creates) } else { Err(errno) }
        })?;
        Ok(self.segments.entry(number).or_insert(opened).number())
    }

    fn lock(&self, root: &HostFd, kind: u32, directory: &HostDirectory) -> Result<(), Errno> {
        let (host, mut attempts) = (self.host, 0);
        while let Err(errno) = syscall!(host, __NR_flock, root.number(), kind | LOCK_NB) {
            if errno != Errno::EAGAIN {
                return Err(errno);
            } else if attempts == PATIENCE {
                host.log_once(format_args!(
                    "waiting for another run to end, since it has the encrypted directory {} open\n\
                     help: runs can share a directory only if all of their manifests give it read_only = true",
                    shown(&directory.name)
                ));
            }
            attempts += 1;
            pause_unless_signalled(host, directory.fatal_signals);
        }
        Ok(())
    }
}

/// The program has not started, so nothing else would act on these signals. One may be blocked, or
/// may have reached the mailbox, from which nothing has been taken yet.
fn pause_unless_signalled(host: &Host, set: u64) {
    let (area, had_work) = (host.area(), host.thread().take_work());
    let waited = host
        .wait(WaitSignal { set, nanoseconds: 5_000 << RETRY_PAUSE })
        .inspect_err(|_| host.pause(RETRY_PAUSE));
    let slots = 0..area.word(area::POSTED).min(area::MAILBOX_SLOTS);
    let posted =
        slots.map(|slot| area.value::<u32>(area::MAILBOX + slot * area::SIGINFO_SIZE).into());
    let mut signals = posted.chain(waited.ok().and_then(Result::ok));
    if let Some(signal) = signals.find(|it| (1..=64).contains(it) && set >> (it - 1) & 1 != 0) {
        host.call_last(Exit { wait_status: signal, report_length: 0 });
    } else if had_work {
        host.thread().note_work();
    }
}

impl Disk for HostDisk {
    fn open_root(&mut self, access: Access) -> Result<[u32; 2], Errno> {
        let (host, directory) = (self.host, self.directory.as_ref().expect("it is encrypted"));
        let (flags, kind) =
            if access >= Access::Write { (O_RDWR, LOCK_EX) } else { (O_RDONLY, LOCK_SH) };
        let (creation, mode) = if access == Access::Create { (O_CREAT, 0o666) } else { (0, 0) };
        let root = self.open(Part::Root, flags | creation, mode)?;
        if access != Access::Look {
            self.lock(&root, kind, directory)?;
        }
        if access == Access::Create && root.stat()?.size == 0 {
            // So that one run as root does not lock a service's own user out.
            let like = directory.fd.stat()?;
            let _ = syscall!(host, __NR_fchown, root.number(), like.user, like.group);
        }
        let mut stat = root.stat()?;
        if access == Access::Create && stat.mode & 0o600 != 0o600 {
            stat.mode |= 0o600;
            syscall!(host, __NR_fchmod, root.number(), stat.mode & 0o666)?;
        }
        (*directory.root.lock(host), *directory.access.lock(host)) = (Some((root, stat)), flags);
        Ok([stat.user, stat.group])
    }

    fn run(&mut self, part: Part, steps: &mut [FileIo]) -> Result<(), Errno> {
        let host = self.host;
        let held;
        let fd = match part {
            Part::Root => self
                .directory
                .as_ref()
                .and_then(|it| Some(it.root.lock(host).as_ref()?.0.number()))
                .ok_or(Errno::ENOENT)?,
            Part::Segment(number) => self.segment(number, steps.iter().any(FileIo::creates))?,
            Part::Directory => {
                held = self.open(part, O_DIRECTORY, 0)?;
                held.number()
            }
            Part::Old(path) => match self.old.take().filter(|(known, _)| known == path) {
                Some(known) => self.old.insert(known).1.number(),
                None => self.old.insert((path.into(), self.open(part, O_RDONLY, 0)?)).1.number(),
            },
        };
        host.io_batch(fd, steps).inspect_err(|errno| {
            if *errno == Errno::EFBIG {
                host.log_once(format_args!(
                    "the files of an encrypted or private directory cannot grow, so it seems full\n\
                     help: start the run with a `ulimit -f` of at least 32 MiB"
                ));
            }
        })
    }

    fn record(&mut self) -> Option<Record> {
        self.storage.with_roots(|roots| roots.record(self.host, self.volume))?
    }

    fn take_epoch(&mut self, seen: &Record) -> Record {
        let taken = self.storage.with_roots(|roots| roots.take_epoch(self.host, self.volume, seen));
        taken.expect("it has a record")
    }

    fn advance_root(&mut self, commit: Commit) {
        self.storage.with_roots(|roots| roots.advance(self.host, self.volume, commit));
    }

    /// Only as the run ends, so this may use the call buffer.
    fn remove_segment(&mut self, number: u32) -> Result<(), Errno> {
        self.segments.remove(&number);
        syscall!(
            self.host,
            __NR_unlink,
            &[&self.path[..], &Part::Segment(number).path()].concat()[..]
        )
        .map(drop)
    }

    fn random(&mut self, into: &mut [u8]) {
        self.host.fill_with_random(into);
    }

    fn encrypts_blocks(&self) -> bool {
        self.host.defends(defence::VOLUME_CIPHER)
    }
}
