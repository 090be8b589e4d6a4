//! Gives each path of a manifest its place in the enclave's file tree.

use super::schema::{Entry, KeyName, Switch, Text};
use super::{Source, USUAL_SEARCH_PATH};
use crate::failure::Failure;
use crate::lookup;
use crate::root::Root;
use crate::settings_file::{Short, quoted};
use crate::trail::{MOST_LINKS, Trail, names_of};
use ratel_abi::manifest::{CatalogRoot, Channel};
use ratel_catalog::tree::{Item, Tree};
use ratel_catalog::walk::{self, Mounts, Node, Place};
use ratel_catalog::{Catalog, Key, Mount};
use ratel_syscalls::Errno;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};
use toml::Spanned;

const USUAL_DIRECTORY: &str = "/app";
const USUAL_TLS_DIRECTORY: &str = "/run/ratel";

pub struct Files<'a> {
    source: &'a Source,
    /// Its trusted files are not hashed yet, nor its trusted directories listed.
    pub tree: Tree,
    pub program: Vec<u8>,
    pub directory: Vec<u8>,
    /// Each one's path in the enclave, and on the host.
    pub encrypted: Vec<(Vec<u8>, String)>,
    pub private_folders: u32,
    pub key_names: BTreeSet<String>,
    pub has_tls_identity: bool,
    pub channels: Vec<Channel>,
    /// The places that the manifest has filled.
    taken: BTreeSet<PathBuf>,
    /// From the signer's working directory.
    mounts_on_host: Vec<PathBuf>,
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

impl<'a> Files<'a> {
    pub fn place(source: &'a Source) -> Result<Self, Failure> {
        let mut files = Self {
            source,
            tree: Tree::standard(),
            program: Vec::new(),
            directory: USUAL_DIRECTORY.into(),
            encrypted: Vec::new(),
            private_folders: 1,
            key_names: BTreeSet::new(),
            has_tls_identity: false,
            channels: Vec::new(),
            taken: BTreeSet::new(),
            mounts_on_host: Vec::new(),
        };
        files.tree.at(b"/tmp").host = Some("0".into());
        if let Some(line) = &source.schema.root {
            if line.get_ref().is_empty() || !source.folder().join(&line.get_ref()[..]).is_dir() {
                let help =
                    "name the folder of the unpacked files; a relative path starts at the manifest";
                return Err(source.file.blame(line, "the root is no directory", help));
            }
            files.directory = "/".into();
        }
        if let Some(line) = &source.schema.directory {
            let path = Path::new(&line.get_ref()[..]);
            if path.is_relative() || path.components().any(|name| name == Component::ParentDir) {
                let help =
                    "give an absolute path without `..`; the manifest's folder appears there";
                return Err(source.file.blame(line, "this cannot be the working directory", help));
            }
            files.directory = path.components().collect::<PathBuf>().into_os_string().into_vec();
        }
        // Their links must be known before anything is mounted behind them.
        files.follow_entries()?;
        files.mount_entries()?;
        files.mount_channels()?;
        files.mount_own_files()?;
        let directory = files.resolve(Path::new("."));
        files.tree.at(bytes(&directory));
        files.directory = bytes(&directory).strip_suffix(b"/").unwrap_or(bytes(&directory)).into();
        Ok(files)
    }

    pub fn mounts_on_host(&self) -> Vec<&Path> {
        self.mounts_on_host.iter().map(PathBuf::as_path).collect()
    }

