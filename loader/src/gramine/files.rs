//! Gramine mounts the host's folders, and then says by the host's paths what may be opened. Ratel
//! lists each thing by its path in the enclave.

use super::{Draft, Keys};
use crate::config::manifest::schema::KeyName;
use crate::config::settings_file::quoted;
use crate::util::digest::Digest;
use crate::util::root::is_common;
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    #[serde(rename = "type")]
    kind: Option<String>,
    path: String,
    uri: Option<String>,
    key_name: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a URI, or a table with `uri`")]
enum Trusted {
    Uri(String),
    Table { uri: String, sha256: Option<String> },
}

/// By their paths in the enclave, with their places on the host.
type Entries = BTreeMap<PathBuf, PathBuf>;

#[derive(Default)]
pub struct Tree {
    /// With `None` for one that shows none of the host's files as they are.
    mounts: BTreeMap<PathBuf, Option<PathBuf>>,
    trusted: BTreeSet<PathBuf>,
    allowed: BTreeSet<PathBuf>,
    /// Each as the manifest is to have it.
    encrypted: Vec<String>,
    private: Vec<String>,
}

pub fn tidy(path: &Path) -> PathBuf {
    path.components().filter(|it| *it != Component::CurDir).collect()
}

/// Empty for the working directory.
pub fn host_path(uri: &str) -> Result<PathBuf, String> {
    let path = ["file:", "dev:"].iter().find_map(|it| uri.strip_prefix(it));
    path.map(|it| tidy(it.as_ref())).ok_or_else(|| format!("{uri:?} does not start with `file:`"))
}

fn is_gramines(host: &Path) -> bool {
    let text = host.to_string_lossy();
    text.contains("/gramine/runtime") || text.ends_with("/libsysdb.so")
}

fn under(path: &Path, top: &Path) -> Option<PathBuf> {
    path.strip_prefix(top)
        .ok()
        .filter(|it| it.is_relative() && !it.starts_with(".."))
        .map(Into::into)
}

fn text(path: &Path) -> String {
    quoted(&if path.as_os_str().is_empty() { ".".into() } else { path.to_string_lossy() })
}

fn entry(inside: &Path, host: &Path) -> String {
    if inside == host {
        text(inside)
    } else {
        format!("{{ path = {}, host = {} }}", text(inside), text(host))
    }
}

fn lines(key: &str, entries: impl IntoIterator<Item = String>) -> Option<String> {
    let entries = String::from_iter(entries.into_iter().map(|it| format!("    {it},\n")));
    (!entries.is_empty()).then(|| format!("{key} = [\n{entries}]"))
}

impl Tree {
    pub fn read(keys: &mut Keys, draft: &mut Draft) -> Result<Self, String> {
        let (mut tree, root) =
            (Self::default(), keys.take::<Listed>("fs.root")?.unwrap_or_default());
        let root = Listed { path: "/".into(), uri: root.uri.or(Some("file:.".into())), ..root };
        for mount in [root].into_iter().chain(keys.take::<Vec<_>>("fs.mounts")?.unwrap_or_default())
        {
            tree.mount(mount, draft)?;
        }
        for uri in keys.take::<Vec<String>>("sgx.allowed_files")?.unwrap_or_default() {
            tree.allowed.insert(host_path(&uri)?);
        }
        let mut has_hashes = false;
        for item in keys.take::<Vec<_>>("sgx.trusted_files")?.unwrap_or_default() {
            let (uri, hash) = match item {
                Trusted::Uri(uri) => (uri, None),
                Trusted::Table { uri, sha256 } => (uri, sha256),
            };
            let path = host_path(&uri)?;
            has_hashes |= hash.is_some();
            let is_same = |hash: String| {
                std::fs::read(&path)
                    .is_ok_and(|it| Digest::of(&it).hex().eq_ignore_ascii_case(&hash))
            };
            match Path::new(".").join(&path).exists() {
                _ if is_gramines(&path) => {}
                false if path.ancestors().any(|it| tree.allowed.contains(it)) => {
                    return Err(format!(
                        "the trusted file {uri:?} is missing, and lies in an allowed folder"
                    ));
                }
                false => draft
                    .leave_out(&format!("{uri:?} in `sgx.trusted_files`"), "there is no such file"),
                true if !hash.is_none_or(is_same) => {
                    return Err(format!(
                        "{uri:?} does not have the `sha256` that is listed for it"
                    ));
                }
                true => _ = tree.trusted.insert(path),
            }
        }
        if has_hashes {
            draft.warn(
                "each `sha256` in `sgx.trusted_files`",
                "it holds now, but `ratel sign` takes a file as it is then",
            );
        }
        for path in
            tree.trusted.iter().filter(|it| tree.entries(&[(*it).clone()].into()).is_empty())
        {
            draft.warn(
                &format!("{} in `sgx.trusted_files`", text(path)),
                "no mount shows it by that path, so it is not trusted",
            );
        }
        Ok(tree)
    }

