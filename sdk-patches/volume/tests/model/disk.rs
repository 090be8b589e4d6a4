//! A disk in memory that remembers all that was done to it, and so can say what a crash would leave.

use fastrand::Rng;
use ratel_syscalls::Errno;
use ratel_volume::{Access, BLOCK, Commit, Directory, Disk, Error, FileIo, Listed, Part, Record};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

const SECTOR: usize = 512;

/// By number, the blocks that take room.
pub type File = BTreeMap<usize, Arc<[u8; BLOCK]>>;
pub type Files = BTreeMap<Vec<u8>, File>;

#[derive(Clone)]
pub enum Event {
    Create,
    Write(usize, Vec<u8>),
    Free(std::ops::Range<usize>),
    Flush,
    Remove,
}

#[derive(Default)]
pub struct State {
    pub files: Files,
    /// With the name of the file, which is empty for the directory.
    pub history: Vec<(Vec<u8>, Event)>,
    /// In blocks.
    pub capacity: Option<usize>,
    pub fails_flushes: bool,
    pub blocks_read: usize,
    /// What a key server has had, each from this length of the history on.
    pub records: Vec<(usize, Record)>,
    random: u64,
}

#[derive(Clone, Default)]
pub struct ModelDisk(Arc<Mutex<State>>);

pub fn write(file: &mut File, mut offset: usize, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let part = bytes.split_off(..bytes.len().min(BLOCK - offset % BLOCK)).unwrap();
        let block = file.entry(offset / BLOCK).or_insert_with(|| Arc::new([0; BLOCK]));
        Arc::make_mut(block)[offset % BLOCK..][..part.len()].copy_from_slice(part);
        offset += part.len();
    }
}

fn apply(files: &mut Files, name: &[u8], event: &Event) {
    match (event, files.get_mut(name)) {
        (Event::Create, _) => _ = files.entry(name.into()).or_default(),
        (Event::Remove, _) => _ = files.remove(name),
        (Event::Write(offset, bytes), Some(file)) => write(file, *offset, bytes),
        (Event::Free(bytes), Some(file)) => {
            file.retain(|block, _| !bytes.contains(&(block * BLOCK)));
            if let Some(cut) = file.get_mut(&(bytes.start / BLOCK)) {
                Arc::make_mut(cut)[bytes.start % BLOCK..].fill(0);
            }
        }
        _ => {}
    }
}

/// The files after each event in turn.
#[derive(Default)]
pub struct Replay {
    /// What a kill leaves.
    pub current: Files,
    durable: Files,
    unflushed: Vec<(Vec<u8>, Event)>,
    /// The files whose names are not durable.
    unnamed: BTreeSet<Vec<u8>>,
}

impl Replay {
    pub fn step(&mut self, (name, event): &(Vec<u8>, Event)) {
        apply(&mut self.current, name, event);
        match event {
            Event::Flush if name.is_empty() => self.unnamed.clear(),
            Event::Flush => {
                for (_, event) in self.unflushed.extract_if(.., |it| it.0 == *name) {
                    apply(&mut self.durable, name, &event);
                }
            }
            Event::Create | Event::Remove => {
                self.unnamed.insert(name.clone());
                self.unflushed.retain(|it| it.0 != *name);
                apply(&mut self.durable, name, event);
            }
            _ => self.unflushed.push((name.clone(), event.clone())),
        }
    }

    /// Of what was not flushed, any part in any order. A sector may also hold noise.
    pub fn after_loss_of_power(&self, rng: &mut Rng) -> Files {
        let (mut files, mut later) = (self.durable.clone(), self.unflushed.clone());
        let kept = *rng.choice(&[0.0, 0.5, 0.9, 0.98]).unwrap();
        if rng.bool() {
            rng.shuffle(&mut later);
        }
        for (name, event) in later {
            let Event::Write(offset, bytes) = &event else {
                (rng.f64() < kept).then(|| apply(&mut files, &name, &event));
                continue;
            };
            if rng.f64() < kept {
                apply(&mut files, &name, &event);
                continue;
            }
            for start in (offset / SECTOR * SECTOR..offset + bytes.len()).step_by(SECTOR) {
                let part = start.max(*offset) - offset..(start + SECTOR - offset).min(bytes.len());
                match rng.u8(..8) {
                    0 => apply(&mut files, &name, &Event::Write(start, vec![rng.u8(..); SECTOR])),
                    1..4 => apply(
                        &mut files,
                        &name,
                        &Event::Write(offset + part.start, bytes[part].into()),
                    ),
                    _ => {}
                }
            }
        }
        files.retain(|name, _| !self.unnamed.contains(name) || rng.bool());
        files
    }
}

impl State {
    pub fn blocks(&self) -> usize {
        self.files.values().map(File::len).sum()
    }

