"""`/dev/attestation`, and where its quotes come from."""

import json
import struct

import pytest

import services
from harness import as_bytes

D = "/dev/attestation"
PRELUDE = f"""
import errno, os, sys
def read(name): return open("{D}/" + name, "rb").read()
def write(name, data):
    with open("{D}/" + name, "wb") as file: file.write(data)
def fails(action, *args):
    try: action(*args)
    except OSError as error: return errno.errorcode[error.errno]
"""
TESTING = ["--allow-simulated", "--allow-debug"]
# In a REPORT, and 48 bytes further in a quote.
MRENCLAVE, DATA, MAC = slice(64, 96), slice(320, 384), slice(416, 432)


@pytest.fixture
def python(run_ratel):
    def python(script, *options):
        result = run_ratel(["python3", "-S", "-c", PRELUDE + script], options)
        assert (result.status, result.stderr) == (0, "")
        return result

    return python


@pytest.fixture
def shell(run_ratel):
    def shell(script, *options, **how):
        return run_ratel(["sh", "-ec", script], options, **how)

    return shell


@pytest.fixture
def aesmd(tmp_path):
    daemon = services.Aesmd(target=bytes(range(32)).ljust(512, b"\0"))
    with services.on_unix_socket(tmp_path / "aesm", daemon):
        yield daemon


@pytest.mark.parametrize("options", [[], ["--sgx", "1"], ["--jail", "--isolate"]], ids=" ".join)
@pytest.mark.simulator
def test_a_quote_names_the_enclave_and_its_data(options, shell, ratel, run):
    made = shell(f"printf hello >{D}/user_report_data; cat {D}/quote >quote", *options)
    assert (made.status, made.stderr) == (0, "")
    expected = ["--mrenclave", made.stats["mrenclave"], "--report-data", b"hello".hex()]
    checked = run([ratel, "verify", "--json", "quote", *expected, *TESTING])
    assert checked.status == 0, checked
    shown = json.loads(checked.stdout)["quote"]
    assert (shown["simulated"], shown["debug"], shown["tcb_status"]) == (True, True, "UpToDate")


def test_a_report_has_the_data_and_goes_to_the_target(python):
    result = python("""
write("user_report_data", b"\\xff" * 64)
write("user_report_data", b"short")
print(read("attestation_type").hex(), read("my_target_info").hex(), read("report").hex())
write("target_info", read("my_target_info"))
print(read("report").hex(), read("user_report_data").hex())
""")
    kind, target, first, second, data = map(bytes.fromhex, result.stdout.split())
    assert (kind, len(target), len(first)) == (b"dcap", 512, 432)
    assert target[:32] == first[MRENCLAVE] == bytes.fromhex(result.stats["mrenclave"])
    assert first[DATA] == data == b"short".ljust(64, b"\0")
    assert first[:384] == second[:384]
    assert first[MAC] != second[MAC]


def test_each_process_has_its_own_data(python):
    result = python("""
write("user_report_data", b"parent")
if os.fork() == 0:
    print(read("report")[320:326], flush=True)
    write("user_report_data", b"child!")
    os._exit(0)
os.wait()
print(read("report")[320:326])
""")
    assert result.stdout == "b'parent'\n" * 2


def test_data_can_come_in_pieces_but_is_never_cut(python):
    result = python(f"""
fd = os.open("{D}/user_report_data", os.O_WRONLY)
print(os.write(fd, b"ab"), os.writev(fd, [b"c", b"de"]), os.pwrite(fd, b"f", 6))
print(fails(os.write, fd, bytes(60)), fails(write, "report", b""), fails(os.read, fd, 1))
print(read("report")[320:328])
""")
    assert result.stdout == "2 3 1\nEFBIG EACCES EBADF\nb'abcde\\x00f\\x00'\n"


def test_ordinary_tools_see_ordinary_files(shell):
    result = shell(f"""
        find {D} -printf '%M %s %P\\n'
        ls -la {D} >/dev/null
        realpath {D}/keys/../quote {D}/../null
        test -w {D}/target_info -a ! -w {D}/quote -a ! -e {D}/nothing
        dd if={D}/attestation_type bs=1 skip=2 status=none
    """)
    assert (result.status, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "dr-xr-xr-x 0 ",
        "-r--r--r-- 4 attestation_type",
        "dr-xr-xr-x 0 keys",
        "-r--r--r-- 16 keys/_sgx_mrenclave",
        "-r--r--r-- 16 keys/_sgx_mrsigner",
        "-r--r--r-- 512 my_target_info",
        "-r--r--r-- 0 quote",
        "-r--r--r-- 432 report",
        "-rw-rw-rw- 512 target_info",
        "-rw-rw-rw- 64 user_report_data",
        f"{D}/quote",
        "/dev/null",
        "ap",
    ]


