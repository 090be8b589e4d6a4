//! Compiles the code that runs inside the enclave, for `src/image/parts.rs` to embed.
//!
//! Each part gets a Cargo run of its own. In a shared one, the host's crates would switch on `std`
//! in the dependencies that they have in common.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROFILE: &str = "enclave";

/// These crates would run CPUID to choose a backend. Every SGX processor has AES-NI and SSE4.1.
const WITHOUT_CPUID: [&str; 5] = [
    "-Ctarget-feature=+aes,+sse4.1",
    r#"--cfg=aes_backend="soft""#,
    r#"--cfg=polyval_backend="soft""#,
    r#"--cfg=sha2_backend="soft""#,
    r#"--cfg=curve25519_dalek_backend="serial""#,
];

/// What the two parts are made of, from the root of the workspace.
const SOURCES: [&str; 8] = [
    "Cargo.lock",
    "Cargo.toml",
    "driver/arch",
    "dynamorio-sgx/monitors",
    "dynamorio-sgx/skim",
    "policy",
    "sdk-patches",
    "syscall-stubs",
];

fn main() -> io::Result<()> {
    let workspace = path_from("CARGO_MANIFEST_DIR").parent().expect("in a workspace").to_owned();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }

    println!(
        "cargo::rustc-env=CLIENT_PARTS={}",
        path_from("DEP_RATEL_DYNAMORIO_CLIENTS").display()
    );

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. All profiles and feature sets share one nested
    // build, and the lock keeps them from replacing a result before it is copied.
    let out = path_from("OUT_DIR");
    let nested =
        out.ancestors().nth(4).expect("OUT_DIR is in a target folder").join("enclave-parts");
    fs::create_dir_all(&nested)?;
    let lock = File::create(nested.join("lock"))?;
    lock.lock()?;

    // Only the runtime's segments are measured, but the monitors' whole file is.
    let parts: [(&str, &[&str], &str); 2] = [
        ("ratel-runtime", &["--lib", "--crate-type", "bin"], "ratel_runtime"),
        ("ratel-monitors", &["--lib", "--", "-Cstrip=symbols"], "libratel_monitors.so"),
    ];
    for (package, arguments, file) in parts {
        let status = cargo(&workspace, &nested).args(["-p", package]).args(arguments).status()?;
        assert!(status.success(), "{package} did not compile");
        fs::copy(nested.join(TARGET).join(PROFILE).join(file), out.join(file))?;
    }
    Ok(())
}

fn cargo(workspace: &Path, target_directory: &Path) -> Command {
    let mut cargo = Command::new(path_from("CARGO"));
    cargo.current_dir(workspace).stdout(io::stderr());
    cargo.args(["rustc", "--locked", "--profile", PROFILE, "--target", TARGET, "--target-dir"]);
    cargo.arg(target_directory);
    if cfg!(feature = "test-hooks") {
        cargo.args(["--features", "test-hooks"]);
    }
    for setting in ["CARGO_BUILD_BUILD_DIR", "CARGO_FEATURE_TEST_HOOKS", "RUSTC_WORKSPACE_WRAPPER"]
    {
        cargo.env_remove(setting);
    }

    // This variable overrides all other sources of flags. The measurement should depend neither on
    // the user's flags nor on where the sources lie, which panic messages would record.
    let flags = [(workspace.to_owned(), "/ratel"), (path_from("CARGO_HOME"), "/cargo")]
        .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    cargo.env("CARGO_ENCODED_RUSTFLAGS", WITHOUT_CPUID.join("\x1f") + "\x1f" + &flags.join("\x1f"));
    cargo
}

fn path_from(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("Cargo sets {variable}")).into()
}
