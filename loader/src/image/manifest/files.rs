//! Gives each trusted path of a manifest its place in the enclave's file tree.

use super::{Source, USUAL_DIRECTORY, library_cache};
use crate::config::manifest::pattern::Pattern;
use crate::config::manifest::schema::{Entry, Text};
use crate::config::settings_file::{StringOrTable, quoted};
use crate::util::failure::Failure;
use crate::util::lookup;
use crate::util::lookup::USUAL_SEARCH_PATH;
use crate::util::resolve_path::{MOST_LINKS, PathResolution, names_of, relative_path};
use crate::util::root::Root;
use ratel_abi::manifest::{CatalogRoot, Channel};
use ratel_catalog::tree::{Item, Tree};
use ratel_catalog::walk::{self, Mounts, Node, ResolvedPath};
use ratel_catalog::{Catalog, Mount};
use ratel_syscalls::Errno;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};
use toml::Spanned;

pub struct Files<'a> {
    pub(super) source: &'a Source,
    /// Its trusted files are not hashed yet, nor its trusted directories listed.
    pub tree: Tree,
    pub program: Vec<u8>,
    pub directory: Vec<u8>,
    /// Each one's path in the enclave, and on the host.
    pub encrypted: Vec<(Vec<u8>, String)>,
    /// One for each of those.
    pub volumes: Vec<ratel_abi::manifest::VolumeRules>,
    pub private_folders: u32,
    pub key_names: BTreeSet<String>,
    pub has_tls_identity: bool,
    pub channels: Vec<Channel>,
    /// The places that the manifest has filled.
    pub(super) taken: BTreeSet<PathBuf>,
    /// From the signer's working directory.
    pub(super) mounts_on_host: Vec<PathBuf>,
}

