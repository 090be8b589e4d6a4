//! Finds DynamoRIO's source in Cargo's registry, and keeps a copy of it with Ratel's changes.

use anyhow::{Context, Result, bail, ensure};
use diffy::patch_set::{FileOperation, ParseOptions, PatchSet};
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};
use walkdir::WalkDir;

pub struct TextFile {
    path: PathBuf,
    pub text: String,
}

/// How Ratel's DynamoRIO differs from the original.
#[derive(Default)]
pub struct Changes {
    /// In the order in which they apply.
    pub patches: Vec<TextFile>,
    /// New files, by their paths in DynamoRIO's tree.
    overlay: Vec<TextFile>,
}

impl Changes {
    pub fn read() -> Result<Self> {
        Ok(Self {
            patches: read_folder("patches", &["patch"])?,
            overlay: read_folder("overlay", &["c", "h"])?,
        })
    }

    pub fn add_to(&self, hash: &mut Sha256) {
        for file in self.patches.iter().chain(&self.overlay) {
            hash.update(format!("{}\0{}\0", file.path.display(), file.text));
        }
    }
}

fn read_folder(folder: &str, extensions: &[&str]) -> Result<Vec<TextFile>> {
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|found| extensions.iter().any(|it| found == *it)) {
            let text = fs::read_to_string(&path)?;
            files.push(TextFile { path: path.strip_prefix(folder)?.into(), text });
        }
    }
    Ok(files)
}

/// Writes only the files that differ, which keeps the times of the others.
pub fn update_copy(copy: &Path, changes: &Changes) -> Result<()> {
    let original = locate()?;
    let mut patched = HashMap::new();
    for patch in &changes.patches {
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
    for file in &changes.overlay {
        ensure!(
            !original.join(&file.path).exists(),
            "{} needs a patch, since DynamoRIO has that file",
            file.path.display()
        );
        write_if_changed(&copy.join(&file.path), file.text.as_bytes())?;
    }
    Ok(())
}

fn write_if_changed(path: &Path, wanted: &[u8]) -> Result<()> {
    if !fs::read(path).is_ok_and(|present| present == wanted) {
        fs::write(path, wanted)?;
    }
    Ok(())
}

fn apply(patch: &TextFile, original: &Path, patched: &mut HashMap<PathBuf, String>) -> Result<()> {
    for file in PatchSet::parse(&patch.text, ParseOptions::unidiff()) {
        let file = file?;
        let FileOperation::Modify { modified: name, .. } = file.operation().strip_prefix(1) else {
            bail!("a patch may only modify files: put a new one in overlay/")
        };
        let text = match patched.entry(PathBuf::from(&*name)) {
            Entry::Occupied(entry) => entry.into_mut(),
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
