use crate::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::cell::Cell;

#[derive(Clone, Default)]
struct Disk {
    bytes: Vec<u8>,
    counter: Cell<u64>,
    version: u16,
    /// How many more pages or headers it writes before it fails for good.
    writes_left: Option<usize>,
}

impl Store for Disk {
    fn run(&mut self, steps: &mut [FileIo]) -> Result<(), Errno> {
        for step in steps {
            match step {
                FileIo::Read(offset, into) => {
                    let rest = self.bytes.get(*offset as usize..).unwrap_or_default();
                    let length = rest.len().min(into.len());
                    into.fill(0);
                    into[..length].copy_from_slice(&rest[..length]);
                }
                FileIo::Write(offset, bytes) => {
                    // Linux can stop between any two of its own pages, which ours straddle.
                    for (at, part) in (*offset as usize..).step_by(3000).zip(bytes.chunks(3000)) {
                        if let Some(left) = &mut self.writes_left {
                            *left = left.checked_sub(1).ok_or(Errno::ENOSPC)?;
                        }
                        self.bytes.resize(self.bytes.len().max(at + part.len()), 0);
                        self.bytes[at..][..part.len()].copy_from_slice(part);
                    }
                }
                FileIo::Allocate(offset, length) => {
                    self.bytes.resize(self.bytes.len().max((*offset + *length) as usize), 0)
                }
                FileIo::Truncate(length) => self.bytes.resize(*length as usize, 0),
                FileIo::Lock { .. } | FileIo::Unlock => {}
            }
        }
        Ok(())
    }

    fn key_request(&self) -> KeyRequest {
        KeyRequest { enclave_version: self.version, ..KeyRequest::unsealed(KeySource::Signer) }
    }

    fn key(&self, request: &KeyRequest) -> Result<crate::MasterKey, Error> {
        let key = master_key(&request.enclave_version.to_le_bytes());
        if request.enclave_version <= self.version { Ok(key) } else { Err(Error::NewerEnclave) }
    }

    fn random(&self, into: &mut [u8]) {
        let count = self.counter.replace(self.counter.get() + 1);
        blake3::Hasher::new().update(&count.to_le_bytes()).finalize_xof().fill(into);
    }
}

#[derive(Clone, Debug)]
enum Edit {
    Write(usize, usize, u8),
    Truncate(usize),
}

impl Edit {
    fn on_file(&self, file: &mut File, disk: &mut Disk) -> Result<(), Error> {
        file.change(disk, |session| match *self {
            Self::Write(offset, length, byte) => session.write(offset as u64, &vec![byte; length]),
            Self::Truncate(size) => session.truncate(size as u64),
        })
    }

    fn on_model(&self, model: &mut Vec<u8>) {
        match *self {
            Self::Write(offset, length, byte) => {
                model.resize(model.len().max(offset + length), 0);
                model[offset..][..length].fill(byte);
            }
            Self::Truncate(size) => model.resize(size, 0),
        }
    }
}

/// Often near the start of a block or of a tree.
fn edit() -> impl Strategy<Value = Edit> {
    let block = prop_oneof![0..4usize, 126..132usize, 255..259usize];
    let offset = (block, prop_oneof![Just(0), 0..PAGE]).prop_map(|(at, more)| at * PAGE + more);
    let length = prop_oneof![1..20usize, Just(PAGE), 1..5 * PAGE];
    prop_oneof![
        3 => (offset.clone(), length, 1..=255u8).prop_map(|(a, b, c)| Edit::Write(a, b, c)),
        1 => offset.prop_map(Edit::Truncate),
    ]
}

fn made(edits: &[Edit]) -> (Disk, File, Vec<u8>) {
    let (mut disk, mut model) = (Disk::default(), Vec::new());
    let mut file = File::create(&mut disk, Metadata::new(0o100_644, [0; 16], b"/name")).unwrap();
    for edit in edits {
        edit.on_file(&mut file, &mut disk).unwrap();
        edit.on_model(&mut model);
    }
    (disk, file, model)
}

fn contents(file: &mut File, disk: &mut Disk) -> Result<Vec<u8>, Error> {
    file.look(disk, |session| {
        let offsets = (0..session.metadata().size).step_by(50_000);
        offsets.map(|at| session.read(at, 50_000)).collect::<Result<Vec<_>, _>>()
    })
    .map(|parts| parts.concat())
}