    fn directory(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.directory))
    }

    fn follow_entries(&mut self) -> Result<(), Failure> {
        let Source { file, schema } = self.source;
        for line in &schema.trusted {
            let Short(entry) = line.get_ref();
            if entry.host.is_none() {
                self.check_entry(line, false)?;
                let followed = self.follow(Path::new(&entry.path[..]), true);
                followed.map_err(|error| self.cannot_trust(line, &entry.path, &error))?;
            }
        }
        for line in &schema.directories {
            let path = Path::new(&line.get_ref()[..]);
            if self.follow(path, false).is_err() {
                let path = self.resolve(path);
                self.tree.at(bytes(&path));
            }
        }
        if schema.root.is_some() {
            // Its links are not the host's to follow. What lies at the end need not exist yet.
            let entries = schema.trusted.iter().chain(&schema.plain).chain(&schema.encrypted);
            let paths = entries
                .map(|line| &line.get_ref().0.path[..])
                .chain(schema.private.iter().map(|line| &line.get_ref()[..]));
            for path in paths.chain(["."]) {
                let _ = self.follow(path.as_ref(), false);
            }
        }
        let line =
            schema.program.as_ref().ok_or_else(|| file.lacks("program", "\"/usr/bin/python3\""))?;
        let search = schema.environment.iter().find(|(name, _)| name.0 == "PATH");
        let search = search.map_or(USUAL_SEARCH_PATH, |(_, value)| value);
        let root = self.root(true).unwrap_or_default();
        let program =
            lookup::find_program(line.get_ref()[..].as_ref(), Some(search.as_ref()), &root)
                .map_err(|failure| file.locate(line, failure))?;
        // Unless another line says where it is, it is trusted without being listed.
        let mapped = schema.trusted.iter().filter(|line| line.get_ref().0.host.is_some());
        let mut others = mapped.chain(&schema.encrypted).map(|line| &line.get_ref().0.path);
        let absolute = self.directory().join(&program);
        if !others.any(|path| absolute.starts_with(self.directory().join(&path[..]))) {
            let followed = self.follow(&program, true);
            followed.map_err(|error| self.cannot_trust(line, line.get_ref(), &error))?;
        }
        self.program = program.into_os_string().into_vec();
        Ok(())
    }

    fn cannot_trust<T>(&self, line: &Spanned<T>, path: &str, error: &io::Error) -> Failure {
        self.source.file.blame(
            line,
            format_args!("cannot trust {}: {error}", quoted(path)),
            "it must be a file or a directory when you sign; relative paths start at the manifest",
        )
    }

    /// Goes along a path on the host, and adds its links and directories. With `trusts`, adds what
    /// is at its end too.
    fn follow(&mut self, path: &Path, trusts: bool) -> io::Result<()> {
        let (mut inside, mut host) = (self.directory().to_owned(), PathBuf::new());
        let whole = if self.source.schema.root.is_some() { inside.join(path) } else { path.into() };
        let (mut names, mut links) = (names_of(&whole), 0);
        while let Some(name) = names.pop() {
            if name == Path::new("..") {
                self.tree.at(bytes(&inside));
                inside.pop();
                if host.file_name().is_some() {
                    _ = host.pop()
                } else {
                    host.push("..")
                }
                continue;
            }
            let next = inside.join(&name);
            let next_on_host = self.on_host(&next, host.join(&name));
            let on_disk = self.source.folder().join(&next_on_host);
            if !on_disk.symlink_metadata()?.is_symlink() {
                (inside, host) = (next, next_on_host);
                continue;
            }
            links += 1;
            if links > MOST_LINKS {
                return Err(io::Error::from_raw_os_error(libc::ELOOP));
            }
            let target = fs::read_link(on_disk)?;
            self.tree.at(bytes(&next)).item = Item::Link(bytes(&target).into());
            names.extend(names_of(&target));
        }
        let host = self.on_host(&inside, host);
        if trusts {
            return self.trust(&inside, &host);
        } else if self.source.folder().join(host).is_dir() {
            self.tree.at(bytes(&inside));
        }
        Ok(())
    }

    fn trust(&mut self, inside: &Path, host: &Path) -> io::Result<()> {
        let found = self.source.folder().join(host).metadata()?;
        if ["/proc", "/sys"].iter().any(|root| host.starts_with(root)) {
            return Err(io::Error::other(
                "the kernel makes it anew each time, so list it in `plain`",
            ));
        }
        let node = self.tree.at(bytes(inside));
        node.item = super::hashing::item_for(&found)
            .ok_or(io::Error::other("it has no contents to hash, so list it in `plain`"))?;
        node.host = Some(if bytes(host).is_empty() { ".".into() } else { bytes(host).into() });
        self.taken.insert(inside.into());
        Ok(())
    }

    /// Through the links that the tree has so far.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let read_link = |path: &Path| match self.tree.get(bytes(path)).map(|node| &node.item) {
            Some(Item::Link(target)) => Ok(OsStr::from_bytes(target).into()),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        };
        Trail::of(&self.directory().join(path), true, read_link).end
    }

    /// With its folder as the manifest has it, or with `from_signer` as the signer reaches it.
    fn root(&self, from_signer: bool) -> Option<Root> {
        let start = if from_signer { self.source.folder() } else { "".as_ref() };
        let line = self.source.schema.root.as_ref()?;
        Some(Root::new(start.join(&line.get_ref()[..]), self.directory().into()))
    }

    /// `usual` is for a manifest with no root.
    fn on_host(&self, inside: &Path, usual: PathBuf) -> PathBuf {
        self.root(false).map_or(usual, |root| root.on_host(inside))
    }

    fn check_entry(&self, line: &Spanned<Short<Entry>>, is_encrypted: bool) -> Result<(), Failure> {
        let (file, Short(entry)) = (&self.source.file, line.get_ref());
        let paths = || [&entry.path].into_iter().chain(&entry.host);
        if entry.key.is_some() && !is_encrypted {
            Err(file.blame(
                line,
                "only an encrypted directory has a `key`",
                "move it to `encrypted`",
            ))
        } else if paths().any(|path| path.is_empty()) {
            Err(file.blame(line, "the path is empty", "write \".\" for the manifest's folder"))
        } else if paths().any(|path| path.starts_with("~/")) {
            Err(file.blame(line, "a manifest has no home directory", "write the path in full"))
        } else {
            Ok(())
        }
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
        Err(self.source.file.blame(line, what, "keep one of the two entries"))
    }

    fn mount(&mut self, inside: &Path, mount: Mount, host: Option<&str>) {
        let node = self.tree.at(bytes(inside));
        (node.item, node.host) = (Item::Mount(mount), host.map(Vec::from));
    }

    fn host_of(&self, inside: &Path, path: &str, host: &Option<Text>) -> String {
        let usual = || self.on_host(inside, path.into()).to_string_lossy().into();
        host.as_deref().map_or_else(usual, String::from)
    }

    fn mount_entries(&mut self) -> Result<(), Failure> {
        let Source { file, schema } = self.source;
        for line in &schema.trusted {
            if let Short(Entry { path, host: Some(host), .. }) = line.get_ref() {
                self.check_entry(line, false)?;
                let inside = self.claim(line, Path::new(&path[..]))?;
                let trusted = self.trust(&inside, Path::new(&host[..]));
                trusted.map_err(|error| self.cannot_trust(line, host, &error))?;
            }
        }
        let plain = schema.plain.iter().map(|line| (line, false));
        for (line, is_encrypted) in plain.chain(schema.encrypted.iter().map(|line| (line, true))) {
            self.check_entry(line, is_encrypted)?;
            let Short(Entry { path, host, key }) = line.get_ref();
            let inside = self.claim(line, Path::new(&path[..]))?;
            let host = &self.host_of(&inside, path, host);
            let on_disk = file.folder().join(&host[..]);
            let mount = match is_encrypted {
                true if on_disk.exists() && !on_disk.is_dir() => {
                    let help = "put the file in a directory of its own, and list that";
                    return Err(file.blame(line, "only a directory can be encrypted", help));
                }
                true => {
                    self.encrypted.push((bytes(&inside).into(), host.to_string()));
                    Mount::Encrypted(self.key(line, key.as_ref())?)
                }
                false if inside == Path::new("/proc") => Mount::Processes { is_whole: true },
                false => Mount::Plain,
            };
            self.mount(&inside, mount, Some(host));
            self.mounts_on_host.push(on_disk);
        }
        for line in &schema.private {
            let inside = self.claim(line, Path::new(&line.get_ref()[..]))?;
            self.mount(&inside, Mount::Private, Some(&self.private_folders.to_string()));
            self.private_folders += 1;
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
                return Err(file.blame(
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

    fn key<T>(&mut self, line: &Spanned<T>, name: Option<&KeyName>) -> Result<Key, Failure> {
        let name = name.map_or("mrsigner", |KeyName(name)| name);
        match name.to_lowercase().as_str() {
            "mrsigner" => Ok(Key::Signer),
            "mrenclave" => Ok(Key::Enclave),
            _ if self.source.schema.key_server.is_none() => Err(self.source.file.blame(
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

    pub fn check_program(&self, catalog: &[u8], root: &CatalogRoot) -> Result<(), Failure> {
        let (mut catalog, line) = (InMemory(catalog), self.source.schema.program.as_ref());
        let top = Place::top(&mut catalog, root.top);
        let place = walk::resolve(&mut catalog, top, &self.directory, &self.program, true);
        let (what, help) = match place.map(|place| place.node) {
            Ok(Node::File(file)) if file.is_executable => return Ok(()),
            Ok(Node::Mounted(Mount::Encrypted(_))) => return Ok(()),
            Ok(Node::File(_)) => ("the program is not executable", "make it so with chmod +x"),
            _ => {
                ("the program is no trusted file", "check its path, and that `trusted` leads there")
            }
        };
        let line: &Spanned<Text> = line.expect("it has been followed");
        Err(self.source.file.blame(line, what, help))
    }
}

pub struct InMemory<'a>(pub &'a [u8]);

impl Catalog for InMemory<'_> {
    fn read(&mut self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0[offset as usize..][..into.len()]);
    }
}

impl Mounts for InMemory<'_> {
    fn link_target(&mut self, _: &Place, _: bool) -> Result<Option<Vec<u8>>, Errno> {
        Ok(None)
    }

    fn is_hosts_link(&self, _: &Place) -> bool {
        false
    }
}
