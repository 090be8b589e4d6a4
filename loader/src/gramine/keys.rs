//! A manifest's keys. Each is taken out as it is converted, so those that are left can be named.

use serde::de::DeserializeOwned;
use toml::{Table, Value};

pub struct Keys(Table);

impl Keys {
    pub fn new(table: Table) -> Self {
        Self(table)
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, String> {
        let (above, last) = key.rsplit_once('.').expect("each of Gramine's keys has a dot");
        let table = above
            .split('.')
            .try_fold(&mut self.0, |table, name| table.get_mut(name)?.as_table_mut());
        let value = table.and_then(|it| it.remove(last)).map(Value::try_into);
        value.transpose().map_err(|error| format!("`{key}` is wrong: {}", error.message()))
    }

    pub fn is_on(&mut self, key: &str) -> Result<bool, String> {
        Ok(self.take(key)? == Some(true))
    }

    pub fn rest(self) -> Vec<(String, Value)> {
        let (mut pending, mut all) = (Vec::from_iter(self.0), Vec::new());
        while let Some((key, value)) = pending.pop() {
            match value {
                Value::Table(table) => pending
                    .extend(table.into_iter().map(|(name, it)| (format!("{key}.{name}"), it))),
                value => all.push((key, value)),
            }
        }
        all.reverse();
        all
    }
}
