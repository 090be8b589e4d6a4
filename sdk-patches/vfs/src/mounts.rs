//! The mount table. It is a catalog: the signed one of a manifest, or a few entries in a plain run.

use crate::resolve::KnownPaths;
use crate::{Caller, CheckedCatalog, File, FileSystem, HostFile, OpenFile};
use alloc::{collections::VecDeque, sync::Arc, vec::Vec};
use core::sync::atomic::AtomicBool;
use linux_raw_sys::general::O_RDWR;
use ratel_catalog::Mount;
use ratel_catalog::tree::{Item, Tree};
use ratel_catalog::walk::Node;
use ratel_mm::map::MappedFile;
use ratel_mm::memory_file::MemoryMapping;
use ratel_mm::view::View;
use ratel_platform::{Host, Loader, Mutex, Run, Saver, Types};

/// The kinds of file and of mapping that a child may inherit.
#[derive(Default)]
pub struct FileTypes {
    pub(crate) files: Types<dyn File>,
    pub mappings: Types<dyn MappedFile>,
}

impl FileTypes {
    pub fn file<T: File>(&mut self) {
        self.files.add::<T>(|from| Arc::new(from.get::<T>()));
    }

    pub fn mapping<T: MappedFile>(&mut self) {
        self.mappings.add::<T>(|from| Arc::new(from.get::<T>()));
    }
}

/// What the processes in an enclave have in common about files.
pub struct Vfs {
    pub host: &'static Host,
    pub run: &'static Run,
    pub catalog: CheckedCatalog,
    pub types: FileTypes,
    file_systems: Vec<&'static dyn FileSystem>,
    /// The file system at `/`, if it resolves whole paths, and the paths of the other mounts.
    pub(crate) host_root: Option<(&'static dyn FileSystem, Vec<&'static str>)>,
    /// Stands for every descriptor of the host's about which nothing more is known.
    pub(crate) unknown_file: Arc<OpenFile>,
    pub(crate) has_denied: AtomicBool,
    /// The latest paths that the manifest has denied, each with its kind, for an encrypted core.
    pub denied: Mutex<VecDeque<(Vec<u8>, u64)>>,
    pub(crate) known_paths: Mutex<KnownPaths>,
    /// Held while a socket connects, so that the process's connections keep their order.
    pub connecting: Mutex<()>,
}

impl Vfs {
    /// The first file system that serves an entry gets it. A plain run has [`Mount::Plain`] at `/`,
    /// and `plain_mounts`. `types` lists the files that belong to no file system, such as pipes.
    pub fn new(
        host: &'static Host,
        run: &'static Run,
        file_systems: Vec<&'static dyn FileSystem>,
        plain_mounts: &[(&'static str, Mount)],
        mut types: FileTypes,
    ) -> Self {
        types.file::<HostFile>();
        types.mapping::<View>();
        types.mapping::<MemoryMapping>();
        file_systems.iter().for_each(|file_system| file_system.register(&mut types));
        let catalog = match &run.manifest {
            Some(manifest) => {
                CheckedCatalog::on_host(host, &manifest.catalog, run.settings.is_profiled)
            }
            None => {
                let mut tree = Tree { item: Item::Mount(Mount::Plain), ..Tree::default() };
                for (path, mount) in plain_mounts {
                    tree.at(path.as_bytes()).item = Item::Mount(mount.clone());
                }
                CheckedCatalog::inside(host, &tree)
            }
        };
        let host_root = file_systems.iter().find(|it| it.resolves_whole_paths());
        let host_root = host_root.map(|it| (*it, plain_mounts.iter().map(|it| it.0).collect()));
        let unknown_file = OpenFile::new(Arc::new(HostFile), None, O_RDWR);
        let (has_denied, denied, known_paths, connecting) = Default::default();
        Self {
            host,
            run,
            catalog,
            types,
            file_systems,
            host_root,
            unknown_file,
            has_denied,
            denied,
            known_paths,
            connecting,
        }
    }

    pub fn file_system(&self, node: &Node) -> &'static dyn FileSystem {
        *self.file_systems.iter().find(|it| it.serves(node)).expect("each entry has one")
    }

    /// Whether the host resolves paths and keeps the working directory, as in a plain run.
    pub fn has_host_root(&self) -> bool {
        self.host_root.is_some()
    }

    /// This comes before any file is saved.
    pub fn save(&'static self, to: &mut Saver) {
        to.provide(self);
        self.file_systems.iter().for_each(|file_system| file_system.save_state(to));
    }

    /// A file can then find this, and its own file system, with [`Loader::context`].
    pub fn load(&'static self, from: &mut Loader) {
        self.provide(from);
        self.file_systems.iter().for_each(|file_system| file_system.load_state(from));
    }

    /// Enough for loading files alone.
    pub fn provide(&'static self, from: &mut Loader) {
        from.provide(self);
        from.provide(self.run.link);
        self.file_systems.iter().for_each(|file_system| from.provide(*file_system));
    }

    /// Before the host forks.
    pub fn prepare_fork(&self, cx: &Caller) {
        self.file_systems.iter().for_each(|file_system| file_system.prepare_fork(cx));
    }
}
