//! The host half: turns a request's offsets into pointers, trusting nothing in it.
//!
//! The enclave can change the parameter buffer at any time. So names, and structures that hold a
//! pointer, a length or a descriptor, are copied out of it, checked, and given to Linux as that copy.

use crate::forward::{DUPLICATE_SIZE, MAX_ANCILLARY, descriptors_sent};
use crate::layouts::{COOKIE_SIZE, SIGEVENT};
use crate::shape::{Arg, Content, Direction, Role, Tailed};
use crate::wire::{Attribute, FIRST_OFFSET, Header, List, MAX_PIECES, PAGE_SIZE, Piece, field};
use crate::{Call, Errno, row};
use alloc::vec::Vec;
use core::{cell::Cell, hint::black_box, mem::offset_of};
use linux_raw_sys::general::{__NR_mq_notify, __NR_sendto};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A call that Linux can be given. Its pointers lead into the buffer, into this value, or to page
/// zero, which must not be mapped.
pub struct Resolved {
    call: Call,
    copies: Vec<Copied>,
    extent: u64,
    descriptors: Descriptors,
    /// The place among the copies and the length of each address that the call sends.
    addresses: Vec<(usize, usize)>,
    piece_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// The call acts on its file.
    Used(i32),
    /// The call starts a path from it, or needs only its number.
    Named(i32),
}

/// A list that allocates nothing for the one descriptor that most calls have.
#[derive(Default)]
struct Descriptors {
    only: Option<Descriptor>,
    several: Vec<Descriptor>,
}

impl Descriptors {
    fn push(&mut self, descriptor: Descriptor) {
        if self.only.is_none() && self.several.is_empty() {
            self.only = Some(descriptor);
        } else {
            self.several.extend(self.only.take().into_iter().chain([descriptor]));
        }
    }

    fn extend(&mut self, descriptors: impl Iterator<Item = Descriptor>) {
        descriptors.for_each(|descriptor| self.push(descriptor));
    }
}

/// A structure or an array of them, as Linux sees it.
struct Copied {
    offset: usize,
    words: Vec<u64>,
    stride: usize,
    /// The offset and size of each field that Linux may write.
    results: &'static [(usize, usize)],
}

/// Linux keeps a set in one allocation below 2 GiB, with 64 bytes for each semaphore.
const LARGEST_SEMAPHORE_ARRAY: u64 = 2 * ((2 << 30) / 64);

const LONGEST_ADDRESS: u64 = 128;

const WHOLE_WORD: &[(usize, usize)] = &[(0, 8)];
const LENGTH: &[(usize, usize)] = &[(0, 4)];
const HEADER_RESULTS: &[(usize, usize)] = &[
    (offset_of!(Header, name_len), 4),
    (offset_of!(Header, control_len), 8),
    (offset_of!(Header, flags), 4),
    (offset_of!(Header, transferred), 4),
];

impl Resolved {
    /// The call to make, while this value lives and the buffer stays where it is.
    pub fn call(&self) -> Call {
        self.call
    }

    /// The call uses nothing of the buffer from this offset on.
    pub fn extent(&self) -> u64 {
        self.extent
    }

    /// Every descriptor that the call could read, write, copy or close, but for a range of them.
    pub fn descriptors(&self) -> &[Descriptor] {
        let Descriptors { only, several } = &self.descriptors;
        if several.is_empty() { only.as_slice() } else { several }
    }

    /// The copy of a path argument, without its NUL. `None` if Linux would fault on it.
    pub fn path(&self, index: usize) -> Option<&[u8]> {
        let is_meant = |copy: &&Copied| copy.words.as_ptr().addr() as u64 == self.call.args[index];
        self.copies.iter().find(is_meant)?.words.as_bytes().split(|byte| *byte == 0).next()
    }

    pub fn addresses(&self) -> impl Iterator<Item = &[u8]> {
        self.addresses.iter().map(|&(copy, length)| &self.copies[copy].words.as_bytes()[..length])
    }

    /// For an argument that counts bytes.
    pub fn lower(&mut self, index: usize, most: u64) {
        self.call.args[index] = self.call.args[index].min(most);
    }

    pub fn replace_path(&mut self, index: usize, path: &[u8]) {
        self.call.args[index] = self.keep_text(path);
    }

    /// `index` is its place among [`Self::addresses`].
    pub fn replace_address(&mut self, index: usize, address: &[u8]) {
        let old = self.copies[self.addresses[index].0].words.as_ptr().addr() as u64;
        let new = [self.keep_text(address), address.len() as u64];
        // In arguments and in headers alike, the length follows the pointer.
        let headers = self.copies.iter_mut().filter(|copy| copy.results == HEADER_RESULTS);
        let starts = headers.flat_map(|copy| copy.words.chunks_mut(copy.stride / 8));
        let at = if self.call.number == __NR_sendto.into() { 4 } else { 1 };
        for place in starts.chain([&mut self.call.args[at..]]).filter(|place| place[0] == old) {
            place[..2].copy_from_slice(&new);
        }
    }

