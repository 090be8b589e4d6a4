//! What a child gets of a process, and what the host has no say in.

use linux_raw_sys::general::*;
use ratel_catalog::{Device, Mount};
use ratel_mock::{Mock, PID, stops};
use ratel_platform::{Loader, Saver};
use ratel_syscalls::Errno;
use ratel_task::{checked_id, signals};
use zerocopy::IntoBytes;

#[test]
fn a_child_gets_files_actions_and_what_is_kept_but_nothing_transient() {
    let [parent, child] = [(); 2].map(|()| Mock::signed(&[("/zero", Mount::Device(Device::Zero))]));
    let fd = parent.open("/zero", O_RDONLY).unwrap();
    let ignore = parent.put([1u64, 0, 0, 0].as_bytes());
    parent.call(__NR_rt_sigaction, &[SIGUSR1.into(), ignore, 0, 8]).unwrap();
    parent.call(__NR_io_setup, &[1, parent.put([0; 8])]).unwrap();
    parent.task.process().kept.lock(parent.task.host).semaphore_sets.insert(4, 2);

    let mut to = Saver::new(parent.task.host);
    parent.task.kernel.vfs.save(&mut to);
    to.put(&parent.task.process().snapshot(parent.task, |_| ()).0);
    let (task, mut from) = (child.task, Loader::new(child.task.host, to.bytes().into()));
    task.kernel.vfs.load(&mut from);
    task.process().begin(task, PID, from.get());

    assert_eq!(child.call(__NR_read, &[fd, child.put([1; 4]), 4]), Ok(4));
    assert_eq!(signals::sets_of(task, PID).ignored, 1 << (SIGUSR1 - 1));
    assert_eq!(task.process().kept.lock(task.host).semaphore_sets[&4], 2);
    assert!(task.process().transient.aio_contexts.lock(task.host).is_empty());
}

#[test]
fn execve_resets_what_is_transient_and_keeps_the_rest() {
    let mock = Mock::plain();
    let (process, host, id) = (mock.task.process(), mock.task.host, mock.put([0; 8]));
    mock.call(__NR_io_setup, &[1, id]).unwrap();
    process.kept.lock(host).semaphore_sets.insert(4, 2);
    assert_eq!(process.transient.aio_contexts.lock(host).len(), 1);
    process.reset_image(host);
    assert!(process.transient.aio_contexts.lock(host).is_empty());
    assert_eq!(process.kept.lock(host).semaphore_sets.len(), 1);
}

#[test]
fn a_futex_is_compared_inside() {
    let mock = Mock::plain();
    let word = mock.put(5u32.as_bytes());
    assert_eq!(mock.call(__NR_futex, &[word, FUTEX_WAIT.into(), 6]), Err(Errno::EAGAIN));
    assert_eq!(mock.call(__NR_futex, &[word + 1, FUTEX_WAIT.into(), 6]), Err(Errno::EINVAL));
    assert_eq!(mock.call(__NR_futex, &[word, FUTEX_WAKE.into(), 1]), Ok(0));
    assert_eq!(mock.host.take_requests(), []);
}

#[test]
fn an_id_must_fit_the_word_of_a_lock() {
    let host = Mock::plain().task.host;
    assert_eq!(checked_id(host, FUTEX_TID_MASK.into()), FUTEX_TID_MASK as i32);
    for id in [0, u64::from(FUTEX_TID_MASK) + 1] {
        assert!(stops(|| checked_id(host, id)).is_some(), "{id}");
    }
}
