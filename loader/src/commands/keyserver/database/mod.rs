//! The record of each volume. Every change is one statement, which SQLite and PostgreSQL both take,
//! so servers that share a database need no other agreement.

mod postgresql;
mod queue;
mod sqlite;

pub use queue::{Job, Queue};

use crate::util::failure::Failure;
use ratel_secrets::key_server::{Holder, VolumeName};
use ratel_volume::{Branch, Commit, Record};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

const VERSION: &str = "1";
/// An empty text stands for none. `holder` is a hash, and `changed` is in seconds since 1970.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS ratel_volumes (
        name TEXT PRIMARY KEY, epoch BIGINT NOT NULL, holder TEXT NOT NULL, branch TEXT NOT NULL,
        number BIGINT NOT NULL, restored_as TEXT NOT NULL, changed BIGINT NOT NULL);
    CREATE TABLE IF NOT EXISTS ratel_format (version TEXT PRIMARY KEY);
    INSERT INTO ratel_format VALUES ('1') ON CONFLICT DO NOTHING;";
const COLUMNS: &str = "name, epoch, branch, number, restored_as, changed";

#[derive(Clone, PartialEq)]
pub enum Location {
    /// A file for SQLite that the server's file does not name. It is made only if a volume needs it.
    Usual(PathBuf),
    File(PathBuf),
    /// It may hold a password, and so is never shown.
    Url(String),
}

impl Location {
    pub fn parse(text: &str, folder: &Path) -> Result<Self, Failure> {
        let cause = match text.split_once("://") {
            Some(("postgres" | "postgresql", _)) => match postgresql::settings(text) {
                Ok(_) => return Ok(Self::Url(text.into())),
                Err(cause) => cause,
            },
            // SQLite would keep such a one in memory, and so forget every root.
            None if !text.is_empty() && !text.contains([':', '=']) => {
                return Ok(Self::File(folder.join(text)));
            }
            _ => "it is neither a file's path nor a URL of PostgreSQL's".into(),
        };
        Err(Failure::new(
            format_args!("the server cannot use its `database`: {cause}"),
            "write a path for SQLite, or \"postgresql://USER@HOST:PORT/DATABASE\"",
        ))
    }

    /// Of the file that is there now.
    fn inode(&self) -> Option<u64> {
        let (Self::Usual(path) | Self::File(path)) = self else { return None };
        path.metadata().ok().map(|it| it.ino())
    }

    pub fn is_unused(&self) -> bool {
        matches!(self, Self::Usual(path) if !path.exists())
    }
}

#[derive(Clone, Debug)]
enum Value {
    Text(String),
    Number(i64),
}

trait Connection: Send {
    /// `$1` stands for the first value.
    fn query(&mut self, statement: &str, values: &[Value]) -> Result<Vec<Vec<Value>>, String>;

    fn execute(&mut self, statements: &str) -> Result<(), String>;

    /// Begins a transaction that is going to write.
    fn begin(&mut self) -> Result<(), String>;
}

pub struct Row {
    pub name: String,
    pub record: Record,
    pub changed: u64,
}

impl Row {
    fn of(values: Vec<Value>) -> Option<Self> {
        use Value::{Number, Text};
        let [
            Text(name),
            Number(epoch),
            Text(branch),
            Number(number),
            Text(restored_as),
            Number(changed),
        ] = &values[..]
        else {
            return None;
        };
        let parse = |text: &String| match text.is_empty() {
            true => Some(None),
            false => <Branch as hex::FromHex>::from_hex(text).ok().map(Some),
        };
        let root = parse(branch)?.map(|branch| Commit { branch, number: *number as u64 });
        let record = Record { epoch: *epoch as u64, root, restored_as: parse(restored_as)? };
        Some(Self { name: name.clone(), record, changed: *changed as u64 })
    }
}

fn root_of(record: &Record) -> [Value; 3] {
    let text = |branch: Option<Branch>| Value::Text(branch.map(hex::encode).unwrap_or_default());
    let number = record.root.map_or(0, |it| it.number as i64);
    [text(record.root.map(|it| it.branch)), Value::Number(number), text(record.restored_as)]
}

/// The first three values of each statement that writes.
fn head(volume: &VolumeName, holder: Option<&Holder>) -> [Value; 3] {
    let holder = holder.map(|it| blake3::hash(it).to_string()).unwrap_or_default();
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    [Value::Text(volume.to_string()), Value::Text(holder), Value::Number(now)]
}

fn previous(volume: &VolumeName) -> Option<VolumeName> {
    volume.previous_key.clone().map(|key| VolumeName { key, ..volume.clone() })
}

pub struct Database(Box<dyn Connection>);

impl Database {
    pub fn open(location: &Location) -> Result<Self, String> {
        let mut this = Self(match location {
            Location::Usual(path) | Location::File(path) => sqlite::open(path)?,
            Location::Url(url) => postgresql::open(url)?,
        });
        // The server's user need not have the right to make tables, once they are there.
        let versions = match this.versions() {
            Ok(versions) if !versions.is_empty() => versions,
            // Another server may be making them too.
            _ => this
                .0
                .execute(SCHEMA)
                .or_else(|_| this.0.execute(SCHEMA))
                .and_then(|()| this.versions())?,
        };
        match &versions[..] {
            [Value::Text(version)] if version == VERSION => Ok(this),
            _ => Err("it has a newer format, which needs a newer Ratel".into()),
        }
    }

    fn versions(&mut self) -> Result<Vec<Value>, String> {
        self.0.query("SELECT version FROM ratel_format", &[]).map(|rows| rows.concat())
    }

