//! Finds the image for amd64 that a source names, and brings it into the cache.

use super::cache::{Cache, LARGEST_TEXT};
use super::files::Files;
use super::registry::Registry;
use super::{Container, Digest, check_size, invalid};
use indicatif::{ProgressBar, ProgressStyle};
use oci_spec::image::{Arch, Descriptor, ImageConfiguration, ImageIndex, ImageManifest, Os};
use serde::{Deserialize, de::DeserializeOwned};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// How many indexes may lead to one another.
const DEEPEST: usize = 4;
const NAMES: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

/// An item of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

enum Store {
    Files(Files),
    Registry(Registry),
}

enum Layer {
    Blob(Digest, u64),
    File(String),
}

struct Reader<'a> {
    /// Without its tag, if it is a path.
    place: Result<PathBuf, &'a str>,
    tag: Option<&'a str>,
    cache: Cache,
    store: Option<Store>,
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(bytes)
        .map_err(|error| invalid(format!("its {what} is malformed: {error}")))
}

fn text_of(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(LARGEST_TEXT + 1).read_to_end(&mut bytes)? as u64 {
        ..=LARGEST_TEXT => Ok(bytes),
        _ => Err(invalid("a manifest or a configuration has more than 4 MiB")),
    }
}

fn digest_of(descriptor: &Descriptor) -> io::Result<Digest> {
    descriptor.digest().to_string().parse()
}

/// The path and the tag, if `source` names a file or a folder.
pub fn as_path<'a>(source: &'a str, base: &Path) -> Option<(&'a str, Option<&'a str>)> {
    let prefixed =
        ["oci:", "oci-archive:", "docker-archive:"].iter().find_map(|it| source.strip_prefix(it));
    let text = prefixed.unwrap_or(source);
    let splits = text.match_indices(':').map(|(at, _)| (&text[..at], Some(&text[at + 1..])));
    // A folder that happens to have an image's name must not hide that.
    let is_there = |(path, _): &(&str, _)| {
        base.join(path).exists()
            && (!base.join(path).is_dir()
                || ["index.json", "manifest.json"]
                    .iter()
                    .any(|it| base.join(path).join(it).exists()))
    };
    let is_meant = prefixed.is_some()
        || text.starts_with(['.', '/'])
        || [".tar", ".tgz", ".gz", ".zst"].iter().any(|it| text.ends_with(it));
    [(text, None)].into_iter().chain(splits).find(is_there).or(is_meant.then_some((text, None)))
}

/// Each choice has its names.
fn choose<T: PartialEq>(mut choices: Vec<(Vec<String>, T)>, tag: Option<&str>) -> io::Result<T> {
    let names = Vec::from_iter(choices.iter().flat_map(|it| it.0.clone())).join(", ");
    let has = |name: &String, tag| {
        name == tag || name.ends_with(&format!(":{tag}")) || name.ends_with(&format!("/{tag}"))
    };
    choices.retain(|(names, _)| tag.is_none_or(|tag| names.iter().any(|name| has(name, tag))));
    choices.dedup_by(|one, other| one.1 == other.1);
    match (choices.pop(), tag) {
        (Some((_, only)), _) if choices.is_empty() => Ok(only),
        (Some(_), _) => Err(io::Error::other(format!("it holds several images: {names}"))),
        (None, Some(tag)) if !names.is_empty() => {
            Err(io::Error::other(format!("it has no tag {tag:?}, but has: {names}")))
        }
        (None, _) => Err(io::Error::other("it holds no such image for Linux on amd64")),
    }
}

