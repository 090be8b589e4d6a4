//! `--client` and `--tool`: DynamoRIO clients besides the monitors, and the extensions they need.

mod compatibility;
mod linkage;

use crate::config::size::{MIB, Size};
use crate::image::code::{self, Code, printable_path};
use crate::image::parts;
use crate::util::failure::Failure;
use linkage::Linkage;
use ratel_abi::messages;
use ratel_sgx_arch::PAGE_SIZE;
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;

/// The runtime reads this, and a list of each file's path, offset and size.
const FORMAT_VERSION: u32 = 1;

/// DynamoRIO takes 16, and the monitors and the extensions count too.
const MOST_CLIENTS: usize = 8;
const LARGEST_FILE: u64 = 16 * MIB;

/// One `--client` or `--tool`.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    File(PathBuf, Vec<OsString>),
    Tool(String),
}

pub struct Library {
    /// As the user knows it. This is not measured.
    pub name: String,
    /// As the translator knows it.
    pub path: String,
    pub bytes: Cow<'static, [u8]>,
    pub arguments: Vec<OsString>,
}

/// The extensions, and then the clients.
#[derive(Default)]
pub struct Clients(pub Vec<Library>);

impl Clients {
    /// With `to_files`, a tool that would print its report writes it instead.
    pub fn load(requests: &[Request], translator: &[u8], to_files: bool) -> Result<Self, Failure> {
        if requests.is_empty() {
            return Ok(Self::default());
        }
        if requests.len() > MOST_CLIENTS {
            return Err(Failure::new(
                format_args!("{} clients and tools are too many", requests.len()),
                format_args!("give at most {MOST_CLIENTS}"),
            ));
        }
        let clients = requests.iter().zip(1..).map(|(request, id)| open(request, id, to_files));
        let clients = clients.collect::<Result<Vec<_>, _>>()?;

        let translator = Linkage::of_known(translator);
        let extensions: Vec<_> =
            parts::EXTENSIONS.iter().map(|(name, file)| (*name, Linkage::of_known(file))).collect();
        let mut needs = Vec::new();
        for client in &clients {
            needs.push(compatibility::check(&client.bytes, &translator, &extensions).map_err(
                |(what, help)| {
                    Failure::new(format_args!("cannot load {}: {what}", client.name), help)
                },
            )?);
        }
        let mut needed = BTreeSet::new();
        while let Some(user) = needs.pop() {
            for (name, extension) in &extensions {
                if user.uses(name, extension) && needed.insert(*name) {
                    needs.push(extension.clone());
                }
            }
        }
        let extensions = parts::EXTENSIONS.iter().filter(|(name, _)| needed.contains(name));
        let extensions = extensions.map(|(name, file)| Library {
            name: name.to_string(),
            path: format!("/.ratel/{name}"),
            bytes: Cow::Borrowed(file),
            arguments: Vec::new(),
        });
        let all = Self(extensions.chain(clients).collect());
        all.check_thread_field().map(|()| all)
    }

    /// DynamoRIO keeps one such pointer for all clients together.
    fn check_thread_field(&self) -> Result<(), Failure> {
        let mut users = self.0.iter().filter(|library| {
            let imports = Linkage::of_known(&library.bytes).imports;
            imports.iter().any(|import| import.name == b"dr_set_tls_field")
        });
        let (Some(first), Some(second)) = (users.next(), users.next()) else { return Ok(()) };
        Err(Failure::new(
            format_args!(
                "cannot load {}: it imports `dr_set_tls_field`, whose one field {} uses too",
                second.name, first.name
            ),
            "use drmgr_register_tls_field, or run the clients one at a time",
        ))
    }

