//! What the user must know of the watched run: where the signed one will differ, or be less safe.

use super::changes::SCRATCH;
use super::draft::Findings;
use super::entry::{Paths, covers, outermost, parent};
use super::names;
use super::plan::Plan;
use super::secrets::looks_secret;

use crate::config::manifest::exposure;
use crate::image::manifest::SHARED_MEMORY;
use ratel_driver::SgxVersion;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOST_SHOWN: usize = 5;

struct Review<'a> {
    plan: &'a Plan<'a>,
    findings: &'a Findings,
    lines: Vec<String>,
}

pub fn all(plan: &Plan, findings: &Findings) -> Vec<String> {
    let mut review = Review { plan, findings, lines: Vec::new() };
    review.of_protection();
    review.of_files();
    review.of_processes();
    review.lines
}

/// As one list, with the first few of many.
pub fn shortened(mut items: Vec<String>) -> String {
    if items.len() > MOST_SHOWN {
        let more = format!("and {} more", items.len() - MOST_SHOWN);
        items.splice(MOST_SHOWN.., [more]);
    }
    items.join(", ")
}

impl Review<'_> {
    /// `text` gets the paths as one list, if there are any.
    fn about<'p>(
        &mut self,
        paths: impl IntoIterator<Item = &'p PathBuf>,
        text: impl Fn(&str) -> String,
    ) {
        let entries = paths.into_iter().map(|path| self.findings.placement.entry(path));
        let shown =
            |it: PathBuf| format!("{:?}", if it == Path::new("") { ".".into() } else { it });
        let shown = Vec::from_iter(entries.map(shown));
        self.lines.extend((!shown.is_empty()).then(|| text(&shortened(shown))));
    }

    fn is_plain(&self, path: &Path) -> bool {
        let is_inner = self.plan.encrypted.covers(path)
            || self.plan.trusted.paths.contains(path)
            || self.findings.changes.private.covers(path);
        !is_inner && (self.plan.plain.covers(path) || self.findings.changes.plain.covers(path))
    }

    fn of_protection(&mut self) {
        let Self { plan, findings: Findings { history, .. }, .. } = *self;
        let schema = plan.earlier.as_ref().map(|(source, _)| &source.schema);
        let given = Paths::from_iter(plan.options.encrypt.iter().map(|it| plan.real(&it.path)));
        let is_used = |top: &Path| {
            history.paths.keys().chain(&history.misses).any(|it| parent(it).starts_with(top))
        };
        self.about(given.iter().filter(|top| !is_used(top)), |paths| {
            format!(
                "warning: the run never used {paths}, so none of its files were encrypted\n  \
             help: check the spelling of --encrypt against the plain files below"
            )
        });
        let is_wide = |path: &&PathBuf| {
            plan.directory.starts_with(path) || SCRATCH.iter().any(|it| *path == Path::new(it))
        };
        self.about(plan.plain.paths.iter().filter(is_wide), |paths| format!(
            "warning: `plain` has {paths}, where the host can read temporary files, and add modules that the program would load\n  \
             help: take that out and run `ratel init` again, which lists only the names that are needed"
        ));
        let is_loaded = |path: &Path| names::of_the_language(path).next().is_some();
        let mut code = history.those(|usage| usage.is_read);
        code.retain(|path| (history.usage(path).is_run || is_loaded(path)) && self.is_plain(path));
        if !plan.options.run_plain_code && !schema.is_some_and(|it| it.run_plain_code) {
            self.about(&code, |paths| format!(
                "warning: the program runs or loads {paths}, which the host can change, so the signed run will be denied that\n  \
                 help: --encrypt the directory; or add --run-plain-code, with which the host can run any code in the enclave"
            ));
        }
        self.about(&self.findings.reads.unread_keys, |paths| format!(
            "warning: a trusted directory holds the private key {paths}, which the host could read there\n  \
             help: move it out of that directory before you sign"
        ));
        let variables = plan.variables();
        for name in plan
            .options
            .pass_env
            .iter()
            .filter(|it| variables.get(*it).is_some_and(|value| looks_secret(it, value)))
        {
            self.lines.push(format!(
                "warning: {name} looks like a secret, and the host that passes it knows it"
            ));
        }
        if schema.is_some_and(|it| it.product_id == 0) && !plan.encrypted.paths.is_empty() {
            self.lines.push(
                "warning: the manifest keeps product_id 0, so your other images with that id can open its sealed files\n  \
                 help: give it an id of its own, unless files are already sealed under this one".into(),
            );
        }
    }

    fn of_files(&mut self) {
        let Self { plan, findings: Findings { history, changes, reads, placement, .. }, .. } =
            *self;
        let is_left =
            |path: &&PathBuf| changes.changed.contains(*path) && plan.root.on_host(path).is_file();
        let left = changes.scratch.iter().filter(|it| is_left(it) || history.usage(it).is_node);
        self.about(left, |paths| format!(
            "scratch space is private, so {paths} will not outlast a run, and no other program can reach it\n  \
             help: to change that, name it with --plain"
        ));
        self.about(&reads.unchanged, |paths| format!(
            "the run opened {paths} for writing and changed nothing, so that is trusted, and every write will fail\n  \
             help: if the program must write there, name it with --plain, or its directory with --encrypt"
        ));
        self.about(&changes.kept_trusted, |paths| format!(
            "warning: the run changed {paths}, which the manifest trusts, so the signed run cannot\n  \
             help: if it must, name it with --plain, or its directory with --encrypt"
        ));
        self.about(&reads.not_whole, |paths| format!(
            "warning: of {paths}, the program will see only the files that this run used: the rest is too large or cannot be read\n  \
             help: to trust all of it, name it with --trust"
        ));
        self.about(&reads.partly_trusted, |paths| {
            format!(
                "of {paths}, the program will see only the files that this run used\n  \
             help: if it may need the others, name the directory with --trust"
            )
        });
        let is_closed = |it: &&Path| {
            plan.root.on_host(it).metadata().is_ok_and(|found| found.mode() & 0o077 == 0)
        };
        let above = changes
            .changed
            .iter()
            .filter(|it| changes.plain.covers(it))
            .flat_map(|path| path.ancestors().skip(1));
        let mixed = above.filter(|it| {
            !plan.directory.starts_with(it)
                && !changes.plain.covers(it)
                && reads.trusted.has_any_under(it)
        });
        let mixed = Paths::from_iter(
            BTreeSet::from_iter(mixed).into_iter().filter(is_closed).map(Path::to_owned),
        );
        self.about(&outermost(&mixed), |paths| format!(
            "warning: the run changed some files in {paths} and only read others, which are now trusted and can never change\n  \
             help: if the directory holds the program's data, name it with --encrypt or --plain"
        ));
        self.about(&changes.unused, |paths| format!(
            "warning: the run made {paths} and put nothing there, so the signed run cannot either\n  \
             help: name it with --encrypt or --plain, or list it in `private`"
        ));
        self.about(&changes.partly_plain, |paths| format!(
            "the program lists {paths}, and will see there only the names that the manifest has\n  \
             help: if any file may arrive there, name the directory with --plain or --encrypt"
        ));
        let place = |path: &Path| {
            let private = [&changes.private, &plan.private].iter().any(|it| it.covers(path))
                || covers(&changes.scratch, path);
            (private, plan.encrypted.paths.iter().find(|top| path.starts_with(top)))
        };
        let crossing = history.moves.iter().filter(|(old, new)| place(old) != place(new));
        self.about(crossing.map(|(_, new)| new).collect::<BTreeSet<_>>(), |paths| format!(
            "warning: the program moves a file to {paths} from a place with another protection. That fails in the signed run, as between file systems\n  \
             help: unless the program then copies it, as `mv` does, have it make the file in the same directory"
        ));
        match &placement.obstacle {
            Some(why) if placement.is_moved() => self.lines.push(format!(
                "warning: the signed run has {} at another path, but {why}\n  help: if it fails, write that path as `directory` in the manifest",
                plan.directory.display()
            )),
            Some(why) => self.lines.push(format!(
                "the manifest names {}, since {why}. A checkout elsewhere will have another measurement",
                plan.directory.display()
            )),
            None => {}
        }
    }

    fn of_processes(&mut self) {
        let Self { plan, findings, .. } = *self;
        let schema = plan.earlier.as_ref().map(|(source, _)| &source.schema);
        let history = &findings.history;
        let is_in_memory = |path: &PathBuf| {
            path.as_os_str().is_empty()
                || path.starts_with(SHARED_MEMORY)
                || path.to_string_lossy().starts_with("/memfd:")
        };
        let shares = history.attaches_segment || history.shared.iter().any(is_in_memory);
        if shares && plan.choices.version() == SgxVersion::One && !plan.has_public_memory() {
            self.lines.push(format!(
        "warning: processes share memory, which SGX1 cannot keep from the host, so the signed run will be refused that\n  \
         help: use SGX2; or add --shared-memory public, with which the host can read and change {}",
        exposure::PUBLIC_MEMORY
    ));
        }
        let is_refused = |it: &&PathBuf| {
            plan.choices.version() == SgxVersion::One && !is_in_memory(it) && !self.is_plain(it)
        };
        let protected = history.shared.iter().filter(is_refused);
        self.about(Paths::from_iter(protected.cloned()).iter(), |paths| format!(
            "warning: processes share a mapping of {paths}, which SGX1 does not allow for an encrypted or private file\n  \
             help: use SGX2, or use the file from one process; for SQLite, choose another journal mode than WAL"
        ));
        let is_listed =
            |name: &str| schema.is_some_and(|it| it.host_ipc.iter().any(|it| it.0.name == name));
        for name in history.host_ipc.iter().filter(|name| !is_listed(name)) {
            let (kind, line) =
                (name.replace('_', " "), format!("add this line: host_ipc = [\"{name}\"]"));
            self.lines.push(match name.as_str() {
                "keyrings" => format!(
                    "warning: the program uses {kind}, which the host could read and change, so the signed run will be denied them\n  \
                     help: if it cannot do without, {line}"
                ),
                _ => format!(
                    "note: the signed run will have {kind} of its own, which no other program can reach\n  \
                     help: to use the host's, which the host can read and change, {line}"
                ),
            });
        }
    }
}
