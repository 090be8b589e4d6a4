//! Changes a manifest's text, and leaves its comments and the rest of its lines as they are.

use crate::config::settings_file::quoted;
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value};

const LONGEST_LINE: usize = 100;
const INDENT: &str = "\n    ";

/// An item of a list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Line {
    Text(String),
    Pattern(String),
}

pub struct Document(DocumentMut);

pub fn string(text: &str) -> Value {
    quoted(text).parse().expect("it is quoted")
}

impl Line {
    fn value(&self) -> Value {
        match self {
            Self::Text(text) => string(text),
            Self::Pattern(text) => InlineTable::from_iter([("pattern", string(text))]).into(),
        }
    }

    fn of(value: &Value) -> Option<Self> {
        let field = |key| Some(value.as_inline_table()?.get(key)?.as_str()?.to_owned());
        value
            .as_str()
            .map(String::from)
            .or(field("path"))
            .map(Self::Text)
            .or(field("pattern").map(Self::Pattern))
    }
}

/// In place, with the comment at the end of its line.
fn replace(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = value.into();
}

fn text_of(raw: Option<&toml_edit::RawString>) -> String {
    raw.and_then(|it| it.as_str()).unwrap_or_default().into()
}

/// A comment after the last item stays on that item's line.
fn push_on_new_line(list: &mut Array, value: Value) {
    let last = list.len().checked_sub(1).and_then(|index| list.get_mut(index));
    let before_comma =
        last.map(|it| (text_of(it.decor().suffix()), it.decor_mut().set_suffix("")).0);
    let comments = before_comma.unwrap_or_default() + &text_of(Some(list.trailing()));
    list.push_formatted(value.decorated(format!("{}{INDENT}", comments.trim_end()), ""));
    list.set_trailing("\n");
    list.set_trailing_comma(true);
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, toml_edit::TomlError> {
        text.trim_start_matches('\u{feff}').parse().map(Self)
    }

    pub fn text(&self) -> String {
        self.0.to_string()
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The comment is for a key that is new.
    pub fn set(&mut self, key: &str, value: impl Into<Value>, comment: &str) {
        let is_new = !self.has(key);
        replace(&mut self.0[key], value.into());
        if is_new && !comment.is_empty() {
            self.set_comments(
                key,
                &String::from_iter(comment.lines().map(|line| format!("# {line}\n"))),
            );
        }
    }

    /// All that stands between the key and the line before.
    pub fn comments(&self, key: &str) -> String {
        text_of(self.0.key(key).and_then(|it| it.leaf_decor().prefix()))
    }

    pub fn set_comments(&mut self, key: &str, text: &str) {
        if let Some(mut key) = self.0.key_mut(key) {
            key.leaf_decor_mut().set_prefix(text);
        }
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// For a table such as `environment`.
    pub fn set_in(&mut self, table: &str, key: &str, value: &str) {
        if self.0.get(table).and_then(|it| it.get(key)?.as_str()) != Some(value) {
            self.set_value_in(table, key, string(value));
        }
    }

    pub fn set_value_in(&mut self, table: &str, key: &str, value: Value) {
        let mut dotted = Table::new();
        dotted.set_dotted(true);
        let table = self.0.entry(table).or_insert(dotted.into());
        replace(&mut table[key], value);
        table.as_inline_table_mut().map(InlineTable::fmt);
    }

    /// Of an item that is a table.
    pub fn field(&self, key: &str, line: &Line, field: &str) -> Option<String> {
        let list = self.0.get(key)?.clone().into_value().ok()?;
        let item = list.as_array()?.iter().find(|it| Line::of(it).as_ref() == Some(line))?;
        Some(item.as_inline_table()?.get(field)?.as_str()?.into())
    }

    /// An item that is only a path becomes a table.
    pub fn set_field(&mut self, key: &str, line: &Line, field: &str, value: &str) {
        let Some(at) = self.lines(key).iter().position(|it| it == line) else { return };
        let item = &mut self.0[key][at];
        if let Some(path) = item.as_str().map(string) {
            replace(item, InlineTable::from_iter([("path", path)]).into());
        }
        replace(&mut item[field], string(value));
        item.as_inline_table_mut().map(InlineTable::fmt);
    }

    pub fn lines(&self, key: &str) -> Vec<Line> {
        let list = self.0.get(key).and_then(|item| item.clone().into_value().ok());
        list.iter().filter_map(Value::as_array).flatten().filter_map(Line::of).collect()
    }

    /// Gives those that were not there.
    pub fn add(
        &mut self,
        key: &str,
        lines: impl IntoIterator<Item = Line>,
        comment: &str,
    ) -> Vec<Line> {
        let mut known = std::collections::BTreeSet::from_iter(self.lines(key));
        let new = Vec::from_iter(lines.into_iter().filter(|line| known.insert(line.clone())));
        if let Some(tables) = self.0.get_mut(key).and_then(Item::as_array_of_tables_mut) {
            for line in &new {
                let (Line::Text(text) | Line::Pattern(text)) = line;
                let field = if matches!(line, Line::Text(_)) { "path" } else { "pattern" };
                tables.push(Table::from_iter([(field, string(text))]));
            }
        } else if !new.is_empty() {
            if !self.has(key) {
                self.set(key, Array::new(), comment);
            }
            let list = self.0[key].as_array_mut().expect("the manifest has been read");
            let mut short = list.clone();
            short.decor_mut().clear();
            if !short.to_string().contains('\n') {
                short.extend(new.iter().map(Line::value));
                short.fmt();
                if key.len() + " = ".len() + short.to_string().len() <= LONGEST_LINE {
                    replace(&mut self.0[key], short.into());
                    return new;
                }
                list.iter_mut().for_each(|value| *value = value.clone().decorated(INDENT, ""));
            }
            new.iter().for_each(|line| push_on_new_line(list, line.value()));
        }
        new
    }

    /// Gives those that it has taken out.
    pub fn take_out(&mut self, key: &str, is_unwanted: impl Fn(&Line) -> bool) -> Vec<Line> {
        let unwanted = Vec::from_iter(self.lines(key).into_iter().filter(is_unwanted));
        let stays = |value: &Value| Line::of(value).is_none_or(|line| !unwanted.contains(&line));
        match self.0.get_mut(key) {
            _ if unwanted.is_empty() => {}
            Some(Item::ArrayOfTables(tables)) => {
                tables.retain(|it| stays(&it.clone().into_inline_table().into()))
            }
            Some(Item::Value(Value::Array(list))) => list.retain(stays),
            _ => {}
        }
        unwanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_list_gains_its_items_and_keeps_its_comments(
            start in prop::sample::select(vec![
                "a = ['x'] # one", "a = [\n  'x', # one\n]", "a = [\n  'x' # one\n]", "# one\n[[a]]\npath = 'x'",
                "\u{feff}a = [\r\n  'x', # one\r\n]\r\n[b]\r\n",
            ]),
            names in prop::collection::btree_set("[^x\\x00]{0,40}", 0..5),
        ) {
            let lines = Vec::from_iter(names.into_iter().map(Line::Pattern));
            let mut document = Document::parse(start).unwrap();
            prop_assert_eq!(&document.add("a", lines.iter().cloned().chain([Line::Text("x".into())]), ""), &lines);
            let text = document.text();
            prop_assert_eq!(&Document::parse(&text).unwrap().lines("a")[1..], &lines);
            prop_assert!(text.contains("# one"), "{}", text);
        }
    }
}
