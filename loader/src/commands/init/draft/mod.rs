//! Puts what the watched run has shown into a new manifest, or into the earlier one. An update adds
//! to that, and changes only what an option or another command asks for.

mod command;
mod enclave;
pub mod files;
pub mod keys;

use super::changes::Changes;
use super::document::{Document, Line, string};
use super::history::History;
use super::placement::Placement;
use super::plan::Plan;
use super::reads::Reads;
use super::warnings;
use crate::config::manifest::exposure;
use crate::config::manifest::schema::Signal;
use crate::image::manifest::Source;
use crate::keys::key_file;
use crate::util::failure::Failure;
use crate::util::resolve_path::relative_path;
use crate::util::whole_files::{self, folder_of};
use std::collections::BTreeSet;
use std::path::Path;
use toml_edit::InlineTable;

const TEMPLATE: &str = include_str!("template.toml");
const CODE_NAMES: &str =
    "The program cannot read a plain file with such a name, which could be the host's code.";

pub struct Findings {
    pub history: History,
    pub changes: Changes,
    pub reads: Reads,
    pub placement: Placement,
    pub signals: BTreeSet<Signal>,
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
    editor.set_container();
    editor.set_command();
    editor.apply_options();
    editor.set_keys();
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
        let base = Some(relative_path(&folder, &plan.directory))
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
        for (key, path) in [("base", base), ("root", root.filter(|_| plan.container.is_none()))] {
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

    fn set_container(&mut self) {
        let Self { plan, document, remarks, .. } = self;
        let named = plan.container.as_ref().and_then(|it| Some((it, it.source.as_ref()?)));
        let (Some((container, source)), directory) = (named, text_of(&plan.directory)) else {
            ["container", "user"]
                .into_iter()
                .filter(|_| plan.earlier.is_none())
                .for_each(|it| document.remove(it));
            return;
        };
        let fields =
            [("source", string(source)), ("digest", string(&container.image.digest.to_string()))];
        document.remove("root");
        document.set("container", InlineTable::from_iter(fields), "");
        document.set("directory", string(&directory), "");
        match &container.user {
            Some(user) => document.set("user", string(&user.to_string()), ""),
            None => document.remove("user"),
        }
        remarks.push(format!("`container` now pins {}", container.image.digest));
    }

    fn add(&mut self, key: &str, lines: impl IntoIterator<Item = Line>, comment: &str) {
        let added = self.document.add(key, BTreeSet::from_iter(lines), comment);
        self.remarks
            .extend((!added.is_empty()).then(|| format!("added to `{key}`: {}", shown(&added))));
    }
}
