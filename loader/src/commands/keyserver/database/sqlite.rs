//! A database in a file, for one server.

use super::{Connection, Value};
use rusqlite::types::Value as Stored;
use std::path::Path;
use std::time::Duration;

/// A short log is soon written over, and that is quicker to flush than one that grows.
const SETTINGS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128";

pub fn open(path: &Path) -> Result<Box<dyn Connection>, String> {
    let open = || {
        let connection = rusqlite::Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(2))?;
        connection.execute_batch(SETTINGS).map(|()| connection)
    };
    Ok(Box::new(open().map_err(|error| format!("{}: {error}", path.display()))?))
}

impl Connection for rusqlite::Connection {
    fn query(&mut self, statement: &str, values: &[Value]) -> Result<Vec<Vec<Value>>, String> {
        let values = values.iter().cloned().map(|value| match value {
            Value::Text(text) => Stored::Text(text),
            Value::Number(number) => Stored::Integer(number),
        });
        let query = || {
            let mut statement = self.prepare_cached(&statement.replace('$', "?"))?;
            let count = statement.column_count();
            let field = |row: &rusqlite::Row, at| {
                row.get(at).map(Value::Number).or_else(|_| row.get(at).map(Value::Text))
            };
            let rows = statement.query_map(rusqlite::params_from_iter(values), |row| {
                (0..count).map(|at| field(row, at)).collect()
            });
            rows?.collect::<Result<_, _>>()
        };
        query().map_err(|error| error.to_string())
    }

    fn execute(&mut self, statements: &str) -> Result<(), String> {
        self.execute_batch(statements).map_err(|error| error.to_string())
    }

    fn begin(&mut self) -> Result<(), String> {
        Connection::execute(self, "BEGIN IMMEDIATE")
    }
}
