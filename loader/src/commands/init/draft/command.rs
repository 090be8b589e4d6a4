//! The program, its arguments and its variables.

use super::{Editor, Findings, text_of};
use crate::commands::init::document::string;
use std::path::{Path, PathBuf};
use toml_edit::Array;

/// It tells an edit of the command by hand from a new command.
const WATCHED: &str = "# Digest of the command that was last watched: ";

impl Editor<'_> {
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

    pub(super) fn set_command(&mut self) {
        let Self { plan, findings: Findings { placement, .. }, .. } = *self;
        let of_image = plan.variables_of_image();
        let given = |name: &String| {
            plan.earlier.is_none()
                || of_image.contains_key(name)
                || plan.options.env.iter().any(|it| it.0 == *name)
        };
        for (name, value) in plan.environment.iter().filter(|(name, _)| given(name)) {
            self.document.set_in("environment", name, &placement.inside(value));
        }
        if !plan.has_new_command() {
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
}
