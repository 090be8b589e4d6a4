//! What a run writes to its perf maps. It waits in a temporary table, since a map may be huge.

mod format;
mod matching;

pub use matching::Sighting;

use crate::{Result, names};
use format::{Entry, Reader, function_and_source};
use matching::{Lineage, Matcher};
use rusqlite::{Connection, params};
use std::collections::HashMap;

pub struct PerfMaps {
    pub lineage: Lineage,
    pub sightings: Vec<Sighting>,
    /// By the thread that writes and the map's process, with the time of the last write.
    readers: HashMap<[u32; 2], (Reader, u64)>,
}

fn keep(database: &Connection, pid: u32, time: u64, Entry { code, name }: Entry) -> Result<()> {
    let values = params![pid, time as i64, code.start as i64, code.end as i64, name];
    database.prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?)")?.execute(values)?;
    Ok(())
}

impl PerfMaps {
    pub fn new(database: &Connection) -> Result<Self> {
        database.execute_batch("CREATE TEMP TABLE entries (pid, time, start, end, name)")?;
        Ok(Self { lineage: Lineage::default(), sightings: Vec::new(), readers: HashMap::new() })
    }

    pub fn add(
        &mut self,
        database: &Connection,
        [thread, pid]: [u32; 2],
        time: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let (reader, last) = self.readers.entry([thread, pid]).or_default();
        *last = time;
        reader.read(bytes).into_iter().try_for_each(|entry| keep(database, pid, time, entry))
    }

    pub fn name_places(&mut self, database: &Connection) -> Result<()> {
        if self.readers.is_empty() {
            return Ok(());
        }
        for ([_, pid], (mut reader, time)) in self.readers.drain() {
            reader.finish().map_or(Ok(()), |entry| keep(database, pid, time, entry))?;
        }
        let mut matcher = Matcher::new(&self.sightings, &self.lineage);
        let mut statement = database.prepare("SELECT * FROM entries ORDER BY rowid")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let [time, start, end] = [1, 2, 3].map(|at| row.get(at).map(i64::cast_unsigned));
            matcher.offer(row.get(0)?, time?, &Entry { code: start?..end?, name: row.get(4)? });
        }
        let mut update = database
            .prepare("UPDATE places SET module = ?, function = ?, source = ? WHERE id = ?")?;
        for (place, name) in matcher.names() {
            let (function, source) = function_and_source(&name);
            update.execute(params![names::PERF_MAP, function, source, place])?;
        }
        Ok(())
    }
}
