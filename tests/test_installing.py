"""The README's ways to get a `ratel`, and what comes with it."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import harness

NOBODY = 65534
BUILD_SECONDS = 3000
README = (harness.ROOT / "README.md").read_text()


def commands(ratel, run):
    listing = run([ratel, "--help"]).stdout.split("Commands:")[1].split("Options:")[0]
    names = set(re.findall(r"(?m)^  (\S+)", listing))
    assert {"run", "sign"} <= names
    return names - {"help"}


def test_every_command_has_a_man_page(ratel, run, tmp_path):
    assert run([ratel, "man-pages", "a/man1"]).status == 0
    pages = {path.stem: path.read_text() for path in (tmp_path / "a/man1").iterdir()}
    assert {"ratel", "ratel-run", *(f"ratel-{it}" for it in commands(ratel, run))} <= pages.keys()
    assert r"\-\-root" in pages["ratel-run"]
    assert r"\-loglevel" in pages["ratel-run"]
    assert "cannot write a/man1/ratel.1" in run([ratel, "man-pages", "a/man1/ratel.1"]).stderr


def test_bash_completes_commands_and_options(ratel, run):
    def offered(*words):
        script = f"""source <("$0" completions bash); COMP_WORDS=(ratel {shlex.join(words)})
            COMP_CWORD={len(words)}; _ratel ratel {words[-1]} "${{COMP_WORDS[-2]}}"
            echo "${{COMPREPLY[@]}}" """
        return set(run(["bash", "-c", script, ratel]).stdout.split())

    assert offered("ke") == {"keyserver"}
    assert offered("run", "--back") == {"--backend", "--backtrace"}


def readme_line(start):
    [line] = re.findall(rf"(?m)^({re.escape(start)}.*?)(?: +#.*)?$", README)
    return line


def shell(line, directory, **variables):
    env = {name: value for name, value in os.environ.items() if name != "CARGO_TARGET_DIR"}
    options = {"cwd": directory, "timeout": BUILD_SECONDS}
    result = harness.execute(["bash", "-ec", line], env | variables, **options)
    assert result.status == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def top():
    """Unlike `tmp_path`, every user can reach it. It has a clone of what is committed."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        subprocess.run(["git", "clone", "--quiet", harness.ROOT, f"{name}/clone"], check=True)
        yield Path(name)


def check_runs_alone(ratel, top, environment):
    shutil.rmtree(top / "clone")
    home = top / "home"
    home.mkdir()
    user = {}
    if os.geteuid() == 0:
        os.chown(home, NOBODY, NOBODY)
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    env = environment | {"HOME": str(home), "XDG_STATE_HOME": None}
    for directory in ("/", home):
        argv = [ratel, "run", "/usr/bin/python3", "-c", "print(6*7)"]
        assert harness.execute(argv, env, cwd=directory, **user) == harness.Result(0, "42\n", "")


@pytest.mark.full
@pytest.mark.timeout(BUILD_SECONDS)
def test_cargo_install(top, environment):
    shell(readme_line("cargo install"), top / "clone", CARGO_INSTALL_ROOT=str(top))
    assert os.listdir(top / "bin") == ["ratel"]
    check_runs_alone(top / "bin/ratel", top, environment)


@pytest.mark.full
@pytest.mark.timeout(BUILD_SECONDS)
def test_the_first_command_and_the_debian_package(top, environment, ratel):
    clone, installed = top / "clone", top / "installed"
    assert shell(readme_line("scripts/ratel"), clone, XDG_STATE_HOME=str(top / "state")) == "42\n"
    shell(readme_line("scripts/package"), clone)
    package = readme_line("sudo apt-get install").split()[-1]
    assert "Inst ratel" in shell(f"apt-get install --simulate --reinstall {package}", clone)
    shell(f"dpkg-deb --extract {package} {installed}", clone)
    check_runs_alone(installed / "usr/bin/ratel", top, environment)

    share = installed / "usr/share"
    assert "--backtrace" in shell(f"MANPATH={share}/man LC_ALL=C man ratel-run", top)
    for file in ["bash-completion/*/ratel", "zsh/*/_ratel", "fish/*/ratel.fish"]:
        assert "keyserver" in next(share.glob(file)).read_text()
    assert "DynamoRIO" in (share / "doc/ratel/copyright").read_text()
    licences = gzip.decompress((share / "doc/ratel/third-party-licences.gz").read_bytes())
    for text in [b"= clap 4", b"= talc 5", b"= sgx-isa", b"drwrap/license.txt", b"LESSER GENERAL"]:
        assert text in licences
