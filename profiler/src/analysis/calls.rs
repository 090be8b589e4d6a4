//! One pass over all the OCALLs. What it keeps grows with the program's code and threads, not its calls.

use super::charges::{Ledger, OWN_WORK, service_in_words};
use super::durations::Durations;
use super::families::{self, READS, SYNCS, WRITES};
use super::tables::{Run, Target, Thread, each_row, newer_columns, number, optional};
use crate::Result;
use rusqlite::{Connection, Row};
use std::collections::{BTreeMap, HashMap};

/// In nanoseconds.
pub const SHORT: [u64; 3] = [1000, 5000, 10_000];
pub const CLOSE: [u64; 4] = [1000, 5000, 10_000, 20_000];
pub const SLICES: usize = 300;
const MOST_TIMELINES: usize = 60;
const MOST_POINTS: usize = 1000;
/// A longer wait is worth a sleep, however slow the wake-up is.
const LONGEST_SHORT_WAIT: u64 = 100_000;

/// A call on a pipe or the like that takes longer has waited for the other end.
const LONGEST_WORK: u64 = 100_000;
/// The same for a read or a write whose target is not known.
const LONGEST_UNKNOWN_WORK: u64 = 1_000_000;

/// All calls of one name.
#[derive(Default)]
pub struct Kind {
    pub name: String,
    pub is_waiting: bool,
    /// It is no OCALL's name, but stands for the host's services that have one cause.
    pub is_cause: bool,
    pub count: u64,
    pub exitless: u64,
    pub bytes: u64,
    pub aex: u64,
    /// Of those that returned.
    pub durations: Durations,
    pub waiting: u64,
    /// The start and the duration of every `stride`th.
    pub points: Vec<[u64; 2]>,
    stride: u64,
}

/// Those of them that one function makes.
#[derive(Default)]
pub struct Site {
    pub kind: usize,
    /// The kind under which reports for people show it.
    pub shown: usize,
    pub function: usize,
    /// One of that function's.
    pub place: u64,
    pub count: u64,
    pub time: u64,
    pub bytes: u64,
    pub exits: u64,
    /// Of the exits, by [`SHORT`].
    pub short: [u64; 3],
    pub pages_removed: u64,
    pub short_sleeps: u64,
    /// What those were waiting for, and how long their threads took to come back after that.
    pub waited: u64,
    pub overslept: u64,
}

/// How often one site's call comes straight before another's.
#[derive(Default)]
pub struct Pair {
    pub count: u64,
    /// By the first of [`CLOSE`] that the gap is under.
    pub gaps: [u64; 4],
}

#[derive(Default)]
pub struct Activity {
    pub first_start: u64,
    pub serving: u64,
    pub waiting: u64,
    pub exitless: u64,
    /// For the first threads: the time of those two in each of the run's [`SLICES`].
    pub slices: Vec<[u64; 2]>,
    /// The site, the end and whether it was an exit.
    previous: Option<(usize, u64, bool)>,
}

#[derive(Default)]
pub struct Calls {
    pub kinds: Vec<Kind>,
    pub sites: Vec<Site>,
    pub pairs: HashMap<[usize; 2], Pair>,
    pub by_thread: HashMap<u64, Activity>,
    /// By the new thread's id in the kernel: the site that made it, and how long that took.
    pub spawns: HashMap<u64, (usize, u64)>,
    pub pages_added: u64,
    /// From one exit's end to the next one's start.
    pub gaps: Durations,
    kind_by_name: HashMap<String, usize>,
    site_by_key: HashMap<[usize; 3], usize>,
}

impl Kind {
    fn add(&mut self, call: &Ocall) {
        (self.count, self.exitless) = (self.count + 1, self.exitless + u64::from(!call.is_exit));
        (self.bytes, self.aex) = (self.bytes + call.bytes, self.aex + call.aex);
        if !call.has_returned {
            return;
        }
        if self.durations.count.is_multiple_of(self.stride) {
            self.points.push([call.start, call.duration]);
        }
        if self.points.len() == MOST_POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
            self.stride *= 2;
        }
        self.durations.add(call.duration);
        self.waiting += if call.is_waiting { call.duration } else { 0 };
    }
}

