//! The command line.

use crate::commands::{
    check, connect, crypt, init, keyserver, measure, policy, profile, report,
    run::{self, PolicyArgs},
    sign, verify,
};
use crate::config::enclave_options::EnclaveOptions;
use crate::config::manifest::schema::{KeyName, User};
use crate::config::profiler_flags::{self, ProfilerFlags};
use crate::image::clients::Request;
use crate::image::parts;
use crate::util::failure::Failure;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use ratel_driver::Backend;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

#[derive(Parser)]
#[command(name = "ratel", bin_name = "ratel", version = version(), about)]
pub struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

fn version() -> &'static str {
    format!("{} (DynamoRIO {})", env!("CARGO_PKG_VERSION"), ratel_dynamorio::VERSION).leak()
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a program, or a signed image, inside an enclave
    #[command(
        override_usage = "ratel run [OPTIONS] [PROFILER FLAGS] [--] PROGRAM|IMAGE [ARGS]...\n       ratel run [OPTIONS] --container SOURCE [--] [ARGS]...",
        after_help = profiler_flags::help()
    )]
    Run(Box<RunOptions>),
    /// Run as `run` does, and record where the time goes
    #[command(
        override_usage = "ratel profile [-o FILE] [--working-set] [OPTIONS OF RUN] [--] PROGRAM|IMAGE [ARGS]..."
    )]
    Profile {
        #[command(flatten)]
        profile: profile::Options,
        #[command(flatten)]
        run: Box<RunOptions>,
    },
    /// Show what a profile holds, and what to change
    Report(report::Options),
    /// Watch a program run, and write or update its manifest
    Init(Box<init::Options>),
    /// Hash a manifest's trusted files, and write a signed image
    Sign(sign::Options),
    /// Print the MRENCLAVE and MRSIGNER of an image
    Measure(measure::Options),
    /// Compare an image with this machine's files and keys, without running its program
    #[command(after_help = "Exits with 1 on a difference, and with 125 if it cannot compare them.")]
    Check(check::Options),
    /// Make a key, or encrypt and decrypt files and cores with one, outside the enclave
    #[command(subcommand)]
    Crypt(crypt::Action),
    /// Release keys to the enclaves that a file lists
    Keyserver(keyserver::Options),
    /// Check or learn a policy, or read its audit log
    #[command(subcommand)]
    Policy(Box<policy::Action>),
    /// Find the bytes of WRPKRU, XRSTOR and ENCLU in programs and libraries, without running them
    #[command(after_help = "Exits with 1 on a finding, and with 125 if a file cannot be scanned.")]
    Scan {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// x86-64 ELF files
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Check that a quote or a run's receipts are genuine, and from the enclave that you expect
    #[command(after_help = "Exits with 1 if it is rejected, and with 125 if it cannot be judged.")]
    Verify(Box<verify::Options>),
    /// Pass local connections on to an enclave's TLS server, and check each new key of that
    Connect(connect::Options),
    /// Write the headers, compiler flags and a template for `run --client`
    ClientKit {
        /// It is made if missing, and no file in it is overwritten
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Show what this machine offers, and how to get what is missing
    Info {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Also run a signed image that uses threads, faults, memory, fork, sealing and a quote
        #[arg(long)]
        self_test: bool,
        /// For the self-test [default: hardware if present]
        #[arg(long, requires = "self_test", value_name = "sgx|sim")]
        backend: Option<Backend>,
        /// For the self-test: ask this socket for the quote
        #[arg(long, requires = "self_test", value_name = "SOCKET")]
        aesmd: Option<PathBuf>,
    },
    /// What the self-test runs in the enclave
    #[command(hide = true)]
    SelfTestProgram,
    /// List the system calls, and what Ratel does with each
    Syscalls {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print the manual's page
        #[arg(long, conflicts_with = "json")]
        markdown: bool,
    },
    /// Print the script that completes Ratel's options in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command
    ManPages {
        /// It is made if missing. Earlier pages of Ratel's in it are replaced
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Help, or the version.
    #[command(skip)]
    Show(String),
}

#[derive(Args)]
pub struct RunOptions {
    /// Hardware or the simulator [default: hardware if present]
    #[arg(long, env = "RATEL_BACKEND", hide_env_values = true, value_name = "sgx|sim")]
    pub backend: Option<Backend>,
    #[arg(skip)]
    pub is_backend_from_variable: bool,
    #[command(flatten)]
    pub choices: EnclaveOptions,
    /// Keep the enclave from the host's memory with protection keys, and check its exits
    #[arg(long)]
    pub confine: bool,
    /// Put the enclave in a process of its own, with no files and no network
    #[arg(long)]
    pub jail: bool,
    /// Leave the enclave for every call, and never use a spare core to serve them
    #[arg(long)]
    pub no_exitless: bool,
    /// Get quotes from the aesmd at this socket [default: the system's, or the simulator's own]
    #[arg(long, value_name = "SOCKET")]
    pub aesmd: Option<PathBuf>,
    /// Give the program this folder as its whole file system, such as an unpacked container image
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Run this container image: an OCI layout, an archive, or a name in a registry
    #[arg(long, value_name = "SOURCE", conflicts_with = "root")]
    pub container: Option<String>,
    /// For --container: a program in place of its ENTRYPOINT and CMD
    #[arg(long, value_name = "PROGRAM", requires = "container")]
    pub entrypoint: Option<String>,
    /// For --container: a variable to add to its ENV. With a name alone, it has your value
    #[arg(long, value_name = "NAME[=VALUE]", requires = "container")]
    pub env: Vec<String>,
    #[arg(skip)]
    pub inside: Option<run::Inside>,
    /// For an image: where its relative paths start [default: where its manifest was]
    #[arg(long, value_name = "DIR")]
    pub base: Option<PathBuf>,
    /// For an image: other addresses of its key server, which are tried in turn
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub key_server: Vec<String>,
    /// For an image: which of the replicas in the key server's file this run is
    #[arg(long, value_name = "NAME", value_parser = KeyName::check)]
    pub replica: Option<String>,
    #[command(flatten)]
    pub policy: PolicyArgs,
    // `ratel init` and `ratel policy learn` give these: their socket, each variable as
    // NAME=VALUE or as NAME, each directory that is to be a volume, and a FIFO whose end is the run's.
    #[arg(long, hide = true)]
    pub watch: Option<PathBuf>,
    #[arg(long, hide = true, requires = "watch")]
    pub watch_variable: Vec<String>,
    #[arg(long, hide = true, requires = "watch")]
    pub watch_volume: Vec<PathBuf>,
    #[arg(long, hide = true, requires = "watch")]
    pub watcher_pipe: Option<PathBuf>,
    // For a container image, `ratel init` also gives the working directory and the user.
    #[arg(long, hide = true, requires_all = ["watch", "root"])]
    pub watch_directory: Option<PathBuf>,
    #[arg(long, hide = true, requires = "watch")]
    pub watch_user: Option<User>,
    // `ratel check` gives this.
    #[arg(long, hide = true)]
    pub only_check_keys: bool,
    /// Load a DynamoRIO client of your own into the enclave; see `ratel client-kit`
    #[arg(long, value_name = "FILE.so")]
    client: Vec<PathBuf>,
    /// Arguments for the --client before it, which are split and quoted as in a shell
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true)]
    client_args: Vec<OsString>,
    /// Record the blocks that run in drcov's format, or count each module's instructions
    #[arg(long, value_name = "NAME", value_parser = tool_name())]
    tool: Vec<String>,
    /// Where clients and tools write their files [default: the working directory]
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    #[arg(skip)]
    pub clients: Vec<Request>,
    /// Write the run's counters to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    pub stats: Option<PathBuf>,
    /// Print the program's system calls and their results on stderr
    #[arg(long)]
    pub strace: bool,
    /// If the program crashes, print its stack on stderr
    #[arg(long)]
    pub backtrace: bool,
    /// Stop at the first instruction, and wait for gdb's `target remote`. A bare port is on loopback
    #[arg(long, value_name = "SOCKET|[HOST:]PORT", value_parser = NonEmptyStringValueParser::new())]
    pub gdb: Option<String>,
    /// Write the core of each process that crashes to FILE, in which %p stands for the process's id
    #[arg(long, value_name = "FILE")]
    pub core: Option<PathBuf>,
    #[arg(skip)]
    pub profiler: ProfilerFlags,
    /// The program, which is looked up in PATH, or an image; and its arguments
    #[arg(required_unless_present = "container", value_name = "PROGRAM")]
    pub arguments: Vec<OsString>,
}

