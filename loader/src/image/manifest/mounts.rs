//! Gives a place in the enclave's file tree to all that is not hashed.

use super::files::{Files, bytes};
use super::{SHARED_MEMORY, Source};
use crate::config::enclave_options::SharedMemory;
use crate::config::manifest::pattern::Pattern;
use crate::config::manifest::schema::{Entry, KeyName, Switch, Text};
use crate::config::settings_file::{StringOrTable, quoted};
use crate::container::folder::VOLUMES;
use crate::util::failure::Failure;
use crate::util::root::Root;
use ratel_abi::manifest::{Channel, VolumeRules};
use ratel_catalog::tree::Item;
use ratel_catalog::{Key, Mount};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use toml::Spanned;

pub const USUAL_TLS_DIRECTORY: &str = "/run/ratel";

impl<'a> Files<'a> {
    pub(super) fn mount_all(&mut self) -> Result<(), Failure> {
        self.mount_entries()?;
        self.mount_private_entries()?;
        self.mount_channels()?;
        self.mount_own_files()?;
        self.tree.add_machine_files();
        let is_listed = self.innermost(SHARED_MEMORY.as_ref()).is_some_and(|(node, rest)| {
            rest.as_os_str().is_empty() || matches!(node.item, Item::Mount(_))
        });
        let is_public = self
            .source
            .schema
            .shared_memory
            .as_ref()
            .is_some_and(|it| it.0 == SharedMemory::Public);
        if !is_listed && !is_public {
            self.mount(SHARED_MEMORY.as_ref(), Mount::Memory, None);
        }
        Ok(())
    }

    /// Finds the place of a path, which no other line may have.
    fn claim<T>(&mut self, line: &Spanned<T>, path: &Path) -> Result<PathBuf, Failure> {
        let inside = self.resolve(path);
        let is_file = |above: &Path| match self.tree.get(bytes(above)).map(|node| &node.item) {
            Some(Item::Mount(mount)) => !mount.may_be_directory(),
            item => matches!(item, Some(Item::File { .. })),
        };
        let what = match inside.ancestors().skip(1).find(|above| is_file(above)) {
            Some(above) => format!("{} is a file, so nothing can lie under it", above.display()),
            None if self.taken.insert(inside.clone()) => return Ok(inside),
            None => format!("{} is listed in two ways", inside.display()),
        };
        Err(self.source.file.error_at(line, what, "keep one of the two entries"))
    }

    fn mount(&mut self, inside: &Path, mount: Mount, host: Option<&str>) {
        let node = self.tree.at(bytes(inside));
        (node.item, node.host) = (Item::Mount(mount), host.map(Vec::from));
    }

    /// A container image's own folder never changes, and gives way to that of the next version.
    fn writable_on_host(&self, inside: &Path, usual: PathBuf) -> PathBuf {
        match self.source.schema.container {
            Some(_) => Root::new(VOLUMES.into(), "/".into()).on_host(inside),
            None => self.on_host(inside, usual),
        }
    }

    fn host_of(&self, inside: &Path, path: &str, host: &Option<Text>) -> String {
        let usual = || self.writable_on_host(inside, path.into()).to_string_lossy().into();
        host.as_deref().map_or_else(usual, String::from)
    }

