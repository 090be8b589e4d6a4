//! Turns settings into an enclave's pages, and measures them.

use crate::image::elf::Elf;
use crate::image::layout::{Contents, Layout};
use crate::image::settings::Settings;
use crate::image::{parts, translator_options};
use crate::util::failure::Failure;
use ratel_abi::config::{Config, tcs_slot};
use ratel_driver::Measurement;
use ratel_host::image::Segment;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_sgx_arch::secinfo::{R, REG, TCS, W, X};
use sgx_isa::Tcs;
use std::borrow::Cow;

use zerocopy::IntoBytes;

const PAGE: usize = PAGE_SIZE as usize;

pub struct Enclave {
    pub config: Config,
    /// In rising order.
    pub segments: Vec<Segment>,
}

impl Enclave {
    pub fn assemble(settings: &Settings) -> Result<Self, Failure> {
        let translator = parts::translator(settings.profiler.needs_debug_build());
        let translator_extent = Elf::parse(translator).extent();
        let runtime = Elf::parse(parts::RUNTIME);
        let clients = settings.clients.pack();
        let contents = Contents {
            translator_image: translator_extent.end - translator_extent.start,
            translator_file: translator.len() as u64,
            monitors_file: parts::MONITORS.len() as u64,
            clients: clients.len() as u64,
            manifest: settings.manifest.len() as u64,
            policy: settings.policy.len() as u64,
            runtime: runtime.extent().end,
            flags: settings.flags,
            tcs_count: settings.tcs_count,
        };
        let layout = Layout::new(settings.version, settings.size, contents)?;
        settings.clients.check_room(layout.config.code_cache.size())?;
        let options = translator_options::compose(
            &layout,
            &format!("{} {}", settings.flags, settings.disabled_defences),
            settings.clients,
            settings.profiler,
            settings.log_directory,
        )?;

        let mut config = layout.config;
        config.disabled_defences = settings.disabled_defences;
        config.translator_options.end = config.translator_options.start + options.len() as u64;

        let mut segments = vec![
            Segment {
                offset: config.static_pool.start,
                size: config.static_pool.size(),
                secinfo_flags: REG | R | W | X,
                contents: None,
            },
            measured(config.translator_file.start, REG | R, translator),
            measured(config.monitors_file.start, REG | R, parts::MONITORS),
            measured(config.clients.start, REG | R, clients),
            measured(config.manifest.start, REG | R, settings.manifest.to_vec()),
            measured(config.policy.start, REG | R, settings.policy.to_vec()),
            measured(config.translator_options.start, REG | R, options),
        ];
        segments.retain(|segment| segment.size > 0);
        segments.extend(runtime.load_at(layout.runtime_base));
        segments.push(measured(layout.config_address, REG | R, config.as_bytes().to_vec()));
        let entry = layout.runtime_base + runtime.entry();
        for slot in config.built_in_tcs() {
            segments.extend(tcs_segments(&config, slot, entry));
        }
        Ok(Self { config, segments })
    }

    /// MRENCLAVE.
    pub fn measure(&self) -> [u8; 32] {
        let mut measurement = Measurement::new(tcs_slot::SSA_FRAME_PAGES, self.config.enclave_size);
        for segment in &self.segments {
            for start in (0..segment.size).step_by(PAGE) {
                let (offset, flags) = (segment.offset + start, segment.secinfo_flags);
                match &segment.contents {
                    Some(bytes) => {
                        measurement.add_page(offset, flags, Some(&page_at(bytes, start)))
                    }
                    None => measurement.add_page(offset, flags, None),
                }
            }
        }
        measurement.finish()
    }
}

fn measured(offset: u64, secinfo_flags: u64, bytes: impl Into<Cow<'static, [u8]>>) -> Segment {
    let bytes = bytes.into();
    let size = (bytes.len() as u64).next_multiple_of(PAGE_SIZE);
    Segment { offset, size, secinfo_flags, contents: Some(bytes) }
}

fn tcs_segments(config: &Config, slot: u64, entry: u64) -> [Segment; 2] {
    let tcs = Tcs {
        ossa: slot + tcs_slot::SSA,
        nssa: tcs_slot::ssa_frames(config.flags),
        oentry: entry,
        ofsbasgx: slot + tcs_slot::LOCALS,
        ogsbasgx: slot + tcs_slot::LOCALS,
        fslimit: 0xfff,
        gslimit: 0xfff,
        ..Tcs::default()
    };
    let zeros = Segment {
        offset: slot + PAGE_SIZE,
        size: tcs_slot::size(config.flags) - PAGE_SIZE,
        secinfo_flags: REG | R | W,
        contents: Some(Cow::Borrowed(&[])),
    };
    let mut page = AsRef::<[u8]>::as_ref(&tcs).to_vec();
    if config.has_aex_notify() {
        // The crate has no name for this bit.
        page[std::mem::offset_of!(Tcs, flags)] |= ratel_sgx_arch::aex_notify::TCS_FLAG as u8;
    }
    [measured(slot, TCS, page), zeros]
}

