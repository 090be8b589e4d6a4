//! What each of the program's calls and faults costs, with all that Ratel does for it.
//!
//! The caller waits while the coordinator works, so that work is in its time too.

use super::families::{self, CLONES, COPIES, READS, WRITES};
use super::tables::{Places, Target, Targets, Thread, each_row, newer_columns, number};
use crate::units::{counted, size};
use crate::{Result, names};
use rusqlite::Connection;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

/// In place of a call, for what no call has caused: mostly the start and the end of a process.
pub const OWN_WORK: &str = "Ratel's own work";
/// Kinds of target that only the analysis has.
pub const CHILD: &str = "child";
pub const SEVERAL: &str = "several";

/// Times are in nanoseconds.
#[derive(Clone, Default)]
pub struct Charge {
    pub call: Rc<str>,
    pub target: Option<Rc<Target>>,
    /// Its function's index, and one of that function's places.
    pub function: usize,
    pub place: u64,
    /// 0 if the profile does not say.
    pub count: u64,
    pub bytes: u64,
    /// Without the waiting.
    pub time: f64,
    pub waiting: f64,
}

/// What the tables say of one call on one target from one function.
#[derive(Default)]
pub struct Account {
    place: u64,
    /// By the tallies' detail: the count, the bytes and the time.
    tallies: BTreeMap<u64, [u64; 3]>,
    /// The OCALLs that are the call itself, and their bytes.
    pub forwarded: [u64; 2],
    pub host: u64,
    pub exitless: u64,
    pub exits: u64,
    pub waiting: u64,
    /// The time that samples give it in the translator and in the runtime.
    sampled: [u64; 2],
}

/// The call, the target and the function.
type Key = (Rc<str>, Option<Rc<Target>>, usize);

/// Collects the accounts.
pub struct Ledger<'a> {
    pub places: &'a Places,
    pub targets: &'a Targets,
    calls: HashMap<Rc<str>, Rc<str>>,
    accounts: HashMap<Key, Account>,
}

#[derive(Default)]
pub struct Charges {
    pub all: Vec<Charge>,
    /// By the file and the page's number: how often a process asked for it, and for how long.
    pub shared_pages: BTreeMap<(Rc<Target>, u64), (u64, f64)>,
}

impl<'a> Ledger<'a> {
    pub fn new(places: &'a Places, targets: &'a Targets) -> Self {
        Self { places, targets, calls: HashMap::new(), accounts: HashMap::new() }
    }

    pub fn account(&mut self, call: &str, place: u64, target: u64) -> &mut Account {
        let call =
            self.calls.get(call).cloned().unwrap_or_else(|| {
                self.calls.entry(call.into()).or_insert_with_key(Rc::clone).clone()
            });
        let key = (call, self.targets.get(&target).cloned(), self.places.function_of(place));
        self.accounts.entry(key).or_insert_with(|| Account { place, ..Account::default() })
    }

    pub fn read_tallies(&mut self, database: &Connection) -> Result<()> {
        if !database.table_exists(None, "tallies")? {
            return Ok(());
        }
        let query = "SELECT name, place, target, detail, count, bytes, time FROM tallies";
        each_row(database, query, |row| {
            let account = self.account(&row.get::<_, String>(0)?, number(row, 1)?, number(row, 2)?);
            let sums = account.tallies.entry(number(row, 3)?).or_default();
            for (sum, column) in sums.iter_mut().zip(4..) {
                *sum = sum.saturating_add(number(row, column)?);
            }
            Ok(())
        })
    }

    pub fn read_samples(&mut self, database: &Connection, interval: u64) -> Result<()> {
        let newer = newer_columns(database, "samples", &["cause", "place", "target"])?;
        each_row(database, &format!("SELECT {newer}, state FROM samples"), |row| {
            if let Some(cause) = row.get::<_, Option<String>>(0)? {
                let at = usize::from(row.get::<_, String>(3)? != "translator");
                self.account(&cause, number(row, 1)?, number(row, 2)?).sampled[at] += interval;
            }
            Ok(())
        })
    }

