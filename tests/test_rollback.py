"""A key server keeps a volume's latest root, so the host can put back no other."""

import contextlib
import json
import random
import select
import shutil
import signal
import threading

import pytest

import harness
from key_relay import relaying
from key_server import health
from ledger import VOLUME, Ledger, answer, ask, finish, kill, tell
from power import lose_power

pytestmark = pytest.mark.simulator

with_and_without_children = pytest.mark.parametrize("first", ["add", "fork"])


@pytest.fixture
def ledger(project):
    with contextlib.ExitStack() as stack:
        yield Ledger(project, stack)


def is_waiting(run):
    said = run.stderr.readline()
    return "waiting for the key server" in said and not select.select([run.stdout], [], [], 0)[0]


@pytest.mark.parametrize("defended", [True, False])
def test_an_older_copy_and_an_empty_directory_are_refused(ledger, defended):
    assert f'"data" cannot be rolled back: it is the volume {VOLUME}' in ledger.report
    assert "older copy" not in ledger.report
    if not defended:
        assert "put back an older copy" in ledger.sign_with(', volume = "data"', "")
    ledger.serve()
    assert ledger.run(adds=1) == 0
    ledger.copy("data", "old")
    assert ledger.run(adds=3) == 1
    ledger.copy("data", "new")
    ledger.copy("old", "data")
    if not defended:
        assert ledger.run() == 1
        assert not (ledger.project / "keyserver.sqlite").exists()
        return
    before = ledger.records()
    # The start and the end are commits too.
    assert f"is 5 commits behind the key server's root for the volume {VOLUME}" in ledger.refusal()
    assert harness.snapshot(ledger.project / "data") == harness.snapshot(ledger.project / "old")
    assert "5 commits behind" in ledger.project.command("check", "app.img").stdout
    shutil.rmtree(ledger.project / "data")
    assert "is empty or in format 1" in ledger.refusal()
    assert not [*(ledger.project / "data").iterdir()]
    assert ledger.records() == before
    ledger.copy("new", "data")
    ledger.project.succeed("check", "app.img")
    assert ledger.run() == 4


@with_and_without_children
def test_a_clone_ends_the_first_run_at_its_next_commit(ledger, first):
    ledger.serve()
    old = ledger.start()
    ask(old, first)
    balance = ask(old, "add")
    ledger.copy("data", "clone/data")
    shutil.copy2(ledger.project / "main.py", ledger.project / "clone")
    new = ledger.start("--base=clone")
    assert (new.balance, ask(old, "add")) == (balance, None)
    status, said = finish(old)
    assert (status, "another run has taken it over" in said) == (125, True)
    assert "the key server's root" in ledger.refusal()
    assert (ask(new, "add"), finish(new)) == (balance + 1, (0, ""))


@with_and_without_children
def test_fsync_waits_while_the_server_is_away(ledger, first):
    server, run = ledger.serve(), ledger.start()
    balance = ask(run, first)
    kill(server)
    tell(run, "add")
    assert is_waiting(run)
    server = ledger.serve(1)
    assert answer(run) == balance + 1
    server.send_signal(signal.SIGSTOP)
    ledger.serve()
    assert ask(run, "add") == balance + 2
    status, said = finish(run)
    assert (status, said.endswith("ratel: the key server is back\n")) == (0, True), said


@pytest.mark.parametrize("way", ["signal", "exit"])
def test_a_run_can_end_without_its_server(ledger, way):
    server, run = ledger.serve(), ledger.start()
    ask(run, "fork")
    server.send_signal(signal.SIGSTOP)
    if way == "signal":
        tell(run, "add")
        assert is_waiting(run)
        run.terminate()
    else:
        ask(run, "write")
    status, said = finish(run)
    expected = {"signal": (125, "ends without its key server"), "exit": (0, "could undo them")}
    assert (status, expected[way][1] in said) == (expected[way][0], True), said
    kill(server)
    ledger.serve()
    assert ledger.run() == 1


@with_and_without_children
def test_a_kill_at_any_step_of_a_commit_loses_nothing_and_bars_no_restart(ledger, first):
    """The relay kills the run or the server when it has a commit's request, or its reply."""
    servers, trap, sprung = [ledger.serve()], {}, threading.Event()

    def treat(frame, is_request):
        if victim := trap.pop(is_request, None):
            kill(victim)
            sprung.set()
            return None
        return [frame]

    with relaying(ledger.addresses[0], treat) as through:
        balance = 0
        for at_request in True, False:
            run = ledger.start(*through)
            assert run.balance == balance
            balance = ask(run, first)
            for victim in servers[-1], run:
                sprung.clear()
                trap[at_request] = victim
                tell(run, "add")
                assert sprung.wait(harness.TIMEOUT_SECONDS)
                balance += 1
                if victim is not run:
                    servers.append(ledger.serve())
                    assert answer(run) == balance
        assert ledger.run() == balance


