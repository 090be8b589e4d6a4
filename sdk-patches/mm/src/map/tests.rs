//! Random sequences of memory calls against a plain model, on a pager that is as strict as SGX.

use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ratel_abi::config::Span;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

const PAGE: usize = PAGE_SIZE as usize;
const BASE: u64 = 0x10_0000;
const PAGES: u64 = 48;
const FILE_PAGES: u64 = 12;
const GARBAGE: u8 = 0xee;

/// Each page holds one byte, repeated.
#[derive(Default)]
struct StrictPager {
    pages: BTreeMap<u64, (Prot, u8)>,
    /// In the host's page tables.
    closed: BTreeSet<u64>,
    /// How many pages have been added, removed or given other rights.
    changes: u64,
}

impl StrictPager {
    fn change(&mut self, range: &Range<u64>) {
        assert_eq!(self.closed.range(range.clone()).next(), None, "a leaf would fault there");
        self.changes += size(range) / PAGE_SIZE;
    }

    fn allows(&self, page: u64, right: Prot) -> bool {
        !self.closed.contains(&page) && self.pages.get(&page).is_some_and(|it| it.0.contains(right))
    }
}

fn each_page(range: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    range.step_by(PAGE).enumerate()
}

impl Pager for StrictPager {
    fn add(&mut self, range: Range<u64>, rights: Prot, contents: Option<&[u8]>) {
        self.change(&range);
        assert!(contents.is_none_or(|bytes| bytes.as_ptr().align_offset(PAGE) == 0));
        for (index, page) in each_page(range) {
            let byte = contents.map_or(0, |bytes| bytes[index * PAGE]);
            assert_eq!(self.pages.insert(page, (rights, byte)), None, "accepted twice");
        }
    }

    fn remove(&mut self, range: Range<u64>) {
        self.change(&range);
        each_page(range).for_each(|(_, page)| assert!(self.pages.remove(&page).is_some()));
    }

    fn remove_unreachable(&mut self, range: Range<u64>) {
        self.set_reachable(range.clone(), true);
        self.remove(range);
    }

    fn set_rights(&mut self, range: Range<u64>, from: Prot, to: Prot) {
        self.change(&range);
        for (_, page) in each_page(range) {
            assert_eq!(core::mem::replace(&mut self.pages.get_mut(&page).unwrap().0, to), from);
        }
    }

    fn store(&mut self, range: Range<u64>, contents: Option<&[u8]>) {
        for (index, page) in each_page(range) {
            assert!(self.allows(page, Prot::WRITE));
            self.pages.get_mut(&page).unwrap().1 = contents.map_or(0, |bytes| bytes[index * PAGE]);
        }
    }

    fn load(&mut self, address: u64, into: &mut [u8]) {
        for (index, page) in each_page(address..address + into.len() as u64) {
            assert!(self.allows(page, Prot::READ));
            into[index * PAGE..][..PAGE].fill(self.pages[&page].1);
        }
    }

    fn retranslate(&mut self, _: Range<u64>) {}

    fn set_reachable(&mut self, range: Range<u64>, is_reachable: bool) {
        for (_, page) in each_page(range) {
            assert!(if is_reachable {
                self.closed.remove(&page)
            } else {
                self.closed.insert(page)
            });
        }
    }

    fn protect_public(&mut self, _: Range<u64>, _: Prot) -> Result<(), Errno> {
        unreachable!()
    }

    fn unmap_public(&mut self, _: Range<u64>) {
        unreachable!()
    }

    fn discard_public(&mut self, _: Range<u64>) {
        unreachable!()
    }

    fn move_public(&mut self, _: Range<u64>, _: Range<u64>) -> Result<(), Errno> {
        unreachable!()
    }

    fn sync_public(&mut self, _: Range<u64>, _: bool) -> Result<(), Errno> {
        unreachable!()
    }
}

struct TestFile(FileIdentity, Mutex<Vec<u8>>);

impl ratel_platform::Save for TestFile {
    fn save(&self, _: &mut ratel_platform::Saver) {
        unreachable!("these tests give the child its outline directly")
    }

    fn load(_: &mut ratel_platform::Loader) -> Self {
        unreachable!("none is saved")
    }
}

impl MappedFile for TestFile {
    fn identity(&self) -> &FileIdentity {
        &self.0
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let pages = self.1.lock().unwrap();
        let rest = pages.iter().skip(offset as usize / PAGE);
        into.chunks_mut(PAGE).zip(rest).map(|(page, byte)| page.fill(*byte)).count() * PAGE
    }