fn tool_name() -> PossibleValuesParser {
    PossibleValuesParser::new(parts::TOOLS.iter().map(|(name, _)| name))
}

pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Command, Failure> {
    let mut arguments: Vec<OsString> = arguments.into_iter().collect();
    let mut profiler = ProfilerFlags::default();
    if let Some(name) =
        ["run", "profile"].into_iter().find(|name| arguments.get(1).is_some_and(|it| it == name))
    {
        let rest = arguments.split_off(2);
        arguments.extend(take_profiler_flags(name, rest, &mut profiler)?);
        profiler.check_conflicts()?;
    }
    let parsed = CommandLine::command().try_get_matches_from(arguments).and_then(|matches| {
        CommandLine::from_arg_matches(&matches).map(|line| (line.command, matches))
    });
    match parsed {
        Ok((mut command, matches)) => {
            if let Command::Run(options) | Command::Profile { run: options, .. } = &mut command {
                let (_, matches) = matches.subcommand().expect("it is that command");
                options.is_backend_from_variable =
                    matches.value_source("backend") == Some(ValueSource::EnvVariable);
                (options.clients, options.profiler) =
                    (client_requests(options, matches)?, profiler);
            }
            Ok(command)
        }
        Err(error) if error.use_stderr() => {
            Err(Failure::plain(error.to_string().trim_start_matches("error: ")))
        }
        Err(text) => Ok(Command::Show(text.to_string())),
    }
}