/// A row of `ocalls`.
struct Ocall<'a> {
    name: &'a str,
    /// The program's call or fault behind it, or else what it is for.
    cause: &'a str,
    /// For one that only serves the other threads.
    role: Option<&'a str>,
    thread: u64,
    place: u64,
    target: u64,
    start: u64,
    duration: u64,
    has_returned: bool,
    bytes: u64,
    aex: u64,
    is_exit: bool,
    is_waiting: bool,
}

impl<'a> Ocall<'a> {
    fn read(row: &'a Row, threads: &'a BTreeMap<u64, Thread>, run: &Run) -> rusqlite::Result<Self> {
        let (thread, start, returned) = (number(row, 0)?, number(row, 1)?, optional(row, 2)?);
        let (name, place, owner) =
            (row.get_ref(3)?.as_str()?, number(row, 5)?, threads.get(&thread));
        let cause = row.get_ref(4)?.as_str_or_null()?.unwrap_or(match families::is_service(name) {
            _ if run.is_debug && place == 0 => OWN_WORK,
            true => service_in_words(name),
            false => name,
        });
        Ok(Self {
            name,
            cause,
            role: owner.and_then(|it| it.role.as_deref()),
            thread,
            place,
            target: number(row, 13)?,
            start,
            duration: returned.or(owner.map(|it| it.end)).unwrap_or(start).saturating_sub(start),
            has_returned: returned.is_some(),
            bytes: number(row, 7)?,
            aex: number(row, 8)?,
            is_exit: number(row, 9)? == 0,
            is_waiting: false,
        })
    }

    fn moves_bytes(&self) -> bool {
        READS.contains(&self.name) || WRITES.contains(&self.name)
    }

    /// For one that need not wait. The host cannot tell, so its duration decides.
    fn has_waited(&self, target: Option<&Target>) -> bool {
        match (self.name, target) {
            ("ServeRequests", _) => true,
            _ if self.duration <= LONGEST_WORK => false,
            ("ReceiveReply", _) => self.role.is_some() || families::may_wait(self.cause),
            (_, Some(target)) if target.is_stream() => true,
            ("Stream", _) => true,
            (_, None) if self.moves_bytes() => self.duration > LONGEST_UNKNOWN_WORK,
            (name, _) => families::may_wait(name),
        }
    }

    fn charge(&self, ledger: &mut Ledger) {
        let account = ledger.account(self.cause, self.place, self.target);
        *(if self.is_waiting { &mut account.waiting } else { &mut account.host }) += self.duration;
        account.exits += u64::from(self.is_exit);
        account.exitless += if self.is_exit { 0 } else { self.duration };
        if self.name == self.cause {
            let bytes = if self.moves_bytes() { self.bytes } else { 0 };
            account.forwarded = [account.forwarded[0] + 1, account.forwarded[1] + bytes];
        }
    }
}

impl Activity {
    fn add(&mut self, [start, end]: [u64; 2], is_waiting: bool, run_duration: u64) {
        if self.first_start == 0 {
            self.first_start = start;
        }
        *(if is_waiting { &mut self.waiting } else { &mut self.serving }) += end - start;
        let width = run_duration.div_ceil(SLICES as u64);
        let covered = self
            .slices
            .iter_mut()
            .zip(0..)
            .skip((start / width) as usize)
            .take_while(|(_, at)| at * width < end);
        for (slice, at) in covered {
            slice[usize::from(is_waiting)] += end.min((at + 1) * width) - start.max(at * width);
        }
    }
}

