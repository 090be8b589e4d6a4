//! `ratel init --from-gramine`

use super::Options;
use super::document::Document;
use super::draft::{files::line_of, keys::set_given_keys};
use crate::gramine;
use crate::image::manifest::Source;
use crate::util::failure::{Failure, say};
use crate::util::resolve_path::relative_path;
use crate::util::whole_files::{self, cannot_write, folder_of};
use std::path::Path;

pub fn run(path: &Path, options: &Options) -> Result<u8, Failure> {
    let output = &options.output;
    whole_files::check_output(output, options.force)?;
    // Gramine's relative paths start in the working directory.
    let [folder, own] =
        [folder_of(output), ".".as_ref()].map(|it| it.canonicalize().unwrap_or_default());
    let converted = gramine::convert(path, &options.define, &relative_path(&folder, &own))?;
    let mut document = Document::parse(&converted.text).map_err(Failure::plain)?;
    set_given_keys(options, &mut document);
    let needs = Source::of_text(output, &document.text())?.needs();
    document.add("trusted", needs.iter().flatten().map(|need| line_of(&need.path)), "");
    whole_files::replace(output, document.text().as_bytes()).map_err(cannot_write(output))?;
    converted.remarks.iter().for_each(say);
    if let Err(failure) = needs {
        say(format_args!("warning: the manifest cannot be signed yet: {}", failure.message));
    }
    super::conclude(output, &Source::of_text(output, &document.text())?, false);
    Ok(0)
}
