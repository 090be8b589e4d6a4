//! The key server, and the keys of encrypted directories.

use super::{Editor, text_of};
use crate::commands::init::Options;
use crate::commands::init::document::{Document, Line, string};
use crate::commands::init::keys::volume_name;
use crate::util::resolve_path::relative_path;
use crate::util::whole_files::folder_of;
use std::path::Path;
use toml_edit::{Array, InlineTable};

impl Editor<'_> {
    pub(super) fn set_keys(&mut self) {
        set_given_keys(self.plan.options, &mut self.document);
        let Self { plan, findings, document, remarks } = self;
        for (given, key) in
            plan.options.encrypt.iter().filter_map(|it| Some((it, it.key.as_ref()?)))
        {
            let is_it = |line: &Line| matches!(line, Line::Text(text) if plan.real(findings.placement.outside(text)) == plan.real(&given.path));
            let taken = Vec::from_iter(
                document
                    .lines("encrypted")
                    .iter()
                    .filter_map(|it| document.field("encrypted", it, "volume")),
            );
            let Some(line) = document.lines("encrypted").into_iter().find(is_it) else { continue };
            let [old, volume] = ["key", "volume"].map(|it| document.field("encrypted", &line, it));
            let old = old.unwrap_or("mrsigner".into());
            let mut set = |field: &str, value: &str| {
                document.set_field("encrypted", &line, field, value);
                remarks.push(format!("set for {:?}: {field} = {value:?}", given.path));
            };
            if old != *key {
                set("key", key);
                // What the earlier image has written must still open.
                let was_listed = plan
                    .earlier
                    .iter()
                    .flat_map(|(source, _)| &source.schema.encrypted)
                    .any(|it| is_it(&Line::Text(it.get_ref().0.path.to_string())));
                was_listed.then(|| set("previous_key", &old));
            }
            if volume.is_none() && given.provisioned_key().is_some() {
                set("volume", &volume_name(&given.path, &taken));
            }
        }
    }
}

pub fn set_given_keys(options: &Options, document: &mut Document) {
    let address = match &options.key_server[..] {
        [] => None,
        [one] => Some(string(one)),
        all => Some(Array::from_iter(all.iter().map(|it| string(it))).into()),
    };
    let real = |path: &Path| folder_of(path).canonicalize().unwrap_or_default();
    let from_manifest = |path: &Path| {
        let folder = relative_path(&real(&options.output), &real(path));
        string(&text_of(&folder.join(path.file_name().unwrap_or_default())))
    };
    if let Some(path) = &options.core_key {
        document.set("core_key", from_manifest(path), "Cores are encrypted to this key.");
    }
    let certificate = options.key_server_certificate.as_deref().map(from_manifest);
    for (key, value) in [("address", address), ("certificate", certificate)] {
        let Some(value) = value else { continue };
        if !document.has("key_server") {
            let comment = "It gives out the keys, and keeps the latest root of each `volume`.";
            document.set("key_server", InlineTable::new(), comment);
        }
        document.set_value_in("key_server", key, value);
    }
}