    /// The contents of `Config::clients`.
    pub fn pack(&self) -> Vec<u8> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let (mut list, mut packed) = (Vec::new(), vec![0; PAGE_SIZE as usize]);
        for library in &self.0 {
            list.push((&library.path, packed.len(), library.bytes.len()));
            packed.extend_from_slice(&library.bytes);
        }
        let list = messages::encode(&(FORMAT_VERSION, list));
        packed[..PAGE_SIZE as usize][..list.len()].copy_from_slice(&list);
        packed
    }

    /// The files that [`Self::pack`] was given. What is malformed comes out empty.
    pub fn unpack(packed: &[u8]) -> Vec<&[u8]> {
        let list = messages::decode::<(u32, Vec<(String, usize, usize)>)>(packed);
        let file = |(_, offset, size)| packed.get(offset..)?.get(..size);
        let files = |(_, list): (_, Vec<_>)| list.into_iter().map(file).collect::<Option<_>>();
        list.and_then(files).unwrap_or(vec![&[]])
    }

    /// DynamoRIO maps them in the area of its code cache, which must keep most of it.
    pub fn check_room(&self, code_cache_size: u64) -> Result<(), Failure> {
        let size = |library: &Library| {
            compatibility::memory_size(&Code::parse(&library.bytes).expect("it was checked"))
        };
        let (total, room) = (self.0.iter().map(size).sum::<u64>(), code_cache_size / 2);
        if total <= room {
            return Ok(());
        }
        Err(Failure::new(
            format_args!(
                "the clients take {total} bytes of memory, and this enclave has {} for them",
                Size(room)
            ),
            "raise --size, or allocate large arrays with dr_global_alloc",
        ))
    }
}

fn open(request: &Request, id: u32, to_files: bool) -> Result<Library, Failure> {
    let path = format!("/.ratel/client{id}.so");
    match request {
        Request::Tool(name) => {
            let (_, file) = parts::TOOLS.iter().find(|(tool, _)| tool == name).expect("a choice");
            let arguments = Vec::from_iter(to_files.then(|| "file".into()));
            Ok(Library { name: format!("the tool {name}"), path, bytes: (*file).into(), arguments })
        }
        Request::File(file, arguments) => {
            let name = format!("the client {}", printable_path(file));
            let refuse = |why, help| Failure::new(format_args!("cannot load {name}: {why}"), help);
            let bytes = code::read(file, LARGEST_FILE)
                .map_err(|why| refuse(why, "give --client the path of a shared library"))?;
            if bytes.len() as u64 > LARGEST_FILE {
                let why = format!("the file is larger than {}", Size(LARGEST_FILE));
                return Err(refuse(why, "strip it, or make its tables smaller"));
            }
            Ok(Library { name, path, bytes: bytes.into(), arguments: arguments.clone() })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::seeded;
    use proptest::prelude::*;

    fn names(tools: &[&str], debug: bool) -> Vec<String> {
        let requests: Vec<_> = tools.iter().map(|tool| Request::Tool(tool.to_string())).collect();
        let clients = Clients::load(&requests, parts::translator(debug), false).unwrap();
        clients.0.into_iter().map(|library| library.name).collect()
    }

    #[test]
    fn only_the_extensions_in_use_are_loaded() {
        assert!(names(&[], false).is_empty() && Clients::default().pack().is_empty());
        assert_eq!(names(&["coverage"], false), ["libdrcontainers.so", "the tool coverage"]);
        assert_eq!(
            names(&["icount"], true),
            ["libdrcontainers.so", "libdrmgr.so", "the tool icount"]
        );
    }

    #[test]
    fn the_header_has_the_gates_number() {
        let (_, header) = parts::KIT.iter().find(|(name, _)| *name == "include/ratel.h").unwrap();
        let line = format!("#define RATEL_GATE_VIOLATION {:#x}\n", ratel_abi::gate::VIOLATION);
        assert!(str::from_utf8(header).unwrap().contains(&line));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_client_is_judged_without_a_panic(
            changes in prop::collection::vec((prop_oneof![0..0x1000usize, any::<usize>()], any::<u8>(), any::<bool>()), 1..20)
        ) {
            let mut file = parts::TOOLS[0].1.to_vec();
            for (at, byte, from_the_end) in changes {
                let at = if from_the_end { file.len() - 1 - at % file.len() } else { at % file.len() };
                file[at] = byte;
            }
            let _ = compatibility::check(&file, &Linkage::of_known(parts::translator(false)), &[]);
        }
    }
}
