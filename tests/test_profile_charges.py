"""What a report charges to the program's calls, and the findings that come of that."""

import json
import re
import tarfile

import pytest

import harness
import policies
from profiled_images import findings, profile_image, sign_for_profiling

REQUESTS = re.compile("FileSteps|SendRequest|ReceiveReply|ServeRequests")
PATTERNS = {
    "append_records": ("small-encrypted-writes", "5,000 appends of 40 bytes to data/log "),
    "append_from_children": ("small-encrypted-writes", "15,000 appends of 40 bytes to data/log "),
    "send_records": ("small-encrypted-writes", "5,000 writes by sendfile of 40 bytes to data/log "),
    "copy_records": ("small-encrypted-writes", "5,000 writes by copy_file_range .* to data/log "),
    "sync_records": ("synced-encrypted-writes", "60 syncs of data/log "),
    "sync_mapping": ("synced-encrypted-writes", "200 calls of msync on data/log "),
    "write_through": ("synced-encrypted-writes", "60 synced writes of 100 bytes to data/log "),
    "fork_workers": ("frequent-forks", "12 forks "),
    "exec_again": ("frequent-execs", "12 execs "),
    "share_a_page": ("contended-pages", "of 1 page .* at offset 0x1000"),
    "patch_code": ("rewritten-code", "(199,9..|200,000) changes to translated code"),
    "patch_protected_code": ("rewritten-code", "changes to translated code and .* of mprotect"),
    "map_and_unmap": ("page-churn", "50 times, it gives up 12.0 MiB"),
    "drop_small_blocks": ("page-churn", "5,000 times, it gives up 256.0 KiB"),
}
PLACES = {
    "append_from_children": "append_records",
    "share_a_page": "count_up",
    "patch_code": "(generated code)",
    "patch_protected_code": "(generated code)",
}


@pytest.fixture
def image(project, slow_patterns):
    sign_for_profiling(project, [slow_patterns, "exec_again"])
    return project


def charges(report):
    return {charge["description"]: charge for charge in report["charges"]}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_fault_is_found_in_a_signed_image_and_its_fixed_form_is_not(image, pattern):
    kind, evidence = PATTERNS[pattern]
    report, _ = profile_image(image, [pattern])
    [finding] = findings(report, kind)
    assert re.search(evidence, finding["evidence"])
    assert finding["place"]["function"] == PLACES.get(pattern, pattern)
    assert 0 < finding["saving"] <= report["run"]["duration"]
    assert findings(profile_image(image, [pattern, "fixed"])[0], kind) == []


@pytest.mark.parametrize("pattern", ["append_records", "sync_records"])
def test_a_plain_file_gets_no_finding_about_encryption(profile, slow_patterns, tmp_path, pattern):
    (tmp_path / "data").mkdir()
    kind, description = PATTERNS[pattern]
    report, _ = profile([slow_patterns, pattern])
    assert charges(report)[description.strip()]["target"]["kind"] == "file"
    assert findings(report, kind) == []


@pytest.mark.parametrize("options", [[], ["--no-exitless"], ["--jail"]], ids=str)
def test_the_coordinators_work_is_charged_to_the_programs_calls(image, options):
    report, database = profile_image(image, ["append_from_children"], options)
    appends = charges(report)["15,000 appends of 40 bytes to data/log"]
    assert (appends["call"], appends["bytes"]) == ("write", 600_000)
    assert appends["target"]["kind"] == "encrypted file"
    query = """SELECT count(*), sum(ocalls.end - ocalls.start) FROM ocalls
        JOIN threads ON thread = threads.id WHERE role = 'coordinator' AND name = 'FileSteps'"""
    [(steps, their_time)] = database.execute(query)
    assert steps >= 15_000
    assert appends["time"] > their_time
    for form in [[], ["--html"], ["--diff", "../signed.db"]]:
        shown = image.succeed("report", "../signed.db", *form)
        assert "data/log" in shown or "--diff" in form
        assert not REQUESTS.search(shown)


