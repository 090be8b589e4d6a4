//! Seeded random operations on a volume and on a simple model, with crashes and a hostile disk.

mod disk;
mod files;

use disk::{Files, ModelDisk, Replay};
use fastrand::Rng;
use files::{Model, Operation, Snapshot, find, snapshot};
use linux_raw_sys::general::{S_IFDIR, S_IFREG};
use ratel_syscalls::Errno;
use ratel_volume::{
    Actor, BLOCK, Error, Inode, Keys, Options, Part, Record, Result, Usage, Volume, master_key,
};

/// With the first, a checkpoint follows nearly every transaction.
const MEMORIES: [usize; 3] = [32 << 10, 128 << 10, 8 << 20];

fn open_with(disk: &ModelDisk, keys: &[&dyn Keys], usage: Usage, memory: usize) -> Result<Volume> {
    let top = Inode { mode: S_IFDIR | 0o755, ..Inode::default() };
    let options =
        Options { keys, directory: disk, usage, memory, top, now: [0; 2], other_homes: vec![] };
    Volume::open(Box::new(disk.clone()), &options).map_err(|refusal| refusal.error)
}

fn open(disk: &ModelDisk, usage: Usage, memory: usize) -> Result<Volume> {
    open_with(disk, &[&master_key(b"key")], usage, memory)
}

fn contents_of(files: &Files) -> Result<Snapshot> {
    snapshot(&mut open(&ModelDisk::holding(files.clone(), 1), Usage::Read, MEMORIES[2])?)
}

/// The state after one operation.
struct Step {
    snapshot: Snapshot,
    /// The length of the disk's history.
    events: usize,
    is_synced: bool,
}

/// Now and then the volume is opened anew, as after a kill, or moves as to another enclave.
fn work(disk: &ModelDisk, seed: u64, count: usize) -> Vec<Step> {
    let (rng, mut model, memory) =
        (&mut Rng::with_seed(seed), Model::default(), MEMORIES[seed as usize % 3]);
    let mut volume = open(disk, Usage::Write, memory).unwrap();
    let mut steps = vec![Step { snapshot: Snapshot::new(), events: 0, is_synced: true }];
    for _ in 0..count {
        match rng.u8(..40) {
            0 => volume = open(disk, Usage::Write, memory).unwrap(),
            1 => {
                volume = postcard::from_bytes(&postcard::to_allocvec(&volume).unwrap()).unwrap();
                volume.attach(Box::new(disk.clone()));
            }
            _ => {}
        }
        let operation = Operation::random(rng, &model);
        match operation.apply(&mut volume) {
            Err(Error::Errno(Errno::ENOSPC)) => {
                assert!(!matches!(
                    operation,
                    Operation::Remove(_) | Operation::Sync | Operation::Close
                ));
                assert!(disk.state().capacity.is_some());
            }
            outcome => {
                assert!(matches!(outcome, Ok(()) | Err(Error::Errno(_))), "{outcome:?}");
                assert_eq!(outcome.ok(), model.apply(&operation), "seed {seed}: {operation:?}");
            }
        }
        let (events, is_synced) =
            (disk.state().history.len(), matches!(operation, Operation::Sync | Operation::Close));
        steps.push(Step { snapshot: model.snapshot(), events, is_synced });
        if rng.u8(..16) == 0 {
            assert!(snapshot(&mut volume).unwrap() == model.snapshot(), "seed {seed}");
        }
    }
    assert!(snapshot(&mut volume).unwrap() == model.snapshot(), "seed {seed}");
    steps
}

fn remove_all(volume: &mut Volume) {
    for path in snapshot(volume).unwrap().into_keys().rev() {
        Operation::Remove(path).apply(volume).unwrap();
    }
    volume.close().unwrap();
}

/// What an empty volume takes: the root's slots, its reserve, and a node or two.
const EMPTY_BLOCKS: usize = 45;

#[test]
fn it_agrees_with_the_model_and_gives_all_room_back() {
    for seed in 0..12 {
        let disk = &ModelDisk::default();
        work(disk, seed, 800);
        let mut volume = open(disk, Usage::Write, MEMORIES[2]).unwrap();
        remove_all(&mut volume);
        assert!(volume.inode_after(ratel_volume::TOP).unwrap().is_none());
        assert!(disk.state().blocks() <= EMPTY_BLOCKS, "seed {seed}: {}", disk.state().blocks());
    }
}