    fn write(&self, offset: u64, from: &[u8]) {
        for (index, page) in from.chunks(PAGE).enumerate() {
            self.1.lock().unwrap()[offset as usize / PAGE + index] = page[0];
        }
    }

    fn sync(&self) -> Result<(), Errno> {
        Ok(())
    }
}

fn new_memory(sgx_version: u32) -> Memory<StrictPager> {
    let at = |start, end| Span { start: BASE + start * PAGE_SIZE, end: BASE + end * PAGE_SIZE };
    let config = Config {
        sgx_version,
        enclave_size: 1 << 24,
        program: at(0, PAGES),
        code_cache: at(PAGES, PAGES + 1),
        translator_image: at(PAGES + 1, PAGES + 2),
        translator_heap: at(PAGES + 2, PAGES + 3),
        runtime_heap: at(PAGES + 3, PAGES + 4),
        static_pool: if sgx_version == 1 { at(0, PAGES + 4) } else { at(PAGES + 1, PAGES + 2) },
        ..Config::default()
    };
    let pool =
        each_page(config.static_pool.range()).map(|(_, page)| (page, (Prot::all(), GARBAGE)));
    let pages = pool.filter(|(page, _)| *page < config.runtime_heap.start).collect();
    Memory::new(&config, Box::new(StrictPager { pages, ..StrictPager::default() }))
}

/// What Linux would keep for one page.
#[derive(Clone, Copy, Debug, PartialEq)]
struct ModelPage {
    prot: Prot,
    /// The file and its page, and whether writes go to it.
    source: Option<(usize, u64, bool)>,
    written: Option<u8>,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Map { from_file: bool, shared: bool, file_page: u64 },
    Unmap,
    Protect,
    Discard,
    Remap { new_pages: u64 },
    Read,
    Write(u8),
    Fork,
}

struct Trial {
    memory: Memory<StrictPager>,
    model: BTreeMap<u64, ModelPage>,
    /// Each real file, and what it should hold.
    files: Vec<(Arc<TestFile>, Vec<u8>)>,
}

impl Trial {
    fn take(&mut self, step: Step, range: Range<u64>, prot: Prot) {
        let pages = || each_page(range.clone());
        match step {
            Step::Map { from_file, shared, file_page } => {
                let contents: Vec<u8> = (1..=FILE_PAGES as u8).collect();
                let inode = self.files.len() as u64;
                let identity = FileIdentity { inode, writable: true, ..FileIdentity::default() };
                let file = Arc::new(TestFile(identity, Mutex::new(contents.clone())));
                self.files.push((file, contents));
                let mapped = self.model.values().find_map(|it| it.source.filter(|it| it.2));
                let alias = mapped.filter(|_| from_file && shared && file_page % 2 == 1);
                let alias = alias.filter(|_| self.memory.allow_aliases());
                let number = alias.map_or(self.files.len() - 1, |(number, ..)| number);
                let source =
                    FileRef::new(self.files[number].0.clone(), file_page * PAGE_SIZE, range.start);
                let backing = match (from_file, shared) {
                    (true, true) => Backing::SharedCopy(Some(source)),
                    (true, false) => Backing::PrivateCopy(source),
                    (false, _) => Backing::Zeros(None),
                };
                self.memory.map(range.clone(), Region::new(prot, backing));
                for (index, page) in pages() {
                    let source = from_file.then_some((number, file_page + index as u64, shared));
                    self.model.insert(page, ModelPage { prot, source, written: None });
                }
            }
            Step::Unmap => {
                self.memory.unmap(Zone::Program, range.clone());
                self.model.retain(|page, _| !range.contains(page));
            }
            Step::Protect => {
                let whole = pages()
                    .all(|(_, page)| self.model.get_mut(&page).map(|it| it.prot = prot).is_some());
                assert_eq!(self.memory.protect(range, prot).is_ok(), whole);
            }
            Step::Discard => {
                self.memory.discard(range.clone());
                self.model.range_mut(range).for_each(|(_, page)| page.written = None);
            }
            Step::Remap { new_pages } => self.remap(range, new_pages),
            Step::Read => self.touch(range.start, None),
            Step::Write(byte) => self.touch(range.start, Some(byte)),
            Step::Fork => self.go_on_as_child(),
        }
    }

