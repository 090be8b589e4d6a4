//! Runs the tests as Rust's own harness does, but reports those that skip themselves as ignored.
//!
//! With `--backend sgx`, or that word in RATEL_TEST_BACKEND, they check the machine's own SGX.

use std::sync::OnceLock;
use std::{env, panic, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use ratel_driver::Backend;

/// A function with `#[test]`, and its path.
pub struct Test(pub &'static str, pub fn());

inventory::collect!(Test);

struct Skipped(String);

static BACKEND: OnceLock<Backend> = OnceLock::new();

pub fn backend() -> Backend {
    BACKEND.get().copied().expect("the arguments have been read")
}

/// Gives the arguments other than `--backend`.
fn take_backend() -> Vec<String> {
    let (mut name, mut rest, mut words) =
        (env::var("RATEL_TEST_BACKEND").ok(), Vec::new(), env::args());
    while let Some(word) = words.next() {
        match word.strip_prefix("--backend") {
            Some("") => name = words.next(),
            Some(value) => name = Some(value.trim_start_matches('=').into()),
            None => rest.push(word),
        }
    }
    let backend = name.map_or(Ok(Backend::Sim), |name| name.parse());
    BACKEND.get_or_init(|| backend.unwrap_or_else(|error| panic!("{error}")));
    rest
}

/// Ends a test that this machine cannot run.
pub fn skip(reason: &str) -> ! {
    panic::resume_unwind(Box::new(Skipped(reason.into())))
}

pub fn run_all() -> ! {
    let trial = |&Test(path, function)| {
        let (_, name) = path.split_once("::").expect("it starts with the crate");
        Trial::ignorable_test(name, move || run(name, function))
    };
    let mut trials = Vec::from_iter(inventory::iter::<Test>().map(trial));
    trials.sort_by(|one, other| one.name().cmp(other.name()));
    libtest_mimic::run(&Arguments::from_iter(take_backend()), trials).exit()
}

/// On a new thread, since entering an enclave changes a thread's signals and what it may run.
fn run(name: &str, function: fn()) -> Result<Completion, Failed> {
    let Err(panic) = thread::Builder::new().name(name.into()).spawn(function)?.join() else {
        return Ok(Completion::Completed);
    };
    match panic.downcast::<Skipped>() {
        Ok(skipped) => Ok(Completion::ignored_with(skipped.0)),
        Err(_) => Err("it panicked, with the message above".into()),
    }
}
