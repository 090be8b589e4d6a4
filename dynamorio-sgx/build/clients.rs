//! Builds what users' clients need: DynamoRIO's extensions, the kit, and Ratel's own tools.

use crate::cmake::run;
use crate::gate;
use crate::source::{self, Changes};
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};
use walkdir::WalkDir;

/// Each one's C files and its headers.
const EXTENSIONS: [(&str, &[&str], &[&str]); 6] = [
    ("drcontainers", &["hashtable", "drvector", "drtable"], &["hashtable", "drvector", "drtable"]),
    ("drmgr", &["drmgr"], &["drmgr"]),
    ("drreg", &["drreg"], &["drreg"]),
    ("drutil", &["drutil"], &["drutil"]),
    ("drwrap", &["drwrap"], &["drwrap", "../drext"]),
    ("drx", &["drx", "drx_buf", "scatter_gather_x86", "scatter_gather_shared"], &["drx"]),
];
const TOOLS: [&str; 2] = ["coverage", "icount"];
const KIT: &str = "clients/kit";

/// Writes the Rust source that embeds all three, and returns its path.
pub fn build(cache: &Path, changes: &Changes, core_headers: &Path, out: &Path) -> Result<PathBuf> {
    let built = cached_extensions(cache, changes, core_headers)?;
    let kit = Path::new(KIT).canonicalize()?;
    let mut tools = Vec::new();
    for tool in TOOLS {
        let library = out.join(format!("{tool}.so"));
        let source = kit.with_file_name("tools").join(format!("{tool}.c"));
        run(compiler(&built, &library).arg(source))?;
        tools.push((tool.to_owned(), library));
    }
    let extensions = EXTENSIONS.map(|(name, ..)| (file_name(name), built.join(file_name(name))));
    let kit_files = [files(&kit, &kit)?, files(&built.join("include"), &built)?].concat();

    let mut text = String::new();
    for (name, list) in [("EXTENSIONS", &extensions[..]), ("TOOLS", &tools), ("KIT", &kit_files)] {
        writeln!(text, "pub static {name}: &[(&str, &[u8])] = &[")?;
        for (name, path) in list {
            writeln!(text, "    ({name:?}, include_bytes!({path:?})),")?;
        }
        writeln!(text, "];")?;
    }
    fs::write(out.join("clients.rs"), text)?;
    Ok(out.join("clients.rs"))
}

fn file_name(extension: &str) -> String {
    format!("lib{extension}.so")
}

/// A folder with the libraries, and all headers in `include`. Few patches change it.
fn cached_extensions(cache: &Path, changes: &Changes, core_headers: &Path) -> Result<PathBuf> {
    let headers = files(core_headers, core_headers)?;
    let mut hash = Sha256::new();
    hash.update(crate::VERSION);
    hash.update(gate::CPUID.to_le_bytes());
    for patch in changes.patches.iter().filter(|patch| patch.text.contains("\n--- a/ext/")) {
        hash.update(&patch.text);
    }
    let recipe = ["build/clients.rs", "clients/extension.c", "clients/kit/compile_flags.txt"];
    for path in headers.iter().map(|(_, path)| path.as_path()).chain(recipe.map(Path::new)) {
        hash.update(fs::read(path)?);
    }
    let finished = cache.join(format!("extensions-{}", crate::short(hash)));
    if finished.exists() {
        return Ok(finished);
    }

    let (source, partial) = (cache.join("patched/source"), cache.join("extensions-partial"));
    source::update_copy(&source, changes)?;
    let include = partial.join("include");
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir_all(&include)?;
    for (name, path) in headers {
        if !["_arm.h", "_aarch64.h"].iter().any(|other| name.ends_with(other)) {
            fs::copy(path, include.join(name))?;
        }
    }
    for (name, _, headers) in EXTENSIONS {
        for header in headers {
            let path = source.join("ext").join(name).join(format!("{header}.h"));
            fs::copy(&path, include.join(path.file_name().expect("it was just given one")))?;
        }
    }
    fs::copy(source.join("ext/drwrap/license.txt"), include.join("drwrap-drutil-license.txt"))?;
    thread::scope(|scope| {
        let (source, partial) = (&source, &partial);
        let jobs = EXTENSIONS
            .map(|(name, files, _)| scope.spawn(move || extension(source, partial, name, files)));
        jobs.into_iter().try_for_each(|job| job.join().expect("it reports its failures"))
    })?;
    fs::rename(partial, &finished)?;
    Ok(finished)
}

fn extension(source: &Path, out: &Path, name: &str, files: &[&str]) -> Result<()> {
    let mut command = compiler(out, &out.join(file_name(name)));
    command.args([
        "-w",
        "-DUNIX",
        "-DX86",
        "-DX64",
        "-DDR_HOST_X86",
        "-DDR_HOST_X64",
        "-DNDEBUG",
        &format!("-Wl,-soname,{}", file_name(name)),
    ]);
    command.arg(format!("-DRATEL_GATE_CPUID={:#x}", gate::CPUID));
    command.arg(format!("-ffile-prefix-map={}=.", source.display()));
    command.args(files.iter().map(|file| source.join(format!("ext/{name}/{file}.c"))));
    command.arg(Path::new("clients/extension.c").canonicalize()?);
    if name == "drwrap" {
        command.arg(drwrap_assembly(source, out)?);
    }
    run(&mut command)
}

/// DynamoRIO's assembly goes through the C preprocessor, whose macros write a line's end as `@N@`.
fn drwrap_assembly(source: &Path, out: &Path) -> Result<PathBuf> {
    fs::copy(source.join("core/arch/asm_defines.asm"), out.join("cpp2asm_defines.h"))?;
    fs::write(out.join("configure.h"), "#define LINUX\n#define UNIX\n#define X86_64\n")?;
    let output = Command::new("gcc")
        .args(["-E", "-P", "-xc", "-DASSEMBLE_WITH_GAS", "-I"])
        .args([out, &source.join("ext/drwrap/drwrap_asm_x86.asm")])
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout)?.replace("@N@", "\n");
    fs::write(out.join("drwrap.s"), format!(".intel_syntax noprefix\n{text}"))?;
    Ok(out.join("drwrap.s"))
}

/// With the flags that users get. The result is measured, so it holds no path.
fn compiler(built: &Path, library: &Path) -> Command {
    let mut command = Command::new("gcc");
    command.current_dir(KIT).arg("@compile_flags.txt").arg("-I").arg(built.join("include"));
    command
        .args(["-shared", "-nostdlib", "-s", "-Wl,--build-id=none,-z,noexecstack", "-o"])
        .arg(library);
    command
}

/// The files under `folder`, with their names from `root`.
fn files(folder: &Path, root: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        if path.is_file() {
            found.push((path.strip_prefix(root)?.display().to_string(), path));
        }
    }
    Ok(found)
}
