//! One pass over all the OCALLs. What it keeps grows with the program's code and threads, not its calls.

use super::durations::Durations;
use super::tables::{Places, Thread, each_row, number, optional};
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

const WAITING: &str = "Sleep AwaitUnlock WaitSignal PublicFutex wait4 waitid poll ppoll select pselect6 epoll_wait \
    epoll_pwait epoll_pwait2 nanosleep clock_nanosleep accept accept4";

/// All calls of one name.
#[derive(Default)]
pub struct Kind {
    pub name: String,
    pub is_waiting: bool,
    pub count: u64,
    pub exitless: u64,
    pub bytes: u64,
    pub aex: u64,
    /// Of those that returned.
    pub durations: Durations,
    /// The start and the duration of every `stride`th.
    pub points: Vec<[u64; 2]>,
    stride: u64,
}

/// Those of them that one function makes.
#[derive(Default)]
pub struct Site {
    pub kind: usize,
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
    site_by_key: HashMap<[usize; 2], usize>,
}

impl Kind {
    fn add_point(&mut self, point: [u64; 2]) {
        if self.durations.count.is_multiple_of(self.stride) {
            self.points.push(point);
        }
        if self.points.len() == MOST_POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
            self.stride *= 2;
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
        places: &Places,
        duration: u64,
    ) -> Result<Self> {
        let mut calls = Self::default();
        for id in threads.keys().take(MOST_TIMELINES) {
            calls.by_thread.entry(*id).or_default().slices = vec![[0; 2]; SLICES];
        }
        let query = "SELECT thread, start, end, name, cause, place, result, bytes, aex, exitless, added, removed, time
            FROM ocalls LEFT JOIN pages ON pages.ocall = id LEFT JOIN wakeups ON wakeups.ocall = id ORDER BY id";
        each_row(database, query, |row| Ok(calls.add(row, threads, places, duration)?))?;
        Ok(calls)
    }

    fn site_of(&mut self, row: &Row, places: &Places) -> rusqlite::Result<usize> {
        let (name, place) = (row.get_ref(3)?.as_str()?, number(row, 5)?);
        let kind = self.kind_by_name.get(name).copied().unwrap_or_else(|| {
            self.kinds.push(Kind {
                name: name.into(),
                is_waiting: WAITING.split(' ').any(|it| it == name),
                stride: 1,
                ..Kind::default()
            });
            *self.kind_by_name.entry(name.into()).or_insert(self.kinds.len() - 1)
        });
        let function = places.function_of(place);
        let site = *self.site_by_key.entry([kind, function]).or_insert(self.sites.len());
        if site == self.sites.len() {
            self.sites.push(Site { kind, function, place, ..Site::default() });
        }
        Ok(site)
    }

    fn add(
        &mut self,
        row: &Row,
        threads: &BTreeMap<u64, Thread>,
        places: &Places,
        run_duration: u64,
    ) -> rusqlite::Result<()> {
        let (index, thread, start) = (self.site_of(row, places)?, number(row, 0)?, number(row, 1)?);
        let (returned, bytes, is_exit) = (optional(row, 2)?, number(row, 7)?, number(row, 9)? == 0);
        let end = returned.or_else(|| Some(threads.get(&thread)?.end)).unwrap_or(start).max(start);
        let (site, activity) = (&mut self.sites[index], self.by_thread.entry(thread).or_default());
        let (kind, duration) = (&mut self.kinds[site.kind], end - start);

        (kind.count, kind.exitless) = (kind.count + 1, kind.exitless + u64::from(!is_exit));
        (kind.bytes, kind.aex) = (kind.bytes + bytes, kind.aex + number(row, 8)?);
        activity.add([start, end], kind.is_waiting, run_duration);
        activity.exitless += if is_exit { 0 } else { duration };
        self.pages_added += number(row, 10)?;
        site.pages_removed += number(row, 11)?;
        if returned.is_none() {
            return Ok(());
        }
        kind.add_point([start, duration]);
        kind.durations.add(duration);
        (site.count, site.time, site.bytes) =
            (site.count + 1, site.time + duration, site.bytes + bytes);
        site.exits += u64::from(is_exit);
        (site.short.iter_mut().zip(SHORT))
            .for_each(|(count, limit)| *count += u64::from(is_exit && duration < limit));
        if let Some(woken) = optional(row, 12)?
            .map(|time| time.clamp(start, end))
            .filter(|time| time - start < LONGEST_SHORT_WAIT)
        {
            (site.short_sleeps, site.waited, site.overslept) =
                (site.short_sleeps + 1, site.waited + woken - start, site.overslept + end - woken);
        }
        if matches!(&kind.name[..], "Spawn" | "Fork") {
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