    fn go_on_as_child(&mut self) {
        // The child could not use these.
        for (page, _) in self.model.extract_if(.., |_, it| matches!(it.source, Some((.., true)))) {
            self.memory.unmap(Zone::Program, page..page + PAGE_SIZE);
        }
        let (outline, mut child) =
            (self.memory.outline(), new_memory(self.memory.config.sgx_version));
        child.begin_copy(&outline);
        let rights_before = self.memory.pager.pages.clone();
        let copied = self.memory.copy_out(&outline, |address, page| {
            assert!(
                self.model[&address].written.is_some() || self.model[&address].source.is_some()
            );
            child.copy_in(address, page);
            Ok::<(), ()>(())
        });
        assert_eq!((copied, &self.memory.pager.pages), (Ok(()), &rights_before));
        child.finish_copy(&outline);
        self.memory = child;
    }

    fn remap(&mut self, old: Range<u64>, new_pages: u64) {
        let Ok(start) =
            self.memory.remap(old.clone(), new_pages * PAGE_SIZE, Destination::Anywhere)
        else {
            return;
        };
        let first = self.model[&old.start];
        let moved: Vec<_> =
            each_page(old.clone()).map(|(_, page)| self.model.remove(&page)).collect();
        for (index, page) in each_page(start..start + new_pages * PAGE_SIZE) {
            let source =
                first.source.map(|(file, page, shared)| (file, page + index as u64, shared));
            let grown = Some(ModelPage { source, written: None, ..first });
            if let Some(kept) = moved.get(index).copied().unwrap_or(grown) {
                assert_eq!(self.model.insert(page, kept), None, "it moved onto another mapping");
            }
        }
    }

    /// As the CPU and the fault handler would: the memory manager hears only of what faults.
    fn touch(&mut self, page: u64, write: Option<u8>) {
        let (access, right) =
            if write.is_some() { (Access::Write, Prot::WRITE) } else { (Access::Read, Prot::READ) };
        let allowed = |memory: &Memory<StrictPager>| memory.pager.allows(page, right);
        let outcome = if allowed(&self.memory) {
            Ok(())
        } else {
            match self.memory.prepare(page..page + 1, access) {
                Err((_, Violation::NeedsLease)) => self.memory.claim(page, access),
                outcome => outcome.map_err(|(_, violation)| violation),
            }
        };
        let expected = match self.model.get(&page) {
            None => Err(Violation::Unmapped),
            Some(it) if it.prot.is_empty() || write.is_some() && !it.prot.contains(right) => {
                Err(Violation::Forbidden)
            }
            Some(ModelPage { source: Some((_, FILE_PAGES.., _)), .. }) => {
                Err(Violation::BeyondFile)
            }
            Some(_) => Ok(()),
        };
        assert_eq!(outcome, expected);
        let (Ok(()), Some(model)) = (expected, self.model.get_mut(&page)) else { return };
        assert!(allowed(&self.memory));
        let (rights, byte) = self.memory.pager.pages.get_mut(&page).unwrap();
        assert!(!rights.contains(Prot::EXEC));
        let in_file = model.source.map(|(file, page, _)| self.files[file].1[page as usize]);
        assert_eq!(*byte, model.written.or(in_file).unwrap_or(0));
        *byte = write.unwrap_or(*byte);
        match model.source {
            Some((file, page, true)) => self.files[file].1[page as usize] = *byte,
            _ => model.written = write.or(model.written),
        }
    }
}

fn any_step() -> impl Strategy<Value = (Step, u64, u64, u64)> {
    let step = prop_oneof![
        3 => (any::<bool>(), any::<bool>(), 0..FILE_PAGES)
            .prop_map(|(from_file, shared, file_page)| Step::Map { from_file, shared, file_page }),
        1 => Just(Step::Unmap),
        2 => Just(Step::Protect),
        1 => Just(Step::Discard),
        1 => Just(Step::Fork),
        2 => (1..12u64).prop_map(|new_pages| Step::Remap { new_pages }),
        3 => Just(Step::Read),
        6 => (100..200u8).prop_map(Step::Write),
    ];
    (step, 0..PAGES, 1..10u64, prop_oneof![Just(3), 0..8u64])
}

