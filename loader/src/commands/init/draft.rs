//! Puts what the watched run has shown into a new manifest, or into the earlier one. An update adds
//! to that, and changes only what an option or another command asks for.

use super::changes::{Changes, SCRATCH};
use super::document::{Document, Line, string};
use super::entry::{Entries, Paths, covers};
use super::history::History;
use super::names;
use super::placement::Placement;
use super::plan::Plan;
use super::reads::Reads;
use super::warnings;
use crate::choices::SharedMemory;
use crate::failure::Failure;
use crate::manifest::pattern::Pattern;
use crate::manifest::{Source, exposure, schema::Signal};
use crate::trail::way_between;
use crate::whole_files::{self, folder_of};
use crate::{key_file, monitors};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use ratel_driver::SgxVersion;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use toml_edit::Array;

const FROM_A_TERMINAL: [i32; 7] = [SIGCONT, SIGHUP, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH];
/// It tells an edit of the command by hand from a new command.
const WATCHED: &str = "# Digest of the command that was last watched: ";

const CODE_NAMES: &str =
    "The program cannot read a plain file with such a name, which could be the host's code.";

const TEMPLATE: &str = r#"# Written by `ratel init`. The program is denied all that is not listed here.
version = 1

program = ""
arguments = []
# The working directory. Relative paths lie there, and on the host beside this file.
directory = ""
base = ""
# On the host, every path below lies in this folder.
root = ""
environment.PATH = ""

# Hashed when you sign: the host can read these, but not change them.
trusted = []
# Links and directories that must be there, with only what is listed in them.
directories = []
# The host can read and change these.
plain = []
# CODE_NAMES
code_names = []
# Directories that the host can neither read nor change.
encrypted = []
# The same for scratch space, which lasts for one run. /tmp is private too.
private = []

# What the host may send or choose.
signals = []
host_environment = []
host_arguments = false

# With "public", the host can read and change
# PUBLIC_MEMORY.
shared_memory = "private"
monitors = {}
size = ""
# A signer's products cannot read each other's sealed files, nor a version a later one's.
product_id = 0
security_version = 1
"#;

pub struct Findings {
    pub history: History,
    pub changes: Changes,
    pub reads: Reads,
    pub placement: Placement,
    pub signals: BTreeSet<Signal>,
}

impl Findings {
    /// Why the program needs it. A file's mappings are public or not by the file's own protection.
    pub fn needs_public_memory(&self) -> Option<&'static str> {
        let forks = self.history.shared.iter().any(|path| path.as_os_str().is_empty());
        let segment = self.history.attaches_segment.then_some("it attaches a System V segment");
        forks.then_some("it forks with a shared mapping").or(segment)
    }
}

pub struct Draft {
    pub text: String,
    pub remarks: Vec<String>,
}

struct Editor<'a> {
    plan: &'a Plan<'a>,
    findings: &'a Findings,
    document: Document,
    /// What an update has changed.
    remarks: Vec<String>,
}

fn shown(lines: &[Line]) -> String {
    let shown = |line: &Line| match line {
        Line::Text(text) | Line::Pattern(text) => format!("{text:?}"),
    };
    warnings::shortened(lines.iter().map(shown).collect())
}

fn text_of(path: &Path) -> String {
    if path.as_os_str().is_empty() { ".".into() } else { path.to_string_lossy().into() }
}

/// A name that is not UTF-8 can only be written as a pattern.
fn line_of(entry: &Path) -> Line {
    match entry.to_str() {
        Some(text) if text.starts_with("~/") => Line::Text(format!("./{text}")),
        Some(_) => Line::Text(text_of(entry)),
        None => Line::Pattern(Pattern::exactly(entry).to_string()),
    }
}

