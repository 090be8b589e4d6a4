//! Opens the records of an audit log.

use super::{Frames, altered, name_of};
use crate::attestation::Reason;
use ratel_secrets::evidence::{Chain, Event, Frame, ProcessPath, Record};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Log {
    /// By their times, since only those of one process are chained to each other.
    pub records: Vec<(ProcessPath, Record)>,
    /// The processes whose last record is missing.
    pub unfinished: BTreeSet<ProcessPath>,
    pub is_cut: bool,
}

impl Log {
    /// Stops at the first record that does not open.
    pub fn read(secret: &[u8; 32], mut frames: Frames) -> (Self, Option<Reason>) {
        let mut log = Self { unfinished: [ProcessPath::new()].into(), ..Self::default() };
        let problem = log.add_all(secret, &mut frames).err();
        log.is_cut = frames.is_cut;
        log.records.sort_by_key(|(_, record)| record.nanoseconds);
        (log, problem)
    }

    fn add_all(&mut self, secret: &[u8; 32], frames: &mut Frames) -> Result<(), Reason> {
        // With the time of its last record: the host's clock must not reorder them.
        let (mut chains, mut ended) = (BTreeMap::new(), BTreeSet::new());
        while let Some(frame) = frames.next()? {
            let Frame::Record { process, bytes } = frame else {
                return Err(altered("a part of the file is no record"));
            };
            let (chain, time) =
                chains.entry(process.clone()).or_insert_with(|| (Chain::new(secret, &process), 0));
            let mut record = chain.open(bytes).ok_or_else(|| {
                altered(format!(
                    "record {} was altered or moved, or one of process {} before it was removed",
                    self.records.len() + 1,
                    name_of(&process)
                ))
            })?;
            *time = record.nanoseconds.max(*time);
            record.nanoseconds = *time;
            match record.event {
                Event::Began { .. } => _ = self.unfinished.insert(process.clone()),
                Event::Forked(number) => {
                    _ = self.unfinished.insert([&process[..], &[number]].concat())
                }
                Event::Ended { .. } => _ = ended.insert(process.clone()),
                Event::Judged(..) => {}
            }
            self.records.push((process, record));
        }
        self.unfinished.retain(|process| !ended.contains(process));
        Ok(())
    }
}
