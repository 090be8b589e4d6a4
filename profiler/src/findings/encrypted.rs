//! Writes to encrypted files that are small, or that each wait for the disk.

use super::{Cost, Finding};
use crate::analysis::Analysis;
use crate::analysis::charges::Charge;
use crate::analysis::families::{COPIES, SYNCS, WRITES};
use crate::analysis::tables::Target;
use crate::units::{counted, time};

/// The unit in which a volume encrypts and writes.
const BLOCK: u64 = 4096;
const FEWEST_WRITES: u64 = 200;
/// A file that gets fewer has little to gain from a buffer.
const FEWEST_TO_ONE_FILE: u64 = 8;
const FEWEST_SYNCS: u64 = 20;
/// What the remedy asks for.
const CHANGES_FOR_A_SYNC: f64 = 100.0;

const REOPENING: [&str; 4] = ["open", "openat", "openat2", "close"];

fn costs<'a>(files: &'a [Charge], calls: &'a [&'static str]) -> impl Iterator<Item = Cost> + 'a {
    let names = files.iter().filter_map(name_of);
    names.flat_map(|name| calls.iter().map(|call| Cost::CallOn((*call).into(), name.into())))
}

fn name_of(charge: &Charge) -> Option<&str> {
    charge.target.as_ref().map(|target| &target.name[..])
}

fn writes(charge: &Charge) -> bool {
    charge.is(&WRITES) || charge.is(&COPIES)
}

/// `files` has a sum for each, the costliest first.
fn finding(
    analysis: &Analysis,
    kind: &'static str,
    files: &[Charge],
    saving: f64,
    [title, why, remedy]: [&str; 3],
) -> Finding {
    let (first, others) = (&files[0], Charge::sum(&files[1..]));
    let more = (files.len() > 1).then(|| {
        let files = counted(files.len() as u64 - 1, "other file");
        format!(", and the same on {files} takes {}", time(others.time))
    });
    let evidence = format!(
        "{} take {}{}. {why}",
        first.describe(),
        analysis.against_the_run(first.time),
        more.unwrap_or_default()
    );
    let title = format!("{title} the encrypted file {}", name_of(first).unwrap_or_default());
    Finding::new(kind, analysis.places.get(first.place), saving, [title, evidence, remedy.into()])
}

pub fn small_writes(analysis: &Analysis) -> Vec<Finding> {
    // The time of a synced write is mostly the disk's.
    let is_plain = |target: &Target| target.is_encrypted() && !target.syncs;
    let mut files =
        analysis.charges.grouped(|it| name_of(it).filter(|_| writes(it) && it.is_on(is_plain)));
    files.retain(|it| it.count >= FEWEST_TO_ONE_FILE && it.bytes / it.count <= BLOCK / 2);
    if Charge::sum(&files).count < FEWEST_WRITES {
        return Vec::new();
    }
    // A write of a whole block costs about what a small one does.
    let spared = |it: &Charge| it.time * (1.0 - it.bytes.div_ceil(BLOCK) as f64 / it.count as f64);
    let reopening =
        analysis.charges.sum(|it| name_of(it) == name_of(&files[0]) && it.is(&REOPENING));
    let is_reopened = reopening.count >= files[0].count;
    let remedy = format!(
        "{} and write 64 KiB at a time: turn off an unbuffered or line-buffered mode, and do not flush after each record",
        if is_reopened { "Keep the file open, collect the bytes," } else { "Collect the bytes," }
    );
    let saving =
        files.iter().map(spared).sum::<f64>() + if is_reopened { reopening.time } else { 0.0 };
    let why = "Each encrypts and stores a whole block of 4 KiB, with a record in the volume's log";
    let found = finding(
        analysis,
        "small-encrypted-writes",
        &files,
        saving,
        ["Small writes to", why, &remedy],
    );
    let reopened = costs(&files[..usize::from(is_reopened)], &REOPENING);
    vec![
        found.explaining(costs(&files, &WRITES).chain(costs(&files, &COPIES))).explaining(reopened),
    ]
}

pub fn synced_writes(analysis: &Analysis) -> Vec<Finding> {
    let syncs = |it: &Charge| it.is(&SYNCS) || writes(it) && it.is_on(|target| target.syncs);
    let files = analysis
        .charges
        .grouped(|it| name_of(it).filter(|_| syncs(it) && it.is_on(Target::is_encrypted)));
    let all = Charge::sum(&files);
    if all.count < FEWEST_SYNCS {
        return Vec::new();
    }
    let texts = [
        "Frequent syncs of",
        "Each flushes the volume's files, and then its root",
        "Sync once for 100 changes or more: in a database, put them in one transaction; otherwise open the file without O_SYNC, and call fsync after a batch",
    ];
    let saving = all.time * (1.0 - 1.0 / CHANGES_FOR_A_SYNC);
    let calls =
        files.chunks(1).flat_map(|it| costs(it, if it[0].is(&SYNCS) { &SYNCS } else { &WRITES }));
    vec![finding(analysis, "synced-encrypted-writes", &files, saving, texts).explaining(calls)]
}