    fn keep_text(&mut self, text: &[u8]) -> u64 {
        let mut words = alloc::vec![0_u64; text.len() / 8 + 1];
        words.as_mut_bytes()[..text.len()].copy_from_slice(text);
        let pointer = words.as_ptr().expose_provenance() as u64;
        self.copies.push(Copied { offset: 0, words, stride: usize::MAX, results: &[] });
        pointer
    }

    /// The size of all its vectors.
    pub fn piece_bytes(&self) -> u64 {
        self.piece_bytes
    }

    /// How much the call has moved across the boundary, apart from the lists that describe its buffers.
    pub fn bytes_copied(&self, request: &Call, result: i64) -> u64 {
        let Some(Ok(signature)) = row(request.number).map(|row| row.signature(request)) else {
            return 0;
        };
        let (args, count) = (self.call.args, result.max(0) as u64);
        let size = |(at, shape): (usize, &Arg)| match *shape {
            _ if args[at] == 0 => 0,
            Arg::Path | Arg::Text(_) => self.path(at).map_or(0, |text| text.len() as u64 + 1),
            Arg::In(layout) => layout.size as u64,
            Arg::Out(layout) | Arg::OutIfAny(layout) if result >= 0 => layout.size as u64,
            Arg::InOut(layout) | Arg::Updated(layout) => 2 * layout.size as u64,
            Arg::Buffer(Direction::ToHost, array) => array.size(args[usize::from(array.count)]),
            Arg::Buffer(_, array) => array.size(count.min(args[usize::from(array.count)])),
            Arg::Vector(Direction::FromHost, _) | Arg::Message(Direction::FromHost) => {
                count.min(self.piece_bytes)
            }
            Arg::Vector(..) | Arg::Message(_) | Arg::Messages(_) => self.piece_bytes,
            Arg::PollFds => 2 * 8 * args[at + 1],
            _ => 0,
        };
        signature.args.iter().enumerate().map(size).sum()
    }

    /// After the call, puts what Linux wrote in the copies back into the same buffer.
    pub fn finish(self, buffer: &mut [u8]) {
        for copy in &self.copies {
            for (index, element) in copy.words.as_bytes().chunks(copy.stride).enumerate() {
                let start = copy.offset + index * copy.stride;
                for &(at, size) in copy.results {
                    buffer[start + at..][..size].copy_from_slice(&element[at..][..size]);
                }
            }
        }
    }
}

