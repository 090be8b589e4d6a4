use super::files::InMemory;
use super::*;
use crate::config::manifest::pattern::Pattern;
use crate::config::settings_file::quoted;
use crate::util::testing::seeded;
use proptest::prelude::*;
use ratel_catalog::walk::{self, Node, ResolvedPath};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

fn source(folder: &Path, text: &str) -> Result<Source, Failure> {
    Source::of_text(&folder.join(USUAL_NAME), text)
}

const EXAMPLE: &str = r#"version = 1
program = "/bin/sh"
signals = ["SIGTERM", "34"]
trusted = ["/bin/sh", { path = "/a", host = "/bin/sh" }]
encrypted = [{ path = "data", key = "mrenclave" }]
plain = [{ pattern = "logs/a-#.log" }]
size = "1G"
ra_tls = true
[monitors]
wrpkru = "log"
"#;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_survives_quoting(word in "[^\\x00]*") {
        let source = source("".as_ref(), &format!("arguments = [{}]", quoted(&word))).ok().unwrap();
        prop_assert_eq!(&source.schema.arguments[0][..], word);
    }

    #[test]
    fn a_damaged_manifest_is_read_or_blamed_on_a_line(
        at in 0..EXAMPLE.len(), cut in 0..8usize, junk in "[\\x00-\\x7fé]{0,3}"
    ) {
        let text = [&EXAMPLE[..at], &junk, EXAMPLE.get(at + cut..).unwrap_or("")].concat();
        let outcome = source("/nowhere".as_ref(), &text).and_then(|source| {
            source.choices()?;
            Files::place(&source).map(drop)
        });
        if let Err(Failure { message, .. }) = outcome {
            prop_assert!(message.starts_with("/nowhere/ratel.toml"), "{}", message);
            prop_assert!(message.contains("\n  help: "), "{}", message);
        }
    }

    #[test]
    fn the_pattern_of_any_name_survives_as_text_and_matches_no_other(
        names in prop::array::uniform3(prop::collection::vec(prop::sample::select(b"ax0*?#\\\n\xff\xc3\xa9".as_slice()), 1..5)),
    ) {
        let [directory, name, other] = [0, 1, 2].map(|at| OsStr::from_bytes(&names[at]));
        let exact = Pattern::exactly(&Path::new(directory).join(name));
        prop_assert_eq!(exact.to_string().parse(), Ok(exact.clone()));
        prop_assert!(exact.matches(name));
        prop_assert_eq!(exact.matches(other), other == name);
    }

    #[test]
    fn a_library_cache_reads_back_and_damage_is_no_crash(
        names in prop::collection::vec("[a-z./]{0,9}", 0..5), at in 0..200usize, junk: u8,
    ) {
        let libraries = Vec::from_iter(names.iter().map(|name| {
            library_cache::Library { flags: 0x303, name: name.as_bytes(), path: name.as_ref() }
        }));
        let mut file = library_cache::write(&libraries);
        prop_assert_eq!(library_cache::parse(&file), Some(libraries));
        let at = at % file.len();
        prop_assert_eq!(library_cache::parse(&file[..at]), None);
        file[at] = junk;
        library_cache::parse(&file);
    }

    /// Linux is the oracle for where a path leads, through links and `..`.
    #[test]
    fn a_trusted_path_leads_to_the_file_that_it_does_on_the_host(
        targets in prop::array::uniform2("(\\.\\./|[abxy]/){0,2}[abxyf]"),
        path in "((a|b|x|y|\\.\\.)/){0,3}[fxy]",
    ) {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("1/2/3/4/5/6/7/8/9/a");
        fs::create_dir_all(folder.join("a/b")).unwrap();
        for (size, name) in ["../f", "f", "a/f", "a/b/f"].iter().enumerate() {
            fs::write(folder.join(name), vec![0; size]).unwrap();
        }
        symlink(&targets[0], folder.join("x")).unwrap();
        symlink(&targets[1], folder.join("a/y")).unwrap();
        let text = format!("program = '/bin/sh'\ndirectory = '/0/1/2/3/4/5/6/7/8/9/a'\ntrusted = ['{path}']");
        let source = source(&folder, &text).ok().unwrap();
        let (files, on_host) = (Files::place(&source), folder.join(&path).metadata());
        prop_assert_eq!(files.is_ok(), on_host.is_ok());
        if let (Ok(mut files), Ok(on_host)) = (files, on_host) {
            hashing::list_all(&mut files.tree, &folder, &Default::default()).ok().unwrap();
            hashing::hash_all(&mut files.tree, &folder).ok().unwrap();
            let (catalog, root) = files.tree.build();
            let top = ResolvedPath::top(&mut InMemory(&catalog), root.top);
            let place = walk::resolve(&mut InMemory(&catalog), top, &files.directory, path.as_bytes(), true);
            match place.unwrap().node {
                Node::File(file) => prop_assert_eq!(file.size, on_host.len()),
                node => prop_assert_eq!((on_host.is_dir(), node), (true, Node::Directory { is_whole: true })),
            }
        }
    }
}

#[test]
fn an_image_reads_back_whole_or_not_at_all() {
    let image = source("/nowhere".as_ref(), EXAMPLE).unwrap().compile(&[]).unwrap().image;
    let bytes = &*image.to_bytes().leak();
    assert_eq!(ImageFile::parse(bytes, Some).unwrap().to_bytes(), bytes);
    let checked = bytes.len() - image.catalog.len();
    for at in (0..2400).step_by(37).chain([checked / 2, checked - 1]) {
        let mut damaged = bytes.to_vec();
        damaged[at] ^= 0x10;
        assert!(ImageFile::parse(damaged.leak(), Some).is_none(), "byte {at}");
        assert!(ImageFile::parse(&bytes[..at], Some).is_none(), "cut at {at}");
    }
}
