"""`ratel policy check` and `learn`, and the options of `run` that go with a policy."""

import json

import pytest
import tomllib

import policies


def test_check_prints_the_digest_and_the_superset(run, ratel, tmp_path):
    tables = {
        "syscalls": {"mkdir": "kill", "read": "deny"},
        "files": {"read": ["/usr/lib/*.so", "/etc/passwd"], "write": ["./**"]},
        "network": {"connect": ["10.0.0.0/8:443", "[::1]:80-81"], "bind": ["*"]},
    }
    policies.write(tmp_path / "p.toml", **tables)
    report = json.loads(run([ratel, "policy", "check", "--json", "p.toml"]).stdout)
    landlock, refused = report["landlock"], report["seccomp"]["refuses"]
    assert (landlock["write"], landlock["connect_ports"], landlock["bind_ports"]) == (
        [str(tmp_path)],
        [80, 81, 443],
        None,
    )
    assert "/etc" in landlock["read"]
    assert "mkdirat" in refused
    assert "read" not in refused
    text = run([ratel, "policy", "check", "p.toml"]).stdout
    assert report["digest"] in text
    assert "80 81 443" in text


def test_check_explains_a_mistake_by_its_line(run, ratel, tmp_path):
    (tmp_path / "p.toml").write_text('version = 1\n[syscalls]\nconect = "log"\n')
    result = run([ratel, "policy", "check", "p.toml"])
    assert result.status == 125
    assert "p.toml:3:1: there is no call" in result.stderr
    assert "did you mean `connect`" in result.stderr


def test_a_link_that_the_program_could_have_made_allows_nothing(under_policy, tmp_path):
    (tmp_path / "allowed").mkdir()
    (tmp_path / "allowed/out").symlink_to("..")
    files = {"write": ["allowed/*", "allowed/out/**"]}
    assert under_policy({"files": files}, 'print(write("allowed/out/a", ""))').stdout == "EACCES\n"


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({"syscalls": {"mkdir": "trap"}}, [], "add --handler SOCKET"),
        ({"default": "notify"}, ["--handler", "/dev/null"], "it is no socket"),
        ({}, ["--receipts", "r"], "no policy asks for receipts"),
        ({"receipts": {}}, ["--isolate"], "add --receipts FILE"),
        ({"files": {"deny": [f"/{n}" for n in range(10_001)]}}, [], "the most is 10000"),
    ],
)
def test_options_that_do_not_fit_are_refused(under_policy, tables, options, message):
    result = under_policy(tables, ["true"], options=options)
    assert result.status == 125
    assert message in result.stderr
    assert "help: " in result.stderr


JOBS = {
    "shell": [
        "sh",
        "-c",
        "sort data | tee `mktemp -p .` > $$.tmp; mv $$.tmp sorted; rm tmp.*; cat sorted; rm sorted",
    ],
    "compiler": ["sh", "-c", "echo 'int main(){}' | gcc -xc - && ./a.out && rm a.out"],
    "python": policies.python("""
        import socket, sqlite3, tempfile, threading
        with tempfile.TemporaryDirectory() as folder:
            os.mkdir(folder + "/a")
            sqlite3.connect(folder + "/a/db").execute("create table t(x)")
            os.rename(folder + "/a", folder + "/b")
        server = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=lambda: server.accept()[0].send(b"hi")).start()
        print(socket.create_connection(server.getsockname()).recv(2))
    """),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_run_passes_under_the_policy_learned_from_it(run, ratel, run_ratel, tmp_path, job):
    (tmp_path / "data").write_text("b\na\n")
    (tmp_path / "other").write_text("")
    learned = run([ratel, "policy", "learn", "--", *JOBS[job]])
    assert learned.status == 0, learned
    assert "wrote ratel-policy.toml" in learned.stderr, learned
    again = run_ratel(JOBS[job], ["--policy", "ratel-policy.toml"])
    assert (again.status, again.stdout, again.stderr) == (0, learned.stdout, "")
    assert "is there already" in run([ratel, "policy", "learn", "true"]).stderr


def test_the_learned_policy_has_nothing_to_spare(run, ratel, run_ratel, tmp_path):
    for name in ("odd *[name]\\", "odd x[name]\\"):
        (tmp_path / name).write_text("text")
    job = ["cp", "odd *[name]\\", "copy"]
    assert run([ratel, "policy", "learn", "-o", "p.toml", *job]).status == 0
    policy = tomllib.loads((tmp_path / "p.toml").read_text())
    (tmp_path / "copy").unlink()
    calls = run_ratel(job, ["--policy", "p.toml"]).stats["syscalls"]
    assert (tmp_path / "copy").exists()
    assert set(policy["syscalls"]) == set(calls) - {
        "exit_group",
        "rseq",
    }
    assert (policy["files"]["write"], policy["files"]["execute"]) == (
        [f"{tmp_path}/copy"],
        ["/usr/bin/cp"],
    )
    assert policy["network"] == {"connect": [], "bind": []}
    assert "denied" in run_ratel(["cp", "odd x[name]\\", "copy"], ["--policy", "p.toml"]).stderr


def test_learning_stays_within_a_policy(run, ratel, tmp_path):
    (tmp_path / "secret").write_text("text")
    outer = {
        "syscalls": {"mkdir": "deny EROFS", "uname": "log"},
        "files": {"deny": ["secret"]},
        "limits": {"threads": 2},
    }
    policies.write(tmp_path / "outer.toml", **outer)
    job = policies.python('print(read("secret"), attempt(os.mkdir, "a")); os.uname()')
    assert (
        run([ratel, "policy", "learn", "--policy", "outer.toml", *job]).stdout == "EACCES EROFS\n"
    )
    policy = tomllib.loads((tmp_path / "ratel-policy.toml").read_text())
    assert outer["syscalls"].items() <= policy["syscalls"].items()
    assert policy["limits"] == outer["limits"]
    assert f"{tmp_path}/secret" not in policy["files"]["read"]
    assert policy["files"]["deny"] == ["secret"]
