//! Copies the map and its pages to a forked child's enclave. Pages that hold only zeros, or only
//! what a file does, stay behind.

use super::{Backing, FileRef, MappedFile, Marks, Memory, Pager, Prot, Region, Zone, pieces};
use alloc::collections::BTreeMap;
use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;
use ratel_platform::{Loader, Saver, Types};
use ratel_sgx_arch::PAGE_SIZE;
use ratel_syscalls::Errno;

/// A place in [`Outline::files`], and the offset at which the region starts.
type FileNumber = (usize, u64);

/// All of the parent's memory but the contents of its pages.
pub struct Outline {
    files: Vec<Arc<dyn MappedFile>>,
    regions: Vec<(Range<u64>, Region<FileNumber>)>,
    /// The pages whose contents only the parent has. None spans two regions.
    copied: Vec<Range<u64>>,
    mapping_ceiling: u64,
    heap: Range<u64>,
}

impl Outline {
    pub fn save(&self, to: &mut Saver, types: &Types<dyn MappedFile>) {
        let Self { files, regions, copied, mapping_ceiling, heap } = self;
        to.each(files, |to, file| types.save(to, file, &**file));
        to.put(regions);
        to.put(&(copied.clone(), *mapping_ceiling, heap.clone()));
    }

    pub fn load(from: &mut Loader, types: &Types<dyn MappedFile>) -> Self {
        let (files, regions) = (from.each(|from| types.load(from)), from.get());
        let (copied, mapping_ceiling, heap) = from.get();
        Self { files, regions, copied, mapping_ceiling, heap }
    }
}

impl<P: Pager + ?Sized> Memory<P> {
    /// `madvise`, for the advice that concerns `fork`.
    pub fn mark(&mut self, range: Range<u64>, mark: Marks, on: bool) -> Result<(), Errno> {
        for (piece, mut region) in self.regions_in(&range) {
            if mark == Marks::WIPE_ON_FORK && on && !matches!(region.backing, Backing::Zeros(_)) {
                return Err(Errno::EINVAL);
            }
            region.marks.set(mark, on);
            self.regions.insert(piece, region);
        }
        Ok(())
    }

    pub fn has_mark(&self, range: &Range<u64>, mark: Marks) -> bool {
        !range.is_empty() && self.regions.overlapping(range).any(|(_, it)| it.marks.contains(mark))
    }

    pub fn set_memory_policy(&mut self, range: Range<u64>, memory_policy: u16) {
        for (piece, region) in self.regions_in(&range) {
            self.regions.insert(piece, Region { memory_policy, ..region });
        }
    }

    /// Whether all that is mapped there is private memory without a file.
    pub fn is_anonymous(&self, range: &Range<u64>) -> bool {
        range.is_empty()
            || self
                .regions
                .overlapping(range)
                .all(|(_, it)| matches!(it.backing, Backing::Zeros(_)))
    }

    pub fn outline(&self) -> Outline {
        let (mut files, mut numbers) = (Vec::new(), BTreeMap::new());
        let (mut regions, mut copied) = (Vec::new(), Vec::new());
        for (range, &Region { prot, ref backing, marks, memory_policy }) in self.regions.iter() {
            let is_own = matches!(backing, Backing::Zeros(_)) || marks.contains(Marks::CHANGED);
            if is_own && !marks.intersects(Marks::DONT_FORK | Marks::WIPE_ON_FORK) {
                let runs = pieces(&self.pages, range).into_iter();
                copied.extend(runs.filter(|(_, page)| page.current).map(|(run, _)| run));
            }
            let backing = backing.map_file(|source| {
                let number = numbers.entry(Arc::as_ptr(&source.file).addr()).or_insert_with(|| {
                    files.push(source.file.clone());
                    files.len() - 1
                });
                (*number, source.offset_of(range.start))
            });
            let marks = marks - Marks::LOCKED;
            regions.push((range.clone(), Region { prot, backing, marks, memory_policy }));
        }
        let (mapping_ceiling, heap) = (self.mapping_ceiling, self.heap.clone());
        Outline { files, regions, copied, mapping_ceiling, heap }
    }

    /// Shows `send` each page that the child needs, until it fails. No other thread may be running.
    pub fn copy_out<E>(
        &mut self,
        outline: &Outline,
        mut send: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut outcome = Ok(());
        for run in &outline.copied {
            self.set_rights(run, |rights| rights | Prot::READ);
            self.in_stages(run.clone(), |memory, stage, buffer| {
                memory.pager.load(stage.start, buffer);
                let pages = stage.step_by(PAGE_SIZE as usize).zip(buffer.as_chunks().0);
                outcome = (pages.filter(|(_, page)| !is_blank(page)))
                    .try_for_each(|(address, page)| send(address, page));
                outcome.is_ok()
            });
            self.restore_rights(run);
            if outcome.is_err() {
                break;
            }
        }
        outcome
    }

    /// Makes an empty map like the parent's, with the copied pages open for [`Self::copy_in`].
    pub fn begin_copy(&mut self, outline: &Outline) {
        for &(ref range, Region { prot, ref backing, marks, memory_policy }) in &outline.regions {
            if marks.contains(Marks::DONT_FORK) {
                if self.zone_of(range) == Some(Zone::Public) {
                    self.pager.unmap_public(range.clone());
                }
                continue;
            }
            let at = |(number, offset): &FileNumber| {
                FileRef::new(outline.files[*number].clone(), *offset, range.start)
            };
            let is_code = prot & (Prot::EXEC | Prot::WRITE) == Prot::EXEC;
            let backing = match backing.map_file(at) {
                Backing::SharedCopy(source)
                    if source.as_ref().is_none_or(|it| it.file.identity().writable && !is_code) =>
                {
                    Backing::Withheld
                }
                backing => backing,
            };
            // The parent's translations come along, but not the pages that kept them true.
            if backing.is_shared() && prot.contains(Prot::EXEC) {
                self.pager.retranslate(range.clone());
            }
            self.record(range.clone(), Region { prot, backing, marks, memory_policy });
        }
        (self.mapping_ceiling, self.heap) = (outline.mapping_ceiling, outline.heap.clone());
        for run in &outline.copied {
            let rights = self.clean_rights(run, &self.regions_in(run)[0].1);
            self.install(run.clone(), rights | Prot::READ_WRITE, None);
        }
    }

    pub fn copy_in(&mut self, address: u64, page: &[u8]) {
        self.pager.store(address..address + PAGE_SIZE, Some(page));
    }

    pub fn finish_copy(&mut self, outline: &Outline) {
        outline.copied.iter().for_each(|run| self.restore_rights(run));
        for zone in [Zone::Program, Zone::Translator] {
            self.settle(self.bounds(zone));
        }
    }

    fn restore_rights(&mut self, run: &Range<u64>) {
        for (piece, region) in self.regions_in(run) {
            self.apply_rights(&piece, &region);
        }
    }
}

pub(super) fn is_blank(page: &[u8; PAGE_SIZE as usize]) -> bool {
    page.as_chunks().0.iter().all(|bytes| u128::from_ne_bytes(*bytes) == 0)
}
