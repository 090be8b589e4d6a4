//! What to watch: the options, on top of what an earlier manifest says.

use super::container::Watched;
use super::entry::{Entries, Paths};
use super::placement::Placement;
use super::{Options, secrets};
use crate::commands::run::{default_backend, default_size};
use crate::config::enclave_options::{EnclaveOptions, SharedMemory};
use crate::config::manifest::pattern::Pattern;
use crate::config::manifest::schema;
use crate::config::monitors;
use crate::config::settings_file::StringOrTable;
use crate::config::size::Size;
use crate::image::image_file;
use crate::image::manifest::{SHARED_MEMORY, Source, USUAL_TLS_DIRECTORY};
use crate::util::failure::Failure;
use crate::util::lookup;
use crate::util::lookup::USUAL_SEARCH_PATH;
use crate::util::root::Root;
use crate::util::whole_files::{Destination, folder_of};
use ratel_driver::{Platform, SgxVersion};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, io};

pub struct Plan<'a> {
    pub options: &'a Options,
    /// The manifest that is to be updated.
    pub earlier: Option<(Source, Placement)>,
    /// The product's id and version from a manifest that is to be replaced.
    pub kept_identity: Option<(u16, u16)>,
    pub container: Option<Watched>,
    pub root: Root,
    /// The working directory. Like all paths here, it is real, and lies inside the root.
    pub directory: PathBuf,
    /// The program and its arguments.
    pub words: Vec<String>,
    /// The watched run has no others, so that it does what the signed one will.
    pub environment: BTreeMap<String, String>,
    pub passed: BTreeSet<String>,
    pub choices: EnclaveOptions,
    /// Nobody has given one, so the watched run gets the largest.
    pub chooses_size: bool,
    pub ra_tls: Option<PathBuf>,
    // What the options and the earlier manifest have decided.
    pub trusted: Entries,
    pub plain: Entries,
    pub encrypted: Entries,
    pub private: Entries,
    pub directories: Paths,
}

fn read_earlier(options: &Options) -> Result<Option<Source>, Failure> {
    let is_there = matches!(Destination::of(&options.output), Ok(Destination::File(_)))
        && options.output.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
    match is_there.then(|| Source::read(&options.output)).transpose() {
        Err(failure) if !options.force => Err(Failure::plain(format_args!(
            "{} is there already, and cannot be updated: {}\n  help: or add --force to replace it",
            options.output.display(),
            failure.message
        ))),
        outcome => Ok(outcome.unwrap_or_default()),
    }
}

/// From a manifest that is too damaged to be read whole.
fn salvage_identity(path: &Path) -> Option<(u16, u16)> {
    let text = path.is_file().then(|| std::fs::read_to_string(path).ok())??;
    let number = |key: &str| {
        let value =
            |line: &str| line.parse::<toml_edit::DocumentMut>().ok()?.get(key)?.as_integer();
        u16::try_from(
            text.lines().filter(|line| line.trim_start().starts_with(key)).find_map(value)?,
        )
        .ok()
    };
    Some((number("product_id")?, number("security_version").unwrap_or(0)))
}

fn working_directory(root: &Root) -> Result<PathBuf, Failure> {
    let directory = root.folder().map_or_else(env::current_dir, |_| Ok(root.directory().into()));
    let directory = directory.and_then(|path| match root.on_host(&path).to_str() {
        Some(_) => Ok(path),
        None => Err(io::Error::other("its path is not UTF-8")),
    });
    directory.map_err(|error| {
        Failure::new(format_args!("cannot use the working directory: {error}"), "go to another")
    })
}

impl<'a> Plan<'a> {
    pub fn of(options: &'a Options) -> Result<Self, Failure> {
        let source = read_earlier(options)?;
        let earlier_root = source
            .as_ref()
            .and_then(|it| Some(it.base().join(&it.schema.root.as_ref()?.get_ref()[..])));
        let container = Watched::of(options, source.as_ref())?;
        let root = match &container {
            Some(container) => container.root.clone(),
            None => Root::open(options.root.as_deref().or(earlier_root.as_deref()))?,
        };
        let directory = working_directory(&root)?;
        let kept_identity = match &source {
            Some(source) => Some((source.schema.product_id, source.schema.security_version)),
            None => salvage_identity(&options.output),
        };
        let earlier = match source.map(|it| (Placement::of_manifest(&it, &root, &directory), it)) {
            Some((Ok(placement), source)) => Some((source, placement)),
            Some((Err(failure), _)) if !options.force => return Err(failure),
            _ => None,
        };
        let (words, passed, choices, ra_tls, trusted, plain, encrypted, private, directories) =
            Default::default();
        let environment = [("PATH".into(), USUAL_SEARCH_PATH.into())].into();
        let mut plan = Self {
            options,
            earlier: None,
            kept_identity,
            container,
            root,
            directory,
            words,
            environment,
            passed,
            choices,
            chooses_size: false,
            ra_tls,
            trusted,
            plain,
            encrypted,
            private,
            directories,
        };
        if let Some((source, placement)) = &earlier {
            plan.take_from(source, placement)?;
        }
        plan.earlier = earlier;
        secrets::check_variables(&options.env, &plan.environment)?;
        plan.take_options()?;
        Ok(plan)
    }

