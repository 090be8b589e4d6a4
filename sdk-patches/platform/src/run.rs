//! What holds for every process of a run.

use crate::key_server::Connection;
use crate::{Host, Link, Loader, Mutex, Saver, Secrets, syscall};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use linux_raw_sys::general::{__NR_uname, CLOCK_REALTIME_COARSE};
use ratel_abi::config::flags;
use ratel_abi::manifest::Manifest;
use ratel_abi::messages::Settings;
use ratel_abi::ocall::SampleClock;
use ratel_secrets::records::{Records, TAG_SIZE};
use ratel_syscalls::Errno;
use zerocopy::{IntoBytes, transmute};

pub struct Run {
    /// Random, and never 0.
    pub id: u128,
    pub settings: Settings,
    /// `None` in a plain run. `--root` has one too.
    pub manifest: Option<Manifest>,
    secrets: Option<Secrets>,
    pub link: &'static Link,
    /// In the first process, until the volumes take it.
    pub key_server: Mutex<Option<Connection>>,
}

impl Run {
    /// In the first process. It drops the settings that the measured configuration does not allow.
    pub fn begin(
        host: &'static Host,
        manifest: Option<Manifest>,
        asked: Settings,
        descriptor_limit: i32,
        pid: i32,
    ) -> Self {
        let may_show = host.allows_diagnostics();
        let has_core_key = manifest.as_ref().is_some_and(|it| !it.core_key.is_empty());
        let settings = Settings {
            trace_calls: asked.trace_calls && may_show,
            log_directory: asked.log_directory.filter(|_| host.has(flags::TRANSLATOR_LOGS)),
            learns: asked.learns && may_show,
            is_profiled: asked.is_profiled && may_show,
            shows_backtrace: asked.shows_backtrace && may_show,
            is_debugged: asked.is_debugged && may_show,
            dumps_cores: asked.dumps_cores && (may_show || has_core_key),
            ..asked
        };
        host.configure(&settings, descriptor_limit);
        let (secrets, connection) = manifest.as_ref().map(|it| Secrets::obtain(host, it)).unzip();
        let id = u128::from(host.random_id()) << 64 | u128::from(host.random_word());
        Self {
            id,
            link: Link::first(host, pid, settings.commit_limit),
            settings,
            manifest,
            secrets,
            key_server: Mutex::new(connection.flatten()),
        }
    }

    /// See [`Link::save_for_child`].
    pub fn save(&self, to: &mut Saver, member: u64) {
        let Self { id, settings, manifest: _, secrets, link, key_server: _ } = self;
        to.put(id);
        to.put(settings);
        to.put(&to.host.descriptor_limit());
        to.each(secrets, Saver::put);
        link.save_for_child(to, member);
    }

    /// In a child, which has the same measured manifest.
    pub fn load(from: &mut Loader, manifest: Option<Manifest>, pid: i32) -> Self {
        let (id, settings, descriptor_limit): (_, Settings, _) =
            (from.get(), from.get(), from.get());
        from.host.configure(&settings, descriptor_limit);
        let secrets = from.each(Loader::get).pop();
        let link = Link::load(from, pid, settings.commit_limit);
        Self { id, link, settings, manifest, secrets, key_server: Mutex::default() }
    }

    /// The manifest, unless there is none or it only stands for `--root`.
    pub fn signed(&self) -> Option<&Manifest> {
        self.manifest.as_ref().filter(|manifest| !manifest.is_only_a_root)
    }

    pub fn is_signed(&self) -> bool {
        self.signed().is_some()
    }

    /// The key to which cores are encrypted, if the host wants any.
    pub fn core_key(&self) -> Option<&[u8]> {
        Some(&self.signed()?.core_key[..]).filter(|it| self.settings.dumps_cores && !it.is_empty())
    }

    /// Whether the run keeps its shared memory from the host.
    pub fn has_private_memory(&self) -> bool {
        !self.link.host.has(flags::PUBLIC_SHARED_MEMORY)
    }

    /// Whether every process of the run is a member of one coordinator. Otherwise one is started
    /// only for the few files whose positions the enclave keeps.
    pub fn is_coordinated(&self) -> bool {
        self.is_signed() || self.has_private_memory()
    }

    /// Whether its pipes and sockets are kept from the host.
    pub fn has_private_streams(&self) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| manifest.encrypts_pipes)
    }

    /// For code that runs only under a manifest.
    pub fn manifest(&self) -> &Manifest {
        self.manifest.as_ref().expect("only a manifest mounts what needs one")
    }

    /// Likewise.
    pub fn secrets(&self) -> &Secrets {
        self.secrets.as_ref().expect("a run with a manifest has secrets")
    }

    /// The cipher for one record between any two of the run's processes. Those of a plain run may
    /// share no secret, and need it only to tell a spoilt record.
    fn cipher(&self, nonce: [u8; 16]) -> Option<Records> {
        let key = if self.is_signed() { self.link.key_for_all()? } else { self.id.to_ne_bytes() };
        let [position, salt] = transmute!(nonce);
        Some(Records::salted(key, position, salt))
    }

    pub fn seal_for_member(&self, mut text: Vec<u8>) -> Vec<u8> {
        let nonce: [u8; 16] = transmute!([(); 2].map(|()| self.link.host.random_word()));
        text.extend([0; TAG_SIZE]);
        self.cipher(nonce).iter_mut().for_each(|cipher| cipher.seal(&mut text));
        text.extend(nonce);
        text
    }

    pub fn open_from_member(&self, mut record: Vec<u8>) -> Option<Vec<u8>> {
        let (sealed, nonce) = record.split_last_chunk_mut()?;
        self.cipher(*nonce).iter_mut().try_for_each(|cipher| cipher.open(sealed)).ok()?;
        record.truncate(record.len() - TAG_SIZE - 16);
        Some(record)
    }

    /// A key from the key server.
    pub fn provisioned(&self, name: &str) -> &[u8] {
        let mut names = self.manifest().key_server.iter().flat_map(|server| &server.names);
        let index = names.position(|known| known == name).expect("the signer has listed it");
        &self.secrets().provisioned[index]
    }
}

impl Host {
    fn configure(&self, settings: &Settings, descriptor_limit: i32) {
        self.descriptor_limit.store(descriptor_limit, Relaxed);
        self.is_profiled.store(settings.is_profiled, Relaxed);
    }

    /// The seconds and nanoseconds that Linux would give a file. It leaves the call buffer alone.
    pub fn coarse_time(&self) -> [u64; 2] {
        const SECOND: u64 = 1_000_000_000;
        let (_, [_, time, _]) =
            self.fetch(SampleClock { clock: CLOCK_REALTIME_COARSE }).unwrap_or_default();
        [time / SECOND, time % SECOND]
    }

    /// `struct utsname`, as the host has it.
    pub fn uname(&self) -> Result<[[u8; 65]; 6], Errno> {
        let mut names = [[0; 65]; 6];
        syscall!(self, __NR_uname, names.as_mut_bytes()).map(|_| names)
    }
}