/// Fails with ENOSYS for a call that never reaches the host, EFAULT for a range that leaves the
/// buffer, and the enclave half's errno for a shape that it would have refused.
pub fn resolve(request: &Call, buffer: &mut [u8]) -> Result<Resolved, Errno> {
    let row = row(request.number).filter(|row| row.reaches_host()).ok_or(Errno::ENOSYS)?;
    let signature = row.signature(request);
    let shapes = &signature.as_ref().map_err(|unknown| unknown.errno)?.args;
    let numbers: [u64; 6] = core::array::from_fn(|at| shapes[at].number(request.args[at]));
    let base = buffer.as_mut_ptr().expose_provenance() as u64;
    let mut resolver = Resolver { buffer, base, ..Resolver::default() };

    let mut args = numbers;
    for (at, &shape) in shapes.iter().enumerate().filter(|(_, shape)| !shape.is_plain()) {
        let offset = request.args[at];
        args[at] = match shape {
            Arg::Unused | Arg::Int | Arg::Uint | Arg::Long | Arg::Size | Arg::Hex => continue,
            Arg::Mode | Arg::Named(_) | Arg::FdCount | Arg::Length => continue,
            Arg::WaitMask | Arg::WaitMaskPair => continue,
            Arg::Fd | Arg::DirFd | Arg::TargetFd => {
                let kind = if let Arg::Fd = shape { Descriptor::Used } else { Descriptor::Named };
                resolver.descriptors.push(kind(offset as i32));
                continue;
            }
            Arg::Path | Arg::Text(_) => resolver.string(offset)?,
            Arg::In(layout) if layout.role == Role::StartsWithFd => {
                resolver.bytes(offset, layout.size as u64, |bytes| [field(bytes, 0)].into())?
            }
            // Linux reads at most a page of these, whatever they say of their own size.
            Arg::In(_) | Arg::Out(_) | Arg::InOut(_) | Arg::Watch => {
                resolver.pointer(offset, PAGE_SIZE)?
            }
            Arg::OutIfAny(_) | Arg::OutIfInterrupted(_) | Arg::Updated(_) => {
                resolver.pointer(offset, PAGE_SIZE)?
            }
            Arg::Buffer(_, array) if array.content == Content::Semaphores => {
                resolver.pointer(offset, LARGEST_SEMAPHORE_ARRAY)?
            }
            Arg::Buffer(_, array) if array.content == Content::SocketAddress => {
                resolver.address(offset, numbers[usize::from(array.count)])?
            }
            Arg::Buffer(_, array) => {
                resolver.pointer(offset, array.size(numbers[usize::from(array.count)]))?
            }
            Arg::PollFds => resolver.pointer(offset, numbers[at + 1] * 8)?,
            Arg::FdSet => resolver.pointer(offset, numbers[0].div_ceil(64) * 8)?,
            Arg::Vector(_, count) => resolver.vector(offset, numbers[usize::from(count)])?,
            Arg::Message(direction) => resolver.headers(offset, 1, direction)?,
            Arg::Messages(direction) => resolver.headers(offset, numbers[at + 1], direction)?,
            Arg::Measured(_) => {
                // Without a length, only a pointer that leads nowhere is safe.
                let mut len = u64::MAX;
                args[at + 1] =
                    resolver.copy(request.args[at + 1], 1, LENGTH, |_, word: &mut u32| {
                        len = (*word).into();
                        Ok(())
                    })?;
                resolver.pointer(offset, len)?
            }
            Arg::Interfaces => resolver.list(offset, u32::MAX, 1, LENGTH)?,
            Arg::Filter if numbers[at + 1] != size_of::<List>() as u64 => {
                return Err(Errno::EINVAL);
            }
            Arg::Filter => resolver.list(offset, u16::MAX.into(), 8, &[])?,
            Arg::Attribute(_) if numbers[at + 1] != size_of::<Attribute>() as u64 => {
                return Err(Errno::EINVAL);
            }
            Arg::Attribute(_) => resolver.copy(offset, 1, &[], |this, it: &mut Attribute| {
                it.value = this.pointer(it.value, it.size.into())?;
                Ok(())
            })?,
            Arg::Tailed(kind) => resolver.tailed(offset, kind)?,
            Arg::SignalEvent => {
                resolver.copy(offset, 1, &[], |this, event: &mut [u8; SIGEVENT.size]| {
                    if (SIGEVENT.prepare)(event) {
                        return Ok(());
                    } else if request.number != __NR_mq_notify.into() {
                        return Err(Errno::EINVAL);
                    }
                    let cookie = this.pointer(field(event, 0), COOKIE_SIZE as u64)?;
                    event[..8].copy_from_slice(cookie.as_bytes());
                    this.descriptors.push(Descriptor::Used(field(event, 8)));
                    Ok(())
                })?
            }
        };
    }
    let call = Call { number: request.number, args };
    let Resolver { copies, descriptors, extent, addresses, piece_bytes, .. } = resolver;
    Ok(Resolved { call, copies, descriptors, extent: extent.get(), addresses, piece_bytes })
}

#[derive(Default)]
struct Resolver<'a> {
    buffer: &'a [u8],
    base: u64,
    extent: Cell<u64>,
    copies: Vec<Copied>,
    descriptors: Descriptors,
    addresses: Vec<(usize, usize)>,
    piece_bytes: u64,
}

