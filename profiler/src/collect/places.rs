//! Names the places of a profile while their files are still there.

use ratel_host::symbols::{self, Name, Symbols};
use std::collections::HashMap;
use std::path::PathBuf;

const MOST_MODULES: usize = 256;

pub struct Namer {
    base_directory: PathBuf,
    modules: HashMap<Vec<u8>, Option<Symbols>>,
}

pub struct Place {
    pub module: String,
    pub address: u64,
    pub function: String,
    pub source: Option<String>,
}

impl Namer {
    pub fn new(base_directory: PathBuf) -> Self {
        Self { base_directory, modules: HashMap::new() }
    }

    pub fn name(&mut self, path: Vec<u8>, offset: u64, function_start: Option<u64>) -> Place {
        if self.modules.len() >= MOST_MODULES {
            self.modules.clear();
        }
        let module = String::from_utf8_lossy(&path).into_owned();
        let symbols = self.modules.entry(path).or_insert_with_key(|path| {
            Symbols::read(symbols::open(path, &self.base_directory).ok()?)
        });
        let Name { address, function, source } = symbols
            .as_ref()
            .map_or(Name { address: offset, ..Name::default() }, |it| it.name(offset));
        let function =
            function.map(|(name, _)| name).unwrap_or_else(|| match module.rsplit('/').next() {
                None | Some("") => "(generated code)".into(),
                Some(file) => format!(
                    "{file}+{:#x}",
                    address.wrapping_sub(offset).wrapping_add(function_start.unwrap_or(offset))
                ),
            });
        Place { module, address, function, source }
    }
}
