use crate::tree::{Item, Tree};
use crate::walk::{Mounts, Node, ResolvedPath, resolve};
use crate::{Catalog, Key, Mount, pattern};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_syscalls::Errno;

/// The host has links in `/out`: to an encrypted file, past a private one, and into `/proc`.
struct World(Vec<u8>);

impl Catalog for World {
    fn read(&mut self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0[offset as usize..][..into.len()]);
    }
}

impl Mounts for World {
    fn link_target(&mut self, place: &ResolvedPath, _: bool) -> Result<Option<Vec<u8>>, Errno> {
        Ok(match &place.path[..] {
            b"/out/trap" => Some("../vault/x".into()),
            b"/out/probe" => Some("/tmp/name/../../app/file".into()),
            b"/out/pipe" => Some("/dev/fd/3".into()),
            b"/out/log" => Some("/dev/stdout".into()),
            _ => None,
        })
    }

    fn is_hosts_link(&self, place: &ResolvedPath) -> bool {
        place.mount() == Some(&Mount::Plain)
    }

    fn is_public(&self, place: &ResolvedPath) -> bool {
        place.path == b"/proc/self/fd/1"
    }
}

fn find(path: &str) -> Result<ResolvedPath, Errno> {
    let mut tree = Tree::standard();
    for (path, item) in [
        ("/app", Item::Directory),
        ("/app/file", Item::File { size: 0, is_executable: false, hashes: Vec::new() }),
        ("/app/up", Item::Link("../..".into())),
        ("/app/loop", Item::Link("loop".into())),
        ("/out", Item::Mount(Mount::Plain)),
        ("/vault", Item::Mount(Mount::Encrypted(Key::Signer))),
    ] {
        tree.at(path.as_bytes()).item = item;
    }
    tree.at(b"/out").host = Some("volume".into());
    tree.at(b"/app").add_pattern(b"f*", Mount::Plain, ".".into());
    let (bytes, root) = tree.build();
    let mut world = World(bytes);
    let top = ResolvedPath::top(&mut world, root.top);
    resolve(&mut world, top, b"/app", path.as_bytes(), true)
}

#[test]
fn each_kind_of_place_is_found() {
    let node = |path| find(path).map(|place| place.node);
    assert!(matches!(node("up/app/./file"), Ok(Node::File(_))));
    assert_eq!(node("other"), Ok(Node::Absent));
    assert_eq!(node("/etc/passwd"), Ok(Node::Unlisted));
    assert_eq!(node("/etc/../app/file"), Ok(Node::Unlisted));
    assert_eq!(node("file/x"), Err(Errno::ENOTDIR));
    assert_eq!(node("/dev/null/x"), Err(Errno::ENOTDIR));
    assert_eq!(node("loop"), Err(Errno::ELOOP));
    for link in ["/out/trap", "/out/probe", "/out/pipe"] {
        assert_eq!(node(link), Err(Errno::EACCES), "{link}");
    }
    assert!(find("/out/log").unwrap().is_led_by_host);
    let place = find("../out/a/../b").unwrap();
    assert_eq!((place.host_root(), place.beneath()), (&b"volume"[..], &b"/b"[..]));
}

#[test]
fn a_pattern_mounts_only_the_names_that_match_and_have_no_entry() {
    let place = find("found/x").unwrap();
    assert_eq!(place.node, Node::Mounted(Mount::Plain));
    assert_eq!((place.host_root(), place.beneath()), (&b"."[..], &b"/found/x"[..]));
    assert!(matches!(find("file").unwrap().node, Node::File(_)));
    assert_eq!(find("found/../other").unwrap().node, Node::Absent);
}

fn matches_by_trying(pattern: &[u8], name: &[u8]) -> bool {
    let after = |rest, count: usize| matches_by_trying(rest, &name[count..]);
    match pattern {
        [] => name.is_empty(),
        [b'\\'] => false,
        [b'*', rest @ ..] => (0..=name.len()).any(|count| after(rest, count)),
        [b'#', rest @ ..] => {
            (1..=name.iter().take_while(|it| it.is_ascii_digit()).count()).any(|n| after(rest, n))
        }
        [b'?', rest @ ..] => name.first().is_some_and(|it| *it != b'.') && after(rest, 1),
        [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
            name.first() == Some(byte) && after(rest, 1)
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_pattern_matches_what_its_definition_says(
        pattern in r"[a1.*?#\\]{0,5}", names in prop::collection::vec(r"[a12.*]{0,4}", 40),
    ) {
        for name in names.iter().map(|name| name.as_bytes()) {
            let expected = matches_by_trying(pattern.as_bytes(), name);
            prop_assert_eq!(pattern::matches(pattern.as_bytes(), name), expected);
        }
    }

    #[test]
    fn the_host_gets_no_path_that_leaves_its_root(
        names in prop::collection::vec(r"|\.|\.\.|app|up|out|vault|trap|x", 1..9),
    ) {
        if let Ok(place) = find(&names.join("/")) {
            let mut names = place.path.split(|byte| *byte == b'/').skip(1);
            prop_assert!(names.all(|name| !matches!(name, b"" | b"." | b"..")));
            if place.mount() == Some(&Mount::Plain) {
                prop_assert_eq!((place.root(), place.host_root()), (&b"/out"[..], &b"volume"[..]));
            }
        }
    }
}