/// A platform's `variant` asks for more than every x86-64 CPU has, so the lowest is taken.
fn for_amd64(index: &[u8], tag: Option<&str>) -> io::Result<Digest> {
    let mut all = parse::<ImageIndex>(index, "index")?.manifests().clone();
    all.retain(|it| {
        it.platform()
            .as_ref()
            .is_none_or(|it| (it.os(), it.architecture()) == (&Os::Linux, &Arch::Amd64))
    });
    let variant = |it: &Descriptor| it.platform().as_ref().and_then(|it| it.variant().clone());
    let lowest = all.iter().map(variant).min();
    let names = |it: &Descriptor| {
        NAMES.iter().filter_map(|name| it.annotations().as_ref()?.get(*name).cloned()).collect()
    };
    let choices = all
        .iter()
        .filter(|it| tag.is_some() || Some(variant(it)) == lowest)
        .map(|it| Ok((names(it), digest_of(it)?)));
    choose(choices.collect::<io::Result<_>>()?, tag)
}

impl Reader<'_> {
    fn store(&mut self) -> io::Result<&mut Store> {
        let store = match (self.store.take(), &self.place) {
            (Some(store), _) => store,
            (None, Ok(path)) => Store::Files(Files::open(path, &self.cache)?),
            (None, Err(reference)) => Store::Registry(Registry::open(reference)?),
        };
        Ok(self.store.insert(store))
    }

    fn blob(&mut self, digest: &Digest, manifest: &Digest) -> io::Result<Box<dyn Read + '_>> {
        let is_new = self.store.is_none();
        Ok(match self.store()? {
            Store::Files(files) => Box::new(files.read(&format!("blobs/sha256/{}", digest.hex()))?),
            Store::Registry(registry) if digest == manifest => {
                Box::new(io::Cursor::new(registry.manifest(Some(digest))?))
            }
            Store::Registry(registry) => {
                is_new.then(|| registry.manifest(Some(manifest))).transpose()?;
                Box::new(registry.blob(digest)?)
            }
        })
    }

    fn text(&mut self, digest: &Digest, manifest: &Digest) -> io::Result<Vec<u8>> {
        if let Some(path) = self.cache.find(digest) {
            return text_of(std::fs::File::open(path)?);
        }
        let bytes = text_of(self.blob(digest, manifest)?)?;
        self.cache.keep(digest, &bytes).map(|()| bytes)
    }

    /// `None` unless the source has only the older form of `docker save`.
    fn saved(&mut self, pinned: Option<&Digest>) -> io::Result<Option<(Vec<u8>, Vec<Layer>)>> {
        let tag = self.tag.filter(|_| pinned.is_none());
        let Store::Files(files) = self.store()? else { return Ok(None) };
        let (Err(_), Ok(list)) = (files.read("index.json"), files.read("manifest.json")) else {
            return Ok(None);
        };
        let mut choices = Vec::new();
        for Saved { config, repo_tags, layers } in
            parse::<Vec<_>>(&text_of(list)?, "manifest.json")?
        {
            let bytes = text_of(files.read(&config)?)?;
            // Its name is its digest.
            let stem = Path::new(&config).file_stem().unwrap_or_default().to_string_lossy();
            format!("sha256:{stem}")
                .parse()
                .map_or(Ok(()), |it: Digest| it.check(&Digest::of(&bytes)))?;
            choices.extend(
                pinned
                    .is_none_or(|it| *it == Digest::of(&bytes))
                    .then_some((repo_tags.unwrap_or_default(), (bytes, layers))),
            );
        }
        choose(choices, tag)
            .map(|(config, layers)| Some((config, layers.into_iter().map(Layer::File).collect())))
    }

    fn first(&mut self) -> io::Result<Digest> {
        let tag = self.tag;
        match self.store()? {
            Store::Files(files) => for_amd64(&text_of(files.read("index.json")?)?, tag),
            Store::Registry(registry) => {
                let bytes = text_of(&registry.manifest(None)?[..])?;
                self.cache.keep(&Digest::of(&bytes), &bytes).map(|()| Digest::of(&bytes))
            }
        }
    }

    /// Gives the image's digest, its configuration and its layers.
    fn find(&mut self, pinned: Option<&Digest>) -> io::Result<(Digest, Vec<u8>, Vec<Layer>)> {
        let has = |bytes: &[u8], field| {
            parse::<serde_json::Value>(bytes, "manifest").map(|it| it.get(field).is_some())
        };
        let cached =
            pinned.and_then(|it| text_of(std::fs::File::open(self.cache.find(it)?).ok()?).ok());
        if !cached.is_some_and(|it| has(&it, "layers").unwrap_or(false))
            && let Some((config, layers)) = self.saved(pinned)?
        {
            return Ok((Digest::of(&config), config, layers));
        }
        let mut digest = pinned.cloned().map_or_else(|| self.first(), Ok)?;
        for _ in 0..DEEPEST {
            let bytes = self.text(&digest, &digest)?;
            if has(&bytes, "manifests")? {
                digest = for_amd64(&bytes, None)?;
                continue;
            }
            let manifest: ImageManifest = parse(&bytes, "manifest")?;
            check_size(manifest.layers().iter().fold(0, |all, it| it.size().saturating_add(all)))?;
            let layers =
                manifest.layers().iter().map(|it| Ok(Layer::Blob(digest_of(it)?, it.size())));
            let config = self.text(&digest_of(manifest.config())?, &digest)?;
            return Ok((digest, config, layers.collect::<io::Result<_>>()?));
        }
        Err(invalid("its indexes lead to no image"))
    }

    fn layer(
        &mut self,
        layer: &Layer,
        [digest, manifest]: [&Digest; 2],
        label: String,
    ) -> io::Result<PathBuf> {
        if let Some(path) = self.cache.find(digest) {
            return Ok(path);
        }
        let cache = Cache(self.cache.0.clone());
        let (source, packed): (io::Take<Box<dyn Read>>, _) = match layer {
            Layer::Blob(packed, size) => (self.blob(packed, manifest)?.take(*size), Some(packed)),
            Layer::File(name) => {
                let Store::Files(files) = self.store()? else {
                    unreachable!("only files have names")
                };
                let file = files.read(name)?;
                let size = file.limit();
                ((Box::new(file) as Box<dyn Read>).take(size), None)
            }
        };
        let style =
            ProgressStyle::with_template("ratel: {msg} {wide_bar} {bytes} of {total_bytes}");
        let bar = ProgressBar::new(source.limit())
            .with_style(style.expect("the template is well formed"));
        let outcome =
            cache.keep_layer(bar.clone().with_message(label).wrap_read(source), packed, digest);
        bar.finish_and_clear();
        outcome
    }
}

