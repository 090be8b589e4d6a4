//! Builds an enclave from its image.

use super::counters::Totals;
use super::image::Image;
use libc::{PROT_EXEC, PROT_READ, PROT_WRITE};
use ratel_abi::config::tcs_slot;
use ratel_driver::{Confinement, Enclave, Platform, costs::Cost};
use ratel_sgx_arch::{PAGE_SIZE, secinfo, xfrm};
use sgx_isa::{Attributes, Secs};
use std::io;
use std::os::fd::OwnedFd;

/// The state components that the runtime saves. The host picks those that the CPU has.
const WANTED_XFRM: u64 = xfrm::X87_SSE | xfrm::AVX | xfrm::AVX512;

/// What each process of a run builds its own enclave from.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    pub platform: &'a Platform,
    pub confinement: Option<Confinement>,
    pub image: &'a Image,
    pub totals: Totals,
}

pub fn enclave(recipe: Recipe, device: OwnedFd) -> io::Result<Enclave> {
    let Recipe { platform, confinement, image, totals } = recipe;
    let (config, sigstruct) = (&image.config, &image.sigstruct);
    let secs = Secs {
        size: config.enclave_size,
        baseaddr: 0,
        ssaframesize: tcs_slot::SSA_FRAME_PAGES,
        miscselect: sigstruct.miscselect,
        attributes: Attributes {
            flags: sigstruct.attributes.flags,
            xfrm: platform.xfrm & WANTED_XFRM,
        },
        ..Secs::default()
    };
    let enclave = match confinement {
        Some(confinement) => Enclave::create_confined(platform, device, &secs, confinement)?,
        None => Enclave::create(platform, device, &secs)?,
    };
    for segment in &image.segments {
        let contents = segment.contents.as_deref();
        enclave.add_pages(segment.offset, segment.size, segment.secinfo_flags, contents)?;
        totals.add(Cost::PagesAdded, segment.size / PAGE_SIZE);
        totals.add(Cost::PagesMeasured, contents.map_or(0, |_| segment.size / PAGE_SIZE));
    }
    enclave.init(sigstruct)?;

    // Where pages come on demand, only the EPCM limits access to them.
    enclave
        .map(config.program.start..config.runtime_heap.end, PROT_READ | PROT_WRITE | PROT_EXEC)?;
    for segment in image.segments.iter().filter(|segment| segment.offset >= config.runtime_heap.end)
    {
        let rights = match segment.secinfo_flags {
            secinfo::TCS => secinfo::R | secinfo::W,
            flags => flags & (secinfo::R | secinfo::W | secinfo::X),
        };
        enclave.map(segment.offset..segment.offset + segment.size, rights as i32)?;
    }
    Ok(enclave)
}