def test_no_number_of_starts_that_are_cut_short_bars_the_next(ledger):
    ledger.serve()
    ledger.run(adds=1)
    runs, requests = [], []

    def treat(frame, is_request):
        requests.extend([frame] * is_request)
        # The handshake, the keys, the record and the epoch come before the first commit.
        return kill(runs[-1]) if len(requests) == 5 else [frame]

    with relaying(ledger.addresses[0], treat) as through:
        before = ledger.records()[VOLUME]
        for _ in range(8):
            requests.clear()
            runs.append(ledger.project.start([ledger.project.ratel, "run", *through, "app.img"]))
            assert runs[-1].communicate() == ("", "")
    after = ledger.records()[VOLUME]
    assert (after["commit"], after["epoch"]) == (before["commit"], before["epoch"] + 8)
    assert ledger.run() == 1


def test_losses_of_power_bar_no_restart(ledger, ratel_test_build):
    project, chance, acknowledged = ledger.project, random.Random(1), 0
    (project / "flushed").mkdir()
    project.ratel = ratel_test_build
    project.environment = project.environment | {
        "RATEL_TEST_HOST": f"flushed={project / 'flushed'}"
    }
    project.succeed("sign", "--force", "--key", project.key, "-o", "app.img")
    ledger.serve()
    for _ in range(6):
        run = ledger.start()
        assert run.balance >= acknowledged
        tell(run, "add\n" * 99 + "add")
        threading.Timer(chance.uniform(0, 0.02), run.kill).start()
        acknowledged = max([run.balance, *map(int, run.stdout)])
        run.wait()
        lose_power(project / "data", project / "flushed", chance)


def test_a_host_that_replays_drops_and_reorders_acknowledges_nothing(ledger):
    ledger.serve()
    chance, seen, tricks = random.Random(1), {True: [], False: []}, []

    def treat(frame, is_request):
        earlier = seen[is_request][-8:]
        seen[is_request].append(frame)
        if not tricks or not earlier:
            return [frame]
        other, altered = chance.choice(earlier), frame[:-1] + bytes([frame[-1] ^ 1])
        wrong = [None, [other], [frame, frame], [other, frame], [altered]]
        return chance.choice(wrong) if chance.random() < 0.2 else [frame]

    with relaying(ledger.addresses[0], treat) as through:
        run = ledger.start(*through)
        tricks.append(True)
        start = ledger.records()[VOLUME]["commit"]
        for count in range(1, 41):
            assert ask(run, "add") == count
            assert ledger.records()[VOLUME]["commit"] == start + count
        kill(run)
    assert len(seen[True]) > 60
    assert bytes.fromhex((ledger.project / "bank.key").read_text()) not in b"".join(seen[False])


def test_the_owner_accepts_a_backup_and_then_no_other_copy_opens(ledger):
    ledger.serve()
    ledger.run(adds=1)
    ledger.copy("data", "backup")
    run = ledger.start()
    ask(run, "add")
    ledger.copy("data", "later")
    refused = ledger.project.command("keyserver", "register", VOLUME, "backup")
    assert (refused.status, "is older than the server's root" in refused.stderr) == (125, True)
    assert "No other copy opens" in ledger.owner("accept", VOLUME, "backup")
    assert (ask(run, "add"), finish(run)[0]) == (None, 125)
    for _ in range(2):
        ledger.copy("later", "data")
        ledger.refusal()
        ledger.copy("backup", "data")
        assert ledger.run() == 1
        ledger.copy("data", "backup")
    ledger.owner("accept", VOLUME, "backup")
    ledger.project.succeed("crypt", "encrypt", "--key", "bank.key", "main.py", "data")
    ledger.owner("register", VOLUME, "data")
    assert ledger.run() == 1
    ledger.owner("forget", VOLUME)
    shutil.rmtree(ledger.project / "data")
    assert ledger.run() == 0
    for words, cause in [
        (["forget", "bank/date"], "has no volume bank/date"),
        (["accept", "bnak/data", "backup"], "did you mean `bank`?"),
        (["register", VOLUME, "."], "not the top of an encrypted directory"),
        (["register", "data", "backup"], "KEY/VOLUME"),
    ]:
        assert cause in ledger.project.command("keyserver", *words).stderr