pub fn compose(plan: &Plan, findings: &Findings) -> Result<Draft, Failure> {
    let output = &plan.options.output;
    // The user may have edited it during the run.
    let text = match plan.earlier {
        Some(_) => {
            String::from_utf8_lossy(&whole_files::read_up_to(output, "a manifest", 64)?).into()
        }
        None => TEMPLATE
            .replace("PUBLIC_MEMORY", exposure::PUBLIC_MEMORY)
            .replace("CODE_NAMES", CODE_NAMES),
    };
    plan.earlier.as_ref().map(|_| Source::of_text(output, &text)).transpose()?;
    let document = Document::parse(&text).map_err(Failure::plain)?;
    let mut editor = Editor { plan, findings, document, remarks: Vec::new() };
    if plan.earlier.is_none() {
        editor.begin();
    }
    editor.set_command();
    editor.apply_options();
    editor.add_files();
    editor.add_host();
    editor.set_enclave();
    let obstacle = editor.add_needs().err();
    editor.remarks.retain(|_| plan.earlier.is_some());
    editor.remarks.extend(
        obstacle.map(|it| format!("warning: the manifest cannot be signed yet: {}", it.message)),
    );
    for key in ["directories", "code_names"] {
        if plan.earlier.is_none() && editor.document.lines(key).is_empty() {
            editor.document.remove(key);
        }
    }
    Ok(Draft { text: editor.document.text(), remarks: editor.remarks })
}

