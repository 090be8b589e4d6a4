"""The hardware backend on Linux's own SGX driver, as `linux_sgx/` builds it."""

import json
import os
import re
from pathlib import Path

import pytest

import harness
import linux_sgx
from harness import PROGRAMS, WORKLOADS

pytestmark = [pytest.mark.full, pytest.mark.simulator, pytest.mark.timeout(1200)]

# On SGX1 the driver adds every page, one at a time.
SMALL = ["--size", "256M"]


@pytest.fixture(scope="session")
def kernel(shared_directory):
    if "cpuid_fault" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU cannot make CPUID fault, so none with SGX can be shown")
    with shared_directory("linux-sgx") as directory:
        return linux_sgx.build(directory) | {"RATEL_BACKEND": "sgx", "RATEL_SIM": None}


@pytest.fixture
def on_driver(kernel, sgx, run, run_ratel):
    """Compares a native run with one on the driver, on a CPU that has only that version of SGX."""

    def on_driver(argv, options=(), test_build=False, **variables):
        env = kernel | {"SGX_VERSION": sgx[1]} | variables
        native, inside = run(argv), run_ratel(argv, [*sgx, *SMALL, *options], test_build, env=env)
        assert (inside.stderr, inside.stdout) == (native.stderr, native.stdout)
        assert (inside.status, inside.stats["backend"]) == (native.status, "sgx")

    return on_driver


@pytest.mark.parametrize(
    "name", ["thread_locks", "process_fork", "signal_faults", "memory_protection", "memory_reuse"]
)
def test_programs_run_as_they_do_natively(name, on_driver, compile_c):
    on_driver([compile_c(PROGRAMS / f"{name}.c")])


@pytest.mark.parametrize("options", [[], ["--jail"], ["--aex-notify"]], ids=str)
def test_threads_race_in_the_driver(options, on_driver, sgx, compile_c):
    if sgx[1] == "1" and "--aex-notify" in options:
        pytest.skip("that CPU has no AEX-Notify")
    for _ in range(3):
        on_driver([compile_c(WORKLOADS / "contested_pages.c")], options)


def test_a_confined_enclave_enters_without_the_vdso(on_driver, compile_c):
    program = compile_c(PROGRAMS / "signal_faults.c")
    on_driver([program], ["--confine"], test_build=True, RATEL_TEST_HOST="without-keys")


def test_a_stop_signal_may_restart_an_ioctl(on_driver, compile_c):
    on_driver([compile_c(WORKLOADS / "contested_pages.c")], SGX_RESTARTS="97")


def test_children_start_without_access_to_the_device(on_driver, compile_c):
    losses = ["chroot", "setuid"] * (os.geteuid() == 0)
    on_driver([compile_c(WORKLOADS / "lose_access.c"), *losses, "descriptors"])


def test_a_signed_image_keeps_its_files_encrypted(kernel, sgx, project):
    script = """
        import subprocess, threading
        thread = threading.Thread(target=write, args=["data/file", "a secret"])
        thread.start(), thread.join()
        subprocess.run(["cp", "data/file", "data/copy"], check=True)
        print(read("data/copy"))
    """
    project.init(script, "--encrypt", "data", *sgx, *SMALL)
    assert project.signed_output(env=kernel | {"SGX_VERSION": sgx[1]}) == "a secret\n"
    stored = b"".join(it.read_bytes() for it in (project / "data").iterdir())
    assert (len(stored) > 0, b"secret" in stored) == (True, False)


def test_info_finds_the_hardware_and_the_self_test_passes(kernel, sgx, run, ratel):
    env = kernel | {"SGX_VERSION": sgx[1]}
    info = json.loads(run([ratel, "info", "--json", "--self-test"], env=env, timeout=900).stdout)
    missing = {it["name"] for it in info["hardware"] if not it["ok"]} - {"confinement", "firmware"}
    of_sgx2 = {"cpu-sgx2", "exinfo", "edmm", "aex-notify"}
    assert missing == {"aesmd"} | (of_sgx2 if sgx[1] == "1" else set())
    failed = {it["name"]: it["error"] for it in info["self_test"]["checks"] if not it["ok"]}
    assert failed.keys() == {"quote"}
    assert "aesmd" in failed["quote"]


def test_a_kernel_without_a_vdso_is_named(kernel, run, ratel):
    result = run([ratel, "run", "/bin/true"], env=kernel | {"SGX_VDSO": None})
    assert (result.status, "lacks the vDSO's enclave entry" in result.stderr) == (125, True)


def test_the_simulators_rules_hold_with_the_driver(kernel, shared_directory):
    """Among them is the comparison on random sequences, which runs only with `--backend sgx`."""
    with shared_directory("linux-sgx"):
        tests = linux_sgx.rule_tests()
    env = os.environ | kernel
    # ENCLU is a signal handler here, and not one instruction. That handler cannot block SIGTRAP.
    argv = [tests, "--backend", "sgx", "--skip", "a_sent_sigtrap"]
    result = harness.execute(argv, env, timeout=900)
    assert result.status == 0, result.stdout[-6000:] + result.stderr[-6000:]
    assert re.search(r"differences::\w+ +\.\.\. ok", result.stdout)
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 70


@pytest.mark.parametrize("driver", ["linux", "simulator"])
def test_the_kernels_selftests_pass(driver, kernel, run, tmp_path):
    result = run([linux_sgx.build_selftests(tmp_path)], env=kernel | {"SGX_DRIVER": driver})
    assert "Totals: pass:16 fail:0" in result.stdout, result.stdout[-6000:] + result.stderr
