//! Gramine's files: its manifests and their templates, and the SIGSTRUCT that its signer writes.

mod files;
mod keys;
mod settings;
mod template;

use crate::config::settings_file::{SettingsFile, quoted};
use crate::util::failure::Failure;
use crate::util::whole_files;
use keys::Keys;
use sgx_isa::{SIGSTRUCT_HEADER1, Sigstruct};
use std::path::Path;

const WHAT: &str = "a manifest of Gramine's, or its template";
/// One that `gramine-manifest` has written lists each trusted file.
const LARGEST_MIB: u64 = 64;

pub struct Converted {
    pub text: String,
    /// One for each thing that the new manifest does otherwise.
    pub remarks: Vec<String>,
}

/// The new manifest, while it grows.
#[derive(Default)]
struct Draft {
    lines: Vec<String>,
    remarks: Vec<String>,
}

impl Draft {
    fn set(&mut self, key: &str, value: impl std::fmt::Display) {
        self.lines.push(format!("{key} = {value}"));
    }

    /// The manifest is stricter than Gramine's for lack of it, or the same.
    fn leave_out(&mut self, what: &str, why: &str) {
        self.remarks.push(format!("not carried over: {what}: {why}"));
    }

    fn warn(&mut self, what: &str, why: &str) {
        self.remarks.push(format!("warning: weaker than under Gramine: {what}: {why}"));
    }
}

pub fn sigstruct_at(path: &Path) -> Option<Sigstruct> {
    let bytes = path
        .metadata()
        .is_ok_and(|it| it.len() == Sigstruct::UNPADDED_SIZE as u64)
        .then(|| std::fs::read(path).ok())??;
    Sigstruct::try_copy_from(&bytes).filter(|_| bytes.starts_with(&SIGSTRUCT_HEADER1))
}

/// For a file that is no manifest of Ratel's: says what it is, if it is Gramine's.
pub fn recognize(path: &Path) -> Option<Failure> {
    let shown = path.display();
    if sigstruct_at(path).is_some() {
        return Some(Failure::new(
            format_args!(
                "{shown} is a SIGSTRUCT, such as Gramine's signer writes, and no manifest"
            ),
            format_args!(
                "`ratel measure {shown}` reads it, and `ratel init --from-gramine FILE` converts Gramine's manifest"
            ),
        ));
    }
    let bytes = path.is_file().then(|| whole_files::read_up_to(path, WHAT, LARGEST_MIB).ok())??;
    let is_gramines = |line: &str| {
        ["libos.entrypoint", "[libos]"]
            .iter()
            .any(|it| line.trim_start_matches(['\u{feff}', ' ']).starts_with(it))
    };
    String::from_utf8_lossy(&bytes).lines().any(is_gramines).then(|| {
        Failure::new(
            format_args!("{shown} is {WHAT}"),
            format_args!("convert it with: ratel init --from-gramine {shown}"),
        )
    })
}

/// Each definition is `NAME=VALUE`. `base` leads from the new manifest to the working directory.
pub fn convert(path: &Path, definitions: &[String], base: &Path) -> Result<Converted, Failure> {
    let failure = |cause: &str, help: &str| {
        Failure::new(format_args!("cannot convert {}: {cause}", path.display()), help)
    };
    let text = String::from_utf8(whole_files::read_up_to(path, WHAT, LARGEST_MIB)?)
        .map_err(|_| failure("it is not text in UTF-8", &format!("name {WHAT}")))?;
    let text = template::render(text.trim_start_matches('\u{feff}'), definitions)
        .map_err(|(cause, help)| failure(&cause, &help))?;
    let mut keys = Keys::new(SettingsFile::new(path, &text, "Gramine's manual").parse()?);
    let mut draft = Draft::default();
    let fill = |keys: &mut Keys, draft: &mut Draft| {
        let tree = files::Tree::read(keys, draft)?;
        let program = settings::command(keys, &tree, draft)?;
        (!base.as_os_str().is_empty()).then(|| draft.set("base", quoted(&base.to_string_lossy())));
        let has_resolver = settings::others(keys, draft)?;
        tree.write(&program, has_resolver, draft);
        Ok::<_, String>(())
    };
    fill(&mut keys, &mut draft).map_err(|cause| {
        failure(
            &cause,
            "mend that, as Gramine would need too; relative paths start in the working directory",
        )
    })?;
    settings::name_the_rest(keys, &mut draft);
    let remarks = Vec::from_iter(draft.remarks.iter().map(|it| it.replace(char::is_control, " ")));
    let notes = String::from_iter(remarks.iter().map(|it| format!("# {it}\n")));
    let head = "# Written by `ratel init --from-gramine`. The program is denied all that is not listed here.";
    Ok(Converted {
        text: format!("{head}\n{notes}version = 1\n\n{}\n", draft.lines.join("\n")),
        remarks,
    })
}
