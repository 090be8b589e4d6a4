//! Mappings of protected files. Each page is checked or decrypted as it comes in.

use super::encrypted::Aside;
use super::protected::{Protected, fill};
use super::{fixed, unsupported};
use crate::calls::link::own_call;
use crate::memory::view;
use alloc::{sync::Arc, vec, vec::Vec};
use core::ops::Range;
use core::sync::atomic::{AtomicU16, Ordering::Relaxed};
use linux_raw_sys::general::__NR_fdatasync;
use ratel_abi::messages::{decode, encode};
use ratel_core::memory::{File, FileIdentity, Prot};
use ratel_syscalls::{Errno, Failure};
use ratel_vault::{MOST_AT_ONCE, PAGE};

enum Backing {
    /// For a trusted file. It costs no descriptor.
    View(Arc<dyn File>),
    Descriptor(Aside),
    /// For a carried file.
    Catalog,
}

struct Mapping {
    identity: FileIdentity,
    file: Arc<Protected>,
    backing: Backing,
    /// The errno of a write-back that failed, for the next `sync` to report.
    lost_write: AtomicU16,
}

/// `shared` has the offsets of a shared mapping.
pub fn map(
    fd: i32,
    file: Arc<Protected>,
    shared: Option<Range<u64>>,
    writable: bool,
) -> Result<Arc<dyn File>, Failure> {
    let (backing, (device, inode), path, protection) = match &*file {
        Protected::Trusted(trusted) => {
            let backing = if trusted.is_carried {
                Backing::Catalog
            } else {
                let view = match view::open(fd, 0, trusted.file.size.max(1), Prot::READ, false) {
                    Err(Failure::Errno(errno)) => Err(errno),
                    view => view?.ok_or(Errno::EIO),
                };
                Backing::View(trusted.require(view))
            };
            let (key, protection) = ((fixed::DEVICE, trusted.inode), (&*file, None::<&Aside>));
            (backing, key, &trusted.path, encode(&protection))
        }
        Protected::Encrypted(encrypted) => {
            let aside = Aside::open(fd, encrypted.host_file, writable)?;
            if let Some(offsets) = shared {
                let what = "a shared mapping of an encrypted file that another process has too";
                aside.claim(offsets, writable).map_err(|_| unsupported(Errno::EBUSY, what))?;
            }
            let protection = encode(&(&*file, Some(&aside)));
            (Backing::Descriptor(aside), encrypted.host_file, &encrypted.path, protection)
        }
    };
    let identity = FileIdentity { device, inode, path: path.clone(), writable, protection };
    Ok(Arc::new(Mapping { identity, file, backing, lost_write: AtomicU16::new(0) }))
}

pub fn inherited_mapping(identity: FileIdentity, handle: Option<u64>) -> Arc<dyn File> {
    let (file, aside): (Arc<Protected>, _) = decode(&identity.protection).expect("a twin wrote it");
    let backing = match (&*file, aside) {
        (_, Some(aside)) => Backing::Descriptor(aside),
        (Protected::Trusted(trusted), _) if trusted.is_carried => Backing::Catalog,
        _ => Backing::View(view::inherited(FileIdentity::default(), handle)),
    };
    Arc::new(Mapping { identity, file, backing, lost_write: AtomicU16::new(0) })
}

impl Mapping {
    fn read_some(&self, offset: u64, length: usize) -> Vec<u8> {
        match (&*self.file, &self.backing) {
            (Protected::Trusted(trusted), Backing::View(view)) => {
                trusted.read(offset, length, |start, into| {
                    let mut pages = vec![0; into.len().next_multiple_of(PAGE)];
                    view.read(start, &mut pages);
                    into.copy_from_slice(&pages[..into.len()]);
                    Ok(())
                })
            }
            (file, Backing::Descriptor(aside)) => file.read(aside.descriptor(), offset, length),
            (file, _) => file.read(-1, offset, length),
        }
    }
}

impl File for Mapping {
    fn identity(&self) -> &FileIdentity {
        &self.identity
    }

    fn handle(&self) -> Option<u64> {
        if let Backing::View(view) = &self.backing { view.handle() } else { None }
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        let length = fill(offset, into, |offset, length| self.read_some(offset, length));
        let filled = length.next_multiple_of(PAGE);
        into[length..filled].fill(0);
        filled
    }

    fn write(&self, offset: u64, from: &[u8]) {
        let (Protected::Encrypted(file), Backing::Descriptor(aside)) = (&*self.file, &self.backing)
        else {
            return;
        };
        for (start, part) in (offset..).step_by(MOST_AT_ONCE).zip(from.chunks(MOST_AT_ONCE)) {
            let outcome = file.change(aside.descriptor(), |session| {
                let room = session.metadata().size.saturating_sub(start) as usize;
                session.write(start, &part[..part.len().min(room)])
            });
            outcome.unwrap_or_else(|Errno(errno)| self.lost_write.store(errno, Relaxed));
        }
    }

    fn sync(&self) -> Result<(), Errno> {
        match (self.lost_write.swap(0, Relaxed), &self.backing) {
            (0, Backing::View(_) | Backing::Catalog) => Ok(()),
            (0, Backing::Descriptor(aside)) => {
                own_call(__NR_fdatasync, &[aside.descriptor() as u64], &mut []).map(drop)
            }
            (errno, _) => Err(Errno(errno)),
        }
    }
}
