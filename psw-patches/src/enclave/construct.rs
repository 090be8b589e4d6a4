//! Builds an enclave from its image.

use super::counters::Totals;
use super::image::{Image, Segment};
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use rangemap::RangeMap;
use ratel_abi::config::tcs_slot;
use ratel_driver::{Confinement, Enclave, Platform, costs::Cost};
use ratel_sgx_arch::{PAGE_SIZE, secinfo, xfrm};
use sgx_isa::{Attributes, Secs};
use std::io;
use std::os::fd::OwnedFd;

/// The state components that the runtime always saves. The host picks those that the CPU has.
const WANTED_XFRM: u64 = xfrm::X87_SSE | xfrm::AVX | xfrm::AVX512;

/// What each process of a run builds its own enclave from.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    pub platform: &'a Platform,
    pub confinement: Option<Confinement>,
    pub image: &'a Image,
    pub totals: Totals,
}

/// What a process makes its enclave from.
pub enum Device {
    Unused(OwnedFd),
    /// The enclave of a child that has ended.
    Wiped(OwnedFd),
}

pub fn enclave(recipe: Recipe, device: Device) -> io::Result<Enclave> {
    let enclave = match device {
        Device::Unused(file) => build(recipe, file)?,
        Device::Wiped(file) => Enclave::take_over(recipe.platform, file, &secs(recipe))?,
    };
    map(&enclave, recipe.image).map(|()| enclave)
}

fn secs(Recipe { platform, image: Image { config, sigstruct, .. }, .. }: Recipe) -> Secs {
    let tiles = if config.allows_amx() { xfrm::AMX } else { 0 };
    Secs {
        size: config.enclave_size,
        baseaddr: 0,
        ssaframesize: tcs_slot::ssa_frame_pages(config.flags),
        miscselect: sigstruct.miscselect,
        attributes: Attributes {
            flags: sigstruct.attributes.flags,
            xfrm: platform.xfrm & (WANTED_XFRM | tiles),
        },
        ..Secs::default()
    }
}

fn build(recipe: Recipe, device: OwnedFd) -> io::Result<Enclave> {
    let (Recipe { platform, confinement, image, totals }, secs) = (recipe, secs(recipe));
    let enclave = match confinement {
        Some(confinement) => Enclave::create_confined(platform, device, &secs, confinement)?,
        None => Enclave::create(platform, device, &secs)?,
    };
    for &Segment { offset, size, secinfo_flags, is_measured, ref contents } in &image.segments {
        #[cfg(feature = "test-hooks")]
        let contents = &super::hostile::contents(&image.config, offset, contents);
        match contents.as_deref() {
            Some(bytes) if !is_measured => {
                enclave.add_unmeasured(offset, size, secinfo_flags, bytes)?
            }
            contents => enclave.add_pages(offset, size, secinfo_flags, contents)?,
        }
        totals.add(Cost::PagesAdded, size / PAGE_SIZE);
        totals.add(Cost::PagesMeasured, u64::from(is_measured) * size / PAGE_SIZE);
    }
    enclave.init(&image.sigstruct).map(|()| enclave)
}

fn map(enclave: &Enclave, Image { config, segments, .. }: &Image) -> io::Result<()> {
    // Where pages come on demand, only the EPCM limits access to them.
    let mut rights = RangeMap::new();
    rights
        .insert(config.program.start..config.runtime_heap.end, PROT_READ | PROT_WRITE | PROT_EXEC);
    for segment in segments.iter().filter(|segment| segment.size > 0) {
        let own = match segment.secinfo_flags {
            secinfo::TCS => secinfo::R | secinfo::W,
            flags => flags & (secinfo::R | secinfo::W | secinfo::X),
        };
        rights.insert(segment.offset..segment.offset + segment.size, own as i32);
    }
    rights.into_iter().try_for_each(|(range, prot)| enclave.map(range, prot))
}