pub fn read(source: &str, base: &Path, pinned: Option<&Digest>) -> io::Result<Container> {
    let (place, tag) = match as_path(source, base) {
        Some((path, tag)) => (Ok(base.join(path)), tag),
        None => (Err(source.strip_prefix("docker://").unwrap_or(source)), None),
    };
    let mut reader = Reader { place, tag, cache: Cache::open()?, store: None };
    let (digest, config, listed) = reader.find(pinned)?;
    let config: ImageConfiguration = parse(&config, "configuration")?;
    let (ids, count) = (config.rootfs().diff_ids(), listed.len());
    if (config.os(), config.architecture()) != (&Os::Linux, &Arch::Amd64) {
        return Err(io::Error::other(format!(
            "it is for {} on {}, and not for Linux on amd64",
            config.os(),
            config.architecture()
        )));
    } else if ids.len() != count {
        return Err(invalid("its manifest and its configuration list different layers"));
    }
    let mut layers = Vec::new();
    for (number, (layer, id)) in (1..).zip(listed.iter().zip(ids)) {
        layers.push(reader.layer(
            layer,
            [&id.parse()?, &digest],
            format!("layer {number} of {count}"),
        )?);
    }
    Ok(Container {
        source: source.into(),
        digest,
        config: config.config().clone().unwrap_or_default(),
        layers,
    })
}
