//! Patterns of paths. In a name, `*` and `?` are as in a shell, but match a leading dot too. The
//! name `**` stands for any number of names, even none.

use alloc::{collections::BTreeMap, string::String, vec, vec::Vec};
use wildcard::Wildcard;

const ANY: &[u8] = b"**";

/// A tree of names, so that the cost of a match does not grow with the number of patterns.
pub struct Patterns(Vec<Node>);

#[derive(Default)]
struct Node {
    is_end: bool,
    /// It stands for `**`.
    repeats: bool,
    exact: BTreeMap<Vec<u8>, usize>,
    wild: BTreeMap<Vec<u8>, usize>,
    any: Option<usize>,
}

/// Where a path has led in the tree.
pub struct Reach<'a>(&'a Patterns, Vec<usize>);

fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, [] | b"."))
}

fn is_wild(name: &[u8]) -> bool {
    name.iter().any(|byte| b"*?\\".contains(byte))
}

pub fn matches_name(pattern: &[u8], name: &[u8]) -> bool {
    Wildcard::new(pattern).is_ok_and(|pattern| pattern.is_match(name))
}

/// The pattern that matches only this text.
pub fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('*', "\\*").replace('?', "\\?")
}

pub fn check(pattern: &str) -> Result<(), &'static str> {
    if pattern.is_empty() || pattern.contains('\0') {
        return Err("a path is not empty, and has no NUL");
    } else if pattern.starts_with('~') {
        return Err("a policy has no home directory: write the path in full");
    }
    names(split(pattern).1.as_bytes()).try_for_each(|name| match name {
        b".." => Err("`..` cannot follow a wildcard"),
        _ if name != ANY && name.windows(2).any(|pair| pair == ANY) && !name.contains(&b'\\') => {
            Err("`**` must be a whole name: write `**/*.txt` for such files at any depth")
        }
        _ => Wildcard::new(name)
            .map(drop)
            .or(Err("a backslash may only come before `*`, `?` or itself")),
    })
}

/// The fixed start of a pattern, and the rest.
pub fn split(pattern: &str) -> (&str, &str) {
    let Some(wild) = pattern.find(['*', '?', '\\']) else { return (pattern, "") };
    pattern.split_at(pattern[..wild].rfind('/').map_or(0, |slash| slash + 1))
}

impl Default for Patterns {
    fn default() -> Self {
        Self(vec![Node::default()])
    }
}

impl Patterns {
    /// `start` is a path, and `rest` a pattern.
    pub fn add(&mut self, start: &[u8], rest: &str) {
        let fixed = names(start).map(|name| (name, false));
        let mut at = 0;
        for (name, is_wild) in fixed.chain(names(rest.as_bytes()).map(|name| (name, is_wild(name))))
        {
            let (new, repeats) = (self.0.len(), is_wild && name == ANY);
            let node = &mut self.0[at];
            at = match is_wild {
                true if repeats && node.repeats => at,
                true if repeats => *node.any.get_or_insert(new),
                true => *node.wild.entry(name.into()).or_insert(new),
                false => *node.exact.entry(name.into()).or_insert(new),
            };
            if at == new {
                self.0.push(Node { repeats, ..Node::default() });
            }
        }
        self.0[at].is_end = true;
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 1 && !self.0[0].is_end
    }

    pub fn reach(&self, path: &[u8]) -> Reach<'_> {
        let enter =
            |all: &mut Vec<usize>, at: usize| all.extend([at].into_iter().chain(self.0[at].any));
        let (mut here, mut next) = (Vec::new(), Vec::new());
        enter(&mut here, 0);
        for name in names(path) {
            if here.is_empty() {
                break;
            }
            for (at, node) in here.drain(..).map(|at| (at, &self.0[at])) {
                let wild = node.wild.iter().filter(|(pattern, _)| matches_name(pattern, name));
                let children = node.exact.get(name).into_iter().chain(wild.map(|(_, child)| child));
                children.for_each(|child| enter(&mut next, *child));
                next.extend(node.repeats.then_some(at));
            }
            next.sort_unstable();
            next.dedup();
            core::mem::swap(&mut here, &mut next);
        }
        Reach(self, here)
    }
}

impl Reach<'_> {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.1.iter().map(|at| &self.0.0[*at])
    }

    pub fn matches(&self) -> bool {
        self.nodes().any(|node| node.is_end)
    }

    pub fn matches_all_below(&self) -> bool {
        self.nodes().any(|node| node.is_end && node.repeats)
    }

    /// Or the path itself.
    pub fn may_match_below(&self) -> bool {
        !self.1.is_empty()
    }

    /// Whether the same patterns hold under both paths.
    pub fn is_like(&self, other: &Self) -> bool {
        self.1 == other.1
    }
}
