//! `ratel info --self-test`: makes a signed image of this very command, as a user would, and runs it.

pub mod program;

use crate::attestation::quote::Quote;
use crate::image::image_file::ImageFile;
use crate::keys::user_keys;
use crate::util::failure::Failure;
use crate::util::whole_files;
use indicatif::ProgressBar;
use program::{DIRECTORY, FAULT_OFFSET, PAGES, REPORT_DATA, SEALED_FILE, SECRET, THREADS};
use ratel_driver::{Backend, Platform, SgxVersion};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::path::{self, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, io, thread};
use tempfile::TempDir;

/// A broken enclave often hangs.
const TIMEOUT: Duration = Duration::from_secs(120);
const IMAGE: &str = "self-test.img";
const KEY: &str = "key.pem";

/// The error says what has happened instead.
type Check = fn(&Folder) -> Result<(), String>;

const CHECKS: [(&str, Check); 7] = [
    ("signing", Folder::sign),
    ("threads", |it| it.expect("threads", THREADS * PAGES)),
    ("faults", |it| it.expect("faults", FAULT_OFFSET)),
    ("growth", |it| it.expect("growth", 6 * PAGES)),
    ("fork", |it| it.expect("fork", 42)),
    ("sealing", Folder::seal),
    ("quote", Folder::quote),
];

pub struct Results {
    machine: Vec<(&'static str, String)>,
    checks: Vec<(&'static str, Duration, Result<(), String>)>,
}

struct Folder {
    directory: TempDir,
    command: PathBuf,
    platform: Platform,
    aesmd: Option<PathBuf>,
    /// The signal that has asked for the end, or 0. The directory is removed first.
    ending: Arc<AtomicUsize>,
}

struct Output {
    status: ExitStatus,
    stdout: String,
    stderr: String,
}

pub fn run(backend: Backend, aesmd: Option<PathBuf>) -> Result<Results, Failure> {
    let platform = Platform::open(backend, SgxVersion::Two)
        .or_else(|_| Platform::open(backend, SgxVersion::One));
    let mut results =
        Results { machine: describe_machine(backend, platform.as_ref().ok()), checks: Vec::new() };
    let platform = match platform {
        Ok(platform) => platform,
        Err(unavailable) => {
            results.checks.push(("backend", Duration::ZERO, Err(unavailable.to_string())));
            return Ok(results);
        }
    };
    let prepare = || {
        let ending = Arc::new(AtomicUsize::new(0));
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            signal_hook::flag::register_usize(signal, ending.clone(), signal as usize)?;
        }
        let (directory, aesmd) =
            (TempDir::with_prefix("ratel-")?, aesmd.map(path::absolute).transpose()?);
        io::Result::Ok(Folder { directory, command: env::current_exe()?, platform, aesmd, ending })
    };
    let folder = prepare().map_err(|error| {
        Failure::new(
            format_args!("cannot prepare the self-test: {error}"),
            "set TMPDIR to a writable directory",
        )
    })?;
    let progress = ProgressBar::new(CHECKS.len() as u64);
    for (name, check) in progress.wrap_iter(CHECKS.into_iter()) {
        let (began, outcome) = (Instant::now(), check(&folder));
        results.checks.push((name, began.elapsed(), outcome));
        if !folder.path(IMAGE).exists() || folder.signal().is_some() {
            break;
        }
    }
    progress.finish_and_clear();
    if let Some(signal) = folder.signal() {
        drop(folder);
        ratel_host::die_as(signal);
    }
    Ok(results)
}

fn describe_machine(backend: Backend, platform: Option<&Platform>) -> Vec<(&'static str, String)> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpus = read("/proc/cpuinfo");
    let of_cpu = |key: &str| {
        let mut fields = cpus.lines().filter_map(|line| line.split_once(':'));
        fields
            .find(|(name, _)| name.trim() == key)
            .map_or("unknown", |(_, value)| value.trim())
            .to_owned()
    };
    let enclave = platform.map_or("none".into(), |platform| {
        let version = if platform.version == SgxVersion::One { 1 } else { 2 };
        format!(
            "SGX{version}, {} AEX-Notify",
            if platform.has_aex_notify { "with" } else { "without" }
        )
    });
    vec![
        ("backend", backend.to_string()),
        ("enclave", enclave),
        ("kernel", read("/proc/sys/kernel/osrelease").trim().into()),
        ("cpu", of_cpu("model name")),
        ("microcode", of_cpu("microcode")),
    ]
}

impl Output {
    fn unless(&self, is_right: bool) -> Result<(), String> {
        let Self { status, stdout, stderr } = self;
        let stdout = &stdout[..stdout.floor_char_boundary(200)];
        if is_right { Ok(()) } else { Err(format!("{status}; output {stdout:?}\n{stderr}")) }
    }
}

impl Folder {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn signal(&self) -> Option<i32> {
        Some(self.ending.load(Relaxed) as i32).filter(|signal| *signal != 0)
    }

