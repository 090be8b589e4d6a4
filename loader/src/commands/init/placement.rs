//! Where the checkout appears in the enclave. At `/app`, the manifest is the same wherever the
//! checkout lies.

use super::changes::{SCRATCH, is_bytecode};
use super::contents::Contents;
use super::entry::parent;
use super::history::History;
use super::names::pattern;
use super::plan::Plan;
use crate::image::manifest::{Source, USUAL_DIRECTORY};
use crate::util::failure::Failure;
use crate::util::resolve_path::relative_path;
use crate::util::root::{Root, is_common};
use regex::bytes::{Captures, Regex};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub struct Placement {
    /// The working directory of the watched run.
    directory: PathBuf,
    /// The checkout, whose paths are written as relative ones, and its path in the enclave.
    top: Option<(PathBuf, PathBuf)>,
    /// Why the program may need the checkout's own path.
    pub obstacle: Option<String>,
}

/// The whole path, and not a part of a longer name or path.
fn mention_of(path: &Path) -> Regex {
    let escaped =
        String::from_iter(path.to_string_lossy().bytes().map(|byte| format!(r"\x{byte:02x}")));
    pattern(&format!(r"(^|[^\w./-]|-[A-Za-z]|://){escaped}($|[^\w.-])"))
}

fn replace(text: &str, old: &Path, new: &Path) -> String {
    let (mention, new) = (mention_of(old), new.to_string_lossy());
    let once = |text: &[u8]| {
        mention
            .replace_all(text, |it: &Captures| [&it[1], new.as_bytes(), &it[2]].concat())
            .into_owned()
    };
    // Two mentions may share the separator between them.
    let replaced = once(text.as_bytes());
    String::from_utf8_lossy(&if mention.is_match(new.as_bytes()) {
        replaced
    } else {
        once(&replaced)
    })
    .into()
}

impl Placement {
    pub fn of_manifest(source: &Source, root: &Root, directory: &Path) -> Result<Self, Failure> {
        let (schema, base) = (&source.schema, source.base().canonicalize().unwrap_or_default());
        let inside =
            Path::new(schema.directory.as_ref().map_or(USUAL_DIRECTORY, |it| it.get_ref()));
        let top = match root.folder() {
            Some(_) if schema.root.is_some() => None,
            None if base == directory => {
                let depth =
                    inside.strip_prefix(USUAL_DIRECTORY).map_or(0, |rest| rest.iter().count());
                directory.ancestors().zip(inside.ancestors()).take(depth + 1).last()
            }
            None if inside == directory => None,
            _ => {
                return Err(Failure::new(
                    format_args!(
                        "the manifest that is there already has its files in {}",
                        base.display()
                    ),
                    "run `ratel init` there to update it; or choose another file with -o, or add --force to replace it",
                ));
            }
        };
        let top = top.map(|(real, inside)| (real.into(), inside.into()));
        Ok(Self { directory: directory.into(), top, obstacle: None })
    }

    pub fn choose(plan: &Plan, history: &History, contents: &Contents) -> Self {
        let directory = &plan.directory;
        let in_place = Self {
            directory: directory.clone(),
            top: Some((directory.clone(), directory.clone())),
            obstacle: None,
        };
        if let Some((_, earlier)) = &plan.earlier {
            let moved = earlier.top.as_ref().filter(|(real, inside)| real != inside);
            return Self {
                obstacle: moved.and_then(|(top, _)| obstacle(top, plan, history, contents)),
                ..earlier.clone()
            };
        } else if plan.root.folder().is_some() || directory.parent().is_none() {
            return Self { top: None, ..in_place };
        }
        let top = checkout(plan, history);
        if top.parent().is_none()
            || top.starts_with(USUAL_DIRECTORY)
            || SCRATCH.iter().any(|it| top == Path::new(it))
        {
            return in_place;
        }
        match obstacle(top, plan, history, contents) {
            None => Self { top: Some((top.into(), USUAL_DIRECTORY.into())), ..in_place },
            obstacle => Self { obstacle, ..in_place },
        }
    }

    pub fn is_moved(&self) -> bool {
        self.top.as_ref().is_some_and(|(real, inside)| real != inside)
    }

    pub fn has_relative_paths(&self) -> bool {
        self.top.is_some()
    }

    /// As the manifest writes it.
    pub fn entry(&self, path: &Path) -> PathBuf {
        let is_relative = self.top.as_ref().is_some_and(|(top, _)| path.starts_with(top));
        if is_relative { relative_path(&self.directory, path) } else { path.into() }
    }

