//! The Trace Event format, which Perfetto opens. Its times are in microseconds.

use crate::Result;
use crate::analysis::families::is_service;
use crate::analysis::tables::{
    Places, Run, Target, Thread, each_row, newer_columns, number, optional,
};
use rusqlite::Connection;
use serde_json::{Value, json};
use std::io::{self, Write};

fn micro(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

pub fn write(database: &Connection, mut out: impl Write) -> Result<()> {
    let (places, threads) =
        (Places::read(database)?, Thread::read_all(database, &Run::read(database)?)?);
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "\n";
    let mut emit = |thread: u64, mut event: Value| -> Result<()> {
        let (pid, tid) = threads.get(&thread).map_or((0, 0), |it| (it.pid, it.tid));
        (event["pid"], event["tid"]) = (pid.into(), tid.into());
        out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
        Ok(serde_json::to_writer(&mut out, &event).map_err(io::Error::from)?)
    };
    for (id, thread) in &threads {
        let name = if thread.pid == thread.tid { "process_name" } else { "thread_name" };
        emit(*id, json!({ "ph": "M", "name": name, "args": { "name": thread.label() } }))?;
        emit(
            *id,
            json!({ "ph": "X", "cat": "ecall", "name": "ECALL", "ts": micro(thread.start), "dur": micro(thread.end - thread.start) }),
        )?;
    }
    let (targets, target) =
        (Target::read_all(database)?, newer_columns(database, "ocalls", &["target"])?);
    let query = format!(
        "SELECT thread, start, end, name, place, bytes, aex, waker, time, id, cause, {target}
        FROM ocalls LEFT JOIN wakeups ON ocall = id ORDER BY id"
    );
    each_row(database, &query, |row| {
        let (thread, start) = (number(row, 0)?, number(row, 1)?);
        let end =
            optional(row, 2)?.or(threads.get(&thread).map(|it| it.end)).unwrap_or(start).max(start);
        let (ocall, cause): (String, Option<String>) = (row.get(3)?, row.get(10)?);
        let name =
            cause.filter(|_| is_service(&ocall)).map_or(ocall.clone(), |it| format!("for {it}"));
        let target = targets.get(&number(row, 11)?).map(|it| it.label());
        let details = json!({ "ocall": ocall, "target": target, "caller": places.get(number(row, 4)?).map(|it| &it.function), "bytes": number(row, 5)?, "aex": number(row, 6)? });
        emit(
            thread,
            json!({ "ph": "X", "cat": "ocall", "name": name, "ts": micro(start), "dur": micro(end - start), "args": details }),
        )?;
        let Some(waker) = optional(row, 7)? else { return Ok(()) };
        let (woken, id) = (number(row, 8)?, number(row, 9)?);
        let flow = |phase, time| json!({ "ph": phase, "bp": "e", "cat": "wake", "name": "wake", "id": id, "ts": micro(time) });
        emit(waker, flow("s", woken)).and(emit(thread, flow("f", end.saturating_sub(1))))
    })?;
    each_row(database, "SELECT thread, time, state, stack ->> 0 FROM samples", |row| {
        let name = places.get(number(row, 3)?).map_or(row.get(2), |it| Ok(it.function.clone()))?;
        emit(
            number(row, 0)?,
            json!({ "ph": "i", "s": "t", "cat": "sample", "name": name, "ts": micro(number(row, 1)?) }),
        )
    })?;
    each_row(database, "SELECT time, sum(bytes) FROM working_set GROUP BY time", |row| {
        emit(
            1,
            json!({ "ph": "C", "name": "working set", "ts": micro(number(row, 0)?), "args": { "bytes": number(row, 1)? } }),
        )
    })?;
    out.write_all(b"\n]}\n")?;
    Ok(out.flush()?)
}
