use crate::tree::{Item, Tree};
use crate::walk::{Mounts, Node, Place, resolve};
use crate::{Catalog, Key, Mount};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_syscalls::Errno;

/// The host has a link at `/out/trap`, to an encrypted file.
struct World(Vec<u8>);

impl Catalog for World {
    fn read(&mut self, offset: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0[offset as usize..][..into.len()]);
    }
}

impl Mounts for World {
    fn link_target(&mut self, place: &Place, _: bool) -> Result<Option<Vec<u8>>, Errno> {
        Ok((place.path == b"/out/trap").then(|| b"../vault/x".into()))
    }

    fn is_hosts_link(&self, place: &Place) -> bool {
        place.mount() == Some(&Mount::Plain)
    }
}

fn find(path: &str) -> Result<Place, Errno> {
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
    let (bytes, root) = tree.build();
    let mut world = World(bytes);
    let top = Place::top(&mut world, root.top);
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
    assert_eq!(node("/out/trap"), Err(Errno::EACCES));
    let place = find("../out/a/../b").unwrap();
    assert_eq!((place.host_root(), place.beneath()), (&b"volume"[..], &b"/b"[..]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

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
