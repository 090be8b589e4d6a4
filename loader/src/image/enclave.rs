//! Turns settings into an enclave's pages, and measures them.

use crate::image::elf::Elf;
use crate::image::layout::{Contents, Layout};
use crate::image::settings::Settings;
use crate::image::{parts, pieces, segments::Segments, translator_options};
use crate::util::failure::Failure;
use ratel_abi::config::{Config, Span, tcs_slot};
use ratel_abi::stub::{Check, STATE_OFFSET, state};
use ratel_driver::Measurement;
use ratel_host::image::Segment;
use ratel_sgx_arch::PAGE_SIZE;
use ratel_sgx_arch::secinfo::{R, REG, TCS, W};
use sgx_isa::{Sigstruct, Tcs};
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
        let [translator_code, translator_rest, _] = pieces::of(translator);
        let (runtime, stubs) = (
            Elf::parse(parts::RUNTIME),
            [parts::SSE_STUB, parts::AVX2_STUB, parts::AVX512_STUB].map(Elf::parse),
        );
        let ((data_start, data_size), clients) = (runtime.data(), settings.clients.pack());
        let contents = Contents {
            translator_image: translator_extent.end - translator_extent.start,
            translator_code: translator_code.end as u64,
            translator_file: translator_rest.len() as u64,
            monitors_file: parts::MONITORS.len() as u64,
            clients: clients.len() as u64,
            manifest: settings.manifest.len() as u64,
            policy: settings.policy.len() as u64,
            initial_data: data_size,
            stub: stubs.iter().map(|stub| stub.extent().end).sum(),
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

        let mut segments = Segments::default();
        // On SGX1 the pool lies on both sides of the translator's code.
        let (pool, code) = (config.static_pool, config.translator_code);
        segments.pool(Span { end: code.start.max(pool.start), ..pool });
        segments.constant(code.start, translator, None);
        segments.pool(Span { start: code.end, ..pool });
        segments.checked(config.translator_file.start, R, &translator[translator_rest]);
        segments.checked(config.monitors_file.start, R, parts::MONITORS);
        segments.measured(config.clients.start, REG | R, clients);
        segments.measured(config.manifest.start, REG | R, settings.manifest.to_vec());
        segments.measured(config.policy.start, REG | R, settings.policy.to_vec());
        segments.measured(config.translator_options.start, REG | R, options);

        let (base, constant_end) =
            (layout.runtime_base, pieces::constant(parts::RUNTIME).end as u64);
        let mut relocated = runtime.relocated(constant_end, base);
        let data = relocated.split_off((data_start - constant_end) as usize);
        segments.checked(config.initial_data.start, R, data[..data_size as usize].to_vec());
        let mut next = layout.stub_base;
        config.stub_entries = stubs.map(|stub| {
            next += stub.extent().end;
            segments.program(next - stub.extent().end, &stub)
        });
        segments.constant(base, parts::RUNTIME, Some(runtime.entry()));
        segments.checked(base + constant_end, R, relocated);
        segments.checked(base + data_start, R | W, data);
        config.runtime_data = Span { start: base + data_start, end: layout.config_address };

        assert!(segments.checks.len() < config.checks.len(), "a blank one ends the list");
        config.checks[..segments.checks.len()].copy_from_slice(&segments.checks);
        segments.measured(layout.config_address, REG | R, config.as_bytes().to_vec());
        segments.measured(
            layout.config_address + STATE_OFFSET,
            REG | R | W,
            vec![state::UNCHECKED],
        );
        for slot in config.built_in_tcs() {
            add_tcs(&mut segments, &config, slot, base + runtime.entry());
        }
        segments.all.retain(|segment| segment.size > 0);
        Ok(Self { config, segments: segments.all })
    }

    /// MRENCLAVE.
    pub fn measure(&self) -> [u8; 32] {
        let frame_pages = tcs_slot::ssa_frame_pages(self.config.flags);
        let mut measurement = Measurement::new(frame_pages, self.config.enclave_size);
        for segment in &self.segments {
            for start in (0..segment.size).step_by(PAGE) {
                let (offset, flags) = (segment.offset + start, segment.secinfo_flags);
                match segment.contents.as_ref().filter(|_| segment.is_measured) {
                    Some(bytes) => {
                        measurement.add_page(offset, flags, Some(&page_at(bytes, start)))
                    }
                    None => measurement.add_page(offset, flags, None),
                }
            }
        }
        measurement.finish()
    }

    /// Whether EINIT and the stub would accept it.
    pub fn matches(&self, sigstruct: &Sigstruct) -> bool {
        let passes = |check: &Check| parts::hash(&self.pages(check.pages)) == check.blake3;
        let mut checks = self.config.checks.iter().filter(|it| it.pages != Span::default());
        self.measure() == sigstruct.enclavehash && checks.all(passes)
    }

    /// The contents of the segments that start in `span`, as whole pages.
    pub fn pages(&self, span: Span) -> Vec<u8> {
        let mut bytes = Vec::new();
        for segment in self.segments.iter().filter(|it| span.range().contains(&it.offset)) {
            bytes.extend_from_slice(segment.contents.as_deref().unwrap_or_default());
            bytes.resize(bytes.len().next_multiple_of(PAGE), 0);
        }
        bytes
    }
}