    fn mount_entries(&mut self) -> Result<(), Failure> {
        let Source { file, schema } = self.source;
        for line in &schema.trusted {
            if let StringOrTable(Entry { path, host: Some(host), .. }) = line.get_ref() {
                self.check_entry(line, false)?;
                let inside = self.claim(line, Path::new(&path[..]))?;
                let trusted = self.trust(&inside, Path::new(&host[..]));
                trusted.map_err(|error| self.cannot_trust(line, host, &error))?;
            }
        }
        let plain = schema.plain.iter().map(|line| (line, false));
        for (line, is_encrypted) in plain.chain(schema.encrypted.iter().map(|line| (line, true))) {
            self.check_entry(line, is_encrypted)?;
            let StringOrTable(Entry { path, pattern, host, key, .. }) = line.get_ref();
            if let Some(pattern) = pattern {
                let inside = self.resolve(&pattern.directory);
                let host = self.writable_on_host(&inside, Path::new(".").join(&pattern.directory));
                self.mount_pattern(line, pattern, Mount::Plain, bytes(&host).into())?;
                continue;
            }
            let inside = self.claim(line, Path::new(&path[..]))?;
            let host = &self.host_of(&inside, path, host);
            let on_disk = self.source.base().join(&host[..]);
            let mount = match is_encrypted {
                true if on_disk.exists() && !on_disk.is_dir() => {
                    let help = "put the file in a directory of its own, and list that";
                    return Err(file.error_at(line, "only a directory can be encrypted", help));
                }
                true if self
                    .encrypted
                    .iter()
                    .any(|(_, other)| self.source.base().join(other) == on_disk) =>
                {
                    let what = "another encrypted directory has the same place on the host";
                    return Err(file.error_at(line, what, "give each its own `host`"));
                }
                true => {
                    let rules = self.volume_rules(line)?;
                    self.volumes.push(rules);
                    self.encrypted.push((bytes(&inside).into(), host.to_string()));
                    Mount::Encrypted(self.key(line, key.as_ref())?)
                }
                false if inside == Path::new("/proc") => Mount::Processes { is_whole: true },
                false => Mount::Plain,
            };
            self.mount(&inside, mount, Some(host));
            self.mounts_on_host.push(on_disk);
        }
        Ok(())
    }

    fn mount_pattern<T>(
        &mut self,
        line: &Spanned<T>,
        pattern: &Pattern,
        mount: Mount,
        host: Vec<u8>,
    ) -> Result<(), Failure> {
        let inside = self.resolve(&pattern.directory);
        // No path has a NUL, so only the same pattern has this place.
        let names = String::from_utf8_lossy(&pattern.names);
        if !self.taken.insert(inside.join(format!("\0{:?}", pattern.names))) {
            let what = format!("{} is listed in two ways", inside.join(&*names).display());
            return Err(self.source.file.error_at(line, what, "keep one of the two entries"));
        }
        self.tree.at(bytes(&inside)).add_pattern(&pattern.names, mount, host);
        Ok(())
    }

    /// The patterns of one directory share a folder, so that a file can move from one to another.
    fn mount_private_entries(&mut self) -> Result<(), Failure> {
        let mut folders = BTreeMap::new();
        for line in &self.source.schema.private {
            self.check_entry(line, false)?;
            let StringOrTable(Entry { path, pattern, host, .. }) = line.get_ref();
            if host.is_some() {
                return Err(self.source.file.error_at(
                    line,
                    "a private directory has no `host`",
                    "take that out",
                ));
            }
            let next = self.private_folders;
            let folder = match pattern {
                Some(pattern) => *folders.entry(self.resolve(&pattern.directory)).or_insert(next),
                None => next,
            };
            self.private_folders += u32::from(folder == next);
            if let Some(pattern) = pattern {
                self.mount_pattern(line, pattern, Mount::Private, folder.to_string().into())?;
            } else {
                let inside = self.claim(line, Path::new(&path[..]))?;
                self.mount(&inside, Mount::Private, Some(&folder.to_string()));
            }
        }
        Ok(())
    }

    fn mount_channels(&mut self) -> Result<(), Failure> {
        let Source { file, schema } = self.source;
        for line in &schema.channels {
            let channel = line.get_ref();
            let mrenclave = channel.mrenclave.as_ref().map(|hash| hash.0.0);
            let mrsigner = channel.mrsigner.as_ref().map(|hash| hash.0.0).zip(channel.product_id);
            if mrenclave.is_none() && mrsigner.is_none()
                || channel.mrsigner.is_some() != channel.product_id.is_some()
            {
                let help = "give its `mrenclave`, or its `mrsigner` with its `product_id`; `ratel measure` prints them";
                return Err(file.error_at(
                    line,
                    "the channel does not say who is at its other end",
                    help,
                ));
            }
            let inside = self.claim(line, Path::new(&channel.path[..]))?;
            self.mount(
                &inside,
                Mount::Plain,
                Some(&self.host_of(&inside, &channel.path, &channel.host)),
            );
            self.channels.push(Channel {
                path: bytes(&inside).into(),
                mrenclave,
                mrsigner,
                min_version: channel.min_version,
            });
        }
        Ok(())
    }