/// Gives each `--client-args` to the `--client` before it. The tools come last, each once, so that
/// their events run first and see the program's blocks unchanged.
fn client_requests(options: &RunOptions, matches: &ArgMatches) -> Result<Vec<Request>, Failure> {
    let places = |name| matches.indices_of(name).into_iter().flatten();
    let mut arguments = vec![Vec::new(); options.client.len()];
    for (place, argument) in places("client_args").zip(&options.client_args) {
        let last_before =
            |name| places(name).enumerate().filter(|(_, other)| *other < place).last();
        match (last_before("client"), last_before("tool")) {
            (Some((index, client)), tool) if tool.is_none_or(|(_, tool)| tool < client) => {
                let words = shlex::bytes::split(argument.as_bytes()).ok_or_else(|| {
                    Failure::new(
                        format_args!("--client-args {argument:?} ends inside a quotation"),
                        "close the quotes, or put a backslash before one that is meant literally",
                    )
                })?;
                arguments[index].extend(words.into_iter().map(OsString::from_vec))
            }
            _ => {
                return Err(Failure::new(
                    format_args!("--client-args {argument:?} follows no --client"),
                    "put it after the --client that it is for; a --tool takes no arguments",
                ));
            }
        }
    }
    let files = options.client.iter().zip(arguments);
    let files = files.map(|(file, arguments)| Request::File(file.clone(), arguments));
    let tools = BTreeSet::from_iter(options.tool.iter().cloned()).into_iter().map(Request::Tool);
    Ok(files.chain(tools).collect())
}

