//! Turns records into rows.

use super::RunInfo;
use super::memory::{self, PagingCounters};
use super::perf_maps::{PerfMaps, Sighting};
use super::places::Namer;
use crate::{Result, database, names};
use ratel_abi::ocall::Op;
use ratel_abi::profile::{Cause, Tally};
use ratel_host::profile::{self, Call, Event, Record, SAMPLE_INTERVAL, State, Target};
use rusqlite::{Connection, Params, params};
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use zerocopy::FromBytes;

/// Rows of `ocalls` for one statement.
const BATCH: usize = 32;
const COLUMNS: usize = 12;

struct Thread {
    pid: u32,
    mapper: u32,
    /// Since when it has been starting or ending.
    busy_since: Option<u64>,
    setup: Option<u64>,
    loading: u64,
    role: Option<&'static str>,
}

#[derive(Default)]
struct Process {
    pages_accepted: u64,
    exit: Option<u64>,
}

pub struct Writer {
    database: Connection,
    /// After the database, since closing any descriptor of the file ends SQLite's locks.
    _lock: File,
    facts: RunInfo,
    namer: Namer,
    perf_maps: PerfMaps,
    /// The run's first working directory.
    directory: Option<PathBuf>,
    /// A moment on the time-stamp counter, and on the clock of the records.
    first_moment: [u64; 2],
    paging: Option<PagingCounters>,
    /// Those that have not ended.
    threads: HashMap<u32, Thread>,
    processes: HashMap<u32, Process>,
    services: HashMap<u16, String>,
    /// With their ids.
    calls: Vec<(i64, Call)>,
    last_id: i64,
    damaged: u64,
    /// Only a debug enclave tells of this.
    pub has_seen_program: bool,
}

fn moment() -> [u64; 2] {
    [profile::ticks(), profile::now()]
}

fn unless_zero(id: u32) -> Option<u32> {
    Some(id).filter(|id| *id != 0)
}

/// What a call shows of a thread that runs no code of the program's.
fn role_of(call: &Call) -> Option<&'static str> {
    match Op::from_number(call.op.into())? {
        Op::ServeRequests => Some("coordinator"),
        Op::ReceiveReply if call.number == 1 => Some("service"),
        _ => None,
    }
}

fn is_forwarded(call: &Call) -> bool {
    matches!(Op::from_number(call.op.into()), Some(Op::Syscall | Op::WholeSyscall))
}

impl Writer {
    pub fn create(path: &Path, facts: RunInfo) -> Result<Self> {
        let (first_moment, (database, _lock)) = (moment(), database::create(path)?);
        let paging = facts.is_on_hardware.then(PagingCounters::open).flatten();
        let backend = if facts.is_on_hardware { "sgx" } else { "sim" };
        let epc = memory::epc_bytes().map(|bytes| bytes as i64);
        database.execute(
            "INSERT INTO run VALUES (?, ?, ?, ?, ?, ?, ?, ?, '', 0, 0, NULL)",
            params![
                facts.command,
                backend,
                facts.sgx,
                facts.is_debug,
                facts.allows_exitless,
                epc,
                paging.is_some(),
                SAMPLE_INTERVAL as i64
            ],
        )?;
        let services = (0..256)
            .filter_map(|op: u16| Some((op, format!("{:?}", Op::from_number(op.into())?))))
            .chain([(Call::NOT_BEGUN, "NotBegun".into())])
            .collect();
        let (namer, (threads, processes, calls)) =
            (Namer::new(facts.base_directory.clone()), Default::default());
        Ok(Self {
            perf_maps: PerfMaps::new(&database)?,
            directory: std::env::current_dir().ok().filter(|it| it.parent().is_some()),
            first_moment,
            database,
            _lock,
            facts,
            namer,
            paging,
            threads,
            processes,
            services,
            calls,
            last_id: 0,
            damaged: 0,
            has_seen_program: false,
        })
    }

