//! Builds DynamoRIO's core library and extensions, and keeps the results where other Cargo builds find them.

mod clients;
mod cmake;
#[expect(dead_code, reason = "the patches need some of its numbers")]
#[path = "../../sdk-patches/abi/src/gate.rs"]
mod gate;
mod source;

use anyhow::{Context, Result};
use cmake::Profile;
use sha2::{Digest, Sha256};
use source::Changes;
use std::path::{Path, PathBuf};
use std::{env, fs};

const VERSION: &str = "11.90.1";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=clients");
    println!("cargo::rerun-if-changed=overlay");
    println!("cargo::rerun-if-changed=patches");
    println!("cargo::rerun-if-env-changed=RATEL_BUILD_CACHE");
    println!("cargo::rustc-env=DYNAMORIO_VERSION={VERSION}");

    let cache = cache_dir()?;
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = fs::File::create(cache.join("lock"))?;
    lock.lock()?;

    let (changes, no_changes) = (Changes::read()?, Changes::default());
    let mut wanted = vec![
        ("RELEASE", "patched", &changes, Profile::Release),
        ("DEBUG", "patched", &changes, Profile::Debug),
    ];
    if env::var_os("CARGO_FEATURE_BASELINE").is_some() {
        wanted.push(("BASELINE", "unpatched", &no_changes, Profile::Stock));
    }
    for (name, tree, changes, profile) in wanted {
        let library = cached_library(&cache, tree, changes, profile)?;
        println!("cargo::rustc-env=DYNAMORIO_{name}={}", library.display());
        if name == "RELEASE" {
            let embedding =
                clients::build(&cache, changes, &library.with_file_name("include"), &out_dir()?)?;
            println!("cargo::metadata=release={}", library.display());
            println!("cargo::metadata=clients={}", embedding.display());
        }
    }
    Ok(())
}

fn out_dir() -> Result<PathBuf> {
    Ok(env::var_os("OUT_DIR").context("OUT_DIR is not set")?.into())
}

fn cache_dir() -> Result<PathBuf> {
    let root = match env::var_os("RATEL_BUILD_CACHE") {
        Some(root) => std::path::absolute(root)?,
        None => {
            // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out.
            out_dir()?.ancestors().nth(4).context("OUT_DIR is too short")?.join("ratel-cache")
        }
    };
    Ok(root.join("dynamorio"))
}

/// The stripped library. The folder `tree` is reused, so a new patch recompiles what it touches.
fn cached_library(
    cache: &Path,
    tree: &str,
    changes: &Changes,
    profile: Profile,
) -> Result<PathBuf> {
    let finished = cache.join(format!("{tree}-{}-{}", profile.name(), key(changes, profile)));
    let library = finished.join("libdynamorio.so");
    if !library.exists() {
        let tree = cache.join(tree);
        source::update_copy(&tree.join("source"), changes)?;
        let built = cmake::build(&tree, profile)?;

        fs::create_dir_all(&finished)?;
        fs::copy(&built, finished.join("libdynamorio.so.unstripped"))?;
        cmake::copy_headers(&tree, profile, &finished.join("include"))?;
        let partial = finished.join("partial");
        cmake::strip(&built, &partial)?;
        fs::rename(partial, &library)?;
    }
    Ok(library)
}

fn key(changes: &Changes, profile: Profile) -> String {
    let mut hash = Sha256::new();
    hash.update(VERSION);
    hash.update(cmake::definitions(profile).join(" "));
    hash.update(cmake::c_flags(profile));
    changes.add_to(&mut hash);
    short(hash)
}

fn short(hash: Sha256) -> String {
    hash.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
