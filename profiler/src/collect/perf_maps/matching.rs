//! Matches the places in generated code with the entries of perf maps. That waits for the end of the
//! run, since Java writes its map only then.

use super::format::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// A place in generated code, and when the process came upon it.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub place: u32,
    pub pid: u32,
    pub address: u64,
    pub time: u64,
}

/// When each process got its memory: by `execve`, or as a copy of that parent's.
#[derive(Default)]
pub struct Lineage(BTreeMap<(u32, u64), Option<u32>>);

impl Lineage {
    pub fn add(&mut self, pid: u32, time: u64, parent: Option<u32>) {
        self.0.insert((pid, time), parent);
    }

    /// The maps that can describe what a process ran at that time, each with the times at which an
    /// entry must have been written.
    fn maps(&self, mut pid: u32, mut time: u64) -> Vec<(u32, Range<u64>)> {
        let next = self.0.range((pid, time.saturating_add(1))..=(pid, u64::MAX)).next();
        let (mut maps, mut end) = (Vec::new(), next.map_or(u64::MAX, |((_, time), _)| *time));
        loop {
            let last = self.0.range((pid, 0)..=(pid, time)).next_back();
            let (start, parent) = last.map_or((0, None), |((_, time), parent)| (*time, *parent));
            maps.push((pid, start..end));
            let Some((parent, before)) = parent.zip(start.checked_sub(1)) else { return maps };
            (pid, time, end) = (parent, before, start);
        }
    }
}

struct Search {
    sighting: Sighting,
    written: Range<u64>,
}

pub struct Matcher {
    /// By the map's process and the address.
    searches: BTreeMap<(u32, u64), Vec<Search>>,
    /// By place: the best name so far, with its rank.
    best: HashMap<u32, ((bool, u64), String)>,
}

impl Matcher {
    pub fn new(sightings: &[Sighting], lineage: &Lineage) -> Self {
        let mut searches = BTreeMap::<_, Vec<_>>::new();
        for &sighting in sightings {
            for (pid, written) in lineage.maps(sighting.pid, sighting.time) {
                searches
                    .entry((pid, sighting.address))
                    .or_default()
                    .push(Search { sighting, written });
            }
        }
        Self { searches, best: HashMap::new() }
    }

    /// The entries of one write must come in their order. Where code has been replaced, the last
    /// entry before the sighting counts, or with none, the first after it.
    pub fn offer(&mut self, pid: u32, time: u64, Entry { code, name }: &Entry) {
        let covered = self.searches.range((pid, code.start)..(pid, code.end)).flat_map(|it| it.1);
        for Search { sighting, .. } in covered.filter(|it| it.written.contains(&time)) {
            let rank = if time <= sighting.time { (true, time) } else { (false, u64::MAX - time) };
            if self.best.get(&sighting.place).is_none_or(|(best, _)| rank >= *best) {
                self.best.insert(sighting.place, (rank, name.clone()));
            }
        }
    }

    pub fn names(self) -> impl Iterator<Item = (u32, String)> {
        self.best.into_iter().map(|(place, (_, name))| (place, name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Process 1 forks 2 at 50, and runs another program at 100. 2 forks 3 at 70.
    fn name_at(pid: u32, time: u64, entries: &[(u32, u64, &str)]) -> Option<String> {
        let mut lineage = Lineage::default();
        for (pid, time, parent) in
            [(1, 1, None), (2, 50, Some(1)), (3, 70, Some(2)), (1, 100, None)]
        {
            lineage.add(pid, time, parent);
        }
        let mut matcher = Matcher::new(&[Sighting { place: 7, pid, address: 24, time }], &lineage);
        matcher.offer(pid, time, &Entry { code: 16..24, name: "a neighbour".into() });
        for &(pid, time, name) in entries {
            matcher.offer(pid, time, &Entry { code: 24..32, name: name.into() });
        }
        matcher.names().next().map(|(_, name)| name)
    }

    #[test]
    fn a_place_gets_the_name_that_its_code_had_then() {
        let entries = [(1, 60, "third"), (1, 10, "first"), (1, 30, "second"), (2, 80, "child's")];
        for (pid, time, name) in [
            (1, 5, Some("first")),
            (1, 20, Some("first")),
            (1, 40, Some("second")),
            (1, 90, Some("third")),
            (1, 110, None),
            (2, 75, Some("second")),
            (2, 85, Some("child's")),
            (3, 120, Some("second")),
            (4, 40, None),
        ] {
            assert_eq!(name_at(pid, time, &entries).as_deref(), name, "{pid} at {time}");
        }
    }

    #[test]
    fn the_next_programs_map_names_nothing_of_the_last() {
        assert_eq!(name_at(1, 40, &[(1, 105, "later")]), None);
    }
}
