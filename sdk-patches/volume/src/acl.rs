//! POSIX access control lists. Each is kept as its extended attribute. The inode's mode has the rights
//! of the owner, the mask and others, so `chmod` need not touch the list.

use crate::store::Change;
use crate::{Inode, Result, User, Volume};
use alloc::vec::Vec;
use linux_raw_sys::general::*;
use ratel_syscalls::Errno;

pub const ACCESS: &[u8] = b"system.posix_acl_access";
pub const DEFAULT: &[u8] = b"system.posix_acl_default";
const VERSION: [u8; 4] = 2u32.to_le_bytes();
const MOST_ENTRIES: usize = 500;

// The tags, in the order that a list must have.
const OWNER: u16 = 1;
const USER: u16 = 2;
const OWNING_GROUP: u16 = 4;
const GROUP: u16 = 8;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

#[derive(Clone, Copy)]
struct Entry {
    tag: u16,
    rights: u32,
    id: u32,
}

#[derive(Clone)]
pub(crate) struct Acl(Vec<Entry>);

impl Acl {
    /// `None` for a list with no entries, which stands for no list.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Errno> {
        let (entries, rest) = match bytes.split_first_chunk() {
            None if bytes.is_empty() => return Ok(None),
            None => return Err(Errno::EINVAL),
            Some((&VERSION, entries)) => entries.as_chunks::<8>(),
            Some(_) => return Err(Errno::EOPNOTSUPP),
        };
        let entries = Vec::from_iter(entries.iter().map(|entry| {
            let word = u64::from_le_bytes(*entry);
            let id =
                if matches!(word as u16, USER | GROUP) { (word >> 32) as u32 } else { u32::MAX };
            Entry { tag: word as u16, rights: word as u32 >> 16, id }
        }));
        let count = |tag| entries.iter().filter(|it| it.tag == tag).count();
        let named = entries.iter().filter(|it| it.id != u32::MAX).count();
        let is_valid = entries.is_sorted_by_key(|it| it.tag)
            && entries.iter().all(|it| it.rights <= 7)
            && [OWNER, OWNING_GROUP, OTHER].map(count) == [1; 3]
            && (named.min(1)..=1).contains(&count(MASK))
            && entries.len() == 3 + count(MASK) + named;
        match entries.len() {
            0 if rest.is_empty() => Ok(None),
            _ if !is_valid || !rest.is_empty() => Err(Errno::EINVAL),
            ..=MOST_ENTRIES => Ok(Some(Self(entries))),
            _ => Err(Errno::ENOSPC),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let word =
            |it: &Entry| u64::from(it.id) << 32 | u64::from(it.rights << 16 | u32::from(it.tag));
        VERSION.into_iter().chain(self.0.iter().flat_map(|it| word(it).to_le_bytes())).collect()
    }

    /// Whether a mode alone says as much.
    pub fn is_plain(&self) -> bool {
        self.0.len() == 3
    }

    /// The entries that a mode has too, each with the place of its bits there.
    fn in_mode(&self) -> [(usize, u32); 3] {
        [(0, 6), (self.0.len() - 2, 3), (self.0.len() - 1, 0)]
    }

    pub fn mode(&self) -> u32 {
        self.in_mode().iter().map(|(at, shift)| self.0[*at].rights << shift).sum()
    }

    pub fn with_mode(mut self, mode: u32) -> Self {
        self.in_mode().into_iter().for_each(|(at, shift)| self.0[at].rights = mode >> shift & 7);
        self
    }

    /// For a user who is neither root nor the owner.
    fn allows(&self, user: &User, inode: &Inode, wanted: u32) -> bool {
        let matching = |is_meant: &dyn Fn(&Entry) -> bool| {
            let rights =
                self.0.iter().filter(|it| is_meant(it)).map(|it| it.rights & inode.mode >> 3);
            rights.map(|rights| wanted & !rights == 0).max()
        };
        let is_own_group = |it: &Entry| match it.tag {
            OWNING_GROUP => user.is_in(inode.owner[1]),
            tag => tag == GROUP && user.is_in(it.id),
        };
        matching(&|it| it.tag == USER && it.id == user.id)
            .or_else(|| matching(&is_own_group))
            .unwrap_or(wanted & !inode.mode == 0)
    }
}

impl Volume {
    pub(crate) fn acl(&mut self, inode: &Inode, name: &[u8]) -> Result<Option<Acl>> {
        let stored = self.stored_xattr(inode, name)?.unwrap_or_default();
        let acl = Acl::parse(&stored).or(Err(crate::Error::Damaged))?;
        Ok(acl.map(|it| if name == ACCESS { it.with_mode(inode.mode) } else { it }))
    }

    /// `wanted` is as for `access`.
    pub(crate) fn check_rights(&mut self, user: &User, inode: &Inode, wanted: u32) -> Result<()> {
        let is_decided = wanted == 0 || user.acts_as_owner(inode) || inode.mode & S_IRWXG == 0;
        match if is_decided { None } else { self.acl(inode, ACCESS)? } {
            None => Ok(user.check(inode.mode, inode.owner, wanted)?),
            Some(acl) if acl.allows(user, inode, wanted) => Ok(()),
            Some(_) => Err(Errno::EACCES.into()),
        }
    }

    /// Limits a new inode's mode by its directory's default list, or else by the umask. Gives the
    /// lists that it inherits.
    pub(crate) fn inherit_acl(
        &mut self,
        directory: &Inode,
        new: &mut Inode,
        umask: u32,
    ) -> Result<Vec<Change>> {
        let default = match new.kind() {
            S_IFLNK => return Ok(Vec::new()),
            _ => self.acl(directory, DEFAULT)?,
        };
        new.mode &= !0o777 | default.as_ref().map_or(!umask, Acl::mode);
        let names = |acl: &Acl| {
            [(!acl.is_plain()).then_some(ACCESS), new.is_directory().then_some(DEFAULT)]
        };
        let lists = default
            .iter()
            .flat_map(|acl| names(acl).into_iter().flatten().map(move |it| (it, acl)));
        Ok(lists.flat_map(|(name, acl)| self.put_xattr(new, name, &acl.to_bytes())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_list_survives_its_bytes_and_no_damage_panics(
            users in prop::collection::vec((0..8u32, 0..9u32), 0..4),
            mode in 0..0o1000u32,
            (at, byte) in any::<(usize, u8)>(),
        ) {
            let entry = |tag| Entry { tag, rights: 5, id: u32::MAX };
            let named = users.iter().map(|&(rights, id)| Entry { tag: USER, rights, id });
            let rest = [OWNING_GROUP, MASK, OTHER].map(entry);
            let acl = Acl([entry(OWNER)].into_iter().chain(named).chain(rest).collect());
            let mut bytes = acl.with_mode(mode).to_bytes();
            let again = Acl::parse(&bytes).unwrap().unwrap();
            prop_assert_eq!((again.mode(), again.to_bytes()), (mode, bytes.clone()));
            let at = at % bytes.len();
            bytes[at] = byte;
            for damaged in [&bytes[..], &bytes[..at]] {
                if let Ok(Some(acl)) = Acl::parse(damaged) {
                    prop_assert!(acl.mode() <= 0o777 && acl.0.last().unwrap().tag == OTHER);
                }
            }
        }
    }
}
