//! The small tables of a profile, in memory.

use crate::{Result, names};
use rusqlite::{Connection, Row};
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

/// No column that is read by this is negative.
pub fn number(row: &Row, column: usize) -> rusqlite::Result<u64> {
    optional(row, column).map(Option::unwrap_or_default)
}

pub fn optional(row: &Row, column: usize) -> rusqlite::Result<Option<u64>> {
    Ok(row.get::<_, Option<i64>>(column)?.map(|value| value.max(0) as u64))
}

pub fn each_row(
    database: &Connection,
    query: &str,
    mut take: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    let mut statement = database.prepare(query)?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        take(row)?;
    }
    Ok(())
}

pub fn all_rows<T, C: FromIterator<T>>(
    database: &Connection,
    query: &str,
    read: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> Result<C> {
    Ok(database.prepare(query)?.query_map([], read)?.collect::<rusqlite::Result<_>>()?)
}

/// For a query: the columns, or NULL for each if the profile is of a release that lacked them.
pub fn newer_columns(database: &Connection, table: &str, columns: &[&str]) -> Result<String> {
    let exist = database.column_exists(None, table, columns[0])?;
    Ok(if exist { columns.join(", ") } else { vec!["NULL"; columns.len()].join(", ") })
}

#[derive(Serialize)]
pub struct Run {
    pub command: String,
    pub backend: String,
    pub sgx: u64,
    pub is_debug: bool,
    pub allows_exitless: bool,
    pub epc_bytes: Option<u64>,
    pub sees_epc_paging: bool,
    pub sample_interval: u64,
    pub is_finished: bool,
    pub duration: u64,
    pub lost_events: u64,
    pub wait_status: Option<i32>,
}

impl Run {
    pub fn read(database: &Connection) -> Result<Self> {
        let read = |row: &Row| {
            Ok(Self {
                command: row.get(0)?,
                backend: row.get(1)?,
                sgx: number(row, 2)?,
                is_debug: row.get(3)?,
                allows_exitless: row.get(4)?,
                epc_bytes: optional(row, 5)?,
                sees_epc_paging: row.get(6)?,
                sample_interval: number(row, 7)?,
                is_finished: row.get::<_, String>(8)? == "finished",
                duration: number(row, 9)?.max(1),
                lost_events: number(row, 10)?,
                wait_status: row.get(11)?,
            })
        };
        Ok(database.query_one("SELECT * FROM run", [], read)?)
    }
}

#[derive(Default)]
pub struct Thread {
    pub pid: u64,
    pub tid: u64,
    pub program: Option<String>,
    pub start: u64,
    pub end: u64,
    pub setup: Option<u64>,
    pub last_aex: u64,
    pub late_answers: u64,
    pub loading: u64,
    /// For one that runs no code of the program's.
    pub role: Option<String>,
}

impl Thread {
    pub fn read_all(database: &Connection, run: &Run) -> Result<BTreeMap<u64, Self>> {
        let programs: HashMap<u64, String> =
            all_rows(database, "SELECT * FROM programs", |row| Ok((number(row, 0)?, row.get(1)?)))?;
        let newer = newer_columns(database, "threads", &["loading", "role"])?;
        let query = format!(
            "SELECT id, pid, tid, start, end, setup, last_aex, late_answers, {newer} FROM threads"
        );
        all_rows(database, &query, |row| {
            let [id, pid, tid, start, last_aex, late_answers] =
                [0, 1, 2, 3, 6, 7].map(|at| number(row, at));
            let (pid, start) = (pid?, start?);
            let end = optional(row, 4)?.unwrap_or(run.duration).min(run.duration).max(start);
            let (program, setup) = (programs.get(&pid).cloned(), optional(row, 5)?);
            Ok((
                id?,
                Self {
                    pid,
                    tid: tid?,
                    program,
                    start,
                    end,
                    setup,
                    last_aex: last_aex?,
                    late_answers: late_answers?,
                    loading: number(row, 8)?,
                    role: row.get(9)?,
                },
            ))
        })
    }

    pub fn label(&self) -> String {
        let program =
            self.program.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or("process");
        if let Some(role) = &self.role {
            format!("{role} {}", self.pid)
        } else if self.pid == self.tid {
            format!("{program} {}", self.pid)
        } else {
            format!("thread {} of {}", self.tid, self.pid)
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Place {
    pub module: String,
    pub address: u64,
    pub function: String,
    pub source: Option<String>,
}

/// Each process has its own numbers for the places. Here, one function has one index.
pub struct Places {
    /// With the index of its function.
    by_id: HashMap<u64, (usize, Place)>,
    /// The first stands for none.
    pub functions: Vec<String>,
    /// For each of those: whether a perf map has named it.
    pub is_mapped: Vec<bool>,
}

impl Places {
    pub fn read(database: &Connection) -> Result<Self> {
        let (mut functions, mut known) = (vec![String::new()], HashMap::new());
        let mut is_mapped = vec![false];
        let by_id = all_rows(database, "SELECT * FROM places", |row| {
            let place = Place {
                module: row.get(1)?,
                address: number(row, 2)?,
                function: row.get(3)?,
                source: row.get(4)?,
            };
            // The source in a perf map is the whole function's, and tells it from its namesakes.
            let has_entry = place.module == names::PERF_MAP;
            let home = place.source.as_ref().filter(|_| has_entry).unwrap_or(&place.module);
            let index = *known.entry((home.clone(), place.function.clone())).or_insert_with(|| {
                is_mapped.push(has_entry);
                functions.push(place.function.clone());
                functions.len() - 1
            });
            Ok((number(row, 0)?, (index, place)))
        })?;
        Ok(Self { by_id, functions, is_mapped })
    }

    pub fn get(&self, id: u64) -> Option<&Place> {
        self.by_id.get(&id).map(|(_, place)| place)
    }

    pub fn function_of(&self, id: u64) -> usize {
        self.by_id.get(&id).map_or(0, |(function, _)| *function)
    }
}

/// What a call of the program's works on.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Target {
    pub name: String,
    pub kind: String,
    pub appends: bool,
    pub syncs: bool,
}

pub type Targets = HashMap<u64, Rc<Target>>;

impl Target {
    pub fn read_all(database: &Connection) -> Result<Targets> {
        if !database.table_exists(None, "targets")? {
            return Ok(Targets::new());
        }
        all_rows(database, "SELECT id, name, kind, appends, syncs FROM targets", |row| {
            let (name, kind, appends, syncs) = (row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?);
            Ok((number(row, 0)?, Rc::new(Self { name, kind, appends, syncs })))
        })
    }

    pub fn is_encrypted(&self) -> bool {
        self.kind == "encrypted file"
    }

    /// Whether a call on it may wait for another process.
    pub fn is_stream(&self) -> bool {
        matches!(&self.kind[..], "pipe" | "socket" | "device")
    }

    pub fn label(&self) -> String {
        match (&self.kind[..], &self.name[..]) {
            (kind, "") => format!("a {kind}"),
            ("socket", name) if !name.starts_with("standard ") => format!("the socket {name}"),
            ("file", "/dev/zero (deleted)") => "an anonymous mapping".into(),
            (_, name) => name.into(),
        }
    }
}
