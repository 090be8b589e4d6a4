//! The file of a profile. Its collector holds a lock on it.

use crate::{Error, Result};
use rusqlite::{Connection, OpenFlags};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

const APPLICATION_ID: [u8; 4] = *b"Ratl";
const VERSION: u32 = 1;
/// Where SQLite keeps those two.
const VERSION_AT: usize = 60;
const APPLICATION_ID_AT: usize = 68;

/// Far more than a run records. The flame graph recurses once for each.
pub(crate) const MOST_FRAMES: u32 = 1024;

const BUSY_TIMEOUT: Duration = Duration::from_secs(3600);
/// For the collector to notice that its program has been killed.
const NOTICE: Duration = Duration::from_millis(500);

fn version_of(path: &Path) -> Result<u32> {
    let mut head = Vec::new();
    if path.metadata()?.is_file() {
        File::open(path)?.take(100).read_to_end(&mut head)?;
    }
    let word = |at: usize| head.get(at..).and_then(<[u8]>::first_chunk::<4>).copied();
    let is_ours =
        head.starts_with(b"SQLite format 3") && word(APPLICATION_ID_AT) == Some(APPLICATION_ID);
    word(VERSION_AT).filter(|_| is_ours).map(u32::from_be_bytes).ok_or(Error::NoProfile)
}

pub fn is_profile(path: &Path) -> bool {
    version_of(path).is_ok()
}

pub fn is_being_written(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock)))
}

fn connect(path: &Path) -> Result<Connection> {
    // A path could pass for a URI. Writing may be needed to undo half a commit.
    let database = Connection::open_with_flags(
        Path::new(".").join(path),
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    Ok(database)
}

/// The lock lasts as long as the file that it also gives.
pub(crate) fn create(path: &Path) -> Result<(Connection, File)> {
    let lock = File::create_new(path)?;
    lock.lock()?;
    let database = connect(path)?;
    database.execute_batch(&format!(
        "PRAGMA page_size = 16384; PRAGMA synchronous = OFF; BEGIN;
         PRAGMA application_id = {}; PRAGMA user_version = {VERSION}; {}",
        u32::from_be_bytes(APPLICATION_ID),
        include_str!("schema.sql")
    ))?;
    Ok((database, lock))
}

/// As it stands at one moment. It waits for a collector whose program has ended.
pub fn open(path: &Path) -> Result<Connection> {
    if version_of(path)? > VERSION {
        return Err(Error::Newer);
    }
    let (database, began) = (connect(path)?, Instant::now());
    database.execute_batch("PRAGMA trusted_schema = OFF; PRAGMA query_only = ON")?;
    let state = || database.query_one("SELECT state FROM run", [], |row| row.get::<_, String>(0));
    while is_being_written(path) && (began.elapsed() < NOTICE || state()? == "finishing") {
        thread::sleep(Duration::from_millis(10));
    }
    database.execute_batch("BEGIN")?;
    let has_deep_stack = database.query_one(
        "SELECT EXISTS (SELECT 1 FROM samples WHERE length(stack) - length(replace(stack, ',', '')) >= ?)",
        [MOST_FRAMES],
        |row| row.get(0),
    )?;
    if has_deep_stack { Err(Error::DeepStack) } else { Ok(database) }
}