impl Resolver<'_> {
    fn pointer(&self, offset: u64, len: u64) -> Result<u64, Errno> {
        match offset {
            ..FIRST_OFFSET => Ok(offset),
            _ if offset.saturating_add(len) <= self.buffer.len() as u64 => {
                self.extent.set(self.extent.get().max(offset + len));
                Ok(self.base + offset)
            }
            _ => Err(Errno::EFAULT),
        }
    }

    /// Copies an array out of the buffer, lets `fix` check each element, and points to the copy.
    fn copy<T: FromBytes + IntoBytes + Immutable>(
        &mut self,
        offset: u64,
        count: u64,
        results: &'static [(usize, usize)],
        mut fix: impl FnMut(&mut Self, &mut T) -> Result<(), Errno>,
    ) -> Result<u64, Errno> {
        if count > MAX_PIECES {
            return Err(Errno::EINVAL);
        }
        if offset < FIRST_OFFSET {
            return Ok(offset);
        }
        let stride = size_of::<T>().next_multiple_of(8);
        self.pointer(offset, count * stride as u64)?;
        let offset = offset as usize;
        let mut words = alloc::vec![0_u64; count as usize * stride / 8];
        for (index, place) in words.as_mut_bytes().chunks_mut(stride).enumerate() {
            // The compiler must not read the buffer again in place of this copy.
            let mut element: T = black_box(field(self.buffer, offset + index * stride));
            fix(self, &mut element)?;
            place[..size_of::<T>()].copy_from_slice(element.as_bytes());
        }
        Ok(self.keep(Copied { offset, words, stride, results }))
    }

    fn tailed(&mut self, offset: u64, kind: Tailed) -> Result<u64, Errno> {
        if offset < FIRST_OFFSET {
            return Ok(offset);
        }
        self.pointer(offset, kind.header_size() as u64)?;
        let header = black_box(self.buffer[offset as usize..][..kind.header_size()].to_vec());
        let size = kind.size(kind.count(&header))?.next_multiple_of(8);
        self.pointer(offset, size as u64)?;
        let offset = offset as usize;
        let mut words = alloc::vec![0_u64; size / 8];
        words.as_mut_bytes().copy_from_slice(&self.buffer[offset..][..size]);
        words.as_mut_bytes()[..header.len()].copy_from_slice(&header);
        if kind == Tailed::Duplicates {
            let targets = black_box(&words).as_bytes()[header.len()..].chunks(DUPLICATE_SIZE);
            self.descriptors.extend(targets.map(|target| Descriptor::Named(field(target, 0))));
        }
        Ok(self.keep(Copied { offset, words, stride: 8, results: WHOLE_WORD }))
    }

    fn keep(&mut self, mut copy: Copied) -> u64 {
        let pointer = copy.words.as_mut_ptr().expose_provenance() as u64;
        self.copies.push(copy);
        pointer
    }

    /// Points to a copy of `len` bytes, in which `descriptors` finds those that the call uses.
    fn bytes(
        &mut self,
        offset: u64,
        len: u64,
        descriptors: impl FnOnce(&mut [u8]) -> Vec<i32>,
    ) -> Result<u64, Errno> {
        self.padded(offset, len, len, descriptors)
    }

    fn padded(
        &mut self,
        offset: u64,
        len: u64,
        padded_len: u64,
        descriptors: impl FnOnce(&mut [u8]) -> Vec<i32>,
    ) -> Result<u64, Errno> {
        if self.pointer(offset, len)? < FIRST_OFFSET {
            return Ok(offset);
        }
        let (offset, len) = (offset as usize, len as usize);
        let mut words = alloc::vec![0_u64; padded_len as usize / 8 + 1];
        words.as_mut_bytes()[..len].copy_from_slice(&self.buffer[offset..][..len]);
        let found = descriptors(&mut black_box(&mut words).as_mut_bytes()[..len]);
        self.descriptors.extend(found.into_iter().map(Descriptor::Used));
        Ok(self.keep(Copied { offset, words, stride: usize::MAX, results: &[] }))
    }

    /// `mount` reads a whole page of its options, even past their end.
    fn string(&mut self, offset: u64) -> Result<u64, Errno> {
        if self.pointer(offset, PAGE_SIZE)? < FIRST_OFFSET {
            return Ok(offset);
        }
        let page = &self.buffer[offset as usize..][..PAGE_SIZE as usize];
        let len = page.iter().take_while(|byte| **byte != 0).count();
        self.padded(offset, len as u64, PAGE_SIZE, |_| Vec::new())
    }

    /// Linux reads no more than the longest address.
    fn address(&mut self, offset: u64, len: u64) -> Result<u64, Errno> {
        let len = len.min(LONGEST_ADDRESS);
        self.addresses
            .extend((offset >= FIRST_OFFSET).then_some((self.copies.len(), len as usize)));
        self.bytes(offset, len, |_| Vec::new())
    }

    fn vector(&mut self, offset: u64, count: u64) -> Result<u64, Errno> {
        self.copy(offset, count, &[], |this, piece: &mut Piece| {
            piece.start = this.pointer(piece.start, piece.len)?;
            this.piece_bytes = this.piece_bytes.saturating_add(piece.len);
            Ok(())
        })
    }

    fn headers(&mut self, offset: u64, count: u64, direction: Direction) -> Result<u64, Errno> {
        self.copy(offset, count, HEADER_RESULTS, |this, header: &mut Header| {
            header.pieces = this.vector(header.pieces, header.piece_count)?;
            let (name, name_len) = (header.name, header.name_len.into());
            (header.name, header.control) = match (direction, header.control_len) {
                (Direction::FromHost, len) => {
                    (this.pointer(name, name_len)?, this.pointer(header.control, len)?)
                }
                (_, len) if len > MAX_ANCILLARY.into() => return Err(Errno::ENOBUFS),
                (_, len) => {
                    let control = this.bytes(header.control, len, descriptors_sent)?;
                    (this.address(name, name_len)?, control)
                }
            };
            Ok(())
        })
    }

    fn list(
        &mut self,
        offset: u64,
        count_mask: u32,
        unit: u64,
        results: &'static [(usize, usize)],
    ) -> Result<u64, Errno> {
        self.copy(offset, 1, results, |this, list: &mut List| {
            list.count &= u64::from(count_mask);
            list.start = this.pointer(list.start, list.count * unit)?;
            Ok(())
        })
    }
}