fn page_at(bytes: &[u8], start: u64) -> [u8; PAGE] {
    let rest = bytes.get(start as usize..).unwrap_or_default();
    let length = rest.len().min(PAGE);
    let mut page = [0; PAGE];
    page[..length].copy_from_slice(&rest[..length]);
    page
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::cli::tests::parse_run;
    use crate::config::size::{MIB, TIB};
    use crate::image::clients::Clients;
    use openssl::hash::Hasher;
    use ratel_driver::SgxVersion;
    use sgx_isa::SecinfoFlags;
    use sgxs::sgxs::{CanonicalSgxsWriter, MeasECreate, SecinfoTruncated};
    use sgxs::sigstruct::EnclaveHash;
    use std::io::{self, Read};

    fn assemble(version: SgxVersion, size: u64, flags: &str) -> Result<Enclave, Failure> {
        Enclave::assemble(&Settings {
            version,
            size,
            tcs_count: 3,
            flags: 0,
            disabled_defences: 0,
            profiler: &parse_run(&format!("{flags} ls")).unwrap().profiler,
            log_directory: None,
            clients: &Clients::default(),
            manifest: b"a manifest",
            policy: b"a policy",
        })
    }

    fn both_versions() -> [Enclave; 2] {
        [(SgxVersion::One, 64 * MIB), (SgxVersion::Two, TIB)]
            .map(|(version, size)| assemble(version, size, "").unwrap())
    }

    /// The crate's writer also refuses pages that overlap or are out of order.
    #[test]
    fn mrenclave_agrees_with_the_sgxs_crate() {
        for enclave in both_versions() {
            let mut stream = Vec::new();
            let ecreate = MeasECreate { ssaframesize: 1, size: enclave.config.enclave_size };
            let mut writer = CanonicalSgxsWriter::new(&mut stream, ecreate, true).unwrap();
            for segment in &enclave.segments {
                let mut bytes = segment.contents.as_deref().map(|bytes| bytes.chain(io::repeat(0)));
                let flags = SecinfoFlags::from_bits(segment.secinfo_flags).unwrap();
                let (pages, secinfo) = (segment.size as usize / PAGE, SecinfoTruncated { flags });
                writer.write_pages(bytes.as_mut(), pages, Some(segment.offset), secinfo).unwrap();
            }
            let expected = EnclaveHash::from_stream::<_, Hasher>(&mut &stream[..]).unwrap();
            assert_eq!(enclave.measure(), expected.hash());
        }
    }

    #[test]
    fn only_the_static_pool_is_unmeasured_or_both_writable_and_executable() {
        for Enclave { config, segments } in both_versions() {
            for segment in segments {
                let is_pool = segment.offset == config.static_pool.start;
                assert_eq!(segment.contents.is_none(), is_pool);
                assert_eq!(segment.secinfo_flags & (W | X) == W | X, is_pool);
            }
        }
    }

    #[test]
    fn every_tcs_enters_the_runtimes_code() {
        let Enclave { segments, .. } = assemble(SgxVersion::Two, TIB, "").unwrap();
        let holder = |address| segments.iter().rfind(|segment| segment.offset <= address).unwrap();
        let pages = segments.iter().filter(|segment| segment.secinfo_flags == TCS);
        let all: Vec<Tcs> = pages
            .map(|page| Tcs::try_copy_from(page.contents.as_ref().unwrap()).unwrap())
            .collect();
        assert_eq!(all.len(), 3);
        for tcs in all {
            assert_eq!(holder(tcs.oentry).secinfo_flags, REG | R | X);
            let ssa = holder(tcs.ossa);
            assert_eq!(ssa.secinfo_flags, REG | R | W);
            assert!(tcs.ossa + u64::from(tcs.nssa) * PAGE_SIZE <= ssa.offset + ssa.size);
        }
    }

    #[test]
    fn profiler_flags_are_measured() {
        let measure = |flags| assemble(SgxVersion::Two, TIB, flags).unwrap().measure();
        assert_eq!(measure("-max_bb_instrs 5"), measure("-max_bb_instrs 0x5"));
        assert_ne!(measure("-max_bb_instrs 5"), measure("-max_bb_instrs 6"));
        assert_ne!(measure(""), measure("-debug"));
    }

    #[test]
    fn an_overlong_option_string_is_refused() {
        let flags = format!("-ignore_assert_list {}", "x".repeat(2048));
        assert!(assemble(SgxVersion::Two, TIB, &flags).err().unwrap().message.contains("too long"));
    }
}