def test_the_owner_registers_what_crypt_has_made_or_changed(ledger):
    project = ledger.project
    project.write({"clear/balance": "100", "note": ""})
    shutil.rmtree(project / "data", ignore_errors=True)
    project.succeed("crypt", "encrypt", "--key", "bank.key", "clear", "made")
    ledger.owner("register", VOLUME, "made")
    ledger.serve()
    assert "is empty or in format 1" in ledger.refusal()
    ledger.copy("made", "data")
    assert ledger.run() == 100
    ledger.copy("data", "before")
    project.succeed("crypt", "encrypt", "--key", "bank.key", "note", "data")
    ledger.owner("register", VOLUME, "data")
    ledger.copy("data", "after")
    ledger.copy("before", "data")
    assert "behind" in ledger.refusal()
    ledger.copy("after", "data")
    assert ledger.run() == 100


def test_a_server_that_has_lost_its_database_does_not_start_afresh(ledger):
    server = ledger.serve()
    ledger.run(adds=1)
    for path in ledger.project.directory.glob("keyserver.sqlite*"):
        path.unlink()
    assert health(ledger.addresses[0]) == 503
    kill(server)
    ledger.serve()
    assert f"`ratel keyserver register {VOLUME} DIRECTORY`" in ledger.refusal()
    ledger.owner("register", VOLUME, "data")
    assert ledger.run() == 1


def test_replicas_get_only_the_names_in_the_servers_file(ledger):
    ledger.serve()
    assert '"a" is not among the `replicas`' in ledger.refusal("--replica=a")
    ledger.owner("release", "app.img", "--replicas=a,b")
    assert "needs --replica" in ledger.refusal()
    assert '"c" is not among the `replicas`' in ledger.refusal("--replica=c")
    (ledger.project / "b").mkdir()
    shutil.copy2(ledger.project / "main.py", ledger.project / "b")
    runs = [ledger.start("--replica=a"), ledger.start("--replica=b", "--base=b")]
    assert [ask(run, "add") for run in runs * 2] == [1, 1, 2, 2]
    assert [finish(run) for run in runs] == [(0, "")] * 2
    assert [*ledger.records()] == [f"{VOLUME}/a", f"{VOLUME}/b"]
    assert "does not descend from" in ledger.refusal("--replica=b")


def test_readers_share_a_volume_and_get_no_older_copy(ledger):
    ledger.serve()
    ledger.run(adds=1)
    ledger.copy("data", "old")
    ledger.run(adds=1)
    ledger.edit("main.py", "os.O_RDWR | os.O_CREAT", "os.O_RDONLY")
    ledger.sign_with('volume = "data"', 'volume = "data", read_only = true')
    before, runs = ledger.records(), [ledger.start(), ledger.start()]
    assert [(run.balance, finish(run)) for run in runs] == [(2, (0, ""))] * 2
    assert ledger.records() == before
    ledger.copy("old", "data")
    assert "behind" in ledger.refusal()

    # The root is there when the run looks again, and gone when it reads.
    root, requests = ledger.project / "data/ratel-root", []
    shutil.rmtree(ledger.project / "data")

    def treat(frame, is_request):
        requests.extend([frame] * is_request)
        root.touch() if len(requests) == 3 else root.unlink(missing_ok=True)
        return [frame]

    with relaying(ledger.addresses[0], treat) as through:
        assert "is empty or in format 1" in ledger.refusal(*through)


def test_a_change_of_key_is_no_chance_for_a_rollback(ledger):
    project = ledger.project
    ledger.serve()
    ledger.run(adds=1)
    ledger.copy("data", "old")
    ledger.run(adds=1)
    (project / "data").rename(project / "new")
    project.succeed("init", "--encrypt=data=next")
    project.sign_as_is("next.img")
    ledger.owner("release", "next.img")
    ledger.copy("old", "data")
    assert "behind" in ledger.refusal(image="next.img")
    ledger.copy("new", "data")
    assert [ledger.run(adds=1, image="next.img") for _ in range(2)] == [2, 3]
    ledger.copy("data", "moved")
    assert ledger.run(adds=1, image="next.img") == 4
    (project / "data").rename(project / "latest")
    ledger.copy("new", "data")
    assert "has been put under another key" in ledger.refusal()

    shutil.rmtree(project / "data")
    project.succeed("init", "--encrypt=data=bank")
    project.sign_as_is("back.img")
    ledger.copy("moved", "data")
    assert "behind" in ledger.refusal(image="back.img")
    ledger.copy("latest", "data")
    assert ledger.run(image="back.img") == 5


def test_a_copy_with_one_stale_volume_takes_none_from_the_live_run(ledger):
    ledger.sign_with("encrypted = [", 'encrypted = [{ path = "a", key = "bank", volume = "a" }, ')
    ledger.serve()
    run = ledger.start()
    for name in "a", "data":
        ledger.copy(name, f"clone/{name}")
    shutil.copy2(ledger.project / "main.py", ledger.project / "clone")
    ask(run, "add")
    assert "behind" in ledger.refusal("--base=clone")
    assert (ask(run, "add"), finish(run), ledger.run()) == (2, (0, ""), 2)