def test_the_service_threads_work_is_charged_to_msync(image):
    report, database = profile_image(image, ["sync_mapping"])
    syncs = charges(report)["200 calls of msync on data/log"]
    query = """SELECT count(*), sum(ocalls.end - ocalls.start) FROM ocalls
        JOIN threads ON thread = threads.id WHERE role = 'service' AND name = 'FileSteps'"""
    [(steps, their_time)] = database.execute(query)
    assert steps >= 200
    assert (syncs["time"] > their_time, syncs["waiting"]) == (True, 0)
    assert findings(report, "short-sleeps") + findings(report, "contended-pages") == []


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=str)
@pytest.mark.parametrize("pattern", ["fork_workers", "spawn_programs"])
def test_only_a_program_that_forks_is_told_of_vfork(image, pattern, options):
    report, _ = profile_image(image, [pattern], options)
    [finding] = findings(report, "frequent-forks")
    assert ("vfork" in finding["remedy"]) == (pattern == "fork_workers")


def test_the_text_counts_the_programs_own_processes_and_its_samples(image):
    report, _ = profile_image(image, ["fork_workers"])
    text = image.succeed("report", "../signed.db")
    assert (report["counts"]["processes"], "Processes: 13. Threads: 13\n" in text) == (14, True)
    assert f"(of {sum(it['samples'] for it in report['functions'])} samples)" in text


def test_on_sgx1_the_calls_are_counted_and_their_time_is_estimated(project, slow_patterns):
    (project / "data").mkdir()
    project.sign(program=slow_patterns, encrypted=["data"], debug=True, sgx=1)
    report, database = profile_image(project, ["append_records"])
    assert list(database.execute("SELECT sum(time) FROM tallies")) == [(0,)]
    [finding] = findings(report, "small-encrypted-writes")
    assert finding["evidence"].startswith("5,000 appends of 40 bytes to data/log ")


def test_the_trace_and_the_diff_name_the_call_and_the_file(image):
    image.succeed("profile", "-o", "slow.db", "app.img", "append_records")
    image.succeed("profile", "-o", "fast.db", "app.img", "append_records", "fixed")
    events = json.loads(image.succeed("report", "--trace", "slow.db"))["traceEvents"]
    steps = [it["args"]["target"] for it in events if it["name"] == "for write"]
    assert len(steps) >= 5000
    assert set(steps) == {"data/log"}
    diff = json.loads(image.succeed("report", "slow.db", "--diff", "fast.db", "--json"))
    counts = {it["name"]: it["count"] for it in diff["charges"]}
    assert counts["appends to data/log"] == [5000, 49]
    assert "Small writes to the encrypted file data/log" in diff["findings_gone"]


TARGETS = """
    import os, socket, subprocess, time
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    if os.fork() == 0:
        for _ in range(3):
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.send(b"12345")
        time.sleep(0.3)
        os._exit(0)
    for _ in range(3):
        with server.accept()[0] as connection:
            connection.recv(99)
    os.wait()
    for _ in range(2):
        subprocess.run(["/usr/bin/true"], check=True)
    for name, count in [("one", 2), ("two", 3)]:
        with open(f"./data/{name}", "wb", buffering=0) as file:
            for _ in range(count):
                file.write(b"1234567")
    os.chdir("data")
    os.unlink("one")
    os.write(os.pipe()[1], b"12345678901")
    print(port)
"""


@pytest.mark.parametrize("kind", ["plain", "jail", "signed"])
def test_each_call_names_its_file_socket_or_child(project, kind):
    command = policies.python(TARGETS)
    if kind == "signed":
        sign_for_profiling(project, command)
        command = ["app.img", *command[1:]]
    else:
        (project / "data").mkdir()
    port = project.succeed("profile", *["--jail"] * (kind == "jail"), *command).strip()
    found = charges(json.loads(project.succeed("report", "--json")))
    assert set(found) >= {
        f"3 calls of connect on the socket 127.0.0.1:{port}",
        f"3 writes of 5 bytes to the socket 127.0.0.1:{port}",
        f"3 reads of 5 bytes from the socket 127.0.0.1:{port}",
        "1 fork",
        "2 forks to run /usr/bin/true",
        "2 execs of /usr/bin/true",
        "2 waits for /usr/bin/true",
        "1 open of data/one",
        "2 writes of 7 bytes to data/one",
        "3 writes of 7 bytes to data/two",
        "1 call of unlink on data/one",
        "1 write of 11 bytes to a pipe",
    }