fn sum_of(key: &str, listing: &str) -> u64 {
    let values = listing.lines().filter_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
    values.map(|kib| kib.trim().parse::<u64>().unwrap() << 10).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, ..Default::default() })]

    #[test]
    fn memory_behaves_as_the_model(version in 1..=2u32, steps in prop::collection::vec(any_step(), 0..80)) {
        let mut trial = Trial { memory: new_memory(version), model: BTreeMap::new(), files: Vec::new() };
        for (step, first, count, prot) in steps {
            let range = BASE + first * PAGE_SIZE..BASE + PAGES.min(first + count) * PAGE_SIZE;
            trial.take(step, range, Prot::from_bits_truncate(prot));
            prop_assert_eq!(trial.memory.mapped_bytes, trial.model.len() as u64 * PAGE_SIZE);
            // The host's word closes only what is not mapped.
            prop_assert!(trial.memory.pager.closed.iter().all(|page| !trial.model.contains_key(page)));
            let usage = trial.memory.usage();
            let listing = String::from_utf8(trial.memory.detailed_listing().unwrap()).unwrap();
            prop_assert_eq!(sum_of("Size:", &listing), usage.mapped);
            prop_assert_eq!(sum_of("Rss:", &listing), usage.resident.total());
            prop_assert!(usage.resident.total() <= usage.peak_resident);
            prop_assert!(usage.peak_resident <= usage.peak_mapped);
        }
        let all = trial.memory.bounds(Zone::Program);
        each_page(all.clone()).for_each(|(_, page)| trial.touch(page, None));

        trial.memory.unmap(Zone::Program, all.clone());
        for (file, expected) in &trial.files {
            prop_assert_eq!(&*file.1.lock().unwrap(), expected);
            prop_assert_eq!(Arc::strong_count(file), 1);
        }
        prop_assert!(each_page(all).all(|(_, page)| !trial.memory.pager.allows(page, Prot::READ)));
        trial.memory.clear();
        prop_assert!(version == 1 || trial.memory.pager.pages.range(BASE..BASE + PAGES * PAGE_SIZE).count() == 0);
    }
}

#[test]
fn the_translator_widens_its_pages_but_never_narrows_them() {
    let mut memory = new_memory(2);
    let page = memory.config.code_cache.range();
    memory.map(page.clone(), Region::new(Prot::NONE, Backing::Zeros(None)));
    assert!(!memory.pager.pages.contains_key(&page.start));
    for (prot, rights) in
        [(Prot::READ, Prot::READ_WRITE), (Prot::all(), Prot::all()), (Prot::NONE, Prot::all())]
    {
        memory.protect(page.clone(), prot).unwrap();
        assert_eq!(memory.pager.pages[&page.start], (rights, 0));
    }
}

fn map_and_fill(memory: &mut Memory<StrictPager>, pages: &Range<u64>) {
    memory.map(pages.clone(), Region::new(Prot::READ_WRITE, Backing::Zeros(None)));
    memory.prepare(pages.clone(), Access::Write).unwrap();
}

#[test]
fn a_write_to_an_unmapped_page_never_reaches_the_next_mapping() {
    let (mut memory, pages) = (new_memory(2), BASE..BASE + 3 * PAGE_SIZE);
    map_and_fill(&mut memory, &pages);
    memory.unmap(Zone::Program, pages.clone());
    memory.pager.pages.get_mut(&BASE).unwrap().1 = GARBAGE;
    map_and_fill(&mut memory, &pages);
    assert_eq!(memory.pager.pages[&BASE].1, 0);
}

#[test]
fn pages_that_are_given_up_in_a_loop_stay_as_they_are() {
    let pages = BASE..BASE + 32 * PAGE_SIZE;
    type GiveUp = fn(&mut Memory<StrictPager>, Range<u64>);
    let ways: [GiveUp; 2] = [|memory, pages| memory.unmap(Zone::Program, pages), Memory::discard];
    for give_up in ways {
        let mut memory = new_memory(2);
        let changes = [(); 4].map(|()| {
            map_and_fill(&mut memory, &pages);
            give_up(&mut memory, pages.clone());
            memory.pager.changes
        });
        assert_eq!(changes[1], changes[3]);
    }
}

#[test]
fn a_scattered_touch_takes_one_page() {
    let mut memory = new_memory(2);
    memory.map(BASE..BASE + PAGES * PAGE_SIZE, Region::new(Prot::READ_WRITE, Backing::Zeros(None)));
    let changes = [0, 16, 32, 34].map(|page| BASE + page * PAGE_SIZE).map(|address| {
        memory.prepare(address..address + 1, Access::Write).unwrap();
        memory.pager.changes
    });
    assert_eq!(changes, [1, 2, 3, 18]);
}
