//! `ratel sign --container-output`: an OCI archive that runs a signed image. Nothing in it depends on
//! the time, the signer's user or the order of a directory.

use crate::container::folder::VOLUMES;
use crate::image::comparison::{Comparison, Place};
use crate::image::image_file::ImageFile;
use crate::keys::signing;
use crate::util::digest::{Digest, Hashing};
use crate::util::failure::Failure;
use crate::util::root::is_kernels_own;
use crate::util::whole_files::{Output, cannot_write};
use flate2::{Compression, write::GzEncoder};
use oci_spec::image::MediaType;
use ratel_catalog::{Kind, Mount, pattern};
use ratel_host::User;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use tar::{Builder, EntryType, Header};
use walkdir::WalkDir;

const RATEL: &str = "/ratel/ratel";
const IMAGE: &str = "/ratel/app.img";
const BASE: &str = "/app";
const INTERPRETER: &str = "/lib64/ld-linux-x86-64.so.2";
/// For a manifest that names no user. Images without a distribution use it.
const ORDINARY: u32 = 65532;

#[derive(Clone)]
pub enum Item {
    Directory(u32),
    /// A copy of this file.
    File(PathBuf),
    Link(PathBuf),
    Bytes(Vec<u8>),
}

pub type Items = BTreeMap<PathBuf, Item>;

fn item_like(path: &Path) -> Item {
    match fs::read_link(path) {
        Ok(target) => Item::Link(target),
        Err(_) if path.is_dir() => Item::Directory(0o755),
        Err(_) => Item::File(path.into()),
    }
}

/// What a plain or an encrypted entry needs on the host before the first run. A plain one starts with
/// what the container image has there, and never with the signer's own data.
pub fn first_contents(
    Place { kind, host, pattern }: &Place,
    base: &Path,
    root: Option<&Path>,
) -> Items {
    let directory = |path: &Path| Items::from([(path.into(), Item::Directory(0o755))]);
    let seed = root
        .zip(host.strip_prefix(VOLUMES).ok())
        .map(|(root, rest)| root.join(rest))
        .filter(|it| it.exists());
    match (kind, seed) {
        _ if is_kernels_own(host) => Items::new(),
        (Kind::Mount(Mount::Encrypted(_)), _) => directory(host),
        (Kind::Mount(Mount::Plain), Some(seed)) => {
            let is_meant = |it: &walkdir::DirEntry| {
                it.depth() != 1
                    || pattern
                        .as_ref()
                        .is_none_or(|names| pattern::matches(names, it.file_name().as_bytes()))
            };
            let all = WalkDir::new(&seed).into_iter().filter_entry(is_meant).flatten();
            let place =
                |path: &Path| host.iter().chain(path.strip_prefix(&seed).unwrap_or(path)).collect();
            all.map(|it| (place(it.path()), item_like(it.path()))).collect()
        }
        (Kind::Mount(Mount::Plain), None) if pattern.is_some() || base.join(host).is_dir() => {
            directory(host)
        }
        (Kind::Mount(Mount::Plain), None) => directory(host.parent().unwrap_or(host)),
        _ => Items::new(),
    }
}

fn header(kind: EntryType, mode: u32, size: u64, owner: [u32; 2]) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(0);
    header.set_uid(owner[0].into());
    header.set_gid(owner[1].into());
    header
}

fn append(
    archive: &mut Builder<impl Write>,
    path: &Path,
    item: &Item,
    owner: [u32; 2],
) -> io::Result<()> {
    let path = path.strip_prefix("/").unwrap_or(path);
    let regular = |mode, size| header(EntryType::Regular, mode, size, owner);
    match item {
        Item::Directory(mode) => archive.append_data(
            &mut header(EntryType::Directory, *mode, 0, owner),
            path,
            io::empty(),
        ),
        Item::Link(target) => {
            archive.append_link(&mut header(EntryType::Symlink, 0o777, 0, owner), path, target)
        }
        Item::Bytes(bytes) => {
            archive.append_data(&mut regular(0o644, bytes.len() as u64), path, &bytes[..])
        }
        Item::File(from) => {
            let named = |error: io::Error| {
                io::Error::new(error.kind(), format!("{}: {error}", from.display()))
            };
            let (file, found) = File::open(from)
                .and_then(|it| Ok((it.try_clone()?, it.metadata()?)))
                .map_err(named)?;
            let mode = if found.mode() & 0o111 != 0 { 0o755 } else { 0o644 };
            archive.append_data(&mut regular(mode, found.len()), path, file.take(found.len()))
        }
    }
}