    fn volume_rules(
        &mut self,
        line: &Spanned<StringOrTable<Entry>>,
    ) -> Result<VolumeRules, Failure> {
        let StringOrTable(Entry { key, previous_key, read_only, volume, rollback_window, .. }) =
            line.get_ref();
        let Source { file, schema } = self.source;
        let mut earlier = schema.encrypted[..self.volumes.len()].iter().map(|it| &it.get_ref().0);
        let (what, help) = match volume {
            None if rollback_window.is_some() => (
                "only a directory with a `volume` has a `rollback_window`",
                "give it a name there, or take this out",
            ),
            Some(_) if key.as_ref().is_none_or(|it| KeyName::is_sealing(&it.0)) => (
                "only a key server can keep the root of a `volume`, and this has a sealing key",
                "give the directory a `key` from a key server",
            ),
            Some(_) if earlier.any(|it| (&it.key, &it.volume) == (key, volume)) => (
                "another encrypted directory has the same `key` and `volume`",
                "give each its own name",
            ),
            _ => {
                return Ok(VolumeRules {
                    is_read_only: *read_only == Some(true),
                    previous_key: previous_key
                        .as_ref()
                        .map(|name| self.key(line, Some(name)))
                        .transpose()?,
                    name: volume.as_ref().map(|name| name.0.clone()),
                    rollback_window: rollback_window
                        .as_ref()
                        .map_or(0, |it| it.0.0.as_millis() as u64),
                });
            }
        };
        Err(file.error_at(line, what, help))
    }

    fn key<T>(&mut self, line: &Spanned<T>, name: Option<&KeyName>) -> Result<Key, Failure> {
        let name = name.map_or("mrsigner", |KeyName(name)| name);
        match name.to_lowercase().as_str() {
            "mrsigner" => Ok(Key::Signer),
            "mrenclave" => Ok(Key::Enclave),
            _ if self.source.schema.key_server.is_none() => Err(self.source.file.error_at(
                line,
                format_args!(
                    "the key {} must come from a key server, and there is none",
                    quoted(name)
                ),
                "add `key_server`, or use a sealing key: \"mrsigner\" or \"mrenclave\"",
            )),
            _ => {
                self.key_names.insert(name.into());
                Ok(Key::Provisioned(name.into()))
            }
        }
    }

    fn mount_own_files(&mut self) -> Result<(), Failure> {
        let schema = &self.source.schema;
        let chosen = |line: &'a Option<Spanned<Switch>>, usual| {
            line.as_ref().and_then(|line| Some((line, line.get_ref().path(usual)?)))
        };
        for (line, path, mount) in [
            (&schema.resolv_conf, "/etc/resolv.conf", Mount::Resolvers),
            (&schema.hosts, "/etc/hosts", Mount::Hosts),
        ] {
            if let Some((line, host)) = chosen(line, path) {
                let inside = self.claim(line, Path::new(path))?;
                self.mount(&inside, mount, Some(host));
            }
        }
        if schema.hostname {
            self.mount(&self.resolve(Path::new("/etc/hostname")), Mount::HostName, None);
        }
        if let Some((line, directory)) = chosen(&schema.ra_tls, USUAL_TLS_DIRECTORY) {
            for (name, mount) in
                [("key.pem", Mount::TlsKey), ("certificate.pem", Mount::TlsCertificate)]
            {
                let inside = self.claim(line, &Path::new(directory).join(name))?;
                self.mount(&inside, mount, None);
            }
            self.has_tls_identity = true;
        }
        // The program sees only the keys that are listed by name.
        for KeyName(name) in schema.key_server.iter().flat_map(|server| &server.keys) {
            self.mount(
                &Path::new("/dev/attestation/keys").join(name),
                Mount::Key(name.clone()),
                None,
            );
            self.key_names.insert(name.clone());
        }
        Ok(())
    }
}
