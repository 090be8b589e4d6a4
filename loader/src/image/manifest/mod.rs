//! Turns a manifest into an image that is ready to be signed.

pub mod bytecode;

mod files;
mod hashing;
mod library_cache;
mod mounts;
pub mod needs;
pub mod of_root;

#[cfg(test)]
mod tests;

use crate::attestation::evidence;
use crate::config::enclave_options::{EnclaveOptions, SharedMemory};
use crate::config::manifest::schema::Addresses;
use crate::config::manifest::schema::Schema;
use crate::config::policy_file;
use crate::config::profiler_flags::ProfilerFlags;
use crate::config::public_key;
use crate::config::settings_file::{SettingsFile, StringOrTable};
use crate::config::size::GIB;
use crate::container::{Container, folder};
use crate::gramine;
use crate::image::clients::{Clients, Request};
use crate::image::enclave::Enclave;
use crate::image::image_file::{Hints, ImageFile, Listed};
use crate::image::parts;
use crate::image::settings::Settings;
use crate::keys::{certificate, signing};
use crate::util::failure::Failure;
use files::Files;
pub use files::InMemory;
pub use mounts::USUAL_TLS_DIRECTORY;
use ratel_abi::config::flags;
use ratel_abi::manifest::{KeyServer, Manifest};
use ratel_abi::messages;
use ratel_driver::SgxVersion;
use ratel_policy::Bundle;
use sgx_isa::AttributesFlags;
use std::path::{Path, PathBuf};
use toml::Spanned;

pub const USUAL_DIRECTORY: &str = "/app";
pub const SHARED_MEMORY: &str = "/dev/shm";
pub const USUAL_NAME: &str = "ratel.toml";
const MANUAL: &str = "docs/reference/manifest.md";

/// Every CPU allows this.
const SGX2_DEFAULT_SIZE: u64 = 32 * GIB;

pub struct Source {
    file: SettingsFile,
    pub schema: Schema,
}