#[test]
fn a_crash_at_any_write_or_flush_loses_nothing_that_was_promised() {
    for seed in 0..9 {
        let (disk, rng) = (&ModelDisk::default(), &mut Rng::with_seed(seed));
        disk.state().capacity = (seed >= 6).then_some(110);
        let (steps, mut replay) = (work(disk, seed, 150), Replay::default());
        for (done, event) in (1..).zip(&disk.state().history) {
            replay.step(event);
            let finished = steps.iter().rposition(|step| step.events <= done).unwrap();
            let synced = steps[..=finished].iter().rposition(|step| step.is_synced).unwrap();
            let crashes =
                [(finished, replay.current.clone()), (synced, replay.after_loss_of_power(rng))];
            for (oldest, files) in crashes {
                let (disk, at) =
                    (&ModelDisk::holding(files, rng.u64(..)), format!("seed {seed}, event {done}"));
                let mut volume = open(disk, Usage::Write, MEMORIES[2]).expect(&at);
                let (found, allowed) = (
                    snapshot(&mut volume).expect(&at),
                    &steps[oldest..steps.len().min(finished + 2)],
                );
                assert!(allowed.iter().any(|step| step.snapshot == found), "{at}");
                // A wrong bitmap would let this take a block that is in use.
                Operation::Create("/new".into(), S_IFREG, vec![]).apply(&mut volume).unwrap();
                Operation::Write("/new".into(), 0, 30 * BLOCK, 1).apply(&mut volume).unwrap();
                Operation::Remove("/new".into()).apply(&mut volume).unwrap();
                assert!(contents_of(&disk.state().files).expect(&at) == found, "{at}");
            }
        }
    }
}

#[test]
fn a_key_server_takes_what_any_crash_leaves_and_nothing_from_before_a_sync() {
    for seed in 0..6 {
        let (disk, rng) = (&ModelDisk::default(), &mut Rng::with_seed(seed));
        disk.state().records = vec![(0, Record::default())];
        disk.state().capacity = (seed >= 4).then_some(110);
        let (steps, mut replay, mut copies) = (work(disk, seed, 150), Replay::default(), vec![]);
        let (state, mut refusals) = (disk.state(), 0);
        for (done, event) in (1..).zip(&state.history) {
            replay.step(event);
            let (record, at) = (
                state.records.iter().rfind(|it| it.0 <= done),
                format!("seed {seed}, event {done}"),
            );
            let mut restart = |files| {
                let disk = &ModelDisk::holding(files, rng.u64(..));
                disk.state().records.extend(record);
                snapshot(&mut open(disk, Usage::Write, MEMORIES[2])?)
            };
            copies.push(replay.after_loss_of_power(&mut Rng::with_seed(done as u64)));
            restart(replay.current.clone()).and(restart(copies[done - 1].clone())).expect(&at);
            let synced = steps.iter().rposition(|it| it.is_synced && it.events <= done).unwrap();
            match restart(copies[(done - 1).saturating_sub(done % 23)].clone()) {
                Ok(found) => assert!(steps[synced..].iter().any(|it| it.snapshot == found), "{at}"),
                Err(Error::Stale(_)) => refusals += 1,
                Err(error) => panic!("{at}: {error:?}"),
            }
        }
        assert!(refusals > 20);
    }
}

#[test]
fn a_copy_that_another_writer_has_gone_on_from_is_refused_however_long_it_is() {
    let disk = &ModelDisk::default();
    disk.state().records = vec![(0, Record::default())];
    let mut volume = open(disk, Usage::Write, MEMORIES[2]).unwrap();
    // It has the key, and asks no server.
    let clone = &ModelDisk::holding(disk.state().files.clone(), 1);
    let mut other = open(clone, Usage::Write, MEMORIES[2]).unwrap();
    Operation::Create("/a".into(), S_IFREG, vec![]).apply(&mut volume).and(volume.sync()).unwrap();
    for name in 0..5 {
        Operation::Create(format!("/{name}"), S_IFREG, vec![])
            .apply(&mut other)
            .and(other.sync())
            .unwrap();
        let copy = &ModelDisk::holding(clone.state().files.clone(), 2);
        copy.state().records = disk.state().records.clone();
        assert!(matches!(open(copy, Usage::Read, MEMORIES[2]), Err(Error::Stale(_))));
    }
}

