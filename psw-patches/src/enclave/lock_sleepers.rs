//! The threads that sleep until one of the runtime's locks is free.

use crate::os::lock;
use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread::{self, Thread};
use std::time::Duration;

/// A thread that misses its wake-up only sleeps longer, so the oldest can be dropped.
const MOST_EARLY: usize = 64;

#[derive(Default)]
pub struct LockSleepers(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    sleeping: VecDeque<(u64, Thread)>,
    /// Wake-ups that came before their sleeper.
    early: VecDeque<u64>,
}

fn take<T>(queue: &mut VecDeque<T>, matches: impl Fn(&T) -> bool) -> Option<T> {
    queue.remove(queue.iter().position(matches)?)
}

impl LockSleepers {
    /// Gives whether the thread was woken.
    pub fn sleep(&self, name: u64, longest: Duration) -> bool {
        let own = thread::current();
        {
            let mut queues = lock(&self.0);
            if take(&mut queues.early, |it| *it == name).is_some() {
                return true;
            }
            queues.sleeping.push_back((name, own.clone()));
        }
        thread::park_timeout(longest);
        take(&mut lock(&self.0).sleeping, |(_, it)| it.id() == own.id()).is_none()
    }

    pub fn wake_one(&self, name: u64) {
        let mut queues = lock(&self.0);
        if let Some((_, sleeper)) = take(&mut queues.sleeping, |(it, _)| *it == name) {
            drop(queues);
            return sleeper.unpark();
        }
        queues.early.push_front(name);
        queues.early.truncate(MOST_EARLY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wake_up_waits_for_a_sleeper_of_its_own_lock() {
        let sleepers = LockSleepers::default();
        sleepers.wake_one(1);
        assert!(!sleepers.sleep(2, Duration::ZERO));
        assert!(sleepers.sleep(1, Duration::ZERO));
        assert!(!sleepers.sleep(1, Duration::ZERO));
    }

    #[test]
    fn a_sleeper_is_woken() {
        let sleepers = LockSleepers::default();
        thread::scope(|scope| {
            let sleeper = scope.spawn(|| while !sleepers.sleep(1, Duration::MAX) {});
            sleepers.wake_one(1);
            sleeper.join().unwrap();
        });
    }
}