pub struct Compiled {
    pub image: ImageFile,
    pub trusted_files: u64,
    pub trusted_bytes: u64,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let what = "a manifest; `ratel init -- PROGRAM ARGS` writes one";
        let outcome = SettingsFile::read(path, what, MANUAL).and_then(Self::parse);
        outcome.map_err(|failure| gramine::recognize(path).unwrap_or(failure))
    }

    /// As if it lay at `path`.
    pub fn of_text(path: &Path, text: &str) -> Result<Self, Failure> {
        Self::parse(SettingsFile::new(path, text, MANUAL))
    }

    fn parse(file: SettingsFile) -> Result<Self, Failure> {
        let mut schema: Schema = file.parse()?;
        if let Some(line) = &schema.container {
            let name =
                folder::name_for(&line.get_ref().digest.0).try_into().map_err(Failure::plain)?;
            if schema.root.replace(Spanned::new(line.span(), name)).is_some() {
                return Err(file.error_at(
                    line,
                    "`container` and `root` exclude each other",
                    "keep one",
                ));
            }
        }
        Ok(Self { schema, file })
    }

    /// The image that it pins.
    pub fn container(&self) -> Option<Result<Container, Failure>> {
        let line = self.schema.container.as_ref()?;
        let fetched =
            Container::fetch(&line.get_ref().source, self.folder(), Some(&line.get_ref().digest.0));
        Some(fetched.map_err(|failure| self.file.locate(line, failure)))
    }

    /// Gives the folder that has that image's files.
    pub fn unpack_container(&self) -> Result<Option<PathBuf>, Failure> {
        let Some(digest) = self.schema.container.as_ref().map(|it| &it.get_ref().digest.0) else {
            return Ok(None);
        };
        folder::provide(&self.base(), digest, || self.container().expect("it has one"))?;
        Ok(Some(self.base().join(folder::name_for(digest))))
    }

    fn tls_names(&self, has_identity: bool) -> Result<Vec<u8>, Failure> {
        match &self.schema.ra_tls_names {
            Some(line) if !has_identity => Err(self.file.error_at(
                line,
                "these names are for RA-TLS, which is off",
                "add: ra_tls = true",
            )),
            _ if !has_identity => Ok(Vec::new()),
            names => Ok(certificate::alternative_names(
                names.iter().flat_map(|it| it.get_ref()).map(|it| &it.0),
            )),
        }
    }

    pub fn folder(&self) -> &Path {
        self.file.folder()
    }

    /// Where the relative paths of its files start on the host.
    pub fn base(&self) -> PathBuf {
        let base = self.schema.base.as_ref();
        base.map_or(self.folder().into(), |line| self.folder().join(&line.get_ref()[..]))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.schema.environment.iter().find(|(it, _)| it.0 == name).map(|(_, value)| &value[..])
    }

    /// What its trusted files need, and it lacks.
    pub fn needs(&self) -> Result<Vec<needs::Need>, Failure> {
        self.unpack_container()?;
        Files::place(self).map(|files| needs::missing(&files))
    }

    /// A trusted directory is taken without the files in `left_out`.
    pub fn compile(&self, left_out: &[&Path]) -> Result<Compiled, Failure> {
        let schema = &self.schema;
        if !schema.private_ports.is_empty() && schema.encrypt_pipes == Some(false) {
            return Err(Failure::new(
                format_args!(
                    "{}: no port can be private with encrypt_pipes = false",
                    self.file.path().display()
                ),
                "take out that line, or `private_ports`",
            ));
        }
        let (choices, translator_flags) = (self.choices()?, self.translator_flags()?);
        let profiler = ProfilerFlags::of(&translator_flags)?;
        let clients = self.clients(&profiler)?;
        let core_key = self.core_key()?;
        self.unpack_container()?;
        let mut files = Files::place(self)?;
        let key_server = self.key_server(&files)?;
        let left_out = [left_out, &[self.file.path()], &files.mounts_on_host()].concat();
        let left_out = hashing::identities(&left_out);
        let skipped = hashing::list_all(&mut files.tree, &self.base(), &left_out)?;
        files.embed_system_files();
        let hashed = hashing::hash_all(&mut files.tree, &self.base())?;
        let opened_for_writing = files.opened_for_writing()?;
        let policy = self.policy(&files)?;
        let (catalog, root) = files.tree.build();
        files.check_program(&catalog, &root)?;

        let bytes = |text: &str| Vec::from(text);
        let name = schema.program.iter().map(|line| &line.get_ref()[..]);
        let variables =
            schema.environment.iter().map(|(name, value)| [&name.0, &value[..]].join("="));
        let manifest = messages::encode(&Manifest {
            is_only_a_root: false,
            program: files.program,
            arguments: name
                .chain(schema.arguments.iter().map(|word| &word[..]))
                .map(bytes)
                .collect(),
            takes_host_arguments: schema.host_arguments,
            environment: variables.map(Vec::from).collect(),
            host_variables: schema.host_environment.iter().map(|name| bytes(&name.0)).collect(),
            directory: files.directory,
            host_signals: schema.signals.iter().fold(0, |all, signal| all | 1 << (signal.0.0 - 1)),
            takes_host_name: schema.hostname,
            runs_plain_code: schema.run_plain_code,
            explains_denials: schema.explain_denials.unwrap_or(schema.debug),
            encrypted_directories: files.encrypted.iter().map(|(path, _)| path.clone()).collect(),
            has_tls_identity: files.has_tls_identity,
            key_server,
            channels: files.channels,
            encrypts_pipes: schema.encrypt_pipes != Some(false),
            catalog: root,
            time_of_files: hashed.time_of_files.into(),
            opened_for_writing,
            code_names: schema.code_names.iter().map(|pattern| pattern.0.0.clone()).collect(),
            host_ipc: schema.host_ipc.iter().fold(0, |all, it| all | it.0.bit),
            private_ports: schema.private_ports.iter().map(|port| port.get()).collect(),
            volumes: files.volumes,
            tls_names: self.tls_names(files.has_tls_identity)?,
            core_key,
        });

        let mut settings = Settings {
            log_directory: profiler.log_directory(),
            manifest: &manifest,
            policy: &policy.as_ref().map(Bundle::to_bytes).unwrap_or_default(),
            ..Settings::new(&choices, SGX2_DEFAULT_SIZE, &profiler, &clients)?
        };
        if schema.may_map_plain_files() {
            settings.flags |= flags::PUBLIC_PLAIN_FILES;
        }
        if schema.debug {
            settings.flags |= flags::DIAGNOSTICS;
            if profiler.log_directory().is_some() || !clients.0.is_empty() {
                settings.flags |= flags::TRANSLATOR_LOGS;
            }
        }
        let enclave = Enclave::assemble(&settings).map_err(|failure| match &schema.size {
            Some(size) => self.file.locate(size, failure),
            None => failure,
        })?;
        if let Some((line, bundle)) = schema.policy.as_ref().zip(policy) {
            let compatibility = evidence::check_enclave(&bundle.policy, &enclave.config, true);
            compatibility.map_err(|failure| self.file.locate(line, failure))?;
        }
        let mut sigstruct = signing::debug_enclave(enclave.measure(), &enclave.config);
        sigstruct.attributes.flags.set(AttributesFlags::DEBUG, schema.debug);
        (sigstruct.isvprodid, sigstruct.isvsvn) = (schema.product_id, schema.security_version);
        let hints = Hints {
            base_directory: Vec::new(),
            encrypted_directories: files.encrypted.into_iter().map(|(_, host)| host).collect(),
            private_folders: files.private_folders,
            key_server: schema.key_server.as_ref().map(|it| it.address.get_ref().all().join(",")),
            log_directory: profiler.log_directory().map(|path| path.to_string_lossy().into()),
            translator_flags,
            entries: self.entries(),
            user: schema.user.as_ref().map(|it| it.0.0.clone()),
        };
        let (catalog, left_out) = (catalog.leak(), skipped.into_iter().collect());
        let image = ImageFile { hints, sigstruct, enclave, catalog, left_out };
        Ok(Compiled { image, trusted_files: hashed.files, trusted_bytes: hashed.bytes })
    }

    pub fn choices(&self) -> Result<EnclaveOptions, Failure> {
        let Self { file, schema } = self;
        let sgx = schema.sgx.as_ref().map(|version| match version.get_ref() {
            1 => Ok(SgxVersion::One),
            2 => Ok(SgxVersion::Two),
            _ => Err(file.error_at(version, "there is no such version of SGX", "write 1 or 2")),
        });
        let monitor = schema.monitors.iter().map(|(name, mode)| {
            let help = |why: String| file.error_at(mode, "there is no such monitor or mode", why);
            format!("{name}={mode}").parse().map_err(help)
        });
        Ok(EnclaveOptions {
            sgx: sgx.transpose()?,
            size: schema.size.as_ref().map(|size| size.get_ref().0),
            tcs: schema.tcs.map(u16::from),
            shared_memory: Some(
                schema.shared_memory.as_ref().map_or(SharedMemory::Private, |it| it.0),
            ),
            monitor: monitor.collect::<Result<_, _>>()?,
            isolate: schema.isolate,
            aex_notify: schema.aex_notify,
        })
    }

    fn entries(&self) -> Vec<Listed> {
        let lists = [
            ("trusted", &self.schema.trusted),
            ("plain", &self.schema.plain),
            ("encrypted", &self.schema.encrypted),
        ];
        let all = lists
            .into_iter()
            .flat_map(|(key, lines)| lines.iter().map(move |line| (key, &line.get_ref().0)));
        all.filter(|(_, it)| it.pattern.is_none())
            .map(|(key, it)| Listed {
                key: key.into(),
                path: it.path.to_string(),
                host: it.host.as_deref().map(String::from),
            })
            .collect()
    }

    fn policy(&self, files: &Files) -> Result<Option<Bundle>, Failure> {
        let Some(line) = &self.schema.policy else { return Ok(None) };
        let name = Path::new(&line.get_ref()[..]);
        let path =
            if policy_file::is_built_in(name) { name.into() } else { self.folder().join(name) };
        Ok(Some(policy_file::bundle(policy_file::read(&path)?, |path| files.resolve(path))))
    }

    fn translator_flags(&self) -> Result<Vec<String>, Failure> {
        // DynamoRIO's report of its own failure holds registers.
        let silence =
            ["-stderr_mask", "0"].into_iter().filter(|_| !self.schema.debug).map(String::from);
        let Some(line) = &self.schema.translator_flags else { return Ok(silence.collect()) };
        let profiler =
            ProfilerFlags::of(line.get_ref()).map_err(|failure| self.file.locate(line, failure))?;
        match profiler.leaking_flag() {
            Some(flag) if !self.schema.debug => Err(self.file.error_at(
                line,
                format_args!("{flag} would show the host what a release image does"),
                "take it out, or for a test add: debug = true",
            )),
            _ if profiler.log_directory().is_some_and(Path::is_relative) => {
                Err(self.file.error_at(
                    line,
                    "the place of DynamoRIO's logs is measured, so it must be given in full",
                    "add \"-logdir\" and an absolute path",
                ))
            }
            _ => Ok(line.get_ref().iter().cloned().chain(silence).collect()),
        }
    }

    fn clients(&self, profiler: &ProfilerFlags) -> Result<Clients, Failure> {
        let Some(first) = self.schema.clients.first() else { return Ok(Clients::default()) };
        let requests = self.schema.clients.iter().map(|line| {
            let StringOrTable(client) = line.get_ref();
            let arguments = client.arguments.iter().map(|word| word[..].into()).collect();
            Request::File(self.folder().join(&client.file[..]), arguments)
        });
        let translator = parts::translator(profiler.needs_debug_build());
        Clients::load(&Vec::from_iter(requests), translator, false)
            .map_err(|failure| self.file.locate(first, failure))
    }

    fn core_key(&self) -> Result<Vec<u8>, Failure> {
        let Some(line) = &self.schema.core_key else { return Ok(Vec::new()) };
        let key = public_key::read(&self.folder().join(&line.get_ref()[..]));
        key.map_err(|failure| self.file.locate(line, failure))
    }

    fn key_server(&self, files: &Files) -> Result<Option<KeyServer>, Failure> {
        let Some(server) = &self.schema.key_server else { return Ok(None) };
        let addresses = server.address.get_ref().all();
        if addresses.is_empty() || addresses.iter().any(|it| Addresses::check(it).is_err()) {
            let help = "write it as \"HOST:PORT\", or as a list of such addresses";
            return Err(self.file.error_at(
                &server.address,
                "this is no address with a port",
                help,
            ));
        } else if files.key_names.is_empty() {
            return Err(self.file.error_at(
                &server.address,
                "nothing needs a key from this server",
                "give an encrypted directory a `key`, or list names in `keys`",
            ));
        }
        let public_key =
            certificate::server_key(&self.folder().join(&server.certificate.get_ref()[..]))
                .map_err(|failure| self.file.locate(&server.certificate, failure))?;
        Ok(Some(KeyServer { public_key, names: files.key_names.iter().cloned().collect() }))
    }
}
