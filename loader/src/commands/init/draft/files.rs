//! The lists of files.

use super::{CODE_NAMES, Editor, Findings, shown, text_of};
use crate::commands::init::changes::SCRATCH;
use crate::commands::init::document::{Line, string};
use crate::commands::init::entry::{Entries, Paths, covers};
use crate::commands::init::names;
use crate::config::manifest::pattern::Pattern;
use crate::image::manifest::Source;
use crate::util::failure::Failure;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use toml_edit::Array;

/// A name that is not UTF-8 can only be written as a pattern.
pub(in crate::commands::init) fn line_of(entry: &Path) -> Line {
    match entry.to_str() {
        Some(text) if text.starts_with("~/") => Line::Text(format!("./{text}")),
        Some(_) => Line::Text(text_of(entry)),
        None => Line::Pattern(Pattern::exactly(entry).to_string()),
    }
}

impl Editor<'_> {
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

    /// The real paths that a list has.
    fn listed(&self, key: &str) -> Paths {
        let real = |line| match line {
            Line::Text(text) => Some(self.plan.real(self.findings.placement.outside(&text))),
            Line::Pattern(_) => None,
        };
        self.document.lines(key).into_iter().filter_map(real).collect()
    }

    /// The innermost entry counts, so none may stay under a path that gets another protection. An option
    /// that the manifest has already changes nothing.
    pub(super) fn apply_options(&mut self) {
        let (plan, options) = (self.plan, self.plan.options);
        let lists = [
            ("trusted", &options.trust),
            ("plain", &options.plain),
            ("encrypted", &options.encrypted_paths()),
        ];
        let lists = lists.map(|(key, paths)| {
            let listed = self.listed(key);
            (key, Vec::from_iter(paths.iter().filter(|path| !listed.contains(&plan.real(path)))))
        });
        let [trusted, plain, encrypted] = lists
            .each_ref()
            .map(|(_, paths)| Paths::from_iter(paths.iter().map(|path| plan.real(path))));
        self.take_out("plain", |path| covers(&encrypted, path) || trusted.contains(path));
        self.take_out("trusted", |path| covers(&encrypted, path) || covers(&plain, path));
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
        for (key, paths) in lists {
            self.add(key, Vec::from_iter(paths.into_iter().map(|path| self.given(path))), "");
        }
        if let Some(Line::Text(directory)) = options.ra_tls.as_ref().map(|path| self.given(path)) {
            self.document.set(
                "ra_tls",
                string(&directory),
                "Here are a fresh key.pem and its certificate.pem.",
            );
        }
        self.add("ra_tls_names", options.ra_tls_name.iter().map(|it| Line::Text(it.0.clone())), "");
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

    pub(super) fn add_files(&mut self) {
        let Findings { changes, reads, .. } = self.findings;
        let mut private = changes.private.clone();
        private.paths.extend(
            SCRATCH[1..]
                .iter()
                .map(Into::into)
                .filter(|it: &PathBuf| !self.plan.is_protected_already(it)),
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
    pub(super) fn add_needs(&mut self) -> Result<(), Failure> {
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
}