struct Layer {
    file: File,
    digest: Digest,
    /// Before compression.
    id: Digest,
}

/// The directories on the way belong to root.
fn layer(items: &[(&Items, [u32; 2])]) -> io::Result<Layer> {
    let (file, on_the_way) =
        (tempfile::tempfile()?, [Item::Directory(0o755), Item::Directory(0o1777)]);
    let above = items.iter().flat_map(|it| it.0.keys()).flat_map(|it| it.ancestors().skip(1));
    let mut all =
        BTreeMap::from_iter(above.map(|it| (it, (&on_the_way[usize::from(it == "/tmp")], [0; 2]))));
    all.extend(items.iter().flat_map(|(items, owner)| {
        items.iter().map(|(path, item)| (path.as_path(), (item, *owner)))
    }));
    let mut archive = Builder::new(Hashing::new(GzEncoder::new(
        Hashing::new(BufWriter::new(file.try_clone()?)),
        Compression::fast(),
    )));
    for (path, (item, owner)) in all.into_iter().filter(|it| it.0.parent().is_some()) {
        append(&mut archive, path, item, owner)?;
    }
    let plain = archive.into_inner()?;
    let (id, mut packed) = (plain.digest(), plain.0.finish()?);
    let digest = packed.flush().map(|()| packed.digest())?;
    Ok(Layer { file, digest, id })
}

/// This program, and the libraries that it has loaded, where the C library looks for them.
fn ratel_itself() -> io::Result<Items> {
    let mut items = Items::from([
        (RATEL.into(), Item::File("/proc/self/exe".into())),
        ("/tmp".into(), Item::Directory(0o1777)),
    ]);
    let maps = fs::read_to_string("/proc/self/maps")?;
    for path in maps
        .lines()
        .filter(|it| it.contains(" r-xp ") && it.contains(".so"))
        .filter_map(|it| it.find('/').map(|at| Path::new(&it[at..])))
    {
        items.insert(path.into(), Item::File(path.into()));
        if path.file_name() == Path::new(INTERPRETER).file_name() && path != INTERPRETER {
            items.insert(INTERPRETER.into(), Item::Link(path.into()));
        }
    }
    Ok(items)
}

/// Deep enough for each `..` in these paths.
fn base_for(places: &[Place]) -> PathBuf {
    let depth = places
        .iter()
        .map(|it| it.host.components().filter(|it| *it == Component::ParentDir).count())
        .max();
    (0..depth.unwrap_or(0)).fold(BASE.into(), |path: PathBuf, _| path.join("app"))
}

fn configuration(image: &ImageFile, user: &User, volumes: Vec<PathBuf>, layers: &[Layer]) -> Value {
    let sigstruct = &image.sigstruct;
    json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {
            "Entrypoint": [RATEL, "run", IMAGE],
            "Env": ["PATH=/ratel"],
            "User": format!("{}:{}", user.id, user.group),
            "Volumes": Value::from_iter(volumes.iter().map(|it| (it.to_string_lossy(), json!({})))),
            "Labels": {
                "ratel.mrenclave": hex::encode(sigstruct.enclavehash),
                "ratel.mrsigner": signing::mrsigner(sigstruct).map(hex::encode),
                "ratel.product-id": sigstruct.isvprodid.to_string(),
                "ratel.security-version": sigstruct.isvsvn.to_string(),
            },
        },
        "rootfs": { "type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|it| it.id.to_string())) },
    })
}

