//! The text of a new manifest.

use super::Options;
use super::survey::{Paths, Survey};
use crate::choices::SharedMemory;
use crate::manifest::{exposure, schema::Signal};
use crate::monitors;
use crate::settings_file::{list, quoted};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use ratel_driver::SgxVersion;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

const FROM_A_TERMINAL: [i32; 7] = [SIGCONT, SIGHUP, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH];

pub struct Draft<'a> {
    pub options: &'a Options,
    pub program: String,
    /// From the manifest's folder. Empty if it is that.
    pub root: Option<PathBuf>,
    pub directory: PathBuf,
    /// Whether the manifest lies in that directory, so that paths can be relative.
    pub is_beside: bool,
    pub survey: Survey,
    pub signals: BTreeSet<Signal>,
}

impl Draft<'_> {
    fn path(&self, path: &Path) -> String {
        let path: PathBuf = self.directory.join(path).components().collect();
        match path.strip_prefix(&self.directory).ok().filter(|_| self.is_beside) {
            Some(relative) if relative.as_os_str().is_empty() => ".".into(),
            relative => relative.unwrap_or(&path).to_string_lossy().into(),
        }
    }

    fn paths(&self, key: &str, found: &Paths, given: &[String]) -> String {
        let all = found.iter().map(PathBuf::as_path).chain(given.iter().map(Path::new));
        list(key, BTreeSet::from_iter(all.map(|path| self.path(path))))
    }

    pub fn text(&self) -> String {
        let parts = [self.program(), self.files(), self.host(), self.enclave()];
        let parts = parts.map(|lines| Vec::from_iter(lines.into_iter().flatten()).join("\n"));
        "# Written by `ratel init`. The program is denied all that is not listed here.\nversion = 1\n\n"
            .to_owned() + &parts.join("\n\n") + "\n"
    }

    fn program(&self) -> Vec<Option<String>> {
        let options = self.options;
        let is_relative = self.program.contains('/') && !self.program.starts_with('/');
        let program = if is_relative && !self.is_beside {
            self.path(self.program.as_ref())
        } else {
            self.program.clone()
        };
        let variables = options.environment().into_iter().map(|(name, value)| {
            let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            format!(
                "environment.{} = {}",
                if is_bare { name } else { quoted(&name) },
                quoted(&value)
            )
        });
        vec![
            Some(format!("program = {}", quoted(&program))),
            Some(list("arguments", &options.arguments[1..])),
            Some(match &self.root {
                Some(root) => format!(
                    "# On the host, every path below lies in this folder.\nroot = {}",
                    quoted(Some(&root.to_string_lossy()[..]).filter(|it| !it.is_empty()).unwrap_or("."))
                ),
                None => "# The working directory. Relative paths lie there, and on the host beside this file.".into(),
            }),
            Some(format!("directory = {}", quoted(&self.directory.to_string_lossy()))),
            Some(Vec::from_iter(variables).join("\n")),
        ]
    }

    fn files(&self) -> Vec<Option<String>> {
        let Self { options, survey, .. } = self;
        vec![
            Some("# Hashed when you sign: the host can read these, but not change them.".into()),
            Some(self.paths("trusted", &survey.trusted, &[])),
            (!survey.directories.is_empty()).then(|| {
                "# Links and directories that must be there, with only what is listed in them.\n"
                    .to_owned()
                    + &self.paths("directories", &survey.directories, &[])
            }),
            Some("# The host can read and change these.".into()),
            Some(self.paths("plain", &survey.plain, &options.plain)),
            survey.plain_code.as_ref().map(|_| {
                "# The program runs a plain file, so the host can run any code in the enclave.\n\
                 run_plain_code = true"
                    .into()
            }),
            Some(
                "# Directories that the host can neither read nor change. /tmp is private too."
                    .into(),
            ),
            Some(self.paths("encrypted", &Paths::new(), &options.encrypt)),
            options.ra_tls.as_ref().map(|directory| {
                let directory = quoted(&self.path(directory.as_ref()));
                format!("# Here are a fresh key.pem and its certificate.pem.\nra_tls = {directory}")
            }),
        ]
    }

    fn host(&self) -> Vec<Option<String>> {
        let Self { options, survey, .. } = self;
        let terminal = FROM_A_TERMINAL.into_iter().filter(|_| survey.controls_jobs);
        let mut signals = self.signals.clone();
        signals.extend([SIGINT, SIGTERM].into_iter().chain(terminal).map(|it| Signal(it as u8)));
        let mut lines = vec![
            Some("# What the host may send or choose.".into()),
            Some(list("signals", signals.into_iter().map(Signal::name))),
            Some(list("host_environment", &options.pass_env)),
            Some("host_arguments = false".into()),
        ];
        lines.extend(survey.from_host.iter().map(|key| Some(format!("{key} = true"))));
        lines
    }

    fn enclave(&self) -> Vec<Option<String>> {
        let choices = &self.options.choices;
        let needed = self.survey.shares_memory.as_ref().map(|_| SharedMemory::Public);
        let is_public = choices.shared_memory.or(needed) == Some(SharedMemory::Public);
        let monitors =
            monitors::modes(&choices.monitor).map(|(name, mode)| format!("{name} = \"{mode}\""));
        vec![
            Some(format!("# With \"public\", the host can read and change\n# {}.", exposure::PUBLIC_MEMORY)),
            Some(format!("shared_memory = \"{}\"", if is_public { "public" } else { "private" })),
            self.survey.passes_pipes.then(|| "# So the host can read and change the pipes between its processes.\nencrypt_pipes = false".into()),
            Some(format!("monitors = {{ {} }}", monitors.join(", "))),
            choices.isolate.then(|| "isolate = true".into()),
            (choices.version() == SgxVersion::One).then(|| "sgx = 1".into()),
            choices.size.map(|size| format!("size = \"{size}\"")),
            choices.tcs.map(|count| format!("tcs = {count}")),
            Some("# A signer's products cannot read each other's sealed files, nor a version a later one's.".into()),
            Some("product_id = 0\nsecurity_version = 1".into()),
        ]
    }
}