    fn mount(
        &mut self,
        Listed { kind, path, uri, key_name }: Listed,
        draft: &mut Draft,
    ) -> Result<(), String> {
        let inside = tidy(&Path::new("/").join(&path));
        let host =
            || host_path(uri.as_deref().ok_or_else(|| format!("the mount {path:?} has no `uri`"))?);
        let shown = match kind.as_deref().unwrap_or("chroot") {
            "chroot" | "untrusted_shm" => Some(host()?),
            "tmpfs" => {
                if inside == Path::new("/") {
                    draft.leave_out(
                        "the type of `fs.root`",
                        "list the folders that the program writes in `private`",
                    );
                }
                self.private.extend(
                    (inside != Path::new("/tmp") && inside != Path::new("/"))
                        .then(|| text(&inside)),
                );
                None
            }
            "encrypted" => {
                let name = key_name.as_deref().unwrap_or("default");
                // Without its prefix, such a name is one of a provisioned key.
                let renamed = KeyName::is_sealing(name).then(|| format!("provisioned-{name}"));
                renamed.iter().for_each(|it| {
                    draft.leave_out(
                        &format!("the key's name {name:?}"),
                        &format!("that is a sealing key here, so it is now {it:?}"),
                    )
                });
                let key = renamed.as_deref().unwrap_or(name.trim_start_matches("_sgx_"));
                let volume = if KeyName::is_sealing(key) {
                    "".into()
                } else {
                    format!(", volume = \"volume-{}\"", self.encrypted.len() + 1)
                };
                self.encrypted.push(format!(
                    "{{ path = {}, host = {}, key = {}{volume} }}",
                    text(&inside),
                    text(&host()?),
                    quoted(key)
                ));
                draft.leave_out(&format!("the files in {path:?}"), "Gramine has another format, so move them with `gramine-sgx-pf-crypt` and `ratel crypt`");
                None
            }
            other => return Err(format!("the mount {path:?} has the unknown type {other:?}")),
        };
        self.mounts.insert(inside, shown);
        Ok(())
    }

    /// With the innermost mount's place on the host, and the rest of the way.
    fn mount_of(&self, inside: &Path) -> Option<(&PathBuf, PathBuf)> {
        let (top, host) = inside.ancestors().find_map(|it| self.mounts.get_key_value(it))?;
        host.as_ref().zip(under(inside, top))
    }

    pub fn on_host(&self, inside: &Path) -> PathBuf {
        self.mount_of(inside).map_or(inside.into(), |(top, rest)| tidy(&top.join(rest)))
    }

    pub fn is_runtime(&self, inside: &Path) -> bool {
        self.mount_of(inside)
            .is_some_and(|(top, rest)| is_gramines(top) && rest.as_os_str().is_empty())
    }

    pub fn is_trusted(&self, host: &Path) -> bool {
        host.ancestors().any(|it| self.trusted.contains(it))
    }

    /// Each place where the mounts show one of these, or a part of one.
    fn entries(&self, listed: &BTreeSet<PathBuf>) -> Entries {
        let mounts = || {
            self.mounts
                .iter()
                .filter_map(|(inside, host)| Some((inside, host.as_ref()?)))
                .filter(|it| !is_gramines(it.1))
        };
        let places = listed.iter().flat_map(|path| {
            mounts().filter_map(move |(inside, host)| match under(path, host) {
                Some(rest) => Some((tidy(&inside.join(rest)), path.clone())),
                None => under(host, path).map(|_| (inside.clone(), host.clone())),
            })
        });
        places.filter(|(inside, host)| self.on_host(inside) == *host).collect()
    }

    /// `program` is on the host.
    pub fn write(&self, program: &Path, has_resolver: bool, draft: &mut Draft) {
        let (mut trusted, mut plain) = (self.entries(&self.trusted), self.entries(&self.allowed));
        // A program in a folder of its own, such as Java, reads more there than any list says.
        let real = program.canonicalize().unwrap_or_default();
        let own = std::env::current_dir().unwrap_or_default();
        let home = real.parent().filter(|it| it.ends_with("bin")).and_then(Path::parent);
        if let Some(home) = home
            .filter(|it| it.starts_with("/opt") || it.starts_with("/usr") && !is_common(it))
            .filter(|it| !own.starts_with(it))
        {
            trusted.insert(home.into(), home.into());
        }
        let is_resolver = |inside: &Path| {
            has_resolver
                && ["/etc/resolv.conf", "/etc/hostname"].iter().any(|it| inside == Path::new(it))
        };
        let above = Vec::from_iter(
            trusted
                .iter()
                .map(|(inside, host)| (inside.clone(), host.clone()))
                .filter(|it| Path::new(".").join(&it.1).is_dir()),
        );
        let is_covered = |inside: &Path, host: &Path| {
            above.iter().any(|it| {
                it.0 != inside && under(inside, &it.0).is_some_and(|rest| it.1.join(rest) == host)
            })
        };
        trusted.retain(|inside, host| !is_resolver(inside) && !is_covered(inside, host));
        plain.retain(|inside, host| {
            let is_trusted = self.is_trusted(host);
            is_trusted.then(|| {
                draft.leave_out(
                    &format!("{} in `sgx.allowed_files`", text(host)),
                    "it is trusted too, and stays so",
                )
            });
            !is_trusted && !is_resolver(inside)
        });
        for (key, entries) in [("trusted", trusted), ("plain", plain)] {
            draft
                .lines
                .extend(lines(key, entries.iter().map(|(inside, host)| entry(inside, host))));
        }
        draft.lines.extend(
            [lines("encrypted", self.encrypted.clone()), lines("private", self.private.clone())]
                .into_iter()
                .flatten(),
        );
    }
}
