"""CPython's own tests of its Linux interface: a case that passes natively must pass under Ratel."""

import json
import re
import time

import pytest

import harness
from job_runner import PYTHON, job_runners
from third_party_suites import PASSED, compare_outcomes, passing

# The fewest cases that pass natively. More do where the kernel has IPv6, UDP-Lite and the like.
MODULES = {
    "fcntl": 9,
    "mmap": 34,
    "os": 250,
    "posix": 120,
    "pty": 6,
    "resource": 10,
    "select": 6,
    "signal": 48,
    "socket": 350,
    "subprocess": 285,
    "threading": 185,
    "time": 50,
}

NEVER_RUN = [
    # These may ask a name server.
    r"\.(testHostnameRes|testSockName|test_idna|test_getfqdn_filter_localhost)$",
    r"\.test_host_resolution(_bad_address)?$",
    # These address families lead to other machines, or to devices.
    r"\.test_socket\.\w*(Bluetooth|CAN|ISOTP|J1939|QIPCRTR|RDS|TIPC|VSOCK)\w*\.",
    # These try to change the machine.
    r"\.(test_sethostname|test_clock_settime|test_monotonic_settime)$",
]


def list_cases(runner, module):
    names = runner.run([PYTHON, "cpython_cases.py", module], native=True).split()
    return [name for name in names if not any(re.search(rule, name) for rule in NEVER_RUN)]


def run_until_stuck(runner, module, cases):
    """Runs one interpreter until it ends or stalls. Returns the outcomes of the cases it began."""
    names, log = runner.directory / "names", runner.directory / "log"
    names.write_text("\n".join(cases))
    log.unlink(missing_ok=True)
    process = runner.start([PYTHON, "cpython_cases.py", module, names, log])
    while process.poll() is None:
        if time.time() - (log if log.exists() else names).stat().st_mtime > harness.TIMEOUT_SECONDS:
            break
        time.sleep(0.1)
    ending = "hung" if process.returncode is None else f"ended with status {process.returncode}"
    runner.end_processes()

    cut_short = f"the interpreter {ending}\n{process.output()[-2000:]}"
    if not log.exists():
        return dict.fromkeys(cases, f"never started: {cut_short}")
    outcomes = {}
    for case, outcome, detail in map(json.loads, log.read_text().splitlines()):
        outcomes[case] = {"passed": PASSED, "started": cut_short}.get(
            outcome, f"{outcome}: {detail}"
        )
    return outcomes


def run_cases(runner, module, cases):
    """A case that crashes or hangs fails alone: a new interpreter goes on with the rest."""
    outcomes = {}
    while rest := [case for case in cases if case not in outcomes]:
        outcomes |= run_until_stuck(runner, module, rest)
    return outcomes


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", MODULES)
def test_module(name, ratel, environment, record_property):
    module = f"test.test_{name}"
    # Root's run would differ, and could do harm.
    with job_runners(ratel, environment, ordinary_user=True) as runners:
        with runners.native() as runner:
            native = run_cases(runner, module, list_cases(runner, module))
        with runners.under_ratel() as runner:
            inside = run_cases(runner, module, passing(native))
    compare_outcomes(f"CPython {name}", native, inside, MODULES[name], record_property)
