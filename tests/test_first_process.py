"""Ratel as process 1 of a container with a read-only root, and the example for Kubernetes."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import harness
from container_images import bundle
from key_server import running_server

EXAMPLE = harness.ROOT / "examples" / "kubernetes"
KUBERNETES_VERSION = "1.35"
CONTAINER = """bwrap --unshare-user --unshare-pid --as-pid-1 --die-with-parent --cap-drop ALL
    --ro-bind / / --proc /proc --dev /dev --dev-bind-try /dev/sgx_enclave /dev/sgx_enclave"""


@pytest.fixture
def start(ratel, environment, tmp_path, run):
    """Gives the container, with process 1's id here as `first`. Only `data` can be written."""
    if run([*CONTAINER.split(), "true"]).status != 0:
        pytest.skip("this machine allows no namespace of processes")
    assert run([ratel, "run", "true"]).status == 0, "this makes the debug key"
    (tmp_path / "data").mkdir()
    started = []

    def start(*words, **variables):
        reader, writer = os.pipe()
        volume = ["--bind", tmp_path / "data", tmp_path / "data", "--info-fd", str(writer)]
        env = {name: value for name, value in environment.items() if value is not None}
        container = subprocess.Popen(
            [*CONTAINER.split(), *volume, ratel, "run", *harness.naming_backend(words, env)],
            env=env | variables,
            cwd=tmp_path,
            pass_fds=[writer],
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )
        started.append(container)
        os.close(writer)
        with open(reader) as info:
            container.first = json.load(info)["child-pid"]
        return container

    yield start
    for container in started:
        with container:
            container.kill()


def ending(container):
    output, messages = container.communicate(timeout=harness.TIMEOUT_SECONDS)
    return container.returncode, output, messages


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_status_is_the_programs(start, script, status):
    assert ending(start("sh", "-c", f"echo $PPID; {script}")) == (status, "1\n", "")


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP"])
def test_a_signal_ends_a_program_that_has_no_handler(start, name):
    container, number = start("sh", "-c", "echo up; exec sleep 1000"), signal.Signals[f"SIG{name}"]
    assert container.stdout.readline() == "up\n"
    os.kill(container.first, number)
    assert ending(container) == (128 + number, "", "")


def test_orphans_are_reaped(start):
    script = "for n in 1 2 3; do (sleep 0.1 &); done | cat; echo ended; read -r _; exit 0"
    container = start("sh", "-c", script)
    assert container.stdout.readline() == "ended\n"
    children = Path(f"/proc/{container.first}/task/{container.first}/children")
    harness.wait_until(lambda: len(children.read_text().split()) == 1)
    assert container.poll() is None
    assert ending(container) == (0, "", "")


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=["plain", "jail"])
def test_workers_drain_after_their_parent_has_died(start, options):
    worker = "trap 'sleep 0.2; echo drained; exit' TERM; sleep 1000 & echo up; wait"
    container = start(*options, "sh", "-c", 'sh -c "$0" & sh -c "$0" & wait', worker)
    assert [container.stdout.readline() for _ in range(2)] == ["up\n"] * 2
    os.kill(container.first, signal.SIGTERM)
    assert ending(container) == (143, "drained\n" * 2, "")


def test_a_mapping_of_an_encrypted_file_is_flushed(start, project, tmp_path):
    project.sign(encrypted=[{"path": "data", "host": "../data"}], signals=["TERM"])
    script = """import mmap, signal
        write("data/file", "." * 100)
        memory = mmap.mmap(os.open("data/file", os.O_RDWR), 0)
        memory[:4] = b"kept"
        print("up")
        signal.pause()"""
    container = start(project / "app.img", *project.script(" " * 8 + script))
    assert container.stdout.readline() == "up\n"
    os.kill(container.first, signal.SIGTERM)
    assert ending(container) == (143, "", "")
    assert project.output("print(read('data/file')[:6])") == "kept..\n"


def stop_during_a_request(container, port):
    slow, quick = (socket.create_connection(("127.0.0.1", port)) for _ in range(2))
    with slow, quick:
        quick.sendall(b"GET / HTTP/1.0\r\n\r\n")
        # Connections are accepted in their order, so a worker has the slow one too.
        assert quick.recv(100).startswith(b"HTTP/1.0 200")
        container.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            container.wait(1)
        slow.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert slow.recv(100).startswith(b"HTTP/1.0 200")
    assert container.wait() == 0


@pytest.mark.simulator
@pytest.mark.usefixtures("in_namespaces")
def test_the_example_finishes_a_request_and_keeps_its_counts(project):
    shutil.copytree(EXAMPLE, project.directory, dirs_exist_ok=True)
    added = {"sign": ["--key", project.key], "release": ["--allow-simulated"]}
    for line in re.findall(r"(?m)^ratel (.*)", (EXAMPLE / "README.md").read_text()):
        words = shlex.split(line, comments=True)
        project.succeed(*words, *(it for word in words for it in added.get(word, [])))
    (project / "volume").mkdir()
    mount = re.search(r"mountPath: (.*)", (EXAMPLE / "deployment.yaml").read_text())[1]
    with running_server(project) as (_, (_, address)):
        variables = {"RATEL_BACKEND": "sim", "RATEL_KEY_SERVER": address, "LISTEN": "127.0.0.1:0"}
        command = bundle(project, "visits.tar", variables, {mount: project / "volume"})
        for earlier in (0, 2):
            with project.start(command) as container:
                try:
                    first = container.stdout.readline() or pytest.fail(container.stderr.read())
                    count, port = map(int, re.findall(r"\d+", first))
                    assert count == earlier
                    stop_during_a_request(container, port)
                finally:
                    container.terminate()
    assert {it.name for it in (project / "volume").iterdir()} == {"ratel-000001", "ratel-root"}


@pytest.mark.full
def test_the_deployment_fits_the_schema_and_asks_for_sgx():
    # Only --full installs these.
    import kubernetes_validate
    import yaml

    deployment, claim = yaml.safe_load_all((EXAMPLE / "deployment.yaml").read_text())
    for resource in (deployment, claim):
        kubernetes_validate.validate(resource, KUBERNETES_VERSION, strict=True)
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert {"sgx.intel.com/enclave", "sgx.intel.com/epc"} <= container["resources"]["limits"].keys()

    container["securityContext"]["readOnlyRoot"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, KUBERNETES_VERSION, strict=True)