    fn ratel(
        &self,
        input: &str,
        words: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Output, String> {
        let [stdin, stdout, stderr] = ["stdin", "stdout", "stderr"].map(|name| self.path(name));
        let run = || {
            fs::write(&stdin, input)?;
            let mut child = words(&mut Command::new(&self.command))
                .current_dir(&self.directory)
                .env("TMPDIR", path::absolute(env::temp_dir())?)
                .stdin(File::open(&stdin)?)
                .stdout(File::create(&stdout)?)
                .stderr(File::create(&stderr)?)
                .spawn()?;
            let began = Instant::now();
            while child.try_wait()?.is_none() {
                if began.elapsed() > TIMEOUT {
                    child.kill()?;
                }
                thread::sleep(Duration::from_millis(5));
            }
            let text = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into());
            io::Result::Ok(Output {
                status: child.wait()?,
                stdout: text(&stdout)?,
                stderr: text(&stderr)?,
            })
        };
        run().map_err(|error| format!("cannot run {}: {error}", self.command.display()))
    }

    fn backend(&self) -> String {
        format!("--backend={}", self.platform.backend)
    }

    fn sign(&self) -> Result<(), String> {
        let key = user_keys::debug_key(user_keys::debug_key_path().as_deref())
            .map_err(|it| it.message)?;
        whole_files::create(&self.path(KEY), whole_files::SECRET, key.to_pem().as_bytes())
            .map_err(|error| format!("cannot write a key: {error}"))?;
        let options = [
            (self.platform.version == SgxVersion::One).then_some("--sgx=1"),
            self.platform.has_aex_notify.then_some("--aex-notify"),
        ];
        let watched = self.ratel("", |it| {
            it.args(["init", &self.backend(), "--encrypt", DIRECTORY])
                .args(options.iter().flatten());
            it.arg("--").arg(&self.command).arg("self-test-program")
        })?;
        watched.unless(watched.status.success())?;
        let signed = self.ratel("", |it| it.args(["sign", "--key", KEY, "-o", IMAGE]))?;
        signed.unless(signed.status.success())
    }

    fn run(&self, check: &str) -> Result<Output, String> {
        let aesmd = self.aesmd.iter().flat_map(|socket| ["--aesmd".as_ref(), socket.as_os_str()]);
        self.ratel(check, |it| it.args(["run", &self.backend()]).args(aesmd).arg(self.path(IMAGE)))
    }

    fn expect(&self, check: &str, expected: impl ToString) -> Result<(), String> {
        let output = self.run(check)?;
        output.unless(output.status.success() && output.stdout.trim_end() == expected.to_string())
    }

    fn seal(&self) -> Result<(), String> {
        self.expect("seal", "")?;
        let volume = fs::read_dir(self.path(SEALED_FILE).with_file_name(""));
        let stored = volume
            .and_then(|all| all.map(|file| fs::read(file?.path())).collect::<Result<Vec<_>, _>>());
        let stored = stored.map_err(|error| error.to_string())?.concat();
        match memchr::memmem::find(&stored, SECRET.as_bytes()) {
            Some(_) => Err("the file is not encrypted".into()),
            None => self.expect("unseal", SECRET),
        }
    }

    fn quote(&self) -> Result<(), String> {
        let output = self.run("quote")?;
        let image = ImageFile::read(&self.path(IMAGE)).map_err(|it| it.message)?;
        output.unless(Quote::parse(output.stdout.as_bytes()).is_ok_and(|quote| {
            quote.enclave.report_data == REPORT_DATA
                && quote.enclave.mr_enclave == image.sigstruct.enclavehash
        }))
    }
}

impl Results {
    pub fn have_passed(&self) -> bool {
        self.checks.iter().all(|(.., outcome)| outcome.is_ok())
    }

    pub fn as_json(&self) -> Value {
        let mut report = Value::from_iter(self.machine.iter().cloned());
        report["passed"] = self.have_passed().into();
        report["checks"] = Value::from_iter(self.checks.iter().map(|(name, time, outcome)| {
            json!({ "name": name, "ok": outcome.is_ok(), "seconds": time.as_secs_f64(), "error": outcome.as_ref().err() })
        }));
        report
    }

    pub fn as_text(&self) -> String {
        let machine = self.machine.iter().map(|(name, value)| format!("  {name}: {value}\n"));
        let checks = self.checks.iter().map(|(name, time, outcome)| {
            let details = outcome.as_ref().err().into_iter().flat_map(|text| text.lines());
            let details = String::from_iter(details.map(|line| format!("          {line}\n")));
            let verdict = if outcome.is_ok() { "passed" } else { "FAILED" };
            format!("  {verdict}  {name} ({:.2} s)\n{details}", time.as_secs_f64())
        });
        format!("\nSelf-test\n{}", String::from_iter(machine.chain(checks)))
    }
}