    /// `transition` is what an exit and the next entry cost.
    pub fn close(self, threads: &BTreeMap<u64, Thread>, transition: f64) -> Charges {
        let firsts = threads.values().filter(|it| it.pid == it.tid);
        let programs = HashMap::<_, _>::from_iter(firsts.map(|it| (it.pid, it.program.as_ref())));
        let other_threads = HashSet::<_>::from_iter(
            threads.values().filter(|it| it.pid != it.tid).map(|it| it.tid),
        );
        let child = |id: u64| {
            let kind = if other_threads.contains(&id) { "thread" } else { CHILD };
            let name = programs.get(&id).copied().flatten().cloned().unwrap_or_default();
            (id != 0).then(|| Rc::new(Target { name, kind: kind.into(), ..Target::default() }))
        };
        let mut charges = Charges::default();
        for ((call, target, function), account) in self.accounts {
            let whole = Charge { call, target, function, ..account.charge(transition) };
            let whole = Charge { time: whole.time + whole.cost_of_faulting(transition), ..whole };
            let parts = account.split(&whole);
            match (&*whole.call, &whole.target) {
                (call, _) if (CLONES.contains(&call) || call == "wait4") && whole.count > 0 => {
                    charges
                        .all
                        .extend(parts.map(|(id, part)| Charge { target: child(id), ..part }));
                    continue;
                }
                (names::SHARED_PAGE, Some(file)) => {
                    for (page, part) in parts {
                        let sums = charges.shared_pages.entry((file.clone(), page)).or_default();
                        *sums = (sums.0 + part.count, sums.1 + part.time);
                    }
                }
                _ => drop(parts),
            }
            charges.all.push(whole);
        }
        charges.all.retain(|it| it.count > 0 || it.place != 0 || it.time > 0.0);
        charges.all.sort_by(|one, other| {
            other.time.total_cmp(&one.time).then(one.place.cmp(&other.place))
        });
        charges
    }
}

impl Account {
    fn total(&self, at: usize) -> u64 {
        self.tallies.values().fold(0, |sum, it| it[at].saturating_add(sum))
    }

    fn charge(&self, transition: f64) -> Charge {
        let ([count, bytes, measured], [translating, runtime]) =
            ([0, 1, 2].map(|at| self.total(at)), self.sampled);
        // Without the enclave's own measure, its time is estimated. It spins while a helper works.
        let inside = match measured {
            0 => (runtime.saturating_sub(self.exitless) as f64).max(self.exits as f64 * transition),
            _ => measured.saturating_sub(self.waiting + self.host) as f64,
        };
        // A release image has no tallies, nor has a profile of an earlier release.
        let [count, bytes] = if count > 0 { [count, bytes] } else { self.forwarded };
        let (time, waiting) = ((self.host + translating) as f64 + inside, self.waiting as f64);
        Charge { place: self.place, count, bytes, time, waiting, ..Charge::default() }
    }

    /// Shares a charge out among the details, by their time, or on SGX1 by their counts.
    fn split<'a>(&'a self, whole: &'a Charge) -> impl Iterator<Item = (u64, Charge)> + 'a {
        let by = if self.total(2) > 0 { 2 } else { 0 };
        let total = self.total(by).max(1) as f64;
        self.tallies.iter().map(move |(detail, sums)| {
            let [time, waiting] =
                [whole.time, whole.waiting].map(|it| it * sums[by] as f64 / total);
            (*detail, Charge { count: sums[0], bytes: sums[1], time, waiting, ..whole.clone() })
        })
    }
}

impl Charge {
    /// A fault leaves the enclave and comes back twice before the runtime sees it.
    fn cost_of_faulting(&self, transition: f64) -> f64 {
        let is_fault =
            [names::PAGE_FAULT, names::SHARED_PAGE, names::CODE_WRITE].contains(&&*self.call);
        if is_fault { 2.0 * self.count as f64 * transition } else { 0.0 }
    }

    pub fn is(&self, calls: &[&str]) -> bool {
        calls.contains(&&*self.call)
    }

    pub fn is_on(&self, test: impl FnOnce(&Target) -> bool) -> bool {
        self.target.as_deref().is_some_and(test)
    }

