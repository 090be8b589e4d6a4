//! Random ioctls, mappings, touches and leaves give the same results on the simulator as with the
//! machine's own driver.

use std::io;
use std::process::Command;

use fastrand::Rng;
use ratel_driver::device::{AddPages, ModifyTypes, PAGE_MEASURE, RemovePages, RestrictPermissions};
use ratel_driver::{Backend, Exit, Platform, SgxVersion};
use ratel_sgx_arch::leaf::{EACCEPT, EACCEPTCOPY, EMODPE};
use ratel_sgx_arch::secinfo::{MODIFIED, PR, REG, TCS, TRIM};
use ratel_sgx_arch::{page_fault, vector};
use sgx_isa::Tcs;

use crate::fixture::*;
use crate::signer;

const SEEDS: u64 = 60;
const STEPS: usize = 300;
const PAGES: u64 = 6;
/// Makes the test print what the simulator does with this version of SGX.
const PRINTING: &str = "RATEL_TEST_SEQUENCES";

#[repr(align(4096))]
struct Source([u8; 3 * PAGE as usize]);

static ZEROS: Source = Source([0; 3 * PAGE as usize]);

struct Sequence {
    guest: Guest,
    random: Rng,
    lines: Vec<String>,
}

fn errno_of(result: io::Result<()>) -> Option<i32> {
    result.err().map(|error| error.raw_os_error().unwrap())
}

impl Sequence {
    /// Usually one of the first values.
    fn mostly(&mut self, usual: &[u64], odd: &[u64]) -> u64 {
        let values = if self.random.u32(..12) == 0 { odd } else { usual };
        values[self.random.usize(..values.len())]
    }

    fn page(&mut self) -> u64 {
        HEAP + self.random.u64(..PAGES) * PAGE
    }

    fn range(&mut self) -> (u64, u64) {
        let page = self.page();
        let offset =
            self.mostly(&[page], &[page + 8, UNMEASURED, (1 << 32) - PAGE, 1 << 32, !0xfff]);
        (offset, self.mostly(&[PAGE, PAGE, 2 * PAGE, 3 * PAGE], &[0, 8]))
    }

    /// Gives the pages that it has added, and their flags.
    fn add(&mut self, source: &Source) -> impl Iterator<Item = (u64, u64, bool)> + use<> {
        let (offset, length) = self.range();
        let secinfo = [
            self.mostly(&[REG | 1, REG | 3, REG | 7, TCS], &[REG | 2, TRIM, TCS | 1, FRESH]),
            0,
            0,
            0,
            0,
            0,
            0,
            0,
        ];
        let flags = self.random.u64(..=PAGE_MEASURE);
        // The simulator leaves out contents that are not measured, on which no enclave may rely.
        let src = if flags == 0 && secinfo[0] != TCS { &ZEROS } else { source }.0.as_ptr() as u64;
        let mut it =
            AddPages { src, offset, length, secinfo: secinfo.as_ptr() as u64, flags, count: 0 };
        // SAFETY: no length is more than the source's, and the SECINFO is a local.
        let errno = errno_of(unsafe { self.guest.enclave.device().add_pages(&mut it) });
        self.lines
            .push(format!("add {offset:x} {length:x} {:x}: {errno:?} {:x}", secinfo[0], it.count));
        (0..it.count)
            .step_by(PAGE as usize)
            .map(move |done| (offset + done, secinfo[0], flags != 0))
    }

    fn ask_the_driver(&mut self) {
        let ((offset, length), page) = (self.range(), self.page());
        let (rights, count) =
            (self.mostly(&[0, 1, 3, 5, 7], &[2, 4]), self.mostly(&[0], &[0, PAGE]));
        let (page_type, kind) = (self.mostly(&[4, 4, 4, 1], &[0, 2, 0x104]), self.random.u32(..8));
        let (prot, pages) =
            (self.mostly(&[3, 7, 7], &[0, 1, 2, 5]), self.guest.pages(page, length / PAGE));
        let device = self.guest.enclave.device();
        let outcome = match kind {
            0 => format!("mmap {page:x} {prot}: {:?}", errno_of(device.mmap(pages, prot as i32))),
            1 => format!(
                "mprotect {page:x} {prot}: {:?}",
                errno_of(device.mprotect(pages, prot as i32))
            ),
            2 | 3 => {
                let mut it =
                    RestrictPermissions { offset, length, permissions: rights, result: 0, count };
                format!("{:?} {it:x?}", errno_of(device.restrict_permissions(&mut it)))
            }
            4 | 5 => {
                let mut it = ModifyTypes { offset, length, page_type, result: 0, count };
                format!("{:?} {it:x?}", errno_of(device.modify_types(&mut it)))
            }
            _ => {
                let mut it = RemovePages { offset, length, count };
                format!("{:?} {it:x?}", errno_of(device.remove_pages(&mut it)))
            }
        };
        self.lines.push(format!("{length:x} {outcome}"));
    }

