//! Compiles the code that runs inside the enclave, for `src/image/parts.rs` to embed.
//!
//! Each part gets a Cargo run of its own. In a shared one, the host's crates would switch on `std`
//! in the dependencies that they have in common.

#[path = "src/image/pieces.rs"]
mod pieces;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const PROFILE: &str = "enclave";

/// These crates would run CPUID to choose a backend. Every SGX processor has AES-NI and SSE4.1.
const WITHOUT_CPUID: [&str; 4] = [
    r#"--cfg=aes_backend="soft""#,
    r#"--cfg=polyval_backend="soft""#,
    r#"--cfg=sha2_backend="soft""#,
    r#"--cfg=curve25519_dalek_backend="serial""#,
];

/// What the parts are made of, from the root of the workspace.
const SOURCES: [&str; 9] = [
    "Cargo.lock",
    "Cargo.toml",
    "driver/arch",
    "dynamorio-sgx/monitors",
    "dynamorio-sgx/runs",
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

    let executable = ["--lib", "--crate-type", "bin"];
    let hooks: &[&str] =
        if cfg!(feature = "test-hooks") { &["--features=test-hooks"] } else { &[] };
    let build = |package, folder: &Path, more_features, arguments: &[&[&str]], file: &str| {
        let mut cargo = cargo(&workspace, folder, more_features);
        let status = cargo.args(["-p", package]).args(arguments.concat()).status()?;
        assert!(status.success(), "{package} did not compile");
        fs::read(folder.join(TARGET).join(PROFILE).join(file))
    };
    // Only the runtime's segments go into an enclave, but the monitors' whole file does.
    let runtime = build("ratel-runtime", &nested, "", &[hooks, &executable], "ratel_runtime")?;
    let stripped = ["--lib", "--", "-Cstrip=symbols"];
    let monitors =
        build("ratel-monitors", &nested, "", &[hooks, &stripped], "libratel_monitors.so")?;
    for (name, cargo_features, cpu_features) in [
        ("SSE_STUB", "no-avx2", ""),
        ("AVX2_STUB", "no-avx512", ",+avx2"),
        ("AVX512_STUB", "", ",+avx2,+avx512f,+avx512vl"),
    ] {
        let arguments: &[&[&str]] = &[&["--features", cargo_features], &executable];
        let stub = build("ratel-stub", &nested.join(name), cpu_features, arguments, "ratel_stub")?;
        fs::write(out.join(name), stub)?;
    }
    let translator = fs::read(path_from("DEP_RATEL_DYNAMORIO_RELEASE"))?;

    // A plain run would otherwise hash them twice: for the configuration, and in the stub.
    let mut hashes = String::new();
    let files = [("RUNTIME", runtime), ("MONITORS", monitors), ("TRANSLATOR", translator)];
    for (name, mut file) in files {
        file.resize(file.len().next_multiple_of(4096), 0);
        for part in pieces::of(&file) {
            let hash = blake3::hash(&file[part.clone()]);
            hashes += &format!("({name}, {part:?}, {:?}),\n", hash.as_bytes());
        }
        fs::write(out.join(name), file)?;
    }
    fs::write(out.join("hashes.rs"), format!("&[{hashes}]"))
}

fn cargo(workspace: &Path, target_directory: &Path, more_features: &str) -> Command {
    let mut cargo = Command::new(path_from("CARGO"));
    cargo.current_dir(workspace).stdout(io::stderr());
    cargo.args(["rustc", "--locked", "--profile", PROFILE, "--target", TARGET, "--target-dir"]);
    cargo.arg(target_directory);
    for setting in ["CARGO_BUILD_BUILD_DIR", "CARGO_FEATURE_TEST_HOOKS", "RUSTC_WORKSPACE_WRAPPER"]
    {
        cargo.env_remove(setting);
    }

    // This variable overrides all other sources of flags. The measurement should depend neither on
    // the user's flags nor on where the sources lie, which panic messages would record.
    let flags = [(workspace.to_owned(), "/ratel"), (path_from("CARGO_HOME"), "/cargo")]
        .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    let features = format!("-Ctarget-feature=+aes,+sse4.1{more_features}");
    // Nothing unwinds, and the tables would be pages to add and to hash.
    let flags = [
        features,
        "-Cforce-unwind-tables=no".into(),
        WITHOUT_CPUID.join("\x1f"),
        flags.join("\x1f"),
    ];
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    cargo
}

fn path_from(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("Cargo sets {variable}")).into()
}
