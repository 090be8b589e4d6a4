//! Makes `/proc/PID/cmdline` and `environ` the program's, for `ps` and the like.

use super::{check, lock};
use std::sync::Mutex;
use std::{fs, io, thread};

/// The fields of `/proc/self/stat` that `struct prctl_mm_map` starts with, apart from the break.
const CODE_AND_DATA: [usize; 5] = [26, 27, 45, 46, 47];
const STACK: usize = 28;
const THREADS: usize = 20;

/// Host threads outlive the enclave's for a moment.
const ATTEMPTS: usize = 1000;

/// The kernel reads the strings from here.
static SHOWN: Mutex<Vec<u8>> = Mutex::new(Vec::new());

fn own_status() -> io::Result<impl Fn(usize) -> u64> {
    let text = fs::read("/proc/self/stat")?;
    let after_name = text.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    let fields = String::from_utf8_lossy(after_name).into_owned();
    Ok(move |number: usize| {
        fields.split(' ').nth(number - 2).and_then(|n| n.parse().ok()).unwrap_or(0)
    })
}

/// The arguments are the first `length` bytes of `strings`, and the environment is the rest.
pub fn show(strings: Vec<u8>, length: u64) -> io::Result<()> {
    let mut shown = lock(&SHOWN);
    for _ in 0..ATTEMPTS {
        let field = own_status()?;
        if field(THREADS) != 1 {
            thread::yield_now();
            continue;
        }
        let start = strings.as_ptr() as u64;
        let (middle, end) = (start + length, start + strings.len() as u64);
        let [a, b, c, d, e] = CODE_AND_DATA.map(&field);
        let (no_auxv, same_file) = (0, u64::from(u32::MAX) << 32);
        // SAFETY: the call sets the break too, to what it is: no other thread can move it, and
        // nothing is allocated in between. The strings stay until the next call has succeeded.
        check(unsafe {
            let brk = libc::syscall(libc::SYS_brk, 0usize) as u64;
            let map =
                [a, b, c, d, e, brk, field(STACK), start, middle, middle, end, no_auxv, same_file];
            let (option, size) = (libc::PR_SET_MM_MAP, size_of_val(&map));
            libc::syscall(libc::SYS_prctl, libc::PR_SET_MM, option, &raw const map, size, 0usize)
        })?;
        *shown = strings;
        break;
    }
    Ok(())
}
