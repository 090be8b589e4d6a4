//! Renders a template as `gramine-manifest` does, with the names that it offers.

use minijinja::value::{Object, ObjectRepr, Rest, Serde};
use minijinja::{Environment, Error, ErrorKind, State, UndefinedBehavior, Value};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{env, fmt};

/// No such folder is looked at. It marks what Gramine itself would have supplied.
const GRAMINE: &str = "/usr/lib/x86_64-linux-gnu/gramine";
/// Steps of the template's, of which a real one takes some thousands.
const FUEL: u64 = 10_000_000;
const USUAL: [(&str, &str); 2] = [("arch_libdir", "/lib/x86_64-linux-gnu"), ("log_level", "error")];
const SYSTEM_PATH: &str = "import sys; print(*filter(None, sys.path), sep='\\n')";
const PYTHON_FACTS: &str = "import json, sys, sysconfig as c; p = c.get_paths(); v = c.get_config_vars()
d = c.get_path('stdlib', vars={'py_version_short': sys.version_info[0]}) + '/dist-packages'
i = dict(vars(sys.implementation), version=dict(major=sys.version_info[0], minor=sys.version_info[1]))
print(json.dumps(dict(p, paths=p, variables=v, distlib=d, ext_suffix=v['EXT_SUFFIX'], implementation=i), default=str))";

/// It can be printed, or called with the name of a C library.
#[derive(Debug)]
struct RuntimeDirectory;

impl Object for RuntimeDirectory {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, _: &mut State, arguments: &[Value]) -> Result<Value, Error> {
        Ok(format!(
            "{GRAMINE}/runtime/{}",
            arguments.first().and_then(Value::as_str).unwrap_or("glibc")
        )
        .into())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{GRAMINE}/runtime/glibc")
    }
}

fn output_of(program: &str, arguments: &[&str]) -> Result<String, Error> {
    let failed = |cause: String| {
        Error::new(ErrorKind::InvalidOperation, format!("cannot run {program:?}: {cause}"))
    };
    let output =
        Command::new(program).args(arguments).output().map_err(|it| failed(it.to_string()))?;
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).into())
        .ok_or_else(|| failed(output.status.to_string()))
}

fn libraries(programs: Rest<String>) -> Result<Value, Error> {
    let listing = output_of(
        "ldd",
        &Vec::from_iter(["--"].into_iter().chain(programs.iter().map(String::as_str))),
    )?;
    let found = listing.lines().filter_map(|line| line.split_once(" => ")?.1.split(' ').next());
    Ok(std::collections::BTreeSet::from_iter(found.filter(|it| it.starts_with('/')))
        .into_iter()
        .collect())
}

fn python() -> Result<Value, Error> {
    let facts = output_of("python3", &["-c", PYTHON_FACTS])?;
    let facts: BTreeMap<String, serde_json::Value> = serde_json::from_str(&facts)
        .map_err(|it| Error::new(ErrorKind::InvalidOperation, it.to_string()))?;
    let mut all =
        BTreeMap::from_iter(facts.into_iter().map(|(name, it)| (name, Value::from(Serde(it)))));
    let (paths, variables) = (all["paths"].clone(), all["variables"].clone());
    let lookup = |table: Value| Value::from_function(move |name: &str| table.get_attr(name));
    let system_path = |interpreter: &str| {
        output_of(interpreter, &["-c", SYSTEM_PATH])
            .map(|it| Value::from_iter(it.lines().filter(|it| Path::new(it).exists())))
    };
    let functions = [
        ("get_path", lookup(paths.clone())),
        ("get_paths", Value::from_function(move || paths.clone())),
        ("get_config_var", lookup(variables)),
        ("get_sys_path", Value::from_function(system_path)),
    ];
    all.extend(functions.map(|(name, it)| (name.into(), it)));
    Ok(Value::from_pairs(all))
}

/// Gramine's paths are Python's objects, and here they are strings.
fn method(
    state: &mut State,
    value: &Value,
    name: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str().map(Path::new), name) {
        (Some(path), "is_dir") => Ok(path.is_dir().into()),
        (Some(path), "is_file") => Ok(path.is_file().into()),
        (Some(path), "exists") => Ok(path.exists().into()),
        (Some(path), "resolve") => {
            Ok(path.canonicalize().unwrap_or(path.into()).to_string_lossy().into())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments),
    }
}

/// A failure has its cause and its remedy.
pub fn render(text: &str, definitions: &[String]) -> Result<String, (String, String)> {
    if !["{{", "{%", "{#"].iter().any(|it| text.contains(it)) {
        return Ok(text.into());
    }
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(method);
    let explain = |error: Error| {
        (error.to_string(), "render it with `gramine-manifest`, and convert the result".to_owned())
    };
    let template = environment.template_from_named_str("template", text).map_err(explain)?;
    let used = template.undeclared_variables(false);
    let gramine = [
        ("libos", format!("{GRAMINE}/libsysdb.so").into()),
        ("pkglibdir", GRAMINE.into()),
        ("runtimedir", Value::from_object(RuntimeDirectory)),
    ];
    let variables = env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut names = BTreeMap::from(USUAL.map(|(name, it)| (name, Value::from(it))));
    names.extend([
        ("gramine", Value::from_pairs(gramine)),
        ("env", Value::from_pairs(variables)),
        ("ldd", Value::from_function(libraries)),
    ]);
    names.extend(
        used.contains("python").then(python).transpose().map_err(explain)?.map(|it| ("python", it)),
    );
    names.extend(definitions.iter().map(|it| {
        it.split_once('=').map_or((&it[..], true.into()), |(name, value)| (name, value.into()))
    }));
    template.render(Value::from_pairs(names.clone())).map_err(|error| {
        let mut missing = Vec::from_iter(
            used.iter()
                .filter(|it| !names.contains_key(&it[..]) && *it != "range")
                .map(|it| format!("-D {it}=VALUE")),
        );
        missing.sort();
        if missing.is_empty() {
            explain(error)
        } else {
            (error.to_string(), format!("add what its Makefile gives: {}", missing.join(" ")))
        }
    })
}
