//! Runs DynamoRIO's own build, for the core library alone.

use crate::gate;
use anyhow::{Context, Result, ensure};

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[derive(Clone, Copy)]
pub enum Profile {
    /// DynamoRIO's own release settings.
    Stock,
    /// Those, and link-time optimisation.
    Release,
    /// With assertions and `-loglevel`.
    Debug,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stock | Self::Release => "release",
            Self::Debug => "debug",
        }
    }
}

pub fn definitions(profile: Profile) -> Vec<&'static str> {
    vec![
        match profile {
            Profile::Stock | Profile::Release => "-DCMAKE_BUILD_TYPE=RelWithDebInfo",
            Profile::Debug => "-DCMAKE_BUILD_TYPE=Debug",
        },
        "-DCMAKE_ASM_COMPILER=as",
        // Its timers use RDTSC.
        "-DKSTATS=OFF",
        // They would let the program call into the translator.
        "-DANNOTATIONS=OFF",
        "-DBUILD_CLIENTS=OFF",
        "-DBUILD_DOCS=OFF",
        "-DBUILD_EXT=OFF",
        "-DBUILD_SAMPLES=OFF",
        "-DBUILD_TOOLS=OFF",
        "-DDISABLE_WARNINGS=ON",
        "-DDISABLE_ZLIB=ON",
        "-DSPLIT_SYMBOLS=OFF",
    ]
}

pub fn c_flags(profile: Profile) -> String {
    let calls = [
        ("CPUID", gate::CPUID),
        ("GETENV", gate::GETENV),
        ("THREAD_READY", gate::THREAD_READY),
        ("PROGRAM_STATE", gate::PROGRAM_STATE),
        ("SIGNALS_DRAINED", gate::SIGNALS_DRAINED),
        ("CHANGES_THREADS", gate::CHANGES_THREADS),
        ("CHANGED_MEMORY", gate::CHANGED_MEMORY),
        ("DESCRIBE_OPAQUE", gate::DESCRIBE_OPAQUE),
        ("NEXT_INSTRUCTION", gate::NEXT_INSTRUCTION),
    ];
    let definitions = calls.map(|(name, number)| format!("-DRATEL_GATE_{name}={number:#x}"));
    let whole_program = if matches!(profile, Profile::Release) { "-flto=auto" } else { "" };
    format!("-g2 {whole_program} {}", definitions.join(" "))
}

/// Builds `tree/source` in a folder beside it, and returns the library.
pub fn build(tree: &Path, profile: Profile) -> Result<PathBuf> {
    // The library is measured, so it must hold neither the place nor the time of its build.
    let c_flags = format!("{} \"-ffile-prefix-map={}=.\"", c_flags(profile), tree.display());
    let cmake = || {
        let mut command = Command::new("cmake");
        command.current_dir(tree).env("CFLAGS", &c_flags).env("SOURCE_DATE_EPOCH", "0");
        command
    };
    let folder = profile.name();
    run(cmake().args(["-S", "source", "-B", folder]).args(definitions(profile)))?;
    let jobs = env::var("NUM_JOBS")?;
    run(cmake().args(["--build", folder, "--target", "dynamorio", "--parallel", &jobs]))?;
    Ok(tree.join(folder).join("lib64").join(folder).join("libdynamorio.so"))
}

/// The headers of the client API, which a build writes.
pub fn copy_headers(tree: &Path, profile: Profile, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for header in fs::read_dir(tree.join(profile.name()).join("include"))? {
        let header = header?;
        fs::copy(header.path(), to.join(header.file_name()))?;
    }
    Ok(())
}

pub fn strip(library: &Path, stripped: &Path) -> Result<()> {
    run(Command::new("strip")
        .arg("--remove-section=.note.gnu.build-id")
        .arg("-o")
        .args([stripped, library]))
}

pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| {
        format!("cannot run {program}: DynamoRIO needs cmake, make, gcc, g++, binutils and perl")
    })?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}
