//! Runs the tests as Rust's own harness does, but reports those that skip themselves as ignored.

use std::{panic, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

/// A function with `#[test]`, and its path.
pub struct Test(pub &'static str, pub fn());

inventory::collect!(Test);

struct Skipped(String);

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
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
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
