//! Tells the user, the handler or `ratel policy learn` of what a policy has logged, denied or asked
//! about.

use super::{Enforcer, Request};
use crate::os::errno;
use crate::sandbox::Sandbox;
use crate::services::watch::Use;
use crate::services::{Host, abort};
use ratel_abi::messages::encode;
use ratel_abi::ocall::incident;
use ratel_policy::{Action, Effects, Incident, Topic};
use ratel_syscalls::Errno;
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

const PROTOCOL_VERSION: u32 = 1;
const LONGEST_ANSWER: u64 = 256;
const REMEMBERED: usize = 8;
const MOST_DENIALS_SHOWN: usize = 10;

thread_local! {
    /// What the enclave has told lately, so that the host's own check need not tell it again.
    static REPORTED: RefCell<VecDeque<(u64, Incident)>> = RefCell::default();
}

/// They are shown only if the program fails. Each has its process, since a `vfork` child gets a copy.
#[derive(Default)]
pub struct Denials(Mutex<BTreeSet<(u32, String)>>);

impl Denials {
    // Another thread may have held the lock at that `vfork`.
    fn add(&self, incident: &Incident) {
        if let Some(mut all) = self.0.try_lock().ok().filter(|all| all.len() < MOST_DENIALS_SHOWN) {
            all.insert((std::process::id(), incident.to_string()));
        }
    }

    pub fn show(&self, host: &Host) {
        let Ok(all) = self.0.try_lock() else { return };
        for (_, text) in all.iter().filter(|(pid, _)| *pid == std::process::id()) {
            host.hidden.say(&format!("the program failed after the policy denied {text}"));
        }
    }
}

fn is_alike(reported: &Incident, own: &Incident) -> bool {
    match own.topic {
        Topic::Call(_) => reported.call == own.call && matches!(reported.topic, Topic::Call(_)),
        _ => reported.topic == own.topic,
    }
}

/// A handler's `allow` holds for one call.
pub fn forget_handlers_answer() {
    REPORTED.with_borrow_mut(|reported| reported.retain(|(how, _)| *how != incident::TRAP));
}

impl Enforcer {
    /// Gives the answer to [`ratel_abi::ocall::Op::Incident`].
    pub fn report(&self, sandbox: &Sandbox, about: Incident, how: u64) -> u64 {
        let host = sandbox.host;
        let say = |what: &str| host.hidden.say(&format!("policy: {what} {about}"));
        let mut answer = 0;
        match how {
            incident::LOGGED => say("logged"),
            incident::DENIED => sandbox.denials.add(&about),
            incident::KILLED => {
                host.hidden.say(&format!("the policy has stopped the program at {about}"))
            }
            incident::NOTIFY if self.call_handler(&about, "notify").is_err() => say("notice of"),
            incident::TRAP => {
                answer = self.ask(&about).unwrap_or_else(|error| {
                    say(&format!("no answer from the handler ({error}), so denied"));
                    libc::EPERM as u64
                })
            }
            incident::LEARN => {
                let bytes = OsString::from_vec(encode(&about));
                host.watcher.as_ref().inspect(|watcher| watcher.send(Use::Learn, bytes.into()));
            }
            _ => {}
        }
        if answer == 0 && matches!(how, incident::LOGGED | incident::NOTIFY | incident::TRAP) {
            REPORTED.with_borrow_mut(|reported| {
                reported.truncate(REMEMBERED);
                reported.push_front((how, about));
            });
        }
        answer
    }

    /// For the host's own check, which an honest enclave has always made first.
    pub(super) fn enforce(
        &self,
        request: &Request,
        effects: Effects,
        topic: impl Fn() -> Topic,
    ) -> io::Result<()> {
        if effects.are_none() {
            return Ok(());
        }
        let (sandbox, about) =
            (request.sandbox, Incident { call: request.name.into(), topic: topic() });
        let tell = |how| {
            let is_it =
                |(kind, reported): &(u64, Incident)| *kind == how && is_alike(reported, &about);
            let is_old = REPORTED.with_borrow(|reported| reported.iter().any(is_it));
            if is_old { 0 } else { self.report(sandbox, about.clone(), how) }
        };
        if effects.notifies {
            tell(incident::NOTIFY);
        }
        if effects.logs && self.evidence[0].is_none() {
            tell(incident::LOGGED);
        }
        let outcome = match effects.refusal {
            Some(Action::Deny(code)) => code.into(),
            Some(_) => incident::KILL,
            None if effects.traps => tell(incident::TRAP),
            None => 0,
        };
        match outcome {
            0 => Ok(()),
            incident::KILL => abort::stop_for_violation(
                sandbox.host,
                &format!("the policy has stopped the enclave at {about}"),
            ),
            code => {
                sandbox.denials.add(&about);
                errno(code as i32)
            }
        }
    }

    fn call_handler(&self, about: &Incident, action: &str) -> io::Result<UnixStream> {
        let Some(handler) = &self.handler else { return errno(libc::ENOENT) };
        let path = format!("/proc/thread-self/fd/{}", handler.as_raw_fd());
        let [stream] = self.hidden.open(|| Ok([UnixStream::connect(path)?]))?;
        let mut line = as_json(about);
        (line["version"], line["action"]) = (PROTOCOL_VERSION.into(), action.into());
        line["pid"] = std::process::id().into();
        let line = format!("{line}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            let send = || rustix::net::send(&stream, rest, rustix::net::SendFlags::NOSIGNAL);
            rest = &rest[rustix::io::retry_on_intr(send)?..];
        }
        Ok(stream.into())
    }

    fn ask(&self, about: &Incident) -> io::Result<u64> {
        let mut answer = String::new();
        BufReader::new(self.call_handler(about, "trap")?.take(LONGEST_ANSWER))
            .read_line(&mut answer)?;
        let unknown =
            || io::Error::other(format!("{answer:?} is not allow, deny, deny ERRNO or kill"));
        match Vec::from_iter(answer.to_uppercase().split_whitespace())[..] {
            ["ALLOW"] => Ok(0),
            ["KILL"] => Ok(incident::KILL),
            ["DENY"] => Ok(libc::EPERM as u64),
            ["DENY", name] => Errno::named(name).map(|Errno(code)| code.into()).ok_or_else(unknown),
            _ => Err(unknown()),
        }
    }
}

pub fn as_json(about: &Incident) -> Value {
    let text = String::from_utf8_lossy;
    let mut fields = match &about.topic {
        Topic::Call(_) => json!({}),
        Topic::File { rights, path, .. } => {
            json!({ "path": text(path), "access": Vec::from_iter(Topic::access(*rights)) })
        }
        Topic::Move([from, to]) => json!({ "path": text(from), "new_path": text(to) }),
        Topic::Connect(address) | Topic::Bind(address) => json!({ "address": address }),
    };
    (fields["call"], fields["text"]) = (about.call.clone().into(), about.to_string().into());
    fields
}
