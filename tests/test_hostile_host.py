"""A host that lies at random, and one that looks for a secret in all that it is given.
`syscall-stubs/tests/marshalling/lying_host.rs` does the former for every row of the table."""

import collections
import hashlib
import re
import shutil
import signal

import pytest

import harness

CLEAN_ENDS = [
    *["host lied", "host could not", "host cannot read", "host gives no descriptor"],
    *["cannot run", "cannot make", "cannot load", "cannot be read"],
    *["not the one that", "has changed since", "the encrypted directory"],
]
KINDS = {"getdents64", "recvmsg", "getsockname", "openat", "FileSteps", "SampleClock", "Stream"}


def names_a_clean_end(messages):
    """The racing writer may garble the last message itself, in the host's own buffer."""
    garbled = (f"{text[:at]}.{text[at + 1 :]}" for text in CLEAN_ENDS for at in range(len(text)))
    return re.search("|".join([*garbled, "[^\n -~]"]), messages, re.DOTALL)


@pytest.mark.parametrize(
    "wanted", [1500, pytest.param(100_000, marks=[pytest.mark.full, pytest.mark.timeout(3600)])]
)
def test_lies_end_in_an_error_or_a_clean_stop(project, compile_c, ratel_test_build, wanted):
    project.ratel = ratel_test_build
    project.write({"trusted": "contents", "plain/file": ""})
    project.sign(encrypted=["sealed"])
    project.output("write('sealed/file', 'contents')")
    # A copy, since a lie about a descriptor's number can lead an `fchmod` to the program's file.
    checker = project / "checker"
    shutil.copy(compile_c(harness.WORKLOADS / "check_results.c", "-static"), checker)
    for name, version in [(1, 1), (2, 2), (3, 2)]:
        keys = {"trusted": ["trusted"], "plain": ["plain"], "encrypted": ["sealed"], "size": "256M"}
        project.sign(f"{name}.img", program=checker, sgx=version, encrypt_pipes=name == 3, **keys)
    shutil.copytree(project / "sealed", project / "whole")
    lies, seed, unclean = collections.Counter(), 0, []
    # The racing writer makes each run differ, so a rare kind may take more seeds.
    while lies.total() < wanted or (KINDS - set(lies) and seed < 1500):
        seed += 1
        image = {0: "1.img", 3: "3.img", 5: "3.img"}.get(seed % 8, "2.img")
        result = project.command(
            "run", "--no-exitless", image, env={"RATEL_TEST_HOST": f"lies={seed}"}
        )
        lies.update(re.findall(r"host: lie (\w+)", result.stderr))
        # The host can damage it for good, and no later run would get as far as the program.
        if "/app/sealed" in result.stderr:
            shutil.rmtree(project / "sealed")
            shutil.copytree(project / "whole", project / "sealed")
        has_stopped = result.status in (125, 126, 127) and names_a_clean_end(result.stderr)
        has_stopped = has_stopped or (
            result.status == -signal.SIGKILL and "host: orders the end" in result.stderr
        )
        # DynamoRIO's report of a fault would show the host its registers.
        if not (result.status == 0 or has_stopped) or re.search(
            "entry accepted|eflags", result.stderr
        ):
            unclean.append((seed, result.status, result.stderr.splitlines()[-4:]))
    assert not unclean, "\n".join(map(str, unclean))
    assert set(lies) >= KINDS


def test_a_secret_reaches_the_host_only_in_a_plain_file(project, ratel_test_build, sgx):
    project.ratel = ratel_test_build
    project.sign(encrypted=["data"], plain=["out"], ra_tls=True, sgx=int(sgx[1]))
    script = """
        import hashlib, mmap, sqlite3, subprocess, threading
        secret = hashlib.sha256(b"seed").hexdigest()
        write("data/file", secret * 999), write("/tmp/" + secret, secret)
        os.symlink(secret, "data/link")
        with sqlite3.connect("data/db") as database:
            database.execute("create table t as select ? as secret", [secret])
        with open("data/file", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            mapping[64:128] = secret.encode()
        os.write(os.memfd_create("memory"), secret.encode())
        write("/dev/null", secret), attempt(os.write, 999, secret.encode())
        os.readv(os.open(sys.executable, os.O_RDONLY), [bytearray(secret.encode() * 99)])
        os.readv(0, [bytearray(secret.encode() * 99)])
        threading.Thread(target=write, args=["data/thread", secret]).start()
        subprocess.run(["cp", "/tmp/" + secret, "data/copy"], env={"SECRET": secret}, check=True)
        os.system("cat data/file >data/again")
        if os.fork() == 0:
            os._exit(read("data/copy") != secret)
        print(os.wait()[1], read("data/again") == secret * 999)
        if sys.argv[1:]:
            write("out", secret)
    """
    secret = hashlib.sha256(b"seed").hexdigest().encode()
    how = {"options": ["--no-exitless"], "env": {"RATEL_TEST_HOST": f"seek={secret[:12].hex()}"}}
    assert project.output(script, **how) == "0 True\n"
    assert "host: found the secret" in project.run(script, "leak", **how).stderr
