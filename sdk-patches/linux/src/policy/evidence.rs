//! This process's part of the run's audit log and receipts.

use super::Policy;
use alloc::vec::Vec;
use ratel_abi::config::flags;
use ratel_abi::messages::Report;
use ratel_abi::ocall;
use ratel_platform::{Guard, Host, Mutex};
use ratel_policy::Origin;
use ratel_secrets::evidence::{
    Chain, Event, Frame, LOG, ProcessPath, RECEIPTS, Receipt, Record, Run,
};
use ratel_secrets::{SecretKey, new_key, public_point};
use ratel_syscalls::Call;
use ratel_task::{Observer, Task};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

const LONGEST_NONCE: usize = 64;
const WEAKER_MONITORS: u32 =
    flags::WRPKRU_LOG | flags::WRPKRU_OFF | flags::EXIT_TARGET_LOG | flags::EXIT_TARGET_OFF;

/// What a process gets from its parent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AuditKeys {
    run: [u8; 16],
    key: Zeroizing<Vec<u8>>,
    log_secret: Option<Zeroizing<[u8; 32]>>,
    process: ProcessPath,
}

pub(super) struct Evidence {
    keys: AuditKeys,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    chain: Option<Chain>,
    receipts: u64,
    children_tried: u32,
    children_begun: u32,
}

/// A run must not go on unrecorded.
fn append(host: &Host, frame: &Frame, is_for_receipts: bool) {
    let length = host.put(&frame.to_bytes(if is_for_receipts { RECEIPTS } else { LOG }));
    if let Err(errno) = host.call(ocall::Evidence { length, is_for_receipts }) {
        host.abort(format_args!(
            "cannot write the audit log or a receipt: {errno}\nhelp: make room for them"
        ));
    }
}

impl Policy {
    pub(crate) fn gives_evidence(&self) -> bool {
        self.matcher.as_ref().is_some_and(|it| it.policies().any(|it| it.asks_for_evidence()))
    }

    /// In the first process.
    pub(crate) fn begin_evidence(&self, task: Task) {
        let Some(matcher) = self.matcher.as_ref().filter(|_| self.gives_evidence()) else { return };
        let (host, nonce) = (self.host, task.kernel.run.settings.nonce.clone());
        let refuse =
            |why: &str| -> ! { host.abort(format_args!("the enclave gives no evidence: {why}")) };
        let measured = matcher.rules.iter().find(|rules| rules.origin == Origin::Manifest);
        let agreed = measured.and_then(|rules| rules.policy.receipts);
        let mut given =
            matcher.rules.iter().filter(|it| it.origin == Origin::Host).map(|it| &it.policy);
        let goes_further = |policy: &ratel_policy::Policy| {
            policy.audit_key.is_some() || policy.receipts.is_some() && policy.receipts != agreed
        };
        let mut audit_keys = matcher.policies().filter_map(|policy| policy.audit_key.clone());
        let audit_key = audit_keys.next();
        if host.config.flags & (flags::ISOLATE | WEAKER_MONITORS) != flags::ISOLATE
            || host.config.clients.size() != 0
        {
            refuse("the program could change its counters");
        } else if !host.allows_diagnostics() && given.any(goes_further) {
            refuse("the host asks for more than the manifest's policy does");
        } else if audit_keys.any(|other| Some(other) != audit_key) || nonce.len() > LONGEST_NONCE {
            refuse("there are two auditors, or the nonce is too long");
        }

        let key = new_key(|| host.random_key());
        let id = *host.random_key().first_chunk().expect("a key is longer");
        let policies = matcher.policies().map(|policy| policy.digest()).collect();
        let run = Run { id, nonce, policies, key: public_point(&key), audit_key };
        let log_secret = run.audit_key.as_ref().map(|auditor| {
            run.log_secret(&key, auditor)
                .unwrap_or_else(|| refuse("the auditor's key is malformed"))
                .into()
        });
        let quote = host.quote(&run.report_data()).unwrap_or_else(|_| refuse("it has no quote"));
        let start = Frame::Start { run, quote };
        if log_secret.is_some() {
            append(host, &start, false);
        }
        if self.usage.is_counting {
            append(host, &start, true);
        }
        let key = key.to_bytes().to_vec().into();
        self.continue_evidence(
            task,
            Some(AuditKeys { run: id, key, log_secret, process: Vec::new() }),
        );
    }