def test_sealing_keys_follow_the_measurement_or_the_signer(shell, tmp_path):
    def keys(*options, **how):
        both = as_bytes(
            shell(f"cat {D}/keys/_sgx_mrenclave {D}/keys/*signer", *options, **how).stdout
        )
        assert len(both) == 32
        return both[:16], both[16:]

    (own, signers), (other_own, other_signers) = keys(), keys("--size", "4G")
    assert keys() == (own, signers)
    assert own not in (other_own, signers)
    assert signers == other_signers
    with_other_key = keys(env={"XDG_STATE_HOME": str(tmp_path)})
    assert with_other_key[0] == own
    assert with_other_key[1] != signers


@pytest.mark.parametrize("options", [[], ["--jail"]], ids=" ".join)
def test_aesmd_quotes_a_report_that_is_addressed_to_it(options, aesmd, python):
    script = f"""
os.chdir("/")
write("user_report_data", b"nonce")
write("target_info", {aesmd.target})
print(read("quote").hex(), read("report").hex(), bytes([os.dup(0)]).hex())
"""
    result = python(script, "--aesmd", "aesm", *options)
    quote, report, next_descriptor = map(bytes.fromhex, result.stdout.split())
    assert aesmd.reports == [report]
    assert report[DATA].startswith(b"nonce")
    assert (quote, next_descriptor) == (aesmd.quote_of(report), b"\3")


@pytest.mark.parametrize(
    ("kind", "fields", "cause", "remedy"),
    [
        (services.INIT_QUOTE, {1: 44}, "answered with error 44", "register this machine"),
        (services.QUOTE, {1: 18}, "answered with error 18", "aesmd's log"),
        (services.KEYS, {2: services.key_id(0)}, "no ECDSA key", "ecdsa-plugin"),
        (services.INIT_QUOTE, {2: b"short"}, "malformed", "--aesmd"),
        (services.QUOTE, {2: struct.pack("<432xI", 1)}, "malformed", "--aesmd"),
    ],
    ids=["unregistered", "busy", "epid-only", "short-target", "short-quote"],
)
def test_a_failure_of_aesmd_is_explained(kind, fields, cause, remedy, aesmd, run_ratel):
    aesmd.alter = lambda asked, reply: reply | fields if asked == kind else reply
    result = run_ratel(["cat", f"{D}/quote"], ["--aesmd", "aesm"])
    assert (result.status, result.stdout) == (1, "")
    for part in (cause, remedy, "quote: Input/output error"):
        assert part in result.stderr


def test_a_missing_aesmd_is_explained(run_ratel, tmp_path):
    result = run_ratel(["cat", f"{D}/quote"], ["--aesmd", "absent"])
    assert result.status == 1
    assert f"cannot get a quote from {tmp_path}/absent: No such file" in result.stderr
    assert "help: start the PSW's aesmd" in result.stderr


def test_a_quote_of_another_report_stops_the_enclave(aesmd, run_ratel):
    other = {2: aesmd.quote_of(bytes(432))}
    aesmd.alter = lambda kind, reply: reply | other if kind == services.QUOTE else reply
    result = run_ratel(["cat", f"{D}/quote"], ["--aesmd", "aesm"])
    assert (result.status, result.stdout) == (125, "")
    assert "the host lied: a quote of another report" in result.stderr


def test_an_endless_quote_stops_the_enclave(run_ratel):
    env = {"RATEL_TEST_HOST": "long-quote"}
    result = run_ratel(["cat", f"{D}/quote"], test_build=True, env=env)
    assert (result.status, result.stdout) == (125, "")
    assert "the host lied: a quote past the largest size" in result.stderr


@pytest.mark.parametrize(("off", "outcome"), [(None, "Cannot fork"), ("report-mac", "forked")])
def test_a_programs_report_cannot_make_a_stranger_pass_for_a_child(off, outcome, shell, tmp_path):
    reports = []

    def report_on(stream):
        script = f"exec python3 -S -c '{PRELUDE}\n" + (
            'write("user_report_data", sys.stdin.buffer.read())\n'
            'write("target_info", read("my_target_info"))\n'
            'sys.stdout.buffer.write(read("report"))\''
        )
        honest = {"RATEL_TEST_DISABLE": off}
        reports.append(shell(script, test_build=True, env=honest, stdin=stream.read(64)).stdout)
        return as_bytes(reports[-1])

    env = {"RATEL_TEST_DISABLE": off, "RATEL_TEST_HOST": "other-enclave,report-from=program"}
    with services.on_unix_socket(tmp_path / "program", report_on):
        result = shell("(echo forked); true", test_build=True, env=env)
    assert as_bytes(reports[0])[MRENCLAVE].hex() == result.stats["mrenclave"]
    assert outcome in result.stdout + result.stderr