impl Editor<'_> {
    fn begin(&mut self) {
        let Self { plan, findings: Findings { placement, .. }, document, .. } = self;
        let folder = folder_of(&plan.options.output).canonicalize().unwrap_or_default();
        document.set("directory", string(&placement.inside(&text_of(&plan.directory))), "");
        let base = Some(way_between(&folder, &plan.directory))
            .filter(|it| placement.has_relative_paths() && !it.as_os_str().is_empty());
        let root = plan.root.folder().map(|top| top.strip_prefix(&folder).unwrap_or(top).into());
        if base.is_some() {
            document.set_comments(
                "directory",
                "# The working directory. Relative paths lie there, and on the host in `base`.\n",
            );
        } else if root.is_some() {
            document.set_comments("directory", "");
        }
        for (key, path) in [("base", base), ("root", root)] {
            match path {
                Some(path) => document.set(key, string(&text_of(&path)), ""),
                None => document.remove(key),
            }
        }
        // 0 is what every manifest without an id has.
        let random = || u16::from_le_bytes(key_file::random()).max(1);
        let (product_id, version) = plan.kept_identity.unwrap_or_else(|| (random(), 1));
        document.set("product_id", i64::from(product_id), "");
        document.set("security_version", i64::from(version), "");
    }

    /// The signer looks for a program on the host, where the checkout is not at its new place.
    fn program(&self) -> String {
        let (name, placement) = (&self.plan.words[0], &self.findings.placement);
        let found = self
            .plan
            .find_program(name)
            .map(|path| self.plan.directory.join(path).components().collect::<PathBuf>());
        match found.map(|path| placement.entry(&path)) {
            Ok(entry)
                if entry.is_relative()
                    && (!name.contains('/') || name.starts_with('/'))
                    && (placement.is_moved() || !name.contains('/')) =>
            {
                text_of(&Path::new(".").join(entry))
            }
            _ => name.clone(),
        }
    }

    fn set_command(&mut self) {
        let Self { plan, findings: Findings { placement, .. }, .. } = *self;
        let given = |name: &String| {
            plan.earlier.is_none() || plan.options.env.iter().any(|it| it.0 == *name)
        };
        for (name, value) in plan.environment.iter().filter(|(name, _)| given(name)) {
            self.document.set_in("environment", name, &placement.inside(value));
        }
        if plan.options.arguments.is_empty() {
            return;
        }
        let words = Vec::from_iter(
            [self.program()]
                .into_iter()
                .chain(plan.words[1..].iter().map(|it| placement.inside(it))),
        );
        let note = format!("{WATCHED}{}", &blake3::hash(words.join("\0").as_bytes()).to_hex()[..8]);
        let comments = self.document.comments("program");
        if comments.contains(&note) {
            return;
        }
        let schema = plan.earlier.as_ref().map(|(source, _)| &source.schema);
        let earlier = schema.iter().flat_map(|it| {
            it.program
                .iter()
                .map(|it| &it.get_ref()[..])
                .chain(it.arguments.iter().map(|it| &it[..]))
        });
        if !earlier.eq(&words) {
            self.remarks.push("`program` and `arguments` are now those of this command".into());
            self.document.set("program", string(&words[0]), "");
            self.document.set(
                "arguments",
                Array::from_iter(words[1..].iter().map(|word| string(word))),
                "",
            );
        }
        let others = String::from_iter(
            comments.split_inclusive('\n').filter(|line| !line.starts_with(WATCHED)),
        );
        self.document.set_comments("program", &format!("{others}{note}\n"));
    }

    fn add(&mut self, key: &str, lines: impl IntoIterator<Item = Line>, comment: &str) {
        let added = self.document.add(key, BTreeSet::from_iter(lines), comment);
        self.remarks
            .extend((!added.is_empty()).then(|| format!("added to `{key}`: {}", shown(&added))));
    }

    fn take_out(&mut self, key: &str, is_unwanted: impl Fn(&Path) -> bool) {
        let (plan, placement) = (self.plan, &self.findings.placement);
        let gone = self.document.take_out(key, |line| match line {
            Line::Text(text) => is_unwanted(&plan.real(placement.outside(text))),
            Line::Pattern(text) => text.parse().is_ok_and(|it: Pattern| {
                is_unwanted(&plan.real(&it.directory).join(OsStr::from_bytes(&it.names)))
                    && key == "plain"
            }),
        });
        self.remarks
            .extend((!gone.is_empty()).then(|| format!("taken out of `{key}`: {}", shown(&gone))));
    }

    /// As the user has spelt it: a link to a volume stays the mount.
    fn given(&self, path: &str) -> Line {
        let whole: PathBuf = self.plan.directory.join(path).components().collect();
        line_of(&self.findings.placement.entry(&whole))
    }

    /// The innermost entry counts, so none may stay under a directory that is now encrypted.
    fn apply_options(&mut self) {
        let (plan, options) = (self.plan, self.plan.options);
        let [trusted, plain, encrypted] = [&options.trust, &options.plain, &options.encrypt]
            .map(|paths| Paths::from_iter(paths.iter().map(|path| plan.real(path))));
        let is_encrypted = |path: &Path| covers(&encrypted, path);
        self.take_out("plain", |path| is_encrypted(path) || trusted.contains(path));
        self.take_out("trusted", |path| {
            is_encrypted(path) || covers(&plain, path) && !trusted.contains(path)
        });
        self.take_out("private", |path| encrypted.contains(path) || plain.contains(path));
        if options.force {
            let schema = plan
                .earlier
                .iter()
                .flat_map(|(source, _)| &source.schema.trusted)
                .map(|line| &line.get_ref().0);
            let mapped = Paths::from_iter(
                schema
                    .filter(|it| it.host.is_some())
                    .map(|it| plan.real(self.findings.placement.outside(&it.path))),
            );
            self.take_out("trusted", |path| {
                !plan.root.on_host(path).exists() && !mapped.contains(path)
            });
        }
        for (key, paths) in [
            ("trusted", &options.trust),
            ("plain", &options.plain),
            ("encrypted", &options.encrypt),
        ] {
            let placement = &self.findings.placement;
            let real = |line| {
                if let Line::Text(text) = line {
                    Some(plan.real(placement.outside(&text)))
                } else {
                    None
                }
            };
            let known = Paths::from_iter(self.document.lines(key).into_iter().filter_map(real));
            let new = Vec::from_iter(
                paths
                    .iter()
                    .filter(|it| !known.contains(&plan.real(it)))
                    .map(|path| self.given(path)),
            );
            self.add(key, new, "");
        }
        if let Some(Line::Text(directory)) = options.ra_tls.as_ref().map(|path| self.given(path)) {
            self.document.set(
                "ra_tls",
                string(&directory),
                "Here are a fresh key.pem and its certificate.pem.",
            );
        }
        if options.run_plain_code {
            self.document.set(
                "run_plain_code",
                true,
                "The program runs a plain file, so the host can run any code in the enclave.",
            );
        }
    }

    fn lines(&self, paths: &Paths) -> Vec<Line> {
        paths.iter().map(|path| line_of(&self.findings.placement.entry(path))).collect()
    }

    fn add_entries(&mut self, key: &str, entries: &Entries) {
        let pattern = |it: &Pattern| Pattern {
            directory: self.findings.placement.entry(&it.directory),
            names: it.names.clone(),
        };
        let patterns = Vec::from_iter(
            entries.patterns.iter().map(|it| Line::Pattern(pattern(it).to_string())),
        );
        self.add(key, self.lines(&entries.paths).into_iter().chain(patterns), "");
    }

    fn add_files(&mut self) {
        let Findings { changes, reads, .. } = self.findings;
        let mut private = changes.private.clone();
        private.paths.extend(
            SCRATCH[1..].iter().map(Into::into).filter(|it: &PathBuf| !self.plan.is_settled(it)),
        );
        self.add_entries("trusted", &reads.trusted);
        self.add_entries("plain", &changes.plain);
        self.add_entries("private", &private);
        self.add("directories", self.lines(&(&reads.directories | &changes.unused)), "");
        let read = self.findings.history.those(|usage| usage.is_read);
        self.add(
            "code_names",
            read.iter().flat_map(|path| names::of_the_language(path)).map(Line::Text),
            CODE_NAMES,
        );
        let unchanged = self
            .lines(&reads.opened_for_writing)
            .into_iter()
            .filter(|it| matches!(it, Line::Text(_)));
        self.add(
            "opened_for_writing",
            unchanged,
            "The program opens these trusted files for writing, but no write succeeds.",
        );
    }

    /// Only the signer's view of the whole manifest tells what it lacks.
    fn add_needs(&mut self) -> Result<(), Failure> {
        let needs = Source::of_text(&self.plan.options.output, &self.document.text())?.needs()?;
        let mut lines = Vec::from_iter(needs.iter().map(|need| line_of(&need.path)));
        if self.plan.earlier.is_none() {
            // So that the list is in order.
            lines.extend(self.document.lines("trusted"));
            self.document.set("trusted", Array::new(), "");
        }
        self.add("trusted", lines, "");
        Ok(())
    }

    fn add_host(&mut self) {
        let Self { plan, findings: Findings { history, signals, .. }, .. } = *self;
        let usual = [SIGINT, SIGTERM].into_iter().filter(|_| plan.earlier.is_none());
        let terminal = FROM_A_TERMINAL.into_iter().filter(|_| history.controls_jobs);
        // Those two only end the watched run, and the user may have taken them out.
        let sent = signals.iter().copied().filter(|it| ![SIGINT, SIGTERM].contains(&it.0.into()));
        let known = Vec::from_iter(
            plan.earlier.iter().flat_map(|(source, _)| &source.schema.signals).map(|it| it.0),
        );
        let all = usual
            .chain(terminal)
            .map(|it| Signal(it as u8))
            .chain(sent)
            .filter(|it| !known.contains(it));
        self.add("signals", all.map(|it| Line::Text(it.name())), "");
        self.add("host_environment", plan.options.pass_env.iter().cloned().map(Line::Text), "");
        for key in &history.from_host {
            if !self.document.has(key) {
                self.document.set(key, true, "");
                self.remarks.push(format!("added: {key} = true"));
            }
        }
        if history.passes_pipes && !self.document.has("encrypt_pipes") {
            self.document.set(
                "encrypt_pipes",
                false,
                "So the host can read and change the pipes between its processes.",
            );
        }
    }

    fn set_enclave(&mut self) {
        let Self { plan, findings, document, .. } = self;
        let (given, is_new) = (&plan.options.choices, plan.earlier.is_none());
        let needed =
            findings.needs_public_memory().filter(|_| is_new).map(|_| SharedMemory::Public);
        if let Some(mode) = given.shared_memory.or(needed) {
            document.set(
                "shared_memory",
                if mode == SharedMemory::Public { "public" } else { "private" },
                "",
            );
        }
        if is_new || !given.monitor.is_empty() {
            monitors::modes(&plan.choices.monitor)
                .iter()
                .for_each(|(name, mode)| document.set_in("monitors", name, mode));
        }
        if given.isolate {
            document.set("isolate", true, "");
        }
        if let Some(version) = given.sgx.filter(|it| *it == SgxVersion::One || !is_new) {
            document.set("sgx", if version == SgxVersion::One { 1 } else { 2 }, "");
        }
        match plan.choices.size {
            Some(size) if is_new || given.size.is_some() || !document.has("size") => {
                document.set("size", size.to_string(), "")
            }
            None if is_new => document.remove("size"),
            _ => {}
        }
        if let Some(count) = given.tcs {
            document.set("tcs", i64::from(count), "");
        }
    }
}