    fn run(&self, statement: &str, values: impl Params) -> Result<()> {
        Ok(self.database.prepare_cached(statement)?.execute(values).map(drop)?)
    }

    fn time(&self, moment: u64) -> i64 {
        moment.saturating_sub(self.facts.start).min(1 << 62) as i64
    }

    /// Gives all that is lost so far.
    pub fn commit(&mut self, state: &str, now: u64, lost: u64, status: Option<i32>) -> Result<u64> {
        self.write_calls()?;
        let values = params![state, self.time(now), (lost + self.damaged) as i64, status];
        self.run(
            "UPDATE run SET state = ?, duration = ?, lost_events = ?, wait_status = ?",
            values,
        )?;
        self.database.execute_batch("COMMIT; BEGIN")?;
        Ok(lost + self.damaged)
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Call(call) => self.add_call(call),
            Record::Event(event) => self.add_event(event),
            Record::Damaged => {
                self.damaged += 1;
                Ok(())
            }
        }
    }

    fn set_role(&mut self, id: u32, role: &'static str) -> Result<()> {
        if self.threads.get_mut(&id).is_some_and(|thread| thread.role.replace(role).is_none()) {
            self.run("UPDATE threads SET role = ? WHERE id = ?", params![role, id])?;
        }
        Ok(())
    }

    fn add_call(&mut self, call: Call) -> Result<()> {
        self.last_id += 1;
        self.calls.push((self.last_id, call));
        let pid = self.threads.get(&call.thread).map_or(0, |thread| thread.pid);
        if let Some(role) = role_of(&call) {
            self.set_role(call.thread, role)?;
        }
        if call.op == Op::Fork as u16 && call.result > 0 {
            self.perf_maps.lineage.add(call.result as u32, call.start, Some(pid));
        }
        let process = self.processes.entry(pid).or_default();
        let added = call.pages_accepted.saturating_sub(process.pages_accepted);
        process.pages_accepted += added;
        if call.op == Op::Exit as u16 && call.end == 0 {
            // Its other threads have left no record of their end.
            process.exit = Some(call.start);
            let values = params![self.time(call.start), pid];
            self.run("UPDATE threads SET end = ?1 WHERE pid = ?2 AND end > ?1", values)?;
        }
        if added > 0 || call.pages_given_up > 0 {
            self.run(
                "INSERT INTO pages VALUES (?, ?, ?)",
                params![self.last_id, added as u32, call.pages_given_up],
            )?;
        }
        if call.woken_by != 0 {
            self.run(
                "INSERT INTO wakeups VALUES (?, ?, ?)",
                params![self.last_id, call.woken_by, self.time(call.woken_at)],
            )?;
        }
        if self.calls.len() == BATCH { self.write_calls() } else { Ok(()) }
    }

    fn write_calls(&mut self) -> Result<()> {
        let at_once = if self.calls.len() == BATCH { BATCH } else { 1 };
        let rows = vec!["(?,?,?,?,?,?,?,?,?,?,?,?)"; at_once].join(",");
        let mut statement =
            self.database.prepare_cached(&format!("INSERT INTO ocalls VALUES {rows}"))?;
        for batch in self.calls.chunks(at_once) {
            for (first, (id, call)) in (1..).step_by(COLUMNS).zip(batch) {
                let service = || self.services.get(&call.op).map_or("Unknown", String::as_str);
                let name =
                    if is_forwarded(call) { names::of_call(call.number.into()) } else { service() };
                let Cause { reason, target, place } = call.cause();
                let cause = names::of_reason(reason).filter(|it| *it != name);
                let (has_ended, [place, target]) =
                    (call.end != 0, [place, target].map(unless_zero));
                let (start, end) = (self.time(call.start), has_ended.then(|| self.time(call.end)));
                let (result, bytes) =
                    (has_ended.then_some(call.result), call.bytes.min(1 << 40) as i64);
                let values = params![
                    id,
                    call.thread,
                    start,
                    end,
                    name,
                    cause,
                    place,
                    result,
                    bytes,
                    call.aex,
                    call.is_exitless != 0,
                    target
                ];
                (first..)
                    .zip(values)
                    .try_for_each(|(at, value)| statement.raw_bind_parameter(at, value))?;
            }
            statement.raw_execute()?;
        }
        drop(statement);
        self.calls.clear();
        Ok(())
    }

    fn add_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::ThreadBegan { thread, pid, tid, mapper, time } => {
                if pid == tid {
                    self.processes.remove(&pid);
                }
                self.threads.insert(
                    thread,
                    Thread {
                        pid,
                        mapper,
                        busy_since: Some(time),
                        setup: None,
                        loading: 0,
                        role: None,
                    },
                );
                self.run(
                    "INSERT OR IGNORE INTO threads (id, pid, tid, start) VALUES (?, ?, ?, ?)",
                    params![thread, pid, tid, self.time(time)],
                )?;
            }
            Event::ThreadEnded { thread: id, time, aex, late }
                if let Some(thread) = self.threads.remove(&id) =>
            {
                let end = self
                    .processes
                    .get(&thread.pid)
                    .and_then(|process| process.exit)
                    .map_or(time, |exit| exit.min(time));
                let setup = thread.setup.map(|sum| {
                    sum.saturating_add(
                        thread.busy_since.map_or(0, |since| end.saturating_sub(since)),
                    ) as i64
                });
                let values = params![
                    self.time(end),
                    setup,
                    aex as u32,
                    late as u32,
                    thread.loading as i64,
                    id
                ];
                self.run("UPDATE threads SET end = ?, setup = ?, last_aex = ?, late_answers = ?, loading = ? WHERE id = ?", values)?;
            }
            Event::Phase { thread, time, is_working }
                if let Some(thread) = self.threads.get_mut(&thread) =>
            {
                let busy = thread.busy_since.map_or(0, |since| time.saturating_sub(since));
                if is_working && thread.setup.is_some() {
                    thread.loading = thread.loading.saturating_add(busy);
                }
                thread.setup = Some(thread.setup.unwrap_or(0).saturating_add(busy));
                thread.busy_since = (!is_working).then_some(time);
            }
            Event::ThreadEnded { .. } | Event::Phase { .. } => {}
            Event::Sample { thread, time, state, places, cause } => {
                let state = match state {
                    State::Program => "program",
                    State::Translator => "translator",
                    State::Runtime => "runtime",
                };
                let stack = serde_json::Value::from(places).to_string();
                let Cause { reason, target, place } = Cause::from_word(cause);
                let (cause, [place, target]) =
                    (names::of_reason(reason), [place, target].map(unless_zero));
                self.run(
                    "INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)",
                    params![thread, self.time(time), state, stack, cause, place, target],
                )?;
            }
            Event::Target(id, target) => self.add_target(id, &target)?,
            Event::Tallies { thread, bytes } => self.add_tallies(thread, &bytes)?,
            Event::PerfMap { thread, pid, time, bytes } => {
                self.perf_maps.add(&self.database, [thread, pid], time, &bytes)?
            }
            Event::Place { place: id, pid, time, path, offset, function_start } => {
                if path.is_empty() {
                    self.perf_maps.sightings.push(Sighting {
                        place: id,
                        pid,
                        address: offset,
                        time,
                    });
                }
                let place = self.namer.name(path, offset, function_start);
                self.run(
                    "INSERT OR IGNORE INTO places VALUES (?, ?, ?, ?, ?)",
                    params![id, place.module, place.address as i64, place.function, place.source],
                )?;
            }
            Event::Program { pid, time, path } => {
                self.has_seen_program = true;
                self.perf_maps.lineage.add(pid, time, None);
                let values = params![pid, String::from_utf8_lossy(&path)];
                self.run("INSERT INTO programs VALUES (?, ?)", values)?
            }
            Event::ServiceThread(thread) => self.set_role(thread, "service")?,
            Event::UsedCall(number) => self.facts.interface.use_call(number),
            Event::UsedPath(kind, path) => self.facts.interface.use_path(kind, &path),
            Event::UsedCatalogEntry(inode) => self.facts.interface.entries.use_inode(inode),
        }
        Ok(())
    }

    fn add_target(&self, id: u32, target: &Target) -> Result<()> {
        let path = Path::new(OsStr::from_bytes(&target.name));
        let below = self.directory.as_ref().and_then(|it| path.strip_prefix(it).ok());
        let name = below.filter(|it| !it.as_os_str().is_empty()).unwrap_or(path).to_string_lossy();
        let values = params![id, target.kind, name, target.appends, target.syncs];
        self.run("INSERT OR IGNORE INTO targets VALUES (?, ?, ?, ?, ?)", values)
    }

    fn add_tallies(&self, thread: u32, bytes: &[u8]) -> Result<()> {
        let (pid, now) = (self.threads.get(&thread).map_or(0, |thread| thread.pid), moment());
        let [ticks, nanoseconds] = [0, 1].map(|at| now[at].abs_diff(self.first_moment[at]) as f64);
        let tallies = bytes.chunks(size_of::<Tally>()).flat_map(Tally::read_from_bytes);
        for Tally { cause, detail, count, bytes, ticks: spent } in tallies {
            let Cause { reason, target, place } = Cause::from_word(cause);
            let time = (spent as f64 * nanoseconds / ticks) as u64;
            let [detail, count, bytes, time] = [detail, count, bytes, time].map(|it| it as i64);
            // A sum past the integers would turn into a float.
            self.run(
                "INSERT INTO tallies VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                    count = CAST(count + excluded.count AS INTEGER),
                    bytes = CAST(bytes + excluded.bytes AS INTEGER),
                    time = CAST(time + excluded.time AS INTEGER)",
                params![
                    pid,
                    names::of_reason(reason).unwrap_or("unknown"),
                    place,
                    target,
                    detail,
                    count,
                    bytes,
                    time
                ],
            )?;
        }
        Ok(())
    }

    pub fn name_generated_code(&mut self) -> Result<()> {
        self.perf_maps.name_places(&self.database)
    }

    pub fn look_at_memory(&mut self) -> Result<()> {
        let time = self.time(profile::now());
        let measured = self.threads.values().filter(|_| self.facts.measures_working_set);
        for (pid, mapper) in BTreeSet::from_iter(measured.map(|thread| (thread.pid, thread.mapper)))
        {
            if let Some(bytes @ 1..) = memory::take_touched(mapper, self.facts.enclave_size) {
                self.run(
                    "INSERT INTO working_set VALUES (?, ?, ?)",
                    params![pid, time, bytes as i64],
                )?;
            }
        }
        match self.paging.as_mut().map(PagingCounters::take) {
            None | Some([0, 0]) => Ok(()),
            Some([loads, evictions]) => self.run(
                "INSERT INTO epc_paging VALUES (?, ?, ?)",
                params![time, loads as i64, evictions as i64],
            ),
        }
    }

    pub fn add_costs(&self) -> Result<()> {
        self.facts.totals.counts().named().try_for_each(|(name, count)| {
            self.run("INSERT INTO costs VALUES (?, ?)", params![name, count as i64])
        })
    }

    pub fn add_interface(&self, lost: u64) -> Result<()> {
        let interface = &self.facts.interface;
        let rules = interface.all.iter().map(|it| (&it.kind, &it.rule, it.is_used));
        let entries = interface.entries.judge(lost + self.damaged > 0);
        let mut all = rules.chain(entries.map(|(it, is_used)| (&it.key, &it.path, is_used)));
        all.try_for_each(|row| self.run("INSERT INTO allowed VALUES (?, ?, ?)", row))
    }
}