#[test]
fn on_a_full_disk_files_can_be_removed_and_their_room_used_again() {
    for seed in 0..9 {
        let disk = &ModelDisk::default();
        disk.state().capacity = Some([100, 200, 512][seed as usize / 3]);
        work(disk, seed, 600);
        let volume = &mut open(disk, Usage::Write, MEMORIES[2]).unwrap();
        let fill = |volume: &mut Volume| {
            let create = |it: usize| Operation::Create(format!("/{it:0200}"), S_IFREG, vec![]);
            (0..).take_while(|it| create(*it).apply(volume).is_ok()).count()
        };
        fill(volume);
        remove_all(volume);
        assert!(fill(volume) > 100);
        volume.close().unwrap();
        // Another program takes all the rest.
        let taken = disk.state().blocks();
        disk.state().capacity = Some(taken);
        remove_all(&mut open(disk, Usage::Write, MEMORIES[2]).unwrap());
        assert!(disk.state().blocks() <= EMPTY_BLOCKS, "seed {seed}");
    }
}

#[test]
fn no_part_can_be_changed_moved_removed_or_put_back_alone() {
    for seed in 0..6 {
        let (disk, rng, root) =
            (&ModelDisk::default(), &mut Rng::with_seed(seed), &Part::Root.path());
        let steps = work(disk, seed, 120);
        let older = disk.state().files.clone();
        let mut volume = open(disk, Usage::Write, MEMORIES[2]).unwrap();
        Operation::Create("/new".into(), S_IFREG, vec![]).apply(&mut volume).unwrap();
        Operation::Write("/new".into(), 0, 9 * BLOCK, 1).apply(&mut volume).unwrap();
        if seed % 2 == 0 { volume.sync() } else { volume.close() }.unwrap();
        let (right, mut refusals) = (snapshot(&mut volume).unwrap(), 0);
        let files = disk.state().files.clone();
        let mut check = |name: &Vec<u8>, attack: &mut dyn FnMut(&mut disk::File)| {
            let mut changed = files.clone();
            attack(changed.get_mut(name).unwrap());
            changed.retain(|_, file| !file.is_empty());
            match contents_of(&changed) {
                Ok(found) => assert!(found == right, "seed {seed}"),
                Err(Error::Damaged | Error::NewerFormat) => refusals += 1,
                Err(error) => panic!("{error:?}"),
            }
        };
        for (name, file) in &files {
            check(name, &mut |file| file.clear());
            for (&number, block) in file {
                for at in [rng.usize(..40), rng.usize(..BLOCK)] {
                    check(name, &mut |file| disk::write(file, number * BLOCK + at, &[!block[at]]));
                }
                check(name, &mut |file| _ = file.remove(&number));
                // One slot and no log is what the whole volume was before its last sync.
                if (name, number) != (root, 1) {
                    check(name, &mut |file| file.retain(|other, _| *other < number));
                }
                let other = rng.choice(Vec::from_iter(file.values())).unwrap();
                for stand_in in [Some(other), older.get(name).and_then(|it| it.get(&number))]
                    .into_iter()
                    .flatten()
                {
                    check(name, &mut |file| _ = file.insert(number, stand_in.clone()));
                }
            }
        }
        assert!(refusals > 30);
        // An older root gives an older state as a whole, or none.
        let mut mixed = files.clone();
        mixed.insert(root.clone(), older[root].clone());
        assert!(
            contents_of(&mixed)
                .ok()
                .is_none_or(|found| steps.iter().any(|step| step.snapshot == found))
        );
    }
}

#[test]
fn during_a_run_the_host_cannot_put_the_whole_disk_back() {
    let disk = &ModelDisk::default();
    let volume = &mut open(disk, Usage::Write, MEMORIES[0]).unwrap();
    Operation::Create("/a".into(), S_IFREG, vec![]).apply(volume).unwrap();
    Operation::Write("/a".into(), 0, 20 * BLOCK, 1).apply(volume).unwrap();
    let older = disk.state().files.clone();
    Operation::Write("/a".into(), 0, 20 * BLOCK, 2).apply(volume).unwrap();
    disk.state().files = older;
    assert_eq!(snapshot(volume).err(), Some(Error::Damaged));
}

#[test]
fn the_disk_shows_no_name_and_no_contents() {
    let disk = &ModelDisk::default();
    let volume = &mut open(disk, Usage::Write, MEMORIES[0]).unwrap();
    let (actor, place) = (&Actor::default(), find(volume, "/a-secret").unwrap());
    let mut inode = volume.create(actor, &place, S_IFREG, &[]).unwrap();
    volume.write(actor, &mut inode, 0, b"a-secret").unwrap();
    volume.set_xattr(actor, inode, (b"user.a-secret", Some(b"a-secret")), 0).unwrap();
    volume.close().unwrap();
    for (_, event) in &disk.state().history {
        assert!(
            !matches!(event, disk::Event::Write(_, bytes) if bytes.windows(8).any(|it| it == b"a-secret"))
        );
    }
}