    pub fn real(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.resolve_path(&self.directory.join(path), true).end
    }

    fn take_from(&mut self, source: &Source, placement: &Placement) -> Result<(), Failure> {
        let schema = &source.schema;
        let words = schema
            .program
            .iter()
            .map(|line| &line.get_ref()[..])
            .chain(schema.arguments.iter().map(|it| &it[..]));
        self.words = words.map(|word| placement.outside(word)).collect();
        self.environment = schema
            .environment
            .iter()
            .map(|(name, value)| (name.0.clone(), placement.outside(value)))
            .collect();
        self.passed = schema.host_environment.iter().map(|name| name.0.clone()).collect();
        self.choices = EnclaveOptions { shared_memory: None, ..source.choices()? };

        let real = |path: &str| self.real(placement.outside(path));
        let entries = |lines: &schema::Entries| {
            let mut entries = Entries::default();
            for StringOrTable(entry) in lines.iter().map(|line| line.get_ref()) {
                match &entry.pattern {
                    Some(Pattern { directory, names }) => {
                        let directory =
                            directory.to_str().map_or_else(|| self.real(directory), real);
                        entries.patterns.insert(Pattern { directory, names: names.clone() })
                    }
                    None => entries.paths.insert(real(&entry.path)),
                };
            }
            entries
        };
        let lists =
            [&schema.trusted, &schema.plain, &schema.encrypted, &schema.private].map(entries);
        let directories = schema.directories.iter().map(|line| real(line.get_ref())).collect();
        self.ra_tls =
            schema.ra_tls.as_ref().and_then(|it| it.get_ref().path(USUAL_TLS_DIRECTORY)).map(real);
        ([self.trusted, self.plain, self.encrypted, self.private], self.directories) =
            (lists, directories);
        Ok(())
    }

    fn take_options(&mut self) -> Result<(), Failure> {
        let options = self.options;
        self.environment.extend(self.variables_of_image());
        self.environment.extend(options.env.clone());
        self.passed.extend(options.pass_env.clone());
        let [trusted, plain, encrypted] =
            [&options.trust, &options.plain, &options.encrypted_paths()]
                .map(|paths| Paths::from_iter(paths.iter().map(|path| self.real(path))));
        if let Some(path) = trusted.iter().find(|path| !self.root.on_host(path).exists()) {
            return Err(Failure::new(
                format_args!("cannot trust {path:?}: there is no such file"),
                "check the path of --trust",
            ));
        }
        self.plain
            .paths
            .retain(|path| !trusted.contains(path) && !super::entry::covers(&encrypted, path));
        self.trusted.paths.extend(trusted);
        self.plain.paths.extend(plain);
        self.encrypted.paths.extend(encrypted);
        self.ra_tls = options.ra_tls.as_ref().map(|path| self.real(path)).or(self.ra_tls.take());

        let (given, choices) = (&options.choices, &mut self.choices);
        choices.monitor.extend(&given.monitor);
        (choices.sgx, choices.size) = (given.sgx.or(choices.sgx), given.size.or(choices.size));
        (choices.tcs, choices.shared_memory) = (given.tcs.or(choices.tcs), given.shared_memory);
        choices.isolate |= given.isolate;
        choices.aex_notify |= given.aex_notify;
        if choices.size.is_none() && choices.version() == SgxVersion::Two {
            self.chooses_size = true;
            let backend = options.backend.unwrap_or_else(default_backend);
            let platform = Platform::open(backend, SgxVersion::Two).map_err(Failure::plain)?;
            choices.size = Some(Size(default_size(&platform)));
        }

        if let Some(container) = self.container.as_ref().filter(|_| self.has_new_command()) {
            self.words =
                container.image.command(options.entrypoint.as_deref(), &options.arguments)?;
            self.find_program(&self.words[0])?;
        } else if let Some(name) = options.arguments.first() {
            self.words = options.arguments.clone();
            self.words[0] = self.program_for_manifest(name)?;
        } else if self.earlier.as_ref().is_none_or(|(source, _)| source.schema.program.is_none()) {
            return Err(Failure::new(
                "there is no program to watch",
                "name it: ratel init -- PROGRAM ARGS",
            ));
        }
        Ok(())
    }

    pub fn has_new_command(&self) -> bool {
        let Options { arguments, container, entrypoint, .. } = self.options;
        !arguments.is_empty() || container.is_some() || entrypoint.is_some()
    }

