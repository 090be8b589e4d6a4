//! The program of the self-test. It reads the name of a check, and prints what it has found.

use crate::util::failure::Failure;
use rustix::process::{WaitOptions, waitpid};
use std::hint::black_box;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{fs, io, process, thread};
use zerocopy::FromZeros;

pub const DIRECTORY: &str = "data";
pub const SEALED_FILE: &str = "data/sealed";
pub const SECRET: &str = "what the host must not read";
pub const REPORT_DATA: [u8; 64] = [0x5a; 64];

const PAGE: usize = 4096;
pub const FAULT_OFFSET: u8 = 123;
pub const THREADS: usize = 8;
pub const PAGES: usize = 4096;

pub fn run() -> Result<u8, Failure> {
    let check = || match io::read_to_string(io::stdin())?.trim() {
        "threads" => Ok(threads().to_string()),
        "faults" => ratel_host::store_after_fault(FAULT_OFFSET).map(|it| it.to_string()),
        "growth" => Ok(growth().to_string()),
        "fork" => fork(),
        "seal" => fs::write(SEALED_FILE, SECRET).map(|()| String::new()),
        "unseal" => fs::read_to_string(SEALED_FILE),
        "quote" => quote(),
        _ => Ok(String::new()),
    };
    crate::commands::print(&check().map_err(Failure::plain)?)
}

/// They all touch the same new pages at once, which makes the driver's faults race.
fn threads() -> usize {
    let pages = AtomicU8::new_vec_zeroed(PAGES * PAGE).unwrap_or_default();
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| pages.iter().step_by(PAGE).for_each(|it| _ = it.fetch_add(1, Relaxed)));
        }
    });
    pages.iter().step_by(PAGE).map(|it| usize::from(it.load(Relaxed))).sum()
}

/// Each round's pages are more than the runtime keeps, so they are added and removed.
fn growth() -> usize {
    let round = |_| {
        let mut bytes = black_box(vec![0u8; 3 * PAGES * PAGE]);
        let clean = bytes.iter().step_by(PAGE).filter(|byte| **byte == 0).count();
        bytes.fill(1);
        black_box(bytes);
        clean
    };
    (0..2).map(round).sum()
}

fn fork() -> io::Result<String> {
    let bytes = black_box(vec![7u8; 1 << 20]);
    let Some(child) = ratel_host::fork()? else {
        process::exit(if bytes.iter().all(|byte| *byte == 7) { 42 } else { 1 })
    };
    let status = waitpid(Some(child), WaitOptions::empty())?.and_then(|(_, it)| it.exit_status());
    Ok(status.unwrap_or(-1).to_string())
}

fn quote() -> io::Result<String> {
    fs::write("/dev/attestation/user_report_data", REPORT_DATA)?;
    fs::read("/dev/attestation/quote").map(hex::encode)
}