pub(super) fn bytes(path: &Path) -> &[u8] {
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
            volumes: Vec::new(),
            private_folders: 1,
            key_names: BTreeSet::new(),
            has_tls_identity: false,
            channels: Vec::new(),
            taken: BTreeSet::new(),
            mounts_on_host: Vec::new(),
        };
        files.tree.at(b"/tmp").host = Some("0".into());
        if let Some(line) = source.schema.base.as_ref().filter(|_| !source.base().is_dir()) {
            let help = "name the folder in which the relative paths lie, from the manifest's";
            return Err(source.file.error_at(line, "the base is no directory", help));
        }
        if let Some(line) = &source.schema.root {
            if line.get_ref().is_empty() || !source.base().join(&line.get_ref()[..]).is_dir() {
                let help =
                    "name the folder of the unpacked files; a relative path starts at the manifest";
                return Err(source.file.error_at(line, "the root is no directory", help));
            }
            files.directory = "/".into();
        }
        if let Some(line) = &source.schema.directory {
            let path = Path::new(&line.get_ref()[..]);
            if path.is_relative() || path.components().any(|name| name == Component::ParentDir) {
                let help =
                    "give an absolute path without `..`; the manifest's folder appears there";
                return Err(source.file.error_at(
                    line,
                    "this cannot be the working directory",
                    help,
                ));
            }
            files.directory = path.components().collect::<PathBuf>().into_os_string().into_vec();
        }
        // Their links must be known before anything is mounted behind them.
        files.follow_entries()?;
        files.mount_all()?;
        let directory = files.resolve(Path::new("."));
        files.tree.at(bytes(&directory));
        files.directory = bytes(&directory).strip_suffix(b"/").unwrap_or(bytes(&directory)).into();
        Ok(files)
    }

    pub fn mounts_on_host(&self) -> Vec<&Path> {
        self.mounts_on_host.iter().map(PathBuf::as_path).collect()
    }

    pub(super) fn directory(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.directory))
    }

    fn follow_entries(&mut self) -> Result<(), Failure> {
        let Source { file, schema } = self.source;
        for line in &schema.trusted {
            let StringOrTable(entry) = line.get_ref();
            if entry.host.is_none() {
                self.check_entry(line, false)?;
                let followed = match &entry.pattern {
                    Some(pattern) => self.follow_matches(pattern),
                    None => self.follow(Path::new(&entry.path[..]), true),
                };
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
            let paths = entries.chain(&schema.private).map(|line| match line.get_ref() {
                StringOrTable(Entry { pattern: Some(pattern), .. }) => pattern.directory.as_path(),
                StringOrTable(entry) => entry.path[..].as_ref(),
            });
            for path in paths.chain([".".as_ref()]) {
                let _ = self.follow(path, false);
            }
        }
        let line =
            schema.program.as_ref().ok_or_else(|| file.lacks("program", "\"/usr/bin/python3\""))?;
        let search = self.source.variable("PATH").unwrap_or(USUAL_SEARCH_PATH);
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

    pub(super) fn cannot_trust<T>(
        &self,
        line: &Spanned<T>,
        path: &str,
        error: &io::Error,
    ) -> Failure {
        self.source.file.error_at(
            line,
            format_args!("cannot trust {}: {error}", quoted(path)),
            "it must be a file or a directory when you sign; relative paths start at the manifest",
        )
    }

    /// A name that another list has too is left to that.
    fn follow_matches(&mut self, pattern: &Pattern) -> io::Result<()> {
        let schema = &self.source.schema;
        let others = schema.plain.iter().chain(&schema.encrypted).chain(&schema.private);
        let others = Vec::from_iter(others.map(|line| &line.get_ref().0));
        let is_anothers = |path: &Path| {
            others.iter().any(|it| {
                it.pattern.as_ref().map_or(Path::new(&it.path[..]) == path, |it| it.covers(path))
            })
        };
        let directory = self.root(true).map_or_else(
            || self.source.base().join(&pattern.directory),
            |root| root.locate(&pattern.directory, true),
        );
        let mut outcome = Err(io::Error::other("no name matches"));
        for entry in fs::read_dir(directory)? {
            let (name, on_disk) = entry.map(|it| (it.file_name(), it.path()))?;
            let path = pattern.directory.join(&name);
            if pattern.matches(&name) && !is_anothers(&path) {
                match self.follow(&path, true) {
                    // An editor's lock file is a link that leads nowhere.
                    Err(error)
                        if error.kind() == io::ErrorKind::NotFound && on_disk.is_symlink() =>
                    {
                        self.forget(&path);
                    }
                    followed => outcome = Ok(followed?),
                }
            }
        }
        outcome
    }

    fn forget(&mut self, path: &Path) {
        let directory = self.resolve(path.parent().unwrap_or(path));
        self.tree
            .at(bytes(&directory))
            .children
            .remove(path.file_name().unwrap_or_default().as_bytes());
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
            let on_disk = self.source.base().join(&next_on_host);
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
        } else if self.source.base().join(host).is_dir() {
            self.tree.at(bytes(&inside));
        }
        Ok(())
    }

    pub(super) fn trust(&mut self, inside: &Path, host: &Path) -> io::Result<()> {
        let found = self.source.base().join(host).metadata()?;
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
        PathResolution::of(&self.directory().join(path), true, read_link).end
    }

    /// With its folder as the manifest has it, or with `from_signer` as the signer reaches it.
    fn root(&self, from_signer: bool) -> Option<Root> {
        let start = if from_signer { self.source.base() } else { PathBuf::new() };
        let line = self.source.schema.root.as_ref()?;
        Some(Root::new(start.join(&line.get_ref()[..]), self.directory().into()))
    }

    /// `usual` is for a manifest with no root.
    pub(super) fn on_host(&self, inside: &Path, usual: PathBuf) -> PathBuf {
        self.root(false).map_or(usual, |root| root.on_host(inside))
    }

    pub(super) fn check_entry(
        &self,
        line: &Spanned<StringOrTable<Entry>>,
        is_encrypted: bool,
    ) -> Result<(), Failure> {
        let (file, StringOrTable(entry)) = (&self.source.file, line.get_ref());
        let paths = || [&entry.path].into_iter().chain(&entry.host);
        let given = [
            ("key", entry.key.is_some()),
            ("previous_key", entry.previous_key.is_some()),
            ("read_only", entry.read_only.is_some()),
            ("volume", entry.volume.is_some()),
            ("rollback_window", entry.rollback_window.is_some()),
        ];
        if let Some((name, _)) = given.iter().find(|(_, is_given)| *is_given && !is_encrypted) {
            Err(file.error_at(
                line,
                format_args!("only an encrypted directory has a `{name}`"),
                "move it to `encrypted`",
            ))
        } else if entry.pattern.is_some() && is_encrypted {
            Err(file.error_at(line, "only a whole directory can be encrypted", "give its `path`"))
        } else if paths().any(|path| path.is_empty()) {
            Err(file.error_at(line, "the path is empty", "write \".\" for the manifest's folder"))
        } else if paths().any(|path| path.starts_with("~/")) {
            Err(file.error_at(line, "a manifest has no home directory", "write the path in full"))
        } else {
            Ok(())
        }
    }

    /// The innermost thing on the way to a path that is more than a directory to pass through, and
    /// the rest of the way.
    pub(super) fn innermost<'p>(&self, path: &'p Path) -> Option<(&Tree, &'p Path)> {
        path.ancestors().find_map(|above| {
            let node = self.tree.get(bytes(above)).filter(|node| node.item != Item::Passage)?;
            Some((node, path.strip_prefix(above).ok()?))
        })
    }

    /// These differ from machine to machine, and any new account or package may change them.
    pub fn embed_system_files(&mut self) {
        for path in ["/etc/group", "/etc/nsswitch.conf", "/etc/passwd"].map(Path::new) {
            let is_file =
                matches!(self.tree.get(bytes(path)), Some(Tree { item: Item::File { .. }, .. }));
            if is_file
                && self.host_path(path) == path
                && let Ok(contents) = fs::read(path)
            {
                self.tree.at(bytes(path)).item = Item::Carried(contents);
            }
        }
        let hosts = self.resolve("/etc/hosts".as_ref());
        if self.innermost(&hosts).is_none() {
            self.tree.at(bytes(&hosts)).item =
                Item::Carried("127.0.0.1 localhost\n::1 localhost\n".into());
        }
        self.embed_library_cache();
    }

    /// Once the trusted directories are listed. A cache in an unknown format is hashed like any file.
    fn embed_library_cache(&mut self) {
        let path = self.resolve(library_cache::PATH.as_ref());
        let is_file =
            matches!(self.tree.get(bytes(&path)), Some(Tree { item: Item::File { .. }, .. }));
        let file = is_file
            .then(|| fs::read(self.source.base().join(self.host_path(&path))).ok())
            .flatten();
        let Some(mut libraries) = file.as_deref().and_then(library_cache::parse) else { return };
        libraries.retain(|library| {
            let path = self.resolve(library.path);
            let found = self.innermost(&path).map(|(node, _)| &node.item);
            matches!(found, Some(Item::File { .. } | Item::Mount(_)))
        });
        self.tree.at(bytes(&path)).item = Item::Carried(library_cache::write(&libraries));
    }

    /// Where the host has a path of the enclave's, or would if the manifest listed it.
    pub(super) fn host_path(&self, inside: &Path) -> PathBuf {
        let mapped = inside.ancestors().find_map(|above| {
            let node =
                self.tree.get(bytes(above)).filter(|it| it.item != Item::Mount(Mount::Private))?;
            let host = Path::new(OsStr::from_bytes(node.host.as_ref()?));
            Some(host.iter().chain(inside.strip_prefix(above).ok()?).collect())
        });
        mapped.unwrap_or_else(|| self.on_host(inside, self.as_entry(inside)))
    }

    /// How a manifest writes a path of the enclave's.
    pub(super) fn as_entry(&self, inside: &Path) -> PathBuf {
        let directory = self.directory();
        let top = if directory.starts_with(USUAL_DIRECTORY) {
            USUAL_DIRECTORY.as_ref()
        } else {
            directory
        };
        let is_relative =
            inside.starts_with(top) && top.is_absolute() && self.source.schema.root.is_none();
        if is_relative { relative_path(directory, inside) } else { inside.into() }
    }

    /// Once the trusted directories are listed.
    pub fn opened_for_writing(&self) -> Result<Vec<Vec<u8>>, Failure> {
        let place = |line: &Spanned<Text>| {
            let path = self.resolve(line.get_ref()[..].as_ref());
            match self.tree.get(bytes(&path)) {
                Some(Tree { item: Item::File { .. }, .. }) => Ok(bytes(&path).into()),
                _ => Err(self.source.file.error_at(
                    line,
                    "this is no trusted file",
                    "list it in `trusted` too, or take it out here",
                )),
            }
        };
        self.source.schema.opened_for_writing.iter().map(place).collect()
    }

    pub fn check_program(&self, catalog: &[u8], root: &CatalogRoot) -> Result<(), Failure> {
        let (mut catalog, line) = (InMemory(catalog), self.source.schema.program.as_ref());
        let top = ResolvedPath::top(&mut catalog, root.top);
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
        Err(self.source.file.error_at(line, what, help))
    }
}

pub struct InMemory<'a>(pub &'a [u8]);

impl Catalog for InMemory<'_> {
    fn read(&mut self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0[offset as usize..][..into.len()]);
    }
}

impl Mounts for InMemory<'_> {
    fn link_target(&mut self, _: &ResolvedPath, _: bool) -> Result<Option<Vec<u8>>, Errno> {
        Ok(None)
    }

    fn is_hosts_link(&self, _: &ResolvedPath) -> bool {
        false
    }

    fn is_public(&self, _: &ResolvedPath) -> bool {
        false
    }
}