    fn rows(&mut self, statement: &str, values: &[Value]) -> Result<Vec<Row>, String> {
        let rows = self.0.query(statement, values)?.into_iter();
        rows.map(|it| Row::of(it).ok_or("a row of ratel_volumes is malformed".into())).collect()
    }

    pub fn all(&mut self) -> Result<Vec<Row>, String> {
        self.rows(&format!("SELECT {COLUMNS} FROM ratel_volumes ORDER BY name"), &[])
    }

    pub fn look(&mut self, volume: &VolumeName) -> Result<Record, String> {
        let statement = format!("SELECT {COLUMNS} FROM ratel_volumes WHERE name = $1");
        let mut rows = self.rows(&statement, &[Value::Text(volume.to_string())])?;
        Ok(rows.pop().map(|it| it.record).unwrap_or_default())
    }

    /// Compares the root with the one that was `seen`, and swaps it for that of `new`, in a new
    /// epoch. A holder that has the epoch already keeps it.
    pub fn swap(
        &mut self,
        volume: &VolumeName,
        seen: &Record,
        new: &Record,
        holder: Option<&Holder>,
    ) -> Result<Option<Record>, String> {
        let statement = format!(
            "INSERT INTO ratel_volumes AS old (name, holder, changed, branch, number, restored_as, epoch)
             VALUES ($1, $2, $3, $4, $5, $6, 1)
             ON CONFLICT (name) DO UPDATE SET
                 epoch = old.epoch + CASE WHEN old.holder = $2 AND $2 <> '' THEN 0 ELSE 1 END,
                 holder = $2, changed = $3, branch = $4, number = $5, restored_as = $6
             WHERE old.branch = $7 AND old.number = $8 AND old.restored_as = $9
             RETURNING {COLUMNS}"
        );
        let values = [head(volume, holder), root_of(new), root_of(seen)].concat();
        Ok(self.rows(&statement, &values)?.pop().map(|it| it.record))
    }

    /// A change of key must not let the host choose an older copy, so the previous key's root counts
    /// until the new one has its own.
    fn latest(&mut self, volume: &VolumeName) -> Result<Record, String> {
        let (own, old) =
            (self.look(volume)?, previous(volume).map(|it| self.look(&it)).transpose()?);
        let is_live =
            |it: &Record| !it.has_root_of(&Record::MOVED) && !it.has_root_of(&Record::default());
        Ok(old.filter(|old| is_live(old) && !is_live(&own)).unwrap_or(own))
    }

    /// With a previous key, this needs a transaction. No copy opens under that key afterwards.
    fn take_epoch(
        &mut self,
        volume: &VolumeName,
        seen: &Record,
        holder: &Holder,
    ) -> Result<Record, String> {
        let Some(previous) = previous(volume) else {
            return self
                .swap(volume, seen, seen, Some(holder))?
                .map_or_else(|| self.look(volume), Ok);
        };
        let (own, old, latest) = (self.look(volume)?, self.look(&previous)?, self.latest(volume)?);
        if !latest.has_root_of(seen) {
            return Ok(latest);
        }
        let has_left = old.has_root_of(&Record::MOVED)
            || self.swap(&previous, &old, &Record::MOVED, None)?.is_some();
        let taken = self.swap(volume, &own, seen, Some(holder))?.filter(|_| has_left);
        taken.ok_or_else(|| format!("another server has changed {volume} meanwhile"))
    }

    /// False unless the epoch is the holder's. A request that has been held up moves no root back.
    fn advance(
        &mut self,
        volume: &VolumeName,
        commit: Commit,
        holder: &Holder,
    ) -> Result<bool, String> {
        let statement =
            "UPDATE ratel_volumes SET changed = $3, branch = $4, number = $5, restored_as = $6
             WHERE name = $1 AND holder = $2 AND number <= $5 RETURNING epoch";
        let new = Record { root: Some(commit), ..Record::default() };
        Ok(!self
            .0
            .query(statement, &[head(volume, Some(holder)), root_of(&new)].concat())?
            .is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, ..seeded() })]

        #[test]
        fn only_the_last_holder_moves_a_root_and_only_forwards(steps in prop::collection::vec((0..3u8, 0..3u8, 0..6u64), 0..30)) {
            let folder = tempfile::tempdir().unwrap();
            let location = Location::File(folder.path().join("roots"));
            let mut databases = [(); 2].map(|()| Database::open(&location).unwrap());
            let volume = &VolumeName { key: "key".into(), name: "name".into(), replica: None, previous_key: None };
            let (mut expected, mut owner) = (Record::default(), None);
            for (at, (kind, run, number)) in steps.into_iter().enumerate() {
                let (database, commit) = (&mut databases[at % 2], Commit { branch: [run; 16], number });
                if kind == 0 {
                    let may = owner == Some(run) && expected.root.is_none_or(|it| it.number <= number);
                    prop_assert_eq!(database.advance(volume, commit, &[run; 32]), Ok(may));
                    expected.root = may.then_some(commit).or(expected.root);
                } else {
                    let seen = if kind == 1 || owner.is_none() { expected } else { Record { root: Some(commit), ..expected } };
                    let taken = database.swap(volume, &seen, &seen, Some(&[run; 32])).unwrap();
                    prop_assert_eq!(taken.is_some(), seen == expected);
                    expected.epoch += u64::from(taken.is_some() && owner.replace(run) != Some(run));
                }
                prop_assert_eq!(databases[1 - at % 2].look(volume), Ok(expected));
            }
        }
    }
}