def large_costs(report):
    return {it["title"]: it for it in findings(report, "large-cost")}


def test_a_large_cost_that_fits_no_pattern_is_found(profile, slow_patterns):
    found = large_costs(profile([slow_patterns, "write_much"])[0])[
        "Much time goes to writes to big"
    ]
    assert found["evidence"].startswith("400 writes of 1.0 MiB to big")
    assert (found["place"]["function"], found["saving"] > 0) == ("write_much", True)
    assert not any(
        "big" in it for it in large_costs(profile([slow_patterns, "write_much", "-"])[0])
    )


def test_a_cost_that_is_spread_over_many_files_is_found(profile, slow_patterns):
    found = large_costs(profile([slow_patterns, "write_many"])[0]).values()
    assert any(
        re.match(r"\d+ writes of 1.0 MiB to \d+ targets such as big", it["evidence"])
        for it in found
    )


def test_a_cost_is_found_exactly_if_it_is_over_a_tenth(profile, run, ratel):
    """The times are set afterwards, so that the machine's speed has no say."""
    _, database = profile(["uname"])
    database.execute("UPDATE run SET duration = 1000e9")
    for seconds, titles in [(99, []), (101, ["Much time goes to calls of uname"])]:
        database.execute("UPDATE tallies SET time = ? WHERE name = 'uname'", [seconds * 10**9])
        database.commit()
        report = json.loads(run([ratel, "report", "--json", "profile.db"]).stdout)
        assert [it["title"] for it in report["findings"]] == titles


def test_waiting_is_no_cost(profile):
    report, _ = profile(["sh", "-c", "(sleep 1; echo) | cat"])
    [read] = [
        it for it in report["charges"] if re.match(r"2 reads.* standard input", it["description"])
    ]
    assert read["waiting"] > 10 * read["time"]
    assert not any(re.search("input|sleep$|wait", title) for title in large_costs(report))


def test_a_release_image_tells_of_no_file_and_no_call(project, slow_patterns):
    (project / "data").mkdir()
    project.sign(program=slow_patterns, encrypted=["data"])
    report, database = profile_image(project, ["append_records"])
    assert list(database.execute("SELECT 1 FROM targets UNION SELECT 1 FROM tallies")) == []
    assert "work on encrypted or trusted files" in charges(report)
    assert b"data/log" not in (project / "../signed.db").read_bytes()


@pytest.mark.parametrize("name", ["plain", "signed"])
def test_a_profile_of_the_last_release_still_opens_whole(run, ratel, tmp_path, name):
    with tarfile.open(harness.ROOT / "tests/stored/profiles-1.tar.gz") as stored:
        for file in [f"{name}.db", f"{name}.json"]:
            (tmp_path / file).write_bytes(stored.extractfile(file).read())
    before = (tmp_path / f"{name}.db").read_bytes()

    def report(*form):
        result = run([ratel, "report", f"{name}.db", *form])
        assert (result.status, result.stderr) == (0, "")
        return result.stdout

    then, now = json.loads((tmp_path / f"{name}.json").read_text()), json.loads(report("--json"))
    for field in ["version", "run", "counts", "transition", "working_set", "epc_paging"]:
        assert now[field] == then[field]
    assert {it["name"]: it for it in now["calls"]} == {it["name"]: it for it in then["calls"]}
    assert [{key: it[key] for key in then["functions"][0]} for it in now["functions"]] == then[
        "functions"
    ]
    assert sum(now["time"].values()) == pytest.approx(sum(then["time"].values()))
    assert {it["title"] for it in now["findings"]} >= {it["title"] for it in then["findings"]}
    assert {"plain": "clone", "signed": "fsync"}[name] in {it["call"] for it in now["charges"]}
    events = json.loads(report("--trace"))["traceEvents"]
    assert sum(it.get("cat") == "ocall" for it in events) == then["counts"]["ocalls"]
    assert all(report(*form) for form in [[], ["--html"], ["--diff", f"{name}.db"]])
    assert (tmp_path / f"{name}.db").read_bytes() == before
