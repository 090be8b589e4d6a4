"""`ratel info`, and the first run on hardware. Obstacles of the CPU's have tests in the driver."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import harness

DEVICE = "touch /dev/sgx_enclave"
AESMD = "/var/run/aesmd/aesm.socket"
BIND = f"import socket; socket.socket(socket.AF_UNIX).bind({AESMD!r})"


def test_text_and_json_agree(run, ratel):
    env = {"RATEL_SIM": "no-pkeys"}
    text = run([ratel, "info"], env=env).stdout
    info = json.loads(run([ratel, "info", "--json"], env=env).stdout)
    assert info["dynamorio"].startswith("11.90")
    assert (info["default_backend"] == "sgx") == Path("/dev/sgx_enclave").exists()
    assert not {check["name"]: check["ok"] for check in info["simulator"]}["protection-keys"]
    for finding in info["hardware"] + info["simulator"]:
        assert finding["description"] in text
        assert finding["ok"] or (finding["remedy"] and finding["remedy"] in text)


@pytest.mark.parametrize(
    ("machine", "name", "remedy"),
    [
        ("true", "device", "Linux 5.11"),
        (DEVICE, "device", None),
        (f"{DEVICE}; chmod 0 /dev/sgx_enclave", "permissions", "usermod -aG"),
        (DEVICE, "permissions", None),
        ("mkdir /dev/sgx_enclave", "permissions", "Is a directory"),
        (f"{DEVICE}; mount -o remount,noexec /dev", "exec-dev", "remount,exec"),
        (DEVICE, "exec-dev", None),
        # A file answers the driver's newer requests with ENOTTY, as an old kernel does.
        (DEVICE, "edmm", "Linux 6.0"),
        (f"mkdir /run/aesmd; touch {AESMD}", "aesmd", "systemctl start aesmd"),
        (f"mkdir /run/aesmd; /usr/bin/python3 -c {shlex.quote(BIND)}", "aesmd", None),
    ],
)
def test_an_obstacle_gets_its_remedy(run, ratel, in_namespaces, machine, name, remedy):
    script = f"""mount -t tmpfs none /dev; mount -t tmpfs none /run; {machine}
        exec setpriv --bounding-set=-all "$0" info --json"""
    result = run([*in_namespaces, "sh", "-ec", script, ratel])
    [finding] = [it for it in json.loads(result.stdout)["hardware"] if it["name"] == name]
    assert finding["ok"] == (remedy is None)
    assert finding["ok"] or remedy in finding["remedy"]


def test_an_interrupted_self_test_leaves_nothing(ratel, environment, tmp_path):
    env = {name: value for name, value in environment.items() if value} | {"TMPDIR": tmp_path}
    with subprocess.Popen([ratel, "info", "--self-test"], env=env) as process:
        harness.wait_until(lambda: any(tmp_path.iterdir()))
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [])


def test_the_self_test_tries_a_signed_image(run, ratel):
    result = run([ratel, "info", "--self-test"], env={"TMPDIR": "."})
    assert result.status == 0, result
    passed = re.findall(r"(?m)^  passed  (\w+)", result.stdout)
    assert passed == ["signing", "threads", "faults", "growth", "fork", "sealing", "quote"]


@pytest.mark.simulator
def test_a_self_test_that_fails_says_why(run, ratel, tmp_path):
    result = run([ratel, "info", "--self-test", "--json", "--aesmd", "absent"])
    report = json.loads(result.stdout)["self_test"]
    assert (result.status, report["passed"]) == (1, False)
    [failed] = [check for check in report["checks"] if not check["ok"]]
    assert (failed["name"], "absent" in failed["error"]) == ("quote", True)


def test_hardware_gets_the_same_suites_but_for_the_simulators_own(run):
    def collected(backend):
        options = ["--collect-only", "-q", "-p", "no:cacheprovider", "--backend", backend]
        files = [f"tests/test_{name}.py" for name in ("programs", "signing")]
        listing = run([sys.executable, "-m", "pytest", *options, *files], cwd=harness.ROOT).stdout
        return set(re.findall(r"(?m)^tests/\S+::(.*)", listing))

    simulated, real = collected("sim"), collected("sgx")
    assert len(real) > 100
    assert simulated ^ real == {"test_a_release_image_never_falls_back_to_the_simulator"}