    /// Several as one, with the first's call and target, and the first place that is known.
    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let add = |sum: Self, other: &Self| Self {
            count: sum.count.saturating_add(other.count),
            bytes: sum.bytes.saturating_add(other.bytes),
            time: sum.time + other.time,
            waiting: sum.waiting + other.waiting,
            place: if sum.place == 0 { other.place } else { sum.place },
            ..sum
        };
        let mut all = all.into_iter();
        let first = all.next().cloned().unwrap_or_default();
        all.fold(first, add)
    }

    /// The same for charges of one call that each have another target.
    pub fn spread(all: &[Self]) -> Self {
        let example = all.iter().find_map(|it| it.target.as_ref()).map(|it| it.label());
        let name = format!(
            "{} such as {}",
            counted(all.len() as u64, "target"),
            example.unwrap_or_default()
        );
        let target = Rc::new(Target { name, kind: SEVERAL.into(), ..Target::default() });
        if let [only] = all {
            only.clone()
        } else {
            Self { target: Some(target), ..Self::sum(all) }
        }
    }

    /// Such as "5,000 appends of 40 bytes to data/log".
    pub fn describe(&self) -> String {
        let call = &*self.call;
        let (noun, preposition) = match call {
            _ if self.is(&WRITES) && self.is_on(|it| it.appends) => ("append", "to"),
            _ if self.is(&WRITES) => ("write", "to"),
            _ if self.is(&COPIES) => (&format!("write# by {call}")[..], "to"),
            _ if self.is(&READS) && call != "getdents64" => ("read", "from"),
            _ if self.is(&CLONES) && self.is_on(|it| it.kind == CHILD) => ("fork", "to run"),
            _ if self.is(&families::EXECS) => ("exec", "of"),
            "fsync" | "fdatasync" => ("sync", "of"),
            "open" | "openat" | "openat2" => ("open", "of"),
            "wait4" => ("wait", "for"),
            names::PAGE_FAULT => (call, "in"),
            names::SHARED_PAGE => ("request# for a shared page", "of"),
            names::CODE_WRITE => ("write# to a page with code", "in"),
            names::CODE_CHANGE => ("change# to translated code", "in"),
            _ if call.contains(' ') => return call.into(),
            _ => (&format!("call# of {call}")[..], "on"),
        };
        let each = match self.bytes.checked_div(self.count).unwrap_or(0) {
            0 => String::new(),
            bytes @ ..1024 => format!(" of {}", counted(bytes, "byte")),
            bytes => format!(" of {}", size(bytes as f64)),
        };
        let target = self.target.as_ref().map(|it| match preposition {
            "to run" if it.name.is_empty() => String::new(),
            _ => format!(" {preposition} {}", it.label()),
        });
        let synced = if self.is(&WRITES) && self.is_on(|it| it.syncs) { "synced " } else { "" };
        let what = counted(self.count, &format!("{synced}{noun}"));
        format!("{what}{each}{}", target.unwrap_or_default())
    }
}

/// For a release image, which does not tell the host what its OCALLs are for.
pub fn service_in_words(ocall: &str) -> &'static str {
    match ocall {
        "FileSteps" => "work on encrypted or trusted files",
        "SendRequest" | "ReceiveReply" | "ServeRequests" => "requests to the coordinator",
        "Fork" | "EndVfork" | "Send" | "Receive" | "HangUp" | "StartCoordinator" => "new processes",
        "Protect" | "Restrict" | "Retype" | "Remove" => "changes to pages",
        "OpenView" | "ReadView" | "WriteView" | "SyncView" | "CloseView" => "mapped files",
        "Sleep" | "Wake" | "Yield" | "AwaitUnlock" | "Unlocked" => "sleeps and wake-ups",
        "Stream" => "private pipes and sockets",
        _ => OWN_WORK,
    }
}

impl Charges {
    /// The sums of those that have the same key, the costliest first. `None` leaves one out.
    pub fn grouped<'a, K: Ord>(&'a self, key: impl Fn(&'a Charge) -> Option<K>) -> Vec<Charge> {
        let mut groups = BTreeMap::<K, Vec<&Charge>>::new();
        for (key, charge) in self.all.iter().filter_map(|it| Some((key(it)?, it))) {
            groups.entry(key).or_default().push(charge);
        }
        let mut sums = Vec::from_iter(groups.into_values().map(Charge::sum));
        sums.sort_by(|one, other| other.time.total_cmp(&one.time));
        sums
    }

    pub fn sum(&self, test: impl Fn(&Charge) -> bool) -> Charge {
        Charge::sum(self.all.iter().filter(|it| test(it)))
    }

    /// One for each call and target.
    pub fn by_target(&self) -> Vec<Charge> {
        self.grouped(|it| Some((&it.call, &it.target)))
    }

    /// The same for people: the targets that each have under a tenth of a call's cost are as one.
    pub fn overview(&self) -> Vec<Charge> {
        let (mut all, mut shown) = (self.by_target(), Vec::new());
        all.sort_by(|one, other| one.call.cmp(&other.call));
        for group in all.chunk_by(|one, other| one.call == other.call) {
            let least = Charge::sum(group).time / 10.0;
            let (large, small) = group.split_at(group.partition_point(|it| it.time >= least));
            shown.extend(
                large.iter().cloned().chain((!small.is_empty()).then(|| Charge::spread(small))),
            );
        }
        shown.sort_by(|one, other| other.time.total_cmp(&one.time));
        shown
    }
}
