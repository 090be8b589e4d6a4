//! The program computes in the jail, so calls about its use of the CPU concern both processes.

use crate::os::{cpu_time, ocall_buffer::OcallBuffer};
use crate::services::Host;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use zerocopy::{FromBytes, IntoBytes};

const TICKS_IN_A_SECOND: i64 = 100;

/// A clock id that counts CPU time.
#[derive(Clone, Copy)]
pub struct CpuClock {
    /// 0 for the caller.
    owner: i32,
    pub is_threads: bool,
    kind: i32,
}

impl CpuClock {
    const SCHEDULED: i32 = 2;
    const OF_A_DEVICE: i32 = 3;
    const OF_A_THREAD: i32 = 4;

    pub fn named(id: i32) -> Option<Self> {
        let own = |is_threads| Some(Self { owner: 0, is_threads, kind: Self::SCHEDULED });
        match id {
            libc::CLOCK_PROCESS_CPUTIME_ID => own(false),
            libc::CLOCK_THREAD_CPUTIME_ID => own(true),
            _ if id >= 0 || id & 3 == Self::OF_A_DEVICE => None,
            _ => {
                let is_threads = id & Self::OF_A_THREAD != 0;
                Some(Self { owner: !(id >> 3), is_threads, kind: id & 3 })
            }
        }
    }

    pub fn is_of_process(self, caller: i32) -> bool {
        !self.is_threads && [0, caller].contains(&self.owner)
    }

    /// The id of the same clock of another owner.
    pub fn of(self, owner: i32) -> i32 {
        !owner << 3 | self.kind | if self.is_threads { Self::OF_A_THREAD } else { 0 }
    }
}

/// Whether the jail makes this call by itself.
pub fn is_the_jails(number: u64, first_argument: u64) -> bool {
    match (number as i64, first_argument as i32) {
        (libc::SYS_setitimer | libc::SYS_getitimer, libc::ITIMER_VIRTUAL | libc::ITIMER_PROF) => {
            true
        }
        (
            libc::SYS_membarrier | libc::SYS_sched_yield | libc::SYS_gettimeofday | libc::SYS_time,
            _,
        ) => true,
        (libc::SYS_clock_gettime, clock) => clock >= 0 && CpuClock::named(clock).is_none(),
        _ => false,
    }
}

/// Adds the jail's share to a call that has succeeded in the broker.
pub fn finish_in_jail(host: &Host, broker: i32, buffer: &mut OcallBuffer) -> io::Result<()> {
    let [number, first, second, third, ..] = buffer.request().1;
    match number as i64 {
        libc::SYS_clock_gettime => {
            let clock = CpuClock::named(first as i32);
            if let Some(own) = clock.and_then(|clock| in_the_jail(host, broker, clock)) {
                edit(buffer, second, |time: &mut [i64; 2]| {
                    add_times(time, &cpu_time::read_clock(own), 1_000_000_000)
                });
            }
        }
        libc::SYS_getrusage if first as i32 != libc::RUSAGE_CHILDREN => {
            edit(buffer, second, |usage: &mut [i64; 18]| {
                let own = cpu_time::usage(first as i32);
                add_times(&mut usage[..2], &own[..2], 1_000_000);
                add_times(&mut usage[2..4], &own[2..4], 1_000_000);
                usage.iter_mut().zip(own).skip(4).for_each(|(count, more)| *count += more);
            })
        }
        libc::SYS_times => edit(buffer, first, |ticks: &mut [i64; 2]| {
            for (ticks, time) in ticks.iter_mut().zip(cpu_time::usage(libc::RUSAGE_SELF).chunks(2))
            {
                *ticks += time[0] * TICKS_IN_A_SECOND + time[1] * TICKS_IN_A_SECOND / 1_000_000;
            }
        }),
        libc::SYS_prlimit64 if first == 0 && second as u32 == libc::RLIMIT_CPU => {
            let mut limits = None;
            edit(buffer, third, |new: &mut [u64; 2]| limits = Some(new.map(Some)));
            if let Some([current, maximum]) = limits {
                setrlimit(Resource::Cpu, Rlimit { current, maximum })?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn in_the_jail(host: &Host, broker: i32, clock: CpuClock) -> Option<i32> {
    if clock.owner == 0 || clock.is_of_process(broker) {
        return Some(clock.of(0));
    }
    let mut threads = host.threads.all().into_iter().filter(|_| clock.is_threads);
    threads
        .find(|thread| thread.broker_thread.load(SeqCst) == clock.owner)
        .map(|own| clock.of(own.tid()))
}

/// Does nothing for a null pointer.
fn edit<T: FromBytes + IntoBytes + zerocopy::Immutable>(
    buffer: &mut OcallBuffer,
    offset: u64,
    change: impl FnOnce(&mut T),
) {
    let bytes = buffer.call_buffer().get_mut(offset as usize..).filter(|_| offset != 0);
    if let Some(bytes) = bytes
        && let Ok((mut value, _)) = T::read_from_prefix(bytes)
    {
        change(&mut value);
        bytes[..size_of::<T>()].copy_from_slice(value.as_bytes());
    }
}

/// Each is whole seconds, then parts of one.
fn add_times(sum: &mut [i64], more: &[i64], parts: i64) {
    let fraction = sum[1] + more[1];
    (sum[0], sum[1]) = (sum[0] + more[0] + fraction / parts, fraction % parts);
}