    pub(crate) fn continue_evidence(&self, task: Task, keys: Option<AuditKeys>) {
        let Some(keys) = keys else { return };
        let chain = keys.log_secret.as_ref().map(|secret| Chain::new(secret, &keys.process));
        let progress = Mutex::new(Progress { chain, ..Progress::default() });
        self.evidence.call_once(|| Evidence { keys, progress });
        self.record(Event::Began { pid: task.pid() });
        self.on_receipt_tick(task);
    }

    fn lock_evidence(&self) -> Option<(&AuditKeys, Guard<'_, Progress>)> {
        self.evidence.get().map(|evidence| (&evidence.keys, evidence.progress.lock(self.host)))
    }

    pub(crate) fn keys_for_child(&self) -> Option<AuditKeys> {
        let (own, mut progress) = self.lock_evidence()?;
        progress.children_tried += 1;
        Some(AuditKeys {
            process: [&own.process[..], &[progress.children_tried]].concat(),
            ..own.clone()
        })
    }

    /// The child has begun.
    pub(crate) fn note_child(&self, child: &AuditKeys) {
        if let Some((own, mut progress)) = self.lock_evidence() {
            progress.children_begun += 1;
            progress.record(
                self.host,
                own,
                Event::Forked(*child.process.last().expect("it is a child")),
            );
        }
    }

    pub(super) fn has_log(&self) -> bool {
        self.evidence.get().is_some_and(|evidence| evidence.keys.log_secret.is_some())
    }

    pub(super) fn record(&self, event: Event) {
        if let Some((keys, mut progress)) = self.lock_evidence() {
            progress.record(self.host, keys, event);
        }
    }

    fn give_receipt(&self, task: Task, keys: &AuditKeys, progress: &mut Progress, is_last: bool) {
        if !self.usage.is_counting {
            return;
        }
        progress.receipts += 1;
        let [_, cpu_nanoseconds] = self.host.ask(ocall::Times {});
        let receipt = Receipt {
            run: keys.run,
            process: keys.process.clone(),
            number: progress.receipts,
            is_last,
            children: progress.children_begun.into(),
            cpu_nanoseconds,
            ..self.usage.so_far(task.kernel.cpu)
        };
        append(
            self.host,
            &receipt.signed(&SecretKey::from_slice(&keys.key).expect("it was one")),
            true,
        );
    }
}

impl Progress {
    fn record(&mut self, host: &Host, keys: &AuditKeys, event: Event) {
        if let Some(chain) = &mut self.chain {
            let [nanoseconds, _] = host.ask(ocall::Times {});
            let bytes = chain.seal(&Record { nanoseconds, event });
            append(host, &Frame::Record { process: keys.process.clone(), bytes }, false);
        }
    }
}

impl Observer for Policy {
    /// The host can make a call start over, so a receipt counts only the first time.
    fn on_call(&self, _: Task, call: &Call, is_repeat: bool) {
        if !is_repeat {
            self.usage.count_call(call.number);
        }
    }

    fn on_receipt_tick(&self, task: Task) {
        if let Some((keys, mut progress)) = self.lock_evidence() {
            self.give_receipt(task, keys, &mut progress, false);
        }
    }

    /// The process's other threads wait for good at their next record.
    fn on_exit(&self, task: Task, wait_status: u64, _: &mut Report) {
        if let Some((keys, mut progress)) = self.lock_evidence() {
            progress.record(self.host, keys, Event::Ended { wait_status });
            self.give_receipt(task, keys, &mut progress, true);
            core::mem::forget(progress);
        }
    }
}
