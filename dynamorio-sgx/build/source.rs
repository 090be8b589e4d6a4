//! Finds DynamoRIO's source in Cargo's registry, and keeps a patched copy of it.

use anyhow::{Context, Result, bail, ensure};
use diffy::patch_set::{FileOperation, ParseOptions, PatchSet};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};
use walkdir::WalkDir;

pub struct Patch {
    path: PathBuf,
    pub text: String,
}

pub fn read_series(folder: &Path) -> Result<Vec<Patch>> {
    let mut series = Vec::new();
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extension == "patch") {
            series.push(Patch { text: fs::read_to_string(&path)?, path });
        }
    }
    Ok(series)
}

/// Writes only the files that differ, which keeps the times of the others.
pub fn update_copy(copy: &Path, patches: &[Patch]) -> Result<()> {
    let original = locate()?;
    let mut patched = HashMap::new();
    for patch in patches {
        apply(patch, &original, &mut patched)
            .with_context(|| format!("cannot apply {}", patch.path.display()))?;
    }
    for entry in WalkDir::new(&original) {
        let entry = entry?;
        let name = entry.path().strip_prefix(&original)?;
        let target = copy.join(name);
        if entry.file_type().is_dir() {
            fs::create_dir_all(target)?;
            continue;
        }
        let wanted = match patched.remove(name) {
            Some(text) => text.into_bytes(),
            None => fs::read(entry.path())?,
        };
        write_if_changed(&target, &wanted)?;
    }
    patched.iter().try_for_each(|(name, text)| write_if_changed(&copy.join(name), text.as_bytes()))
}

fn write_if_changed(path: &Path, wanted: &[u8]) -> Result<()> {
    if !fs::read(path).is_ok_and(|present| present == wanted) {
        fs::write(path, wanted)?;
    }
    Ok(())
}

fn apply(patch: &Patch, original: &Path, patched: &mut HashMap<PathBuf, String>) -> Result<()> {
    for file in PatchSet::parse(&patch.text, ParseOptions::unidiff()) {
        let file = file?;
        let (name, is_new) = match file.operation().strip_prefix(1) {
            FileOperation::Modify { modified, .. } => (modified, false),
            FileOperation::Create(name) => (name, true),
            _ => bail!("a patch may only modify or create files"),
        };
        let text = match patched.entry(PathBuf::from(&*name)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) if is_new => entry.insert(String::new()),
            Entry::Vacant(entry) => entry.insert(fs::read_to_string(original.join(&*name))?),
        };
        let hunks = file.patch().as_text().context("a patch must be text")?;
        *text = diffy::apply(text, hunks).with_context(|| format!("in {name}"))?;
    }
    Ok(())
}

fn locate() -> Result<PathBuf> {
    let output = Command::new(env::var_os("CARGO").context("CARGO is not set")?)
        .args(["metadata", "--format-version", "1"])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "`cargo metadata` could not fetch dynamorio-sys");
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let manifest = (metadata["packages"].as_array().into_iter().flatten())
        .find(|package| package["name"] == "dynamorio-sys" && package["version"] == crate::VERSION)
        .and_then(|package| package["manifest_path"].as_str())
        .with_context(|| format!("dynamorio-sys {} is not a dependency", crate::VERSION))?;
    Ok(Path::new(manifest).with_file_name("dynamorio"))
}
