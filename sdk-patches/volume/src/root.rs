//! The root. It has two slots, which are written in turn, so that one is whole at any moment.

use crate::blocks::{BlockKey, Pointer};
use crate::keys::Envelope;
use crate::{BLOCK_SIZE, Disk, Error, FileIo, KeyRequest, Keys, MAGIC, MasterKey, Part, Result};
use crate::{History, decode, encode};
use ratel_syscalls::Errno;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const VERSION: u32 = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub epoch: u64,
    /// The top of the tree, as the last checkpoint has written it.
    pub top: Pointer,
    pub next_inode: u64,
    pub first_with_room: u32,
    pub log_key: BlockKey,
    /// The log has been flushed up to here, so one that ends sooner is damaged.
    pub log_flushed: u64,
    /// For the hashes of names.
    pub name_key: [u8; 32],
    /// Of the root's file, when it was made.
    pub owner: [u32; 2],
    pub is_migrating: bool,
    /// Up to the start of the log.
    pub history: History,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    envelope: Envelope,
    generation: u64,
    state: [u8; 360],
    tag: [u8; 32],
    /// It needs no key, so that a torn slot is not taken for one under another key.
    checksum: [u8; 32],
}

impl Slot {
    fn checksum(&self) -> [u8; 32] {
        blake3::hash(&self.as_bytes()[..size_of::<Self>() - 32]).into()
    }

    fn associated_data(&self) -> alloc::vec::Vec<u8> {
        [self.envelope.as_bytes(), self.generation.as_bytes()].concat()
    }

    fn open(&self, keys: &[&dyn Keys]) -> Result<(usize, State)> {
        let ((index, key), mut state) = (self.envelope.find_key(keys)?, self.state);
        let cipher = self.envelope.cipher(&key);
        cipher
            .decrypt_in_place(&mut state, &self.tag, &self.associated_data())
            .or(Err(Error::Damaged))?;
        Ok((index, decode(&state)?))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Root {
    pub state: State,
    /// That of the newest slot.
    pub generation: u64,
    /// The slot to write next.
    turn: u64,
    /// The newest version of the first key. `None` for a volume that has no root on the host.
    key: Option<(KeyRequest, MasterKey)>,
    /// Whether the slot is under another version or key, whose holder must not read what is new.
    pub is_outdated: bool,
}

pub struct Found {
    pub root: Root,
    pub has_previous_key: bool,
    /// Otherwise the last run may have ended before its last checkpoint was durable.
    pub do_slots_agree: bool,
}

impl Root {
    pub fn new(state: State, keys: &dyn Keys) -> Result<Self> {
        Ok(Self { state, key: Some((keys.newest(), keys.key(&keys.newest())?)), ..Self::default() })
    }

    pub fn is_on_host(&self) -> bool {
        self.key.is_some()
    }

    /// `None` if none has been written whole.
    pub fn read(disk: &mut dyn Disk, keys: &[&dyn Keys]) -> Result<Option<Found>> {
        let mut slots = <[Slot; 2]>::new_zeroed();
        let [first, second] = slots.each_mut().map(Slot::as_mut_bytes);
        let steps = &mut [FileIo::Read(0, first), FileIo::Read(BLOCK_SIZE, second)];
        disk.run(Part::Root, steps).map_err(Error::Unreadable)?;
        let whole = slots.each_ref().map(|it| (it.checksum == it.checksum()).then_some(it));
        let Some(at) =
            (0..2).filter(|at| whole[*at].is_some()).max_by_key(|at| slots[*at].generation)
        else {
            let Envelope { magic, version, .. } = slots[0].envelope;
            return match slots[1].as_bytes().iter().all(|byte| *byte == 0) {
                _ if magic == MAGIC && version > VERSION => Err(Error::NewerFormat),
                // A file in format 1 has the root's name.
                _ if magic == MAGIC && version == 1 => Err(Error::Damaged),
                true => Ok(None),
                false => Err(Error::Damaged),
            };
        };
        if slots[at].envelope.version != VERSION {
            return Err(Error::NewerFormat);
        }
        let (index, state) = slots[at].open(keys)?;
        let other = whole[1 - at].and_then(|other| other.open(keys).ok());
        let do_slots_agree = other.is_some_and(|(_, other)| other.log_key == state.log_key);
        let is_outdated = index != 0 || slots[at].envelope.request != keys[0].newest();
        let (generation, turn) = (slots[at].generation, 1 - at as u64);
        let root = Self { generation, turn, is_outdated, ..Self::new(state, keys[0])? };
        Ok(Some(Found { root, has_previous_key: index != 0, do_slots_agree }))
    }

    /// Flushes the file, so that the newest slot is safe, and then writes the other.
    pub fn flush_and_write(&mut self, disk: &mut dyn Disk) -> Result<(), Errno> {
        let (request, key) = self.key.as_ref().expect("it is on the host");
        let envelope = Envelope::new(disk, VERSION, *request, key);
        let mut slot = Slot { envelope, generation: self.generation + 1, ..Slot::new_zeroed() };
        let (state, associated_data) = (encode(&self.state), slot.associated_data());
        slot.state[..state.len()].copy_from_slice(&state);
        slot.tag = envelope.cipher(key).encrypt_in_place(&mut slot.state, &associated_data);
        slot.checksum = slot.checksum();
        let write = FileIo::Write(self.turn * BLOCK_SIZE, slot.as_bytes());
        disk.run(Part::Root, &mut [FileIo::Flush, write])?;
        (self.generation, self.turn, self.is_outdated) = (slot.generation, 1 - self.turn, false);
        Ok(())
    }
}
