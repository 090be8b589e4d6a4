//! Sums the receipts of a run.

use super::{Frames, altered, name_of};
use crate::attestation::Reason;
use ratel_secrets::evidence::{BYTES, Frame, ProcessPath, Receipt, Run};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Each process's newest receipt. They are cumulative, so a copy of one adds nothing.
pub struct Receipts {
    newest: BTreeMap<ProcessPath, Receipt>,
    is_cut: bool,
}

impl Receipts {
    pub fn read(run: &Run, mut frames: Frames) -> Result<Self, Reason> {
        let mut newest = BTreeMap::<_, Receipt>::new();
        while let Some(frame) = frames.next()? {
            let receipt = if let Frame::Receipt { bytes, signature } = frame {
                run.receipt(&bytes, &signature)
            } else {
                None
            };
            let receipt =
                receipt.ok_or(altered("a receipt was altered, or is from another run"))?;
            if newest.get(&receipt.process).is_none_or(|old| old.number < receipt.number) {
                newest.insert(receipt.process.clone(), receipt);
            }
        }
        Ok(Self { newest, is_cut: frames.is_cut })
    }

    fn is_complete(&self) -> bool {
        let children: u64 = self.newest.values().map(|receipt| receipt.children).sum();
        !self.is_cut
            && self.newest.len() as u64 == 1 + children
            && self.newest.values().all(|receipt| receipt.is_last)
    }

    pub fn totals(&self) -> Vec<(&'static str, Value)> {
        let mut totals =
            vec![("complete", self.is_complete().into()), ("processes", self.newest.len().into())];
        totals.extend(usage(self.newest.values()));
        totals
    }

    pub fn by_process(&self) -> Value {
        let describe = |receipt: &Receipt| {
            let head = [
                ("process", name_of(&receipt.process).into()),
                ("receipt", receipt.number.into()),
                ("ended", receipt.is_last.into()),
            ];
            Value::from_iter(head.into_iter().chain(usage([receipt].into_iter())))
        };
        self.newest.values().map(describe).collect()
    }
}

fn usage<'a>(all: impl Iterator<Item = &'a Receipt> + Clone) -> Vec<(&'static str, Value)> {
    let sum = |pick: &dyn Fn(&Receipt) -> u64| all.clone().map(pick).fold(0, u64::saturating_add);
    let mut calls = BTreeMap::<_, u64>::new();
    for (name, count) in all.clone().flat_map(|receipt| &receipt.calls) {
        let total = calls.entry(name).or_default();
        *total = total.saturating_add(*count);
    }
    let counts_instructions = all.clone().any(|receipt| receipt.instructions.is_some());
    let bytes = (0..).zip(BYTES).map(|(at, name)| (name, sum(&|it| it.bytes[at]).into()));
    let others = [
        ("peak_memory", all.clone().map(|it| it.peak_memory).max().unwrap_or(0).into()),
        ("peak_memory_sum", sum(&|it| it.peak_memory).into()),
        (
            "instructions",
            counts_instructions.then(|| sum(&|it| it.instructions.unwrap_or(0))).into(),
        ),
        ("host_cpu_seconds", (sum(&|it| it.cpu_nanoseconds) as f64 / 1e9).into()),
        ("calls", json!(calls)),
    ];
    bytes.chain(others).collect()
}
