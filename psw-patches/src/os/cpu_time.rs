//! What a jail's thread reads of its own use of the CPU, and copies from its thread in the broker.

use std::mem;

/// `struct sched_attr`, and the largest set of CPUs, in words.
type Attributes = [u64; 7];
type Processors = [u64; 128];

/// Takes on that thread's affinity, policy and niceness, as far as a thread without privilege can.
pub fn copy_scheduling(broker_thread: i32) {
    let (mut attributes, mut processors): (Attributes, Processors) = ([0; 7], [0; 128]);
    let (attributes, processors) = (&raw mut attributes, &raw mut processors);
    // SAFETY: each pointer is to a local of the size that is given with it or in it.
    unsafe {
        if libc::syscall(
            libc::SYS_sched_getaffinity,
            broker_thread,
            size_of::<Processors>(),
            processors,
        ) > 0
        {
            libc::syscall(libc::SYS_sched_setaffinity, 0, size_of::<Processors>(), processors);
        }
        let size = size_of::<Attributes>();
        if libc::syscall(libc::SYS_sched_getattr, broker_thread, attributes, size, 0) == 0 {
            libc::syscall(libc::SYS_sched_setattr, 0, attributes, 0);
        }
    }
}

/// A `struct timespec`.
pub fn read_clock(clock: i32) -> [i64; 2] {
    let mut time = [0; 2];
    // SAFETY: the pointer is to a local of the right size.
    unsafe { libc::syscall(libc::SYS_clock_gettime, clock, &raw mut time) };
    time
}

/// A `struct rusage`.
pub fn usage(who: i32) -> [i64; 18] {
    let mut usage = [0; mem::size_of::<libc::rusage>() / 8];
    // SAFETY: the pointer is to a local of the right size.
    unsafe { libc::syscall(libc::SYS_getrusage, who, &raw mut usage) };
    usage
}