impl Calls {
    pub fn read(
        database: &Connection,
        threads: &BTreeMap<u64, Thread>,
        ledger: &mut Ledger,
        run: &Run,
    ) -> Result<Self> {
        let mut calls = Self::default();
        for id in threads.keys().take(MOST_TIMELINES) {
            calls.by_thread.entry(*id).or_default().slices = vec![[0; 2]; SLICES];
        }
        let target = newer_columns(database, "ocalls", &["target"])?;
        let query = format!("SELECT thread, start, end, name, cause, place, result, bytes, aex, exitless, added, removed, time, {target}
            FROM ocalls LEFT JOIN pages ON pages.ocall = id LEFT JOIN wakeups ON wakeups.ocall = id ORDER BY id");
        each_row(database, &query, |row| {
            Ok(calls.add(row, Ocall::read(row, threads, run)?, ledger, run.duration)?)
        })?;
        Ok(calls)
    }

    fn kind_of(&mut self, name: &str, is_cause: bool) -> usize {
        self.kind_by_name.get(name).copied().unwrap_or_else(|| {
            self.kinds.push(Kind {
                name: name.into(),
                is_waiting: families::only_waits(name),
                is_cause,
                stride: 1,
                ..Kind::default()
            });
            *self.kind_by_name.entry(name.into()).or_insert(self.kinds.len() - 1)
        })
    }

    fn site_of(&mut self, call: &Ocall, function: usize) -> usize {
        let kind = self.kind_of(call.name, false);
        let shown = match call.role {
            _ if !families::is_service(call.name) => kind,
            Some(role) => self.kind_of(&format!("the {role} thread"), true),
            None if call.cause.contains(' ') => self.kind_of(call.cause, true),
            None => self.kind_of(&format!("for {}", call.cause), true),
        };
        let site = *self.site_by_key.entry([kind, shown, function]).or_insert(self.sites.len());
        if site == self.sites.len() {
            self.sites.push(Site { kind, shown, function, place: call.place, ..Site::default() });
        }
        site
    }

    fn add(
        &mut self,
        row: &Row,
        mut call: Ocall,
        ledger: &mut Ledger,
        run_duration: u64,
    ) -> rusqlite::Result<()> {
        let index = self.site_of(&call, ledger.places.function_of(call.place));
        let Ocall { thread, start, duration, bytes, is_exit, .. } = call;
        let (site, activity) = (&mut self.sites[index], self.by_thread.entry(thread).or_default());
        let (target, end) = (ledger.targets.get(&call.target), start + duration);
        // A sync sleeps while the service thread writes its mapped pages back.
        call.is_waiting = self.kinds[site.kind].is_waiting && !SYNCS.contains(&call.cause)
            || call.has_waited(target.map(|it| &**it));

        self.kinds[site.kind].add(&call);
        if site.shown != site.kind {
            self.kinds[site.shown].add(&call);
        }
        activity.add([start, end], call.is_waiting, run_duration);
        activity.exitless += if is_exit { 0 } else { duration };
        self.pages_added += number(row, 10)?;
        site.pages_removed += number(row, 11)?;
        if !call.has_returned {
            return Ok(());
        }
        if call.role.is_none() {
            call.charge(ledger);
        }
        (site.count, site.time, site.bytes) =
            (site.count + 1, site.time + duration, site.bytes + bytes);
        site.exits += u64::from(is_exit);
        (site.short.iter_mut().zip(SHORT))
            .for_each(|(count, limit)| *count += u64::from(is_exit && duration < limit));
        if let Some(woken) = optional(row, 12)?
            .map(|time| time.clamp(start, end))
            .filter(|time| time - start < LONGEST_SHORT_WAIT)
            .filter(|_| call.is_waiting && call.role.is_none())
        {
            (site.short_sleeps, site.waited, site.overslept) =
                (site.short_sleeps + 1, site.waited + woken - start, site.overslept + end - woken);
        }
        if matches!(call.name, "Spawn" | "Fork") {
            self.spawns.insert(number(row, 6)?, (index, duration));
        }
        if let Some((before, its_end, was_exit)) = activity.previous.replace((index, end, is_exit))
        {
            let (pair, gap) =
                (self.pairs.entry([before, index]).or_default(), start.saturating_sub(its_end));
            pair.count += 1;
            CLOSE.iter().position(|limit| gap < *limit).inspect(|at| pair.gaps[*at] += 1);
            if was_exit && is_exit {
                self.gaps.add(gap);
            }
        }
        Ok(())
    }
}
