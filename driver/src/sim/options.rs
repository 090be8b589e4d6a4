//! The simulator's test modes.

use std::path::Path;
use std::str::FromStr;

use crate::Unavailable;

const VARIABLE: &str = "RATEL_SIM";
const WORDS: &str = "garbage, flaky-ioctls, dirty-entry, step, aex=SEED, aex-signal=NUMBER, \
                     aex-focus=BYTES, aex-each=FIRST:LAST, aex-trace, entry-stack=ADDRESS, \
                     wild-exits, racing-faults, max-map-count=NUMBER, device=PATH, \
                     no-pkeys, no-cpuid-faulting, no-sgx2, no-exinfo, no-aex-notify, no-pkru, \
                     noexec-dev, cpusvn=STEPS, machine=NUMBER";

/// Parsed from a comma-separated list, as in `RATEL_SIM`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SimOptions {
    /// Unmeasured pages hold garbage.
    pub garbage: bool,
    /// Ioctls stop short, and fail with EINTR, EAGAIN or EBUSY.
    pub flaky_ioctls: bool,
    /// EENTER hands over hostile flags and floating-point state.
    pub dirty_entry: bool,
    /// Every instruction is checked before it runs.
    pub step: bool,
    /// The seed for AEXs at random instructions.
    pub aex_seed: Option<u64>,
    /// A signal that the thread gets with each such AEX.
    pub aex_signal: Option<i32>,
    /// Such AEXs come only this near the entry point, and so far more often there.
    pub aex_focus: Option<u64>,
    /// They come only at these distances from the entry point, and at least once at each instruction there.
    pub aex_each: Option<[i64; 2]>,
    /// Each of them, and each fault that the host gets, is reported on stderr with its distance from the entry point.
    pub aex_trace: bool,
    /// EENTER hands over this address in RBP, and the word below it in RSP.
    pub entry_stack: Option<u64>,
    /// A wrong target or stack at an exit takes effect, and does not stop the process.
    pub wild_exits: bool,
    /// Every fault that adds a page, and every removal, races with another thread's fault.
    pub racing_faults: bool,
    /// In place of `vm.max_map_count`, for the mappings of the device.
    pub max_map_count: Option<usize>,
    /// The file that must be opened for each enclave.
    pub device: Option<&'static Path>,
    /// Stepped instructions that reach host memory other than in aligned words are reported.
    pub host_words: bool,
    pub no_pkeys: bool,
    pub no_cpuid_faulting: bool,
    pub no_sgx2: bool,
    pub no_exinfo: bool,
    pub no_aex_notify: bool,
    pub no_pkru: bool,
    pub noexec_dev: bool,
    /// How far the CPU's security version lies above the usual one, or below.
    pub cpusvn: i8,
    /// Each machine has sealing keys of its own.
    pub machine: u64,
}

impl SimOptions {
    pub(crate) fn from_environment() -> Result<Self, Unavailable> {
        let list = std::env::var_os(VARIABLE).unwrap_or_default();
        list.to_string_lossy().parse().map_err(|cause| Unavailable {
            what: format!("cannot use {VARIABLE}"),
            cause,
            help: format!("give a comma-separated list of: {WORDS}"),
        })
    }
}

impl FromStr for SimOptions {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut options = Self::default();
        for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let number =
                |text: &str| text.parse().map_err(|_| format!("`{word}` needs a whole number"));
            match word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value))) {
                ("garbage", None) => options.garbage = true,
                ("flaky-ioctls", None) => options.flaky_ioctls = true,
                ("dirty-entry", None) => options.dirty_entry = true,
                ("step", None) => options.step = true,
                ("aex", Some(seed)) => options.aex_seed = Some(number(seed)?),
                ("aex-focus", Some(bytes)) => options.aex_focus = Some(number(bytes)?),
                ("aex-each", Some(range)) => {
                    let ends =
                        range.split_once(':').map(|(first, last)| (first.parse(), last.parse()));
                    let Some((Ok(first), Ok(last))) = ends else {
                        return Err(format!("`{word}` needs two whole numbers, as in 0:100"));
                    };
                    options.aex_each = Some([first, last]);
                }
                ("racing-faults", None) => options.racing_faults = true,
                ("max-map-count", Some(most)) => {
                    options.max_map_count = Some(number(most)? as usize)
                }
                ("device", Some(path)) => options.device = Some(Box::leak(Path::new(path).into())),
                ("aex-trace", None) => options.aex_trace = true,
                ("entry-stack", Some(address)) => options.entry_stack = Some(number(address)?),
                ("aex-signal", Some(signal)) => {
                    let signal = signal.parse().ok().filter(|signal| (1..=64).contains(signal));
                    options.aex_signal = Some(signal.ok_or(format!("`{word}` needs 1 to 64"))?);
                }
                ("machine", Some(machine)) => options.machine = number(machine)?,
                ("cpusvn", Some(steps)) => {
                    let steps = steps.parse().ok().filter(|steps| (-9..=9).contains(steps));
                    options.cpusvn = steps.ok_or(format!("`{word}` needs -9 to 9"))?;
                }
                #[cfg(feature = "test-hooks")]
                ("host-words", None) => options.host_words = true,
                ("wild-exits", None) => options.wild_exits = true,
                ("no-pkeys", None) => options.no_pkeys = true,
                ("no-cpuid-faulting", None) => options.no_cpuid_faulting = true,
                ("no-sgx2", None) => options.no_sgx2 = true,
                ("no-exinfo", None) => options.no_exinfo = true,
                ("no-aex-notify", None) => options.no_aex_notify = true,
                ("no-pkru", None) => options.no_pkru = true,
                ("noexec-dev", None) => options.noexec_dev = true,
                _ => return Err(format!("`{word}` is not a simulator mode")),
            }
        }
        let refines_aex = options.aex_signal.is_some()
            || options.aex_focus.is_some()
            || options.aex_each.is_some();
        if refines_aex && options.aex_seed.is_none() {
            return Err("`aex-signal`, `aex-focus` and `aex-each` need `aex=SEED`".to_owned());
        }
        Ok(options)
    }
}