    fn ask_the_enclave(&mut self) {
        let (page, kind, rights) =
            (self.page(), self.random.u32(..10), self.mostly(&[1, 3, 7], &[0, 2]));
        let flags = self.mostly(
            &[FRESH, FRESH, TRIM | MODIFIED, TRIM | MODIFIED, REG | PR | rights],
            &[TCS | MODIFIED],
        );
        let guest = &self.guest;
        let exit = match kind {
            0 => guest.try_read(page),
            1 => guest.try_write(page),
            2 => guest.page_leaf(EMODPE, rights, page, 1, 0),
            3 => guest.page_leaf(EACCEPTCOPY, REG | rights, page, 1, DATA),
            _ => guest.page_leaf(EACCEPT, flags, page, 1, 0),
        };
        let outcome = match exit {
            // The simulator does not know which pages the driver has put in the page tables yet.
            Exit::Exception { vector: vector::PF, error_code, address } => {
                format!(
                    "#PF {:x} {:x}",
                    u32::from(error_code) & !page_fault::PRESENT,
                    address - guest.base
                )
            }
            Exit::Exited([status, ..]) if kind > 2 => format!("status {status}"),
            Exit::Exited(_) => "done".into(),
            other => format!("{other:?}"),
        };
        self.lines.push(format!("enclave {kind} {page:x} {rights} {flags:x}: {outcome}"));
    }
}

fn transcript(version: SgxVersion, seed: u64) -> Vec<String> {
    let builder = Builder::new(version, "", &[]);
    let (guest, mut measurement) = builder.add_pages();
    let mut sequence =
        Sequence { guest, random: Rng::with_seed(seed), lines: vec![format!("seed {seed}")] };
    let tcs = Tcs { nssa: 1, ..Tcs::default() };
    let page = <[u8]>::first_chunk::<4096>(tcs.as_ref()).unwrap();
    let source = Source([*page; 3].as_flattened().try_into().unwrap());
    for _ in 0..seed % 4 {
        for (offset, flags, is_measured) in sequence.add(&source) {
            measurement.add_page(offset, flags, is_measured.then_some(page));
        }
        sequence.ask_the_driver();
    }
    let mut sigstruct = signer::unsigned(&builder.secs, measurement.finish());
    signer::sign(&mut sigstruct, 0);
    sequence.guest.enclave.init(&sigstruct).unwrap();
    sequence.add(&source).for_each(drop);
    for _ in 0..STEPS {
        if sequence.random.u32(..5) < 2 {
            sequence.ask_the_driver()
        } else {
            sequence.ask_the_enclave()
        }
    }
    sequence.lines
}

#[test]
fn the_simulator_answers_as_the_driver_does() {
    let all = |version| Vec::from_iter((0..SEEDS).flat_map(|seed| transcript(version, seed)));
    if let Ok(version) = std::env::var(PRINTING) {
        let version = if version == "One" { SgxVersion::One } else { SgxVersion::Two };
        return eprintln!("{}", all(version).join("\n"));
    } else if backend() == Backend::Sim {
        skip("it needs `--backend sgx`");
    }
    let version =
        Platform::open(Backend::Sgx, SgxVersion::Two).map_or(SgxVersion::One, |it| it.version);
    let simulated = Command::new(std::env::current_exe().unwrap())
        .args(["the_simulator_answers_as_the_driver_does", "--backend=sim"])
        .env(PRINTING, format!("{version:?}"))
        .env_remove("LD_PRELOAD")
        .output()
        .unwrap();
    let (simulated, real) = (String::from_utf8(simulated.stderr).unwrap(), all(version));
    for (index, (real_line, simulated)) in real.iter().zip(simulated.lines()).enumerate() {
        assert_eq!(real_line, simulated, "after {:#?}", &real[index.saturating_sub(20)..index]);
    }
    assert_eq!(real.len(), simulated.lines().count());
}