    fn record(&mut self, name: &[u8], event: Event) {
        apply(&mut self.files, name, &event);
        self.history.push((name.into(), event));
    }

    /// Block by block, so that a full disk takes a part.
    fn take_room(&mut self, name: &[u8], offset: u64, length: usize) -> Result<(), Errno> {
        for block in offset as usize / BLOCK..(offset as usize + length).div_ceil(BLOCK) {
            if !self.files[name].contains_key(&block) {
                if self.capacity.is_some_and(|most| self.blocks() >= most) {
                    return Err(Errno::ENOSPC);
                }
                self.files.get_mut(name).unwrap().insert(block, Arc::new([0; BLOCK]));
            }
        }
        Ok(())
    }
}

impl ModelDisk {
    pub fn holding(files: Files, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State { files, random: seed, ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Disk for ModelDisk {
    fn open_root(&mut self, access: Access) -> Result<[u32; 2], Errno> {
        let (mut state, name) = (self.state(), Part::Root.path());
        if access == Access::Create && !state.files.contains_key(&name) {
            state.record(&name, Event::Create);
        }
        state.files.get(&name).map(|_| [0; 2]).ok_or(Errno::ENOENT)
    }

    fn run(&mut self, part: Part, steps: &mut [FileIo]) -> Result<(), Errno> {
        let (mut state, name) = (self.state(), &part.path());
        if part != Part::Directory && !state.files.contains_key(name) {
            steps.iter().find(|it| it.creates()).ok_or(Errno::ENOENT)?;
            state.record(name, Event::Create);
        }
        for step in steps {
            match step {
                FileIo::Read(offset, into) => {
                    state.blocks_read += into.len().div_ceil(BLOCK);
                    let (mut offset, mut into) = (*offset as usize, &mut **into);
                    while !into.is_empty() {
                        let part =
                            into.split_off_mut(..into.len().min(BLOCK - offset % BLOCK)).unwrap();
                        let block =
                            state.files[name].get(&(offset / BLOCK)).map_or(&[0; BLOCK], |it| it);
                        part.copy_from_slice(&block[offset % BLOCK..][..part.len()]);
                        offset += part.len();
                    }
                }
                FileIo::Write(offset, bytes) => {
                    state.take_room(name, *offset, bytes.len())?;
                    state.record(name, Event::Write(*offset as usize, bytes.to_vec()));
                }
                FileIo::Allocate(offset, length) => {
                    state.take_room(name, *offset, *length as usize)?
                }
                FileIo::Truncate(size) => {
                    state.record(name, Event::Free(*size as usize..usize::MAX))
                }
                FileIo::Punch(offset, length) => {
                    state.record(name, Event::Free(*offset as usize..(*offset + *length) as usize))
                }
                FileIo::Flush if state.fails_flushes => return Err(Errno::EIO),
                FileIo::Flush => state.record(name, Event::Flush),
            }
        }
        Ok(())
    }

    fn remove_segment(&mut self, number: u32) -> Result<(), Errno> {
        self.state().record(&Part::Segment(number).path(), Event::Remove);
        Ok(())
    }

    fn record(&mut self) -> Option<Record> {
        self.state().records.last().map(|it| it.1)
    }

    fn take_epoch(&mut self, seen: &Record) -> Record {
        let (mut state, new) = (self.state(), Record { epoch: seen.epoch + 1, ..*seen });
        let now = state.history.len();
        state.records.push((now, new));
        new
    }

    fn advance_root(&mut self, commit: Commit) {
        let (old, mut state) = (self.record().unwrap(), self.state());
        let now = state.history.len();
        state.records.push((now, Record { root: Some(commit), restored_as: None, ..old }));
    }

    fn random(&mut self, into: &mut [u8]) {
        let mut state = self.state();
        let mut rng = Rng::with_seed(state.random);
        rng.fill(into);
        state.random = rng.u64(..);
    }
}

/// It holds no file in format 1.
impl Directory for ModelDisk {
    fn list(&self, _: &[u8]) -> Result<Vec<Listed>, Errno> {
        let listed = |path: &Vec<u8>| Listed { name: path[1..].into(), found: Default::default() };
        Ok(self.state().files.keys().map(listed).collect())
    }

    fn remove(&self, _: &[u8], _: bool) -> Result<(), Errno> {
        unreachable!()
    }

    fn make(&self, _: &[u8]) -> Result<(), Errno> {
        unreachable!()
    }

    fn make_writable(&self, _: &[u8]) -> Result<(), Errno> {
        unreachable!()
    }

    fn rename(&self, _: &[u8], _: &[u8]) -> Result<(), Errno> {
        unreachable!()
    }

    fn report(&self, _: &[u8], _: Error) {
        unreachable!()
    }
}