fn write_layout(
    to: &File,
    configuration: &Value,
    layers: &mut [Layer],
    tag: String,
) -> io::Result<()> {
    let mut archive = Builder::new(BufWriter::new(to));
    let blob = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
    let describe = |kind: MediaType, digest: &Digest, size| json!({ "mediaType": kind, "digest": digest.to_string(), "size": size });
    let (configuration, mut listed) = (configuration.to_string().into_bytes(), Vec::new());
    ["blobs", "blobs/sha256"]
        .iter()
        .try_for_each(|it| append(&mut archive, it.as_ref(), &Item::Directory(0o755), [0; 2]))?;
    for Layer { file, digest, .. } in &mut *layers {
        let size = file.rewind().and_then(|()| file.metadata())?.len();
        archive.append_data(
            &mut header(EntryType::Regular, 0o644, size, [0; 2]),
            blob(digest),
            file,
        )?;
        listed.push(describe(MediaType::ImageLayerGzip, digest, size));
    }
    let of = |kind, bytes: &[u8]| describe(kind, &Digest::of(bytes), bytes.len() as u64);
    let manifest = json!({ "schemaVersion": 2, "mediaType": MediaType::ImageManifest, "config": of(MediaType::ImageConfig, &configuration), "layers": listed });
    let manifest = manifest.to_string().into_bytes();
    let mut named = of(MediaType::ImageManifest, &manifest);
    named["annotations"] = json!({ "org.opencontainers.image.ref.name": "latest" });
    let names = Vec::from_iter(layers.iter().map(|it| blob(&it.digest)));
    let texts = [
        (
            "index.json",
            json!({ "schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": [named] }),
        ),
        // For `docker load`.
        (
            "manifest.json",
            json!([{ "Config": blob(&Digest::of(&configuration)), "RepoTags": [tag], "Layers": names }]),
        ),
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
    ];
    let blobs = [configuration, manifest].map(|it| (blob(&Digest::of(&it)), it));
    for (name, bytes) in
        blobs.into_iter().chain(texts.map(|(name, it)| (name.into(), it.to_string().into())))
    {
        append(&mut archive, name.as_ref(), &Item::Bytes(bytes), [0; 2])?;
    }
    archive.into_inner()?.flush()
}

/// Whether it is an archive that [`write`] has made.
pub fn is_at(path: &Path) -> bool {
    let read = |path: &Path| {
        let mut archive = tar::Archive::new(File::open(path).ok()?);
        let mut entries = archive.entries_with_seek().ok()?.map_while(Result::ok);
        let list = entries.find(|it| it.path_bytes()[..] == *b"manifest.json")?;
        serde_json::from_reader::<_, Value>(list).ok()
    };
    read(path)
        .is_some_and(|it| it[0]["RepoTags"][0].as_str().is_some_and(|it| it.starts_with("ratel-")))
}

/// `base` is the manifest's, and `root` has the files of its container image.
pub fn write(
    path: &Path,
    image: &mut ImageFile,
    base: &Path,
    root: Option<&Path>,
) -> Result<(), Failure> {
    let places = Comparison::new(image, "".as_ref()).places();
    let inner = base_for(&places);
    let inside = |host: &Path| {
        crate::util::resolve_path::PathResolution::of(&inner.join(host), true, |_| {
            Err(io::ErrorKind::InvalidInput.into())
        })
        .end
    };
    let user = image.hints.user.clone().unwrap_or(User {
        id: ORDINARY,
        group: ORDINARY,
        groups: Vec::new(),
    });
    let (mut trusted, mut writable, mut volumes) =
        (Items::from([(inner.clone(), Item::Directory(0o755))]), Items::new(), Vec::new());
    for place in &places {
        match place.kind {
            Kind::File(_) => {
                _ = trusted.insert(inside(&place.host), Item::File(base.join(&place.host)))
            }
            Kind::Mount(Mount::Encrypted(_)) => volumes.push(inside(&place.host)),
            Kind::Mount(Mount::Plain) if place.host.starts_with(VOLUMES) => {
                volumes.push(inside(VOLUMES.as_ref()))
            }
            _ => {}
        }
        writable.extend(
            first_contents(place, base, root).into_iter().map(|(path, it)| (inside(&path), it)),
        );
    }
    writable.remove(Path::new("/tmp"));
    let own_base =
        std::mem::replace(&mut image.hints.base_directory, inner.as_os_str().as_bytes().into());
    // The container's runtime chooses the user.
    let own_user = image.hints.user.take();
    let signed = Items::from([(IMAGE.into(), Item::Bytes(image.to_bytes()))]);
    (image.hints.base_directory, image.hints.user) = (own_base, own_user);
    let write = || {
        let last = [(&signed, [0; 2]), (&writable, [user.id, user.group])];
        let mut layers =
            [layer(&[(&ratel_itself()?, [0; 2])])?, layer(&[(&trusted, [0; 2])])?, layer(&last)?];
        let (output, tag) = (
            Output::open(path)?,
            format!("ratel-{}:{}", image.sigstruct.isvprodid, image.sigstruct.isvsvn),
        );
        write_layout(
            output.file(),
            &configuration(image, &user, volumes, &layers),
            &mut layers,
            tag,
        )?;
        output.finish()
    };
    write().map_err(cannot_write(path))
}
