//! All that the reports and findings need to know of a profile.

pub(crate) mod calls;
pub(crate) mod charges;
pub(crate) mod durations;
pub(crate) mod families;
pub(crate) mod tables;

use crate::Result;
use calls::{Calls, Kind};
use charges::{Charges, Ledger};
use ratel_driver::costs::{self, Cost};
use rusqlite::Connection;
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use tables::{Places, Run, Target, Thread, all_rows, each_row, number};

/// In nanoseconds: what an exit and the next entry can cost at the least and at the most.
const TRANSITION: (f64, f64) = (200.0, 20_000.0);

/// The time of all threads, in nanoseconds.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Time {
    pub program: f64,
    pub translating: f64,
    /// With the transitions.
    pub runtime: f64,
    /// Inside, in a release image or a thread that has no sample.
    pub unsampled: f64,
    /// For new threads and enclaves.
    pub setup: f64,
    pub host: f64,
    pub waiting: f64,
}

impl Time {
    pub fn parts(self) -> [(&'static str, f64); 7] {
        [
            ("the program", self.program),
            ("translating", self.translating),
            ("the runtime and transitions", self.runtime),
            ("inside, not sampled", self.unsampled),
            ("building enclaves", self.setup),
            ("the host's work", self.host),
            ("waiting", self.waiting),
        ]
    }
}

#[derive(Default)]
pub struct Samples {
    /// The program's, the translator's and the runtime's.
    pub by_thread: HashMap<u64, [u64; 3]>,
    /// Functions, from the outermost.
    pub stacks: BTreeMap<Vec<usize>, u64>,
    /// By the innermost function: how many, and one of their places.
    pub by_function: HashMap<usize, (u64, u64)>,
    /// The same, by the innermost function that a perf map names.
    by_mapped_function: HashMap<usize, (u64, u64)>,
}

pub struct Analysis {
    pub(crate) run: Run,
    pub(crate) threads: BTreeMap<u64, Thread>,
    /// The path of each that a process ran.
    pub(crate) programs: Vec<String>,
    pub(crate) places: Places,
    pub(crate) calls: Calls,
    pub(crate) charges: Charges,
    pub(crate) samples: Samples,
    pub(crate) time: Time,
    /// What an exit and the next entry cost in this run, in nanoseconds.
    pub(crate) transition: f64,
    /// Times, and the bytes of all processes.
    pub(crate) working_set: Vec<[u64; 2]>,
    /// Pages in and out, if the kernel has shown them.
    pub(crate) epc_paging: Option<[u64; 2]>,
    /// The kind, the rule, and whether it was used.
    pub(crate) allowed: Vec<(String, String, bool)>,
    pub(crate) costs: Option<costs::Counts>,
}

impl Samples {
    fn read(database: &Connection, places: &Places) -> Result<Self> {
        let mut samples = Self::default();
        each_row(database, "SELECT thread, state, stack FROM samples", |row| {
            let state: String = row.get(1)?;
            let at = ["program", "translator"].iter().position(|it| *it == state).unwrap_or(2);
            samples.by_thread.entry(number(row, 0)?).or_default()[at] += 1;
            let stack: Vec<u64> =
                serde_json::from_str(&row.get::<_, String>(2)?).unwrap_or_default();
            if let Some(&innermost) = stack.first() {
                *samples
                    .stacks
                    .entry(stack.iter().rev().map(|id| places.function_of(*id)).collect())
                    .or_default() += 1;
                samples
                    .by_function
                    .entry(places.function_of(innermost))
                    .or_insert((0, innermost))
                    .0 += 1;
            }
            if let Some(&place) = stack.iter().find(|it| places.is_mapped[places.function_of(**it)])
            {
                let function = places.function_of(place);
                samples.by_mapped_function.entry(function).or_insert((0, place)).0 += 1;
            }
            Ok(())
        })?;
        Ok(samples)
    }

    /// Each with its samples and a place, the busiest first.
    pub fn functions(&self) -> Vec<(u64, u64)> {
        busiest_first(&self.by_function)
    }

    /// The same for the functions of perf maps, each with the native code that it calls.
    pub fn mapped_functions(&self) -> Vec<(u64, u64)> {
        busiest_first(&self.by_mapped_function)
    }
}

fn busiest_first(by_function: &HashMap<usize, (u64, u64)>) -> Vec<(u64, u64)> {
    let mut all = Vec::from_iter(by_function.values().copied());
    all.sort_unstable_by(|one, other| other.cmp(one));
    all
}

fn read_costs(database: &Connection) -> Result<Option<costs::Counts>> {
    if !database.table_exists(None, "costs")? {
        return Ok(None);
    }
    let rows: HashMap<String, u64> =
        all_rows(database, "SELECT * FROM costs", |row| Ok((row.get(0)?, number(row, 1)?)))?;
    let counts = Cost::ALL.map(|cost| rows.get(cost.name_and_price().0).copied().unwrap_or(0));
    Ok((!rows.is_empty()).then_some(costs::Counts(counts)))
}

impl Analysis {
    /// For a run on the simulator: how long it might take on hardware, in nanoseconds.
    pub(crate) fn estimate_for_hardware(&self) -> Option<f64> {
        let counts = self.costs.filter(|_| self.run.backend == "sim")?;
        let simulated = counts.0[Cost::Exits as usize] as f64 * self.transition;
        Some(self.run.duration as f64 + (counts.nanoseconds_on_hardware() - simulated).max(0.0))
    }

