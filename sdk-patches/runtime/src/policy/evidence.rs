//! This process's part of the run's audit log and receipts.

use super::{JUDGE, usage};
use crate::arch::lock::Mutex;
use crate::host::{self, Area};
use crate::{attestation, enclave, process, random};
use alloc::vec::Vec;
use ratel_abi::config::flags;
use ratel_abi::ocall::{Op, area};
use ratel_policy::{Origin, Policy};
use ratel_secrets::evidence::{
    Chain, Event, Frame, LOG, ProcessPath, RECEIPTS, Receipt, Record, Run,
};
use ratel_secrets::{SecretKey, new_key, public_point};
use serde::{Deserialize, Serialize};
use spin::Once;

const LONGEST_NONCE: usize = 64;
const WEAKER_MONITORS: u32 =
    flags::WRPKRU_LOG | flags::WRPKRU_OFF | flags::EXIT_TARGET_LOG | flags::EXIT_TARGET_OFF;

/// What a process gets from its parent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Warrant {
    run: [u8; 16],
    key: Vec<u8>,
    log_secret: Option<[u8; 32]>,
    process: ProcessPath,
}

#[derive(Default)]
struct Progress {
    chain: Option<Chain>,
    receipts: u64,
    /// Those that were tried, and those that began.
    children: [u32; 2],
}

static STATE: Once<(Warrant, Mutex<Progress>)> = Once::new();

fn refuse(why: &str) -> ! {
    host::abort(format_args!("the enclave gives no evidence: {why}"))
}

/// In the first process.
pub fn begin() {
    let Some(judge) = JUDGE.get().filter(|it| it.policies().any(Policy::asks_for_evidence)) else {
        return;
    };
    let (config, nonce) = (enclave::config(), process::settings().nonce.clone());
    let measured = judge.rules.iter().find(|rules| rules.origin == Origin::Manifest);
    let agreed = measured.and_then(|rules| rules.policy.receipts);
    let mut given = judge.rules.iter().filter(|it| it.origin == Origin::Host).map(|it| &it.policy);
    let goes_further = |policy: &Policy| {
        policy.audit_key.is_some() || policy.receipts.is_some() && policy.receipts != agreed
    };
    let mut audit_keys = judge.policies().filter_map(|policy| policy.audit_key.clone());
    let audit_key = audit_keys.next();
    if config.flags & (flags::ISOLATE | WEAKER_MONITORS) != flags::ISOLATE
        || config.clients.size() != 0
    {
        refuse("the program could change its counters");
    } else if !enclave::allows_diagnostics() && given.any(goes_further) {
        refuse("the host asks for more than the manifest's policy does");
    } else if audit_keys.any(|other| Some(other) != audit_key) || nonce.len() > LONGEST_NONCE {
        refuse("there are two auditors, or the nonce is too long");
    }

    let (key, id) = (new_key(random::key), *random::key().first_chunk().expect("a key is longer"));
    let policies = judge.policies().map(Policy::digest).collect();
    let run = Run { id, nonce, policies, key: public_point(&key), audit_key };
    let log_secret = run.audit_key.as_ref().map(|auditor| {
        run.log_secret(&key, auditor).unwrap_or_else(|| refuse("the auditor's key is malformed"))
    });
    let quote =
        attestation::quote(&run.report_data()).unwrap_or_else(|_| refuse("it has no quote"));
    let start = Frame::Start { run, quote };
    for (is_wanted, is_for_receipts) in
        [(log_secret.is_some(), false), (usage::is_counting(), true)]
    {
        if is_wanted {
            append(&start, is_for_receipts);
        }
    }
    take_over(Some(Warrant {
        run: id,
        key: key.to_bytes().to_vec(),
        log_secret,
        process: Vec::new(),
    }));
}

pub fn take_over(warrant: Option<Warrant>) {
    let Some(warrant) = warrant else { return };
    let chain = warrant.log_secret.map(|secret| Chain::new(&secret, &warrant.process));
    STATE.call_once(|| (warrant, Mutex::new(Progress { chain, ..Progress::default() })));
    record(Event::Began { pid: process::pid() });
    give_receipt();
}

pub fn for_child() -> Option<Warrant> {
    let (own, progress) = STATE.get()?;
    let tried = &mut progress.lock().children[0];
    *tried += 1;
    Some(Warrant { process: [&own.process[..], &[*tried]].concat(), ..own.clone() })
}

/// The child has begun.
pub fn note_child(child: &Warrant) {
    STATE.get().inspect(|(_, progress)| progress.lock().children[1] += 1);
    record(Event::Forked(*child.process.last().expect("it is a child")));
}

/// A run must not go on unrecorded.
fn append(frame: &Frame, is_for_receipts: bool) {
    let bytes = frame.to_bytes(if is_for_receipts { RECEIPTS } else { LOG });
    Area::current().put(area::SERVICE, &bytes);
    if let Err(errno) =
        host::try_request(Op::Evidence, &[bytes.len() as u64, is_for_receipts.into()])
    {
        host::abort(format_args!(
            "cannot write the audit log or a receipt: {errno}\nhelp: make room for them"
        ));
    }
}

/// The time of day, and the CPU time.
fn times() -> [u64; 2] {
    host::request(Op::Times, &[]);
    Area::current().value(area::SERVICE)
}

pub(super) fn has_log() -> bool {
    STATE.get().is_some_and(|(warrant, _)| warrant.log_secret.is_some())
}

impl Progress {
    fn record(&mut self, warrant: &Warrant, event: Event) {
        if let Some(chain) = &mut self.chain {
            let bytes = chain.seal(&Record { nanoseconds: times()[0], event });
            append(&Frame::Record { process: warrant.process.clone(), bytes }, false);
        }
    }

    fn give_receipt(&mut self, warrant: &Warrant, is_last: bool) {
        if !usage::is_counting() {
            return;
        }
        self.receipts += 1;
        let receipt = Receipt {
            run: warrant.run,
            process: warrant.process.clone(),
            number: self.receipts,
            is_last,
            children: self.children[1].into(),
            cpu_nanoseconds: times()[1],
            ..usage::so_far()
        };
        append(&receipt.signed(&SecretKey::from_slice(&warrant.key).expect("it was one")), true);
    }
}

pub(super) fn record(event: Event) {
    if let Some((warrant, progress)) = STATE.get() {
        progress.lock().record(warrant, event);
    }
}

pub fn give_receipt() {
    STATE.get().inspect(|(warrant, progress)| progress.lock().give_receipt(warrant, false));
}

/// The process is about to end. Its other threads wait for good at their next record.
pub fn end(wait_status: u64) {
    if let Some((warrant, progress)) = STATE.get() {
        let mut progress = progress.lock();
        progress.record(warrant, Event::Ended { wait_status });
        progress.give_receipt(warrant, true);
        core::mem::forget(progress);
    }
}