def test_a_name_that_has_only_had_an_epoch_takes_no_other_names_copy(ledger):
    ledger.owner("release", "app.img", "--replicas=a,b")
    ledger.serve()
    ledger.run("--replica=a", adds=1)
    (ledger.project / "data").rename(ledger.project / "of-a")
    requests = []

    def treat(frame, is_request):
        requests.extend([frame] * is_request)
        # An empty directory has the record read twice before the epoch and the first commit.
        return kill(run) if len(requests) == 6 else [frame]

    with relaying(ledger.addresses[0], treat) as through:
        run = ledger.project.start(
            [ledger.project.ratel, "run", *through, "--replica=b", "app.img"]
        )
        run.communicate()
    assert ledger.records()[f"{VOLUME}/b"].items() >= {"epoch": 1, "commit": None}.items()
    ledger.copy("of-a", "data")
    assert "does not know the volume" in ledger.refusal("--replica=b")


@with_and_without_children
def test_a_window_lets_commits_go_on_for_its_length(ledger, first):
    report = ledger.sign_with('volume = "data"', 'volume = "data", rollback_window = "1h"')
    assert 'undo synced changes to "data" of the last 1h' in report
    server, run = ledger.serve(), ledger.start()
    ask(run, first)
    start = ledger.records()[VOLUME]["commit"]
    ask(run, "add")
    harness.wait_until(lambda: ledger.records()[VOLUME]["commit"] > start)
    kill(server)
    assert None not in [ask(run, "add") for _ in range(20)]
    server = ledger.serve()
    assert finish(run) == (0, "")
    assert ledger.records()[VOLUME]["commit"] > start + 21

    ledger.sign_with('"1h"', '"50ms"')
    run = ledger.start()
    kill(server)
    tell(run, "add\n" * 5000 + "add")
    assert "waiting for the key server" in run.stderr.readline()
    kill(run)
    assert 0 < len(run.stdout.readlines()) < 5000


@pytest.mark.parametrize(
    "options", [["--jail"], ["--policy", "policy.toml"]], ids=["jail", "policy"]
)
def test_a_sandboxed_run_reaches_its_server(ledger, options):
    ledger.project.write({"policy.toml": "[network]\nconnect = []\n"})
    server, run = ledger.serve(), ledger.start(*options)
    ask(run, "fork")
    kill(server)
    ledger.serve(1)
    assert (ask(run, "add"), finish(run)[0]) == (1, 0)


def test_release_keeps_the_files_mode_and_adds_no_key_that_is_none(ledger):
    file = ledger.project / "keyserver.toml"
    file.chmod(0o600)
    assert "allow_simulated = true" in ledger.owner("release", "app.img")
    ledger.sign_with('key = "bank"', 'key = "other"')
    ledger.project.write({"other.key": "no key at all"})
    before, result = file.read_text(), ledger.project.command("keyserver", "release", "app.img")
    assert ("other.key is no key" in result.stderr, file.read_text()) == (True, before)
    assert file.stat().st_mode & 0o777 == 0o600


def test_the_log_has_each_verdict_in_json(ledger):
    server = ledger.serve(0, "--json")
    ledger.refusal("--replica=a")
    run = ledger.start()
    ledger.owner("forget", VOLUME)
    ask(run, "add")
    kill(server)
    log = [json.loads(line) for line in server.stdout]
    verdicts = ["released", "refused", "released", "new-epoch", "superseded"]
    assert [it["verdict"] for it in log] == verdicts
    identity = json.loads(ledger.project.succeed("measure", "--json", "app.img"))
    assert (log[0]["keys"], log[0]["enclave"].items() <= identity.items()) == (["bank"], True)
    assert (log[3]["volume"], log[3]["epoch"], log[3]["version"]) == (VOLUME, 1, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--encrypt=data=bank"], 'the key "bank" must come from a key server'),
        (["--encrypt=data=bank", "--key-server=a:1"], "give both"),
        (["--encrypt=data", "--key-server=a:1"], "nothing needs a key"),
        (["--encrypt=data=a b"], "starts with a letter"),
        (["--key-server=https://a:1"], "no address with a port"),
        (["--key-server-certificate=missing.pem"], "missing.pem"),
    ],
)
def test_init_names_a_mistake_before_it_runs_the_program(project, options, cause):
    result = project.command("init", *options, "touch", "ran")
    assert (cause in result.stderr, (project / "ran").exists()) == (True, False), result