    /// `epc_bytes` is for another machine than that of the run.
    pub fn of(database: &Connection, epc_bytes: Option<u64>) -> Result<Self> {
        let (mut run, places) = (Run::read(database)?, Places::read(database)?);
        run.epc_bytes = epc_bytes.or(run.epc_bytes);
        let threads = Thread::read_all(database, &run)?;
        let targets = Target::read_all(database)?;
        let mut ledger = Ledger::new(&places, &targets);
        let calls = Calls::read(database, &threads, &mut ledger, &run)?;
        ledger.read_tallies(database)?;
        ledger.read_samples(database, run.sample_interval)?;
        let two = |row: &rusqlite::Row| Ok([number(row, 0)?, number(row, 1)?]);
        let paging =
            database.query_one("SELECT sum(paged_in), sum(paged_out) FROM epc_paging", [], two)?;
        // Where the program does next to nothing between two exits, the gap is their cost.
        let [least_gap] = calls.gaps.percentiles([2]);
        let transition = least_gap.clamp(TRANSITION.0, TRANSITION.1);
        let mut analysis = Self {
            charges: ledger.close(&threads, transition),
            samples: Samples::read(database, &places)?,
            time: Time::default(),
            transition,
            working_set: all_rows(
                database,
                "SELECT time, sum(bytes) FROM working_set GROUP BY time",
                two,
            )?,
            epc_paging: run.sees_epc_paging.then_some(paging),
            allowed: all_rows(database, "SELECT * FROM allowed", |row| {
                Ok((row.get(0)?, row.get(1)?, row.get(2)?))
            })?,
            programs: all_rows(database, "SELECT path FROM programs", |row| row.get(0))?,
            costs: read_costs(database)?,
            run,
            threads,
            places,
            calls,
        };
        analysis.time = analysis.split_time();
        Ok(analysis)
    }

    /// The time outside is exact. That inside is split as the samples are. Ratel's own threads
    /// are left out, because the program's threads wait for them.
    fn split_time(&self) -> Time {
        let (mut time, mut inside, mut exitless) = (Time::default(), 0.0, 0.0);
        let threads = self.threads.iter().filter(|(_, thread)| thread.role.is_none());
        for (id, thread) in threads.clone() {
            let Some(activity) = self.calls.by_thread.get(id) else { continue };
            let entered = activity.first_start.clamp(thread.start, thread.end);
            time.setup += (entered - thread.start) as f64;
            (time.host, time.waiting) =
                (time.host + activity.serving as f64, time.waiting + activity.waiting as f64);
            inside +=
                (thread.end - entered).saturating_sub(activity.serving + activity.waiting) as f64;
            exitless += activity.exitless as f64;
        }
        let sampled = |at: usize| {
            (threads.clone().filter_map(|(id, _)| self.samples.by_thread.get(id)))
                .map(|counts| counts[at] * self.run.sample_interval)
                .sum::<u64>() as f64
        };
        // A thread spins in the runtime while its helper works.
        let shares = [sampled(0), sampled(1), (sampled(2) - exitless).max(0.0)];
        match shares.iter().sum::<f64>() {
            all if all > 0.0 && self.run.is_debug => {
                [time.program, time.translating, time.runtime] = shares.map(|it| inside * it / all)
            }
            _ => time.unsampled = inside,
        }
        time
    }

    /// Each OCALL under its own name.
    pub(crate) fn kinds(&self) -> Vec<&Kind> {
        self.costliest(|kind| !kind.is_cause)
    }

    /// The same for people, who know the host's services only by what they are for.
    pub(crate) fn shown_kinds(&self) -> Vec<&Kind> {
        self.costliest(|kind| kind.is_cause || !families::is_service(&kind.name))
    }

    /// A wait costs only its transitions.
    fn costliest(&self, test: impl Fn(&Kind) -> bool) -> Vec<&Kind> {
        let cost = |kind: &Kind| {
            (kind.count - kind.exitless) as f64 * self.transition + kind.durations.total
                - kind.waiting as f64
        };
        let mut kinds = Vec::from_iter(self.calls.kinds.iter().filter(|kind| test(kind)));
        kinds.sort_by(|one, other| cost(other).total_cmp(&cost(one)));
        kinds
    }

    pub(crate) fn counts(&self) -> Counts {
        let by_kind = |pick: fn(&Kind) -> u64| self.kinds().into_iter().map(pick).sum::<u64>();
        let by_thread = |pick: fn(&Thread) -> u64| self.threads.values().map(pick).sum::<u64>();
        Counts {
            processes: by_thread(|thread| (thread.pid == thread.tid).into()),
            ecalls: self.threads.len() as u64,
            ocalls: by_kind(|kind| kind.count),
            exitless: by_kind(|kind| kind.exitless)
                .saturating_sub(by_thread(|thread| thread.late_answers)),
            aex: by_kind(|kind| kind.aex) + by_thread(|thread| thread.last_aex),
            pages_accepted: self.calls.pages_added,
            pages_removed: self.calls.sites.iter().map(|site| site.pages_removed).sum(),
        }
    }

    /// Whether most children are made by `vfork`, or by `posix_spawn`, which works as that does.
    pub(crate) fn mostly_vforks(&self) -> bool {
        let count =
            |name| self.calls.kinds.iter().find(|it| it.name == name).map_or(0, |it| it.count);
        2 * count("EndVfork") > count("Fork")
    }

    pub(crate) fn largest_working_set(&self) -> Option<u64> {
        self.working_set.iter().map(|[_, bytes]| *bytes).max()
    }
}

#[derive(Serialize)]
pub(crate) struct Counts {
    pub processes: u64,
    pub ecalls: u64,
    pub ocalls: u64,
    pub exitless: u64,
    pub aex: u64,
    pub pages_accepted: u64,
    pub pages_removed: u64,
}
