"""What Linux's driver does to an enclave, as the simulator repeats it, and what that costs."""

import json
import os
import re

import pytest

from harness import WORKLOADS

pytestmark = pytest.mark.simulator

MAP = "mmap(0, {}, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)"


@pytest.mark.parametrize("modes", ["", "racing-faults", "racing-faults,flaky-ioctls"])
def test_a_fault_that_loses_a_race_in_the_driver_is_tried_again(modes, compile_c, compare):
    compare([compile_c(WORKLOADS / "contested_pages.c")], env={"RATEL_SIM": modes})


def test_changes_of_rights_do_not_use_up_the_mappings(attack):
    source = f"""
        int main(void) {{
            char *pages = {MAP.format("70000L << 12")};
            for (char *page = pages; page < pages + (70000L << 12); page += 4096)
                if (mprotect(page, 4096, PROT_READ) || mprotect(page, 4096, 3)) return 1;
            return *pages = 7;
        }}"""
    assert attack(source, "--sgx", "1").status == 7
    # Far fewer than an enclave needs in any case.
    assert "vm.max_map_count" in attack(source, "--sgx", "1", sim="max-map-count=5").stderr


@pytest.mark.parametrize("loss", ["setuid", "chroot", "descriptors", "chroot setuid descriptors"])
def test_children_start_without_access_to_the_device(loss, compile_c, compare, tmp_path):
    if os.geteuid() != 0 and loss != "descriptors":
        pytest.skip("only root can do that")
    (tmp_path / "device").touch(mode=0o600)
    argv = [compile_c(WORKLOADS / "lose_access.c"), *loss.split()]
    for options in [[], ["--jail"]]:
        compare(argv, options, env={"RATEL_SIM": f"device={tmp_path / 'device'}"})


def test_a_subreaper_meets_only_its_own_children(compare):
    script = """if True:
        import ctypes, os
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
        if not (child := os.fork()):
            ctypes.CDLL(None).unshare(0), os._exit(0)
        print(os.wait()[0] == child)
        os.wait()"""
    assert "ChildProcessError" in compare(["python3", "-c", script], status=1).stderr


def test_a_device_that_has_gone_is_named(run_ratel, tmp_path):
    (tmp_path / "device").touch()
    env = {"RATEL_SIM": f"device={tmp_path / 'device'}"}
    result = run_ratel(["python3", "-c", "import os; os.remove('device'); os.fork()"], env=env)
    assert f"cannot open {tmp_path / 'device'} for an enclave" in result.stderr


@pytest.fixture
def costs_of(attack):
    """What running `body` that many more times adds to the totals of a run."""

    def costs_of(body, times, setup=""):
        source = f"int main(void) {{ {setup}; for (long i = 0; i < TIMES; i++) {{ {body}; }} }}"
        runs = [attack(source, flags=[f"-DTIMES={count}"]) for count in (3, 3 + times)]
        assert [run.status for run in runs] == [0, 0], runs
        few, many = (run.stats["run"] for run in runs)
        return {name: many[name] - few[name] for name in few}

    return costs_of


# The start of a process varies by fewer pages than this, with its addresses.
NOISE = 150


@pytest.mark.parametrize("setup", ["", "start((void *(*)(void *))(void *)pause, 0)"])
def test_a_loop_that_maps_and_fills_changes_no_rights(setup, costs_of):
    costs = costs_of(f"munmap(memset({MAP.format('1 << 20')}, 1, 1 << 20), 1 << 20)", 200, setup)
    for kind in ["pages_accepted", "pages_narrowed", "pages_removed"]:
        assert costs[kind] < NOISE, costs


def test_a_scattered_touch_accepts_one_page(costs_of):
    costs = costs_of("pages[i << 17] = 1", 2000, f"char *pages = {MAP.format('1L << 30')}")
    assert costs["pages_accepted"] == pytest.approx(2000, abs=NOISE)


def test_pages_that_wild_touches_add_are_removed(costs_of):
    setup = f"char *pages = {MAP.format('1L << 30')}; munmap(pages, 1L << 30); catch_faults()"
    setup += '; if (!freopen("/dev/null", "w", stdout)) return 1'
    costs = costs_of("TRY(PEEK(pages + (i << 12)), 0)", 1000, setup)
    assert 900 < costs["pages_removed"] < 1000 + NOISE


def test_the_totals_cover_children_even_if_they_are_killed(costs_of):
    child = f"memset({MAP.format('8 << 20')}, 1, 8 << 20), getppid(), raise(SIGKILL)"
    costs = costs_of(f"if (!fork()) {child}; syscall(SYS_wait4, -1, 0, 0, 0)", 2)
    assert costs["pages_accepted"] > 2 * 2048
    assert costs["pages_added"] > 2 * 500 > costs["pages_measured"] > 2 * 10
    assert costs["exits"] > 0


def test_the_manual_has_the_prices_of_the_estimate(run_ratel, pytestconfig):
    page = (pytestconfig.rootpath / "docs/reference/hardware.md").read_text()
    prices = dict(re.findall(r"(?m)^\| `(\w+)` \|.*?\| ([\d.]+) µs \|", page))
    stats = run_ratel(["/bin/true"]).stats
    totals = stats["run"]
    assert totals["pages_accepted"] == stats["pages_accepted"]
    seconds = totals.pop("seconds_on_hardware")
    assert prices.keys() == totals.keys()
    assert seconds == pytest.approx(sum(totals[it] * float(prices[it]) for it in prices) / 1e6)


def test_a_report_has_the_estimate_beside_the_time(profile, run, ratel):
    report, database = profile(["sh", "-c", "/bin/true; /bin/true"])
    assert report["estimate_for_hardware"] > report["run"]["duration"] + 2 * 500 * 7_100
    assert "On hardware, an estimated" in run([ratel, "report", "profile.db"]).stdout
    # As in the profiles of earlier releases.
    database.executescript("DROP TABLE costs")
    older = json.loads(run([ratel, "report", "--json", "profile.db"]).stdout)
    assert (older["costs"], older["estimate_for_hardware"]) == (None, None)