    /// Those of a container image that an option has named.
    pub fn variables_of_image(&self) -> BTreeMap<String, String> {
        let named =
            self.container.as_ref().filter(|it| it.source.is_some()).zip(self.root.folder());
        named.map(|(it, folder)| it.image.environment(folder)).unwrap_or_default()
    }

    /// Where the signed run's PATH leads.
    pub fn find_program(&self, name: &str) -> Result<PathBuf, Failure> {
        let search = self.environment.get("PATH").map_or(USUAL_SEARCH_PATH, String::as_str);
        lookup::find_program(name.as_ref(), Some(search.as_ref()), &self.root)
    }

    /// The name stays as it was given if the manifest's PATH leads to the same file.
    fn program_for_manifest(&self, name: &str) -> Result<String, Failure> {
        if image_file::is_at(name.as_ref()) {
            return Err(Failure::new(
                format_args!("{name:?} is an image"),
                "name the program itself",
            ));
        }
        let found =
            lookup::find_program(name.as_ref(), env::var_os("PATH").as_deref(), &self.root)?;
        let real_folder = |path: &Path| self.root.locate(folder_of(path), true).canonicalize().ok();
        let is_same =
            self.find_program(name).is_ok_and(|later| real_folder(&later) == real_folder(&found));
        Ok(if is_same {
            name.into()
        } else {
            folder_of(&found).join(name).to_string_lossy().into()
        })
    }

    /// The variables of the watched run.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let passed = self
            .passed
            .iter()
            .filter_map(|name| Some((name.clone(), env::var_os(name)?.to_string_lossy().into())));
        self.environment.clone().into_iter().chain(passed).collect()
    }

    pub fn tls_files(&self) -> impl Iterator<Item = PathBuf> {
        self.ra_tls.iter().flat_map(|it| ["key.pem", "certificate.pem"].map(|name| it.join(name)))
    }

    /// Whether an option or the earlier manifest says what the path is.
    pub fn covers_by_choice(&self, path: &Path) -> bool {
        self.is_protected_already(path)
            || self.plain.covers(path)
            || self.trusted.covers(path)
            || self.directory.starts_with(SHARED_MEMORY)
    }

    pub fn has_public_memory(&self) -> bool {
        let earlier = || self.earlier.as_ref()?.0.schema.shared_memory.as_ref().map(|it| it.0);
        self.options.choices.shared_memory.or_else(earlier) == Some(SharedMemory::Public)
    }

    /// Whether the path has a protection already that needs no hash.
    pub fn is_protected_already(&self, path: &Path) -> bool {
        [&self.plain, &self.encrypted, &self.private].iter().any(|list| list.covers(path))
            || self.tls_files().any(|file| file == path)
    }

    pub fn words_for_run(&self) -> Vec<OsString> {
        let choices = &self.choices;
        let fixed = self
            .environment
            .iter()
            .filter(|(name, _)| !self.passed.contains(*name) || env::var_os(name).is_none());
        let variables =
            fixed.map(|(name, value)| format!("{name}={value}")).chain(self.passed.clone());
        let mut words =
            Vec::from_iter(variables.map(|setting| format!("--watch-variable={setting}")));
        let volumes = self.encrypted.paths.iter().chain(&self.private.paths).map(PathBuf::as_path);
        let volumes = volumes.chain(super::changes::SCRATCH.map(Path::new));
        words.extend(
            volumes.map(|top| format!("--watch-volume={}", self.root.on_host(top).display())),
        );
        words.extend(
            monitors::modes(&choices.monitor)
                .map(|(name, mode)| format!("--monitor={name}={mode}")),
        );
        let given = [
            self.options.backend.map(|backend| format!("--backend={backend}")),
            (choices.version() == SgxVersion::One).then(|| "--sgx=1".into()),
            choices.size.map(|size| format!("--size={size}")),
            choices.tcs.map(|count| format!("--tcs={count}")),
            choices.isolate.then(|| "--isolate".into()),
            self.container
                .as_ref()
                .map(|_| format!("--watch-directory={}", self.directory.display())),
            self.container
                .as_ref()
                .and_then(|it| Some(format!("--watch-user={}", it.user.as_ref()?))),
        ];
        words.extend(given.into_iter().flatten().chain(["--".into()]));
        let root =
            self.root.folder().into_iter().flat_map(|folder| ["--root".into(), folder.into()]);
        let mut command = Vec::from_iter(self.words.iter().map(OsString::from));
        // The caller's PATH may lead elsewhere than the manifest's.
        if (self.options.arguments.is_empty() || self.container.is_some())
            && let Ok(found) = self.find_program(&self.words[0])
        {
            command[0] = found.into();
        }
        root.chain(words.into_iter().map(OsString::from)).chain(command).collect()
    }
}