#[test]
fn after_a_failed_flush_no_sync_succeeds() {
    let disk = &ModelDisk::default();
    let volume = &mut open(disk, Usage::Write, MEMORIES[2]).unwrap();
    Operation::Create("/a".into(), S_IFREG, vec![]).apply(volume).unwrap();
    for fails in [true, false] {
        disk.state().fails_flushes = fails;
        assert_eq!(volume.sync(), Err(Errno::EIO.into()));
    }
    assert_eq!(Operation::Remove("/a".into()).apply(volume), Err(Errno::EIO.into()));
}

#[test]
fn a_change_of_key_that_is_cut_short_leaves_one_key_that_opens() {
    let (disk, rng) = (&ModelDisk::default(), &mut Rng::with_seed(1));
    let (right, old, new) =
        (work(disk, 2, 60).pop().unwrap().snapshot, master_key(b"key"), master_key(b"new"));
    open(disk, Usage::Write, MEMORIES[2]).unwrap();
    let (start, mut replay) = (disk.state().history.len(), Replay::default());
    assert_eq!(open_with(disk, &[&new], Usage::Write, MEMORIES[2]).err(), Some(Error::WrongKey));
    open_with(disk, &[&new, &old], Usage::Write, MEMORIES[2]).unwrap();
    let opens = |files: Files, keys: &[&dyn Keys]| {
        snapshot(&mut open_with(&ModelDisk::holding(files, 1), keys, Usage::Write, MEMORIES[2])?)
    };
    for (at, event) in disk.state().history.iter().enumerate() {
        replay.step(event);
        assert!(
            at < start || opens(replay.after_loss_of_power(rng), &[&new, &old]).unwrap() == right
        );
    }
    assert!(opens(replay.after_loss_of_power(rng), &[&new]).unwrap() == right);
    assert_eq!(opens(replay.after_loss_of_power(rng), &[&old]).err(), Some(Error::WrongKey));
}

#[test]
fn the_generation_rises_with_each_commit_and_the_epoch_with_each_writer() {
    let (disk, mut seen) = (&ModelDisk::default(), vec![]);
    for name in ["/a", "/b", "/c"] {
        let volume = &mut open(disk, Usage::Write, MEMORIES[2]).unwrap();
        Operation::Create(name.into(), S_IFREG, vec![]).apply(volume).and(volume.sync()).unwrap();
        seen.push(open(disk, Usage::Read, MEMORIES[2]).unwrap().generation_and_epoch());
    }
    assert!(seen.is_sorted_by(|left, right| left.0 < right.0 && left.1 + 1 == right.1), "{seen:?}");
}

#[test]
fn many_files_and_several_segments_need_few_reads_to_open() {
    let (disk, rng) = (&ModelDisk::default(), &mut Rng::with_seed(1));
    let volume = &mut open(disk, Usage::Write, MEMORIES[2]).unwrap();
    let mut paths =
        Vec::from_iter((0..6000).map(|it| format!("/{it:0width$}", width = rng.usize(1..256))));
    for path in &paths {
        Operation::Create(path.clone(), S_IFREG, vec![]).apply(volume).unwrap();
    }
    for step in 0..300 {
        Operation::Write(paths[0].clone(), step * 32 * BLOCK, 32 * BLOCK, step as u8)
            .apply(volume)
            .unwrap();
    }
    volume.close().unwrap();
    assert_eq!(disk.state().files.len(), 4);
    disk.state().blocks_read = 0;
    let volume = &mut open(disk, Usage::Write, MEMORIES[2] / 8).unwrap();
    let inode = find(volume, &paths[0]).unwrap().inode().unwrap();
    assert_eq!(volume.read(&inode, 299 * 32 * BLOCK as u64, 1).unwrap(), [43]);
    assert!(disk.state().blocks_read < 20);
    rng.shuffle(&mut paths);
    while !paths.is_empty() {
        for path in paths.split_off(paths.len().saturating_sub(1500)) {
            Operation::Remove(path).apply(volume).unwrap();
        }
        assert_eq!(volume.list(ratel_volume::TOP, 0, usize::MAX).unwrap().len(), paths.len());
        assert!(paths.iter().all(|path| find(volume, path).unwrap().found.is_some()));
    }
    volume.close().unwrap();
    assert!(disk.state().blocks() <= EMPTY_BLOCKS && disk.state().files.len() <= 3);
}