fn add_tcs(segments: &mut Segments, config: &Config, slot: u64, entry: u64) {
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
    let mut page = AsRef::<[u8]>::as_ref(&tcs).to_vec();
    if config.has_aex_notify() {
        // The crate has no name for this bit.
        page[std::mem::offset_of!(Tcs, flags)] |= ratel_sgx_arch::aex_notify::TCS_FLAG as u8;
    }
    segments.measured(slot, TCS, page);
    segments.all.push(Segment {
        offset: slot + PAGE_SIZE,
        size: tcs_slot::size(config.flags) - PAGE_SIZE,
        secinfo_flags: REG | R | W,
        is_measured: true,
        contents: Some(Cow::Borrowed(&[])),
    });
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
    use ratel_sgx_arch::secinfo::X;
    use sgx_isa::SecinfoFlags;
    use sgxs::sgxs::{CanonicalSgxsWriter, MeasECreate, SecinfoTruncated};
    use sgxs::sigstruct::EnclaveHash;
    use std::io::{self, Read};

    fn assemble(version: SgxVersion, size: u64, flags: &str) -> Result<Enclave, Failure> {
        Enclave::assemble(&Settings {
            version,
            size,
            tcs_count: 3,
            flags: ratel_abi::config::flags::LARGE_SSA,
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
            let ssaframesize = tcs_slot::ssa_frame_pages(enclave.config.flags);
            let ecreate = MeasECreate { ssaframesize, size: enclave.config.enclave_size };
            let mut writer = CanonicalSgxsWriter::new(&mut stream, ecreate, true).unwrap();
            for segment in &enclave.segments {
                let measured = segment.contents.as_deref().filter(|_| segment.is_measured);
                let mut bytes = measured.map(|bytes| bytes.chain(io::repeat(0)));
                let flags = SecinfoFlags::from_bits(segment.secinfo_flags).unwrap();
                let (pages, secinfo) = (segment.size as usize / PAGE, SecinfoTruncated { flags });
                writer.write_pages(bytes.as_mut(), pages, Some(segment.offset), secinfo).unwrap();
            }
            let expected = EnclaveHash::from_stream::<_, Hasher>(&mut &stream[..]).unwrap();
            assert_eq!(enclave.measure(), expected.hash());
        }
    }

    #[test]
    fn only_the_static_pool_is_unchecked_or_both_writable_and_executable() {
        for Enclave { config, segments } in both_versions() {
            for Segment { offset, size, secinfo_flags, is_measured, .. } in segments {
                let holds = |span: Span| span.start <= offset && offset + size <= span.end;
                let is_pool = holds(config.static_pool) && !holds(config.translator_code);
                let is_checked = config.checks.iter().any(|check| holds(check.pages));
                assert_eq!(is_measured || is_checked, !is_pool);
                assert_eq!(secinfo_flags & (W | X) == W | X, is_pool);
            }
        }
    }

    #[test]
    fn a_change_to_any_page_with_contents_is_found() {
        let mut enclave = assemble(SgxVersion::Two, TIB, "").unwrap();
        let signed = Sigstruct { enclavehash: enclave.measure(), ..Sigstruct::default() };
        assert!(enclave.matches(&signed));
        for at in 0..enclave.segments.len() {
            let Some(honest) = enclave.segments[at].contents.clone() else { continue };
            let mut changed = honest.to_vec();
            changed.resize(changed.len().max(20), 0);
            changed[17] ^= 1;
            enclave.segments[at].contents = Some(changed.into());
            assert!(!enclave.matches(&signed), "segment {at}");
            enclave.segments[at].contents = Some(honest);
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
            assert!(holder(tcs.oentry).is_measured && tcs.oentry % PAGE_SIZE < PAGE_SIZE - 64);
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