    /// An argument or a variable's value, for the signed run.
    pub fn inside(&self, text: &str) -> String {
        self.top
            .as_ref()
            .filter(|_| self.is_moved())
            .map_or(text.into(), |(real, inside)| replace(text, real, inside))
    }

    /// The same, for the watched run.
    pub fn outside(&self, text: &str) -> String {
        self.top
            .as_ref()
            .filter(|_| self.is_moved())
            .map_or(text.into(), |(real, inside)| replace(text, inside, real))
    }
}

/// What the run opened or changed, apart from the directories above its own.
fn used<'a>(plan: &'a Plan, history: &'a History) -> impl Iterator<Item = &'a PathBuf> {
    let opened = history
        .paths
        .iter()
        .filter(|(_, usage)| usage.is_read || usage.is_written || usage.is_changed);
    opened.map(|(path, _)| path).filter(|path| !plan.directory.starts_with(path))
}

fn shared_start<'a>(directory: &'a Path, path: &Path) -> &'a Path {
    directory.ancestors().find(|above| path.starts_with(above)).unwrap_or(directory)
}

/// The working directory, or as far above it as the run goes by `..` or within the repository.
fn checkout<'a>(plan: &'a Plan, history: &History) -> &'a Path {
    let directory = &plan.directory;
    let repository =
        directory.ancestors().find(|above| above.join(".git").exists() && !is_common(above));
    let in_repository =
        used(plan, history).filter(|path| repository.is_some_and(|top| path.starts_with(top)));
    let left_by_dotdot = history
        .resolved_paths
        .iter()
        .filter(|it| it.start.starts_with(directory))
        .flat_map(|it| &it.left_by_dotdot);
    let left = left_by_dotdot
        .filter(|turn| directory.starts_with(turn))
        .map(|turn| shared_start(directory, parent(turn)));
    let options = plan.options;
    let words = plan.words.iter().chain(plan.environment.values()).chain(
        options.encrypt.iter().map(|it| &it.path).chain(&options.plain).chain(&options.trust),
    );
    let upwards =
        words.flat_map(|word| word.split([':', '='])).filter(|part| part.starts_with(".."));
    let named = upwards.map(|part| shared_start(directory, &plan.real(part)));
    let tops = in_repository.map(|path| shared_start(directory, path)).chain(left).chain(named);
    tops.min_by_key(|top| top.as_os_str().len()).unwrap_or(directory)
}

/// Why the program may not find its files if the checkout appears elsewhere.
fn obstacle(top: &Path, plan: &Plan, history: &History, contents: &Contents) -> Option<String> {
    let mention = mention_of(top);
    // Python keeps where a virtual environment was made only as a note.
    let matters = |path: &Path| !is_bytecode(path) && !path.ends_with("pyvenv.cfg");
    if let Some((path, _)) =
        contents.files().find(|(path, bytes)| matters(path) && mention.is_match(bytes))
    {
        return Some(format!("{path:?} holds that path"));
    }
    let mut links = history.resolved_paths.iter().flat_map(|resolved| &resolved.links);
    let leads_in = |link: &&PathBuf| {
        fs::read_link(link).is_ok_and(|target| {
            target.starts_with(top) || !link.starts_with(top) && plan.real(link).starts_with(top)
        })
    };
    if let Some(link) = links.find(leads_in) {
        return Some(format!("the link {link:?} leads there"));
    }
    let variables = plan.variables();
    if let Some(name) = plan
        .passed
        .iter()
        .find(|name| variables.get(*name).is_some_and(|it| mention.is_match(it.as_bytes())))
    {
        return Some(format!("the host passes that path in {name}"));
    }
    // Nothing tells whether the program reaches a neighbour from its own place, or from the top.
    let words = Vec::from_iter(plan.words.iter().chain(variables.values()).cloned()).join("\n");
    let is_named = |path: &Path| {
        let shared = shared_start(top, path);
        path.ancestors()
            .take_while(|above| *above != shared)
            .any(|above| words.contains(&*above.to_string_lossy()))
    };
    let is_neighbour = |path: &Path| !is_common(shared_start(top, path)) && !is_named(path);
    let is_in_the_way = |path: &&PathBuf| {
        !path.starts_with(top) && (path.starts_with(USUAL_DIRECTORY) || is_neighbour(path))
    };
    used(plan, history).find(is_in_the_way).map(|path| format!("the program also uses {path:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_are_replaced() {
        let moved = |text| replace(text, "/src/a".as_ref(), "/app".as_ref());
        assert_eq!(
            moved("/src/a:/src/a/lib -I/src/a file:///src/a/x"),
            "/app:/app/lib -I/app file:///app/x"
        );
        let others = "/src/ab /x/src/a ./src/a /src/a.old";
        assert_eq!(moved(others), others);
    }
}