fn reopened(disk: &mut Disk) -> Result<Vec<u8>, Error> {
    contents(&mut File::default(), disk)
}

fn dense() -> (Disk, File, Vec<u8>) {
    let (mut disk, mut file, model) = made(&[Edit::Write(0, 5 * PAGE, 1), Edit::Write(9, PAGE, 2)]);
    file.change(&mut disk, |session| session.trim()).unwrap();
    (disk, file, model)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default() })]

    #[test]
    fn a_file_holds_what_a_plain_one_would(edits in prop::collection::vec(edit(), 0..12)) {
        let (mut disk, mut file, model) = made(&edits);
        prop_assert!(contents(&mut file, &mut disk).unwrap() == model);
        prop_assert!(reopened(&mut disk).unwrap() == model);
    }

    #[test]
    fn a_change_that_is_cut_short_anywhere_happens_whole_or_not_at_all(
        edits in prop::collection::vec(edit(), 0..5), last in edit(), next in edit(),
    ) {
        let (disk, _, before) = made(&edits);
        let mut after = before.clone();
        last.on_model(&mut after);
        for count in 0.. {
            let mut disk = Disk { writes_left: Some(count), ..disk.clone() };
            let is_done = last.on_file(&mut File::default(), &mut disk).is_ok();
            let mut found = reopened(&mut disk).unwrap();
            prop_assert!(found == after || !is_done && found == before);

            disk.writes_left = None;
            next.on_file(&mut File::default(), &mut disk).unwrap();
            next.on_model(&mut found);
            prop_assert!(reopened(&mut disk).unwrap() == found);
            if is_done {
                break;
            }
        }
    }

    #[test]
    fn a_hidden_name_comes_back_only_unchanged(key: [u8; 32], name in ".{1,20}", at: usize) {
        let mut hidden = names::hide(&key, name.as_bytes());
        prop_assert_eq!(names::reveal(&key, &hidden), Some(name.into()));
        let at = at % hidden.len();
        hidden[at] = if hidden[at] == b'A' { b'Q' } else { b'A' };
        prop_assert_eq!(names::reveal(&key, &hidden), None);
    }
}

#[test]
fn no_byte_can_be_changed_or_cut_off() {
    let (disk, ..) = dense();
    for at in (0..512).chain((512..disk.bytes.len()).step_by(61)) {
        let [mut changed, mut cut] = [disk.clone(), disk.clone()];
        changed.bytes[at] ^= 1;
        cut.bytes.truncate(at);
        assert!(reopened(&mut changed).is_err() && reopened(&mut cut).is_err(), "{at}");
    }
}

#[test]
fn only_a_whole_file_can_be_rolled_back_and_not_while_it_is_open() {
    let (mut disk, mut file, old_contents) = dense();
    let mut old = disk.clone();
    Edit::Write(0, 5 * PAGE, 3).on_file(&mut file, &mut disk).unwrap();
    for at in (512..old.bytes.len()).step_by(PAGE) {
        let mut mixed = disk.clone();
        mixed.bytes[at..][..PAGE].copy_from_slice(&old.bytes[at..][..PAGE]);
        assert_eq!(reopened(&mut mixed), Err(Error::Altered));
    }
    assert_eq!(contents(&mut file, &mut old), Err(Error::Altered));
    assert_eq!(reopened(&mut old), Ok(old_contents));
}

#[test]
fn a_write_by_a_newer_version_shuts_the_older_out() {
    let (disk, _, model) = dense();
    let mut newer = Disk { version: 1, ..disk };
    assert_eq!(reopened(&mut newer), Ok(model));
    Edit::Write(0, 1, 7).on_file(&mut File::default(), &mut newer).unwrap();
    assert_eq!(reopened(&mut Disk { version: 0, ..newer }), Err(Error::NewerEnclave));
}

/// Users' files must stay readable, so this hash changes only with a new version of the format.
#[test]
fn the_format_is_that_of_version_1() {
    let (disk, ..) =
        made(&[Edit::Write(0, 9, 1), Edit::Write(130 * PAGE, 9, 2), Edit::Write(5, 9, 3)]);
    assert_eq!(
        blake3::hash(&disk.bytes).to_hex().as_str(),
        "5610fb5b88924c106077f1f08287ab63f70fc78f67ba43fc6c7787431c2415b6"
    );
}