/// Takes out the flags with one dash, which clap cannot parse, and puts `--` before the program.
fn take_profiler_flags(
    command: &str,
    words: Vec<OsString>,
    profiler: &mut ProfilerFlags,
) -> Result<Vec<OsString>, Failure> {
    let definition = CommandLine::command();
    let run = definition.find_subcommand(command).expect("it is a command");
    let takes_value = |name| {
        run.get_arguments()
            .any(|arg| arg.get_long() == Some(name) && arg.get_action().takes_values())
    };

    let mut words = words.iter();
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        match word.as_encoded_bytes() {
            b"--" => {
                kept.push(word.clone());
                break;
            }
            b"-h" => kept.push(word.clone()),
            b"-o" if command == "profile" => {
                kept.extend([word].into_iter().chain(words.next()).cloned())
            }
            [b'-', b'-', name @ ..] => {
                kept.push(word.clone());
                if str::from_utf8(name).is_ok_and(takes_value) {
                    kept.extend(words.next().cloned());
                }
            }
            [b'-', _, ..] => profiler.add(&word.to_string_lossy(), || words.next().cloned())?,
            _ => {
                kept.extend(["--".into(), word.clone()]);
                break;
            }
        }
    }
    kept.extend(words.cloned());
    Ok(kept)
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::config::size::Size;
    use crate::util::testing::seeded;
    use proptest::prelude::*;
    use ratel_driver::SgxVersion;

    pub fn parse_run(line: &str) -> Result<RunOptions, Failure> {
        let words = ["ratel", "run"].into_iter().chain(line.split_whitespace());
        match parse(words.map(OsString::from))? {
            Command::Run(options) => Ok(*options),
            _ => panic!("not a run: {line}"),
        }
    }

    #[test]
    fn both_kinds_of_option_mix() {
        let options =
            parse_run("-max_bb_instrs 7 --sgx 1 -disable_traces --size=256m --stats ls cat")
                .unwrap();
        assert_eq!(options.profiler.options(), ["-max_bb_instrs 7", "-disable_traces"]);
        let EnclaveOptions { sgx, size, .. } = options.choices;
        assert_eq!((sgx, size), (Some(SgxVersion::One), Some(Size(256 << 20))));
        assert_eq!(options.stats, Some("ls".into()));
        assert_eq!(options.arguments, ["cat"]);
    }

    #[test]
    fn arguments_go_to_the_client_before_them() {
        let line = "--tool icount --client a --client b --client-args -debug --client-args=-- \
                    --client c --client-args --tool --tool icount ls";
        let file = |name: &str, words: &[&str]| {
            Request::File(name.into(), words.iter().map(OsString::from).collect())
        };
        let expected = [
            file("a", &[]),
            file("b", &["-debug", "--"]),
            file("c", &["--tool"]),
            Request::Tool("icount".into()),
        ];
        assert_eq!(parse_run(line).unwrap().clients, expected);
    }

    #[test]
    fn two_dashes_end_the_options() {
        assert_eq!(parse_run("-- -debug --strace").unwrap().arguments, ["-debug", "--strace"]);
    }

    #[test]
    fn mistakes_are_named() {
        for (line, message) in [
            ("", "PROGRAM"),
            ("--strace", "PROGRAM"),
            ("--sgx 3 ls", "possible values: 1, 2"),
            ("--tcs 0 ls", "--tcs"),
            ("--strac ls", "--strace"),
            ("--size 3G ls", "the next is 4G"),
            ("-nonsense ls", "-nonsense"),
            ("--tool count ls", "possible values: coverage, icount"),
            ("--client a --client-args it's ls", "ends inside a quotation"),
            ("--client-args x --client a ls", "follows no --client"),
            ("--client a --tool icount --client-args x ls", "follows no --client"),
        ] {
            let failure = parse_run(line).err().expect(line);
            assert!(failure.message.contains(message), "{line}: {}", failure.message);
            assert_eq!(failure.status, 125);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn all_after_the_program_is_the_programs(
            words in prop::collection::vec("--|-h|--help|--strace|--sgx|-debug|-loglevel|[-a-z]{1,3}", 0..6)
        ) {
            let options = parse_run(&format!("ls {}", words.join(" "))).unwrap();
            prop_assert_eq!(&options.arguments[1..], words.iter().map(OsString::from).collect::<Vec<_>>());
            prop_assert!(!options.strace && !options.profiler.needs_debug_build());
        }
    }
}
