"""Odd outputs, and files that were damaged, reformatted or made far too large."""

import contextlib
import hashlib
import json
import os
import resource
import shutil
import stat
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness


@pytest.fixture
def command(run, ratel):
    return lambda *words, **how: run([ratel, *words], **how)


def succeeded(result):
    assert result.status == 0, result
    return result.stdout


def failed(result):
    assert (result.status, "help: " in result.stderr) == (125, True), result
    return result.stderr


@pytest.fixture(
    params=[
        ("report profile.db -o {}", "OCALL"),
        ("report profile.db --trace -o {}", "traceEvents"),
        ("init --force -o {} true", "program = "),
        ("policy learn --force -o {} true", "[syscalls]"),
        ("run --stats {} true", "mrenclave"),
    ],
    ids=["report", "trace", "init", "learn", "stats"],
)
def writer(request, command):
    """What runs a command with an output of some name, and words that it writes there."""
    line, words = request.param
    succeeded(command("profile", "-o", "profile.db", "true"))
    return lambda name, **how: command(*line.format(name).split(), **how), words


def test_an_output_goes_through_links(writer, tmp_path):
    write, words = writer
    (tmp_path / "far").mkdir()
    (tmp_path / "out").symlink_to("far/link")
    (tmp_path / "far/link").symlink_to("file")
    for _ in ["to a free name", "to a file"]:
        succeeded(write("out"))
        assert (tmp_path / "out").is_symlink()
        assert (tmp_path / "far/link").is_symlink()
        text = (tmp_path / "far/file").read_text()
        assert words in text
        assert "stale" not in text
        (tmp_path / "far/file").write_text("stale" * 100_000)


def test_an_output_goes_into_a_fifo_or_device(writer, tmp_path):
    write, words = writer
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        succeeded(write("fifo"))
        assert words in reader.read()
        assert (tmp_path / "fifo").is_fifo()

    # Were Ratel wrong, it could not replace a terminal, as it could /dev/null.
    master, terminal = os.openpty()
    (tmp_path / "device").symlink_to(os.ttyname(terminal))
    with ThreadPoolExecutor() as pool, open(master, "rb", buffering=0) as screen:
        shown = pool.submit(read_to_the_end, screen)
        result = write("device")
        os.close(terminal)
        assert (result.status, words in shown.result()) == (0, True), result
    assert (tmp_path / "device").is_symlink()


def read_to_the_end(screen):
    shown = b""
    with contextlib.suppress(OSError):
        while piece := screen.read(4096):
            shown += piece
    return shown.decode()


def test_an_output_goes_to_an_open_descriptor(command, tmp_path):
    succeeded(command("profile", "true"))
    report = succeeded(command("report")).encode()
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    assert succeeded(command("report", "-o", "stdout")).encode() == report
    assert "[syscalls]" in succeeded(command("policy", "learn", "-o", "stdout", "true"))
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"before\n")
        succeeded(command("report", "-o", "stdout", stdout=log))
        log.write(b"after\n")
        succeeded(command("report", "-o", f"/dev/fd/{log.fileno()}", pass_fds=[log.fileno()]))
    assert (tmp_path / "log").read_bytes() == b"before\n" + report + b"after\n" + report
    assert (tmp_path / "stdout").is_symlink()


def test_an_output_that_cannot_be_written_through_is_refused(command, tmp_path):
    succeeded(command("profile", "true"))
    os.mkfifo(tmp_path / "fifo")
    os.mknod(tmp_path / "socket", stat.S_IFSOCK | 0o600)
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "key.pub").symlink_to("absent")
    (tmp_path / "server-key.pem").symlink_to("absent")
    before = harness.snapshot(tmp_path)
    for line, cause in [
        ("report -o fifo", "fifo: it is a FIFO that nothing reads"),
        ("report -o socket", "socket: it is a socket"),
        ("init --force -o folder true", "folder: it is a directory"),
        ("report -o loop", "loop: Too many levels"),
        ("policy learn -o key.pub true", "add --force"),
        ("profile -o fifo true", "will not replace"),
        ("crypt keygen fifo", "will not replace"),
        ("crypt keygen key.pub", "will not replace"),
        ("policy keygen key", "will not replace"),
        ("keyserver --new server.toml", "will not replace"),
    ]:
        assert cause in failed(command(*line.split())), line
    assert harness.snapshot(tmp_path) == before


def test_a_profile_or_an_image_goes_through_a_link(command, signing_key, tmp_path):
    (tmp_path / "ratel.toml").write_text('program = "/usr/bin/true"')
    for name, write, read in [
        ("profile", ["profile", "-o", "profile", "true"], "report"),
        ("image", ["sign", "--key", signing_key, "-o", "image"], "measure"),
    ]:
        (tmp_path / name).symlink_to(f"real-{name}")
        for _ in ["to a free name", "to an earlier one"]:
            succeeded(command(*write))
            assert (tmp_path / name).is_symlink()
            succeeded(command(read, f"real-{name}"))


@pytest.mark.parametrize(("width", "end"), [(76, "\n"), (10_000, "\n"), (30, "\r\n"), (64, " ")])
def test_pem_opens_at_any_line_width(command, run, signing_key, tmp_path, width, end):
    def rewrap(name):
        first, *body, last = (tmp_path / name).read_text().splitlines()
        lines = [first, *textwrap.wrap("".join(body), width), last]
        (tmp_path / name).write_text(end.join(lines))

    shutil.copy(signing_key, tmp_path / "signer")
    succeeded(command("keyserver", "--new"))
    succeeded(command("policy", "keygen", "auditor"))
    (tmp_path / "policy.toml").write_text('audit.key = "auditor.pub"')
    (tmp_path / "ratel.toml").write_text(
        'program = "/usr/bin/true"\nencrypted = [{ path = "data", key = "data" }]\n'
        'key_server = { address = "127.0.0.1:1", certificate = "keyserver-certificate.pem" }'
    )
    succeeded(command("sign", "-o", "app.img", "--prepare", "data-to-sign"))
    succeeded(run(["openssl", "rsa", "-in", "signer", "-pubout", "-out", "signer.pub"]))
    succeeded(run(["openssl", "dgst", "-sign", "signer", "-out", "signature", "data-to-sign"]))
    succeeded(command("run", "--isolate", "--policy", "policy.toml", "--audit", "log", "true"))

    def outcomes():
        for line in [
            "measure --key signer",
            "sign -o app.img --signature signature --public-key signer.pub",
            "policy check policy.toml",
        ]:
            yield succeeded(command(*line.split()))
        log = command("policy", "log", "log", "--key", "auditor", "--mrenclave", "00" * 32)
        assert log.status == 1, log
        yield log.stdout
        assert "releases no key" in failed(command("keyserver"))

    expected = list(outcomes())
    for name in ["signer", "signer.pub", "auditor", "auditor.pub", *tmp_path.glob("*.pem")]:
        rewrap(name)
    assert list(outcomes()) == expected


DIGITS = "00112233445566778899aabbccddeeff"


@pytest.fixture
def decrypt_with(command, tmp_path):
    def decrypt_with(key_file, written_under):
        harness.populate(tmp_path / "in", {"file": "secret", "key": written_under, "try": key_file})
        succeeded(command("crypt", "encrypt", "--key", "in/key", "in/file", "data"))
        return command("crypt", "decrypt", "--key", "in/try", "data", "out")

    return decrypt_with


@pytest.mark.parametrize(
    ("key_file", "cause"),
    [
        (DIGITS.encode("utf-16-le"), "UTF-16"),
        (DIGITS.encode("utf-16-be"), "UTF-16"),
        ((DIGITS * 2 + "\r\n").encode("utf-16"), "UTF-16"),
        (DIGITS + "\u00a0\n", "U+00A0 at offset 32"),
        ("\u200b" + DIGITS, "U+200B at offset 0"),
        ("\ufeff\ufeff" + DIGITS, "U+FEFF at offset 3"),
        (DIGITS + "\0", "U+0000 at offset 32"),
        ("\u00a0".join(textwrap.wrap(DIGITS, 2)).encode("latin-1"), "byte 0xa0 at offset 2"),
        ("0x" + DIGITS, "starts with 0x"),
        (DIGITS + "0\n", "odd number of hexadecimal digits, 33"),
    ],
    ids=ascii,
)
def test_a_damaged_hexadecimal_key_is_not_taken_as_raw(decrypt_with, key_file, cause):
    errors = failed(decrypt_with(key_file, DIGITS))
    assert all(words in errors for words in ["in/try is no key", cause, "in ASCII"]), errors


@pytest.mark.parametrize(
    ("key_file", "key"),
    [
        (f"\ufeff {DIGITS[:7]}\r\n\t{DIGITS[7:].upper()} \r\n", bytes.fromhex(DIGITS)),
        *(
            (raw, raw)
            for raw in [
                bytes(32),
                bytes(range(64)),
                b"\xff\xfe" + hashlib.sha256().digest(),
                b"\xef\xbb\xbf" + hashlib.sha256().digest() + b" \r\n",
            ]
        ),
    ],
    ids=["spaced", "zeros", "counting", "as-if-utf-16", "as-if-utf-8"],
)
def test_a_key_file_gives_its_key(decrypt_with, tmp_path, key_file, key):
    succeeded(decrypt_with(key_file, key.hex()))
    assert (tmp_path / "out/file").read_text() == "secret"


def test_crypt_names_what_it_skips(command, tmp_path):
    succeeded(command("crypt", "keygen", "key"))
    harness.populate(tmp_path / "top", {"deep/file": "kept"})
    (tmp_path / "top/to").mkdir()
    os.mkfifo(tmp_path / "top/deep/fi\nfo")
    os.mknod(tmp_path / "top/socket", stat.S_IFSOCK | 0o600)
    result = command("crypt", "encrypt", "--key", "key", "top", "top/to")
    skipped = ["deep/fi\\nfo: it is a FIFO", "socket: it is a socket", "to: it is the destination"]
    warnings = [f"ratel: warning: skipped top/{rest}" for rest in skipped]
    assert (result.status, result.stderr.splitlines()) == (0, warnings)
    alone = command("crypt", "encrypt", "--key", "key", "top/socket", "other")
    assert "socket: it is a socket" in failed(alone)
    inside = command("crypt", "decrypt", "--key", "key", "top/to", "top/to/out")
    assert "no place for plaintext" in failed(inside)
    succeeded(command("crypt", "decrypt", "--key", "key", "top/to", "out"))
    assert (tmp_path / "out/deep/file").read_text() == "kept"


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))


@pytest.mark.parametrize(
    ("start", "piece", "end", "cause"),
    [
        ("x = [", "1,", "]", "numbers and keys"),
        ("x = [", "'',", "]", "values, separators and lines"),
        ("x = [", "{a=1},", "]", "tables and lists"),
        ("", "[[release]]\n", "", "tables and lists"),
        ("x = ", "[", "", "levels of nesting"),
        ("x = ", "{a=", "", "levels of nesting"),
        ("", "a.", "a = 1", "levels of nesting"),
        ("version = '", "a", "'", "MiB in one value"),
    ],
    ids=ascii,
)
def test_an_enormous_file_of_settings_is_refused(command, tmp_path, start, piece, end, cause):
    path = tmp_path / "large.toml"
    path.write_text(start + piece * (60_000_000 // len(piece)) + end)
    for words in [["measure"], ["policy", "check"], ["keyserver"]]:
        errors = failed(command(*words, path.name, preexec_fn=limit_memory))
        assert ("large.toml:" in errors, cause in errors, len(errors) < 1000) == (True,) * 3
    path.unlink()


@pytest.mark.full
def test_a_manifest_may_list_100_000_paths(command, tmp_path):
    harness.populate(tmp_path / "files", {"0": "x"})
    for number in range(1, 100_000):
        (tmp_path / f"files/{number}").touch()
    lines = "".join(f'    "files/{number}",  # a comment\n' for number in range(100_000))
    (tmp_path / "ratel.toml").write_text(f'program = "/usr/bin/true"\ntrusted = [\n{lines}]\n')
    report = succeeded(command("sign", "--json", "--prepare", "data-to-sign", "-o", "app.img"))
    assert json.loads(report)["trusted_files"] >= 100_000
    shutil.rmtree(tmp_path / "files")


LONG_PATH = "a/" * 20_000 + "a"


@pytest.mark.parametrize(
    ("words", "text", "cause"),
    [
        ("policy check", "files.read = ['@']", "at most 4096 bytes"),
        ("policy check", "network.connect = ['/@']", "at most 4096 bytes"),
        ("policy check", "audit.key = '@'", "File name too long"),
        ("keyserver", "private_key = '@'", "File name too long"),
        ("keyserver", "private_key = 'keyserver-key.pem'\nkeys.a = '@'", "File name too long"),
        ("keyserver", "private_key = 'keyserver-key.pem'\ncollateral = ['@']", "name too long"),
    ],
    ids=ascii,
)
def test_an_over_long_path_in_settings_is_named(command, tmp_path, words, text, cause):
    succeeded(command("keyserver", "--new"))
    (tmp_path / "long.toml").write_text(text.replace("@", LONG_PATH))
    errors = failed(command(*words.split(), "long.toml"))
    assert ("long.toml:" in errors, cause in errors, len(errors) < 1000) == (True,) * 3


def test_a_policy_of_many_deep_paths_is_refused(command, tmp_path):
    paths = [f"/{number}" + "/a" * 2000 for number in range(2000)]
    (tmp_path / "deep.toml").write_text(f"files.deny = {json.dumps(paths)}")
    errors = failed(command("policy", "check", "deep.toml", preexec_fn=limit_memory))
    assert "deep.toml have 4002000 names in all" in errors


def test_an_over_long_path_in_an_option_is_named(command):
    succeeded(command("profile", "true"))
    succeeded(command("crypt", "keygen", "key"))
    for line in [
        "run --root @ true",
        "run --policy @ true",
        "run --stats @ true",
        "run --client @ true",
        "run --tool icount --output @ true",
        "profile -o @ true",
        "report @",
        "report -o @",
        "init -o @ true",
        "measure @",
        "crypt keygen @",
        "crypt encrypt --key @ key out",
        "crypt encrypt --key key @ out",
        "crypt encrypt --key key key @",
        "keyserver @",
        "keyserver --new @",
        "policy learn -o @ true",
        "policy keygen @",
        "client-kit @",
        "man-pages @",
    ]:
        errors = failed(command(*line.replace("@", LONG_PATH).split()))
        assert any(it in errors for it in ["too long", "shorter path", "No such file"]), line


@pytest.mark.parametrize("frames", [1024, 1025, 200_000])
def test_a_profile_with_too_deep_a_stack_is_refused(command, profile, tmp_path, frames):
    _, database = profile(["true"])
    shutil.copy(tmp_path / "profile.db", tmp_path / "sound.db")
    with database:
        stack = json.dumps([1] * frames)
        database.execute(
            "INSERT INTO samples (thread, time, state, stack) VALUES (1, 1, 'program', ?)", [stack]
        )
    for form in ["", "--json", "--html", "--trace", "--diff sound.db"]:
        result = command("report", "profile.db", *form.split())
        if frames <= 1024:
            assert succeeded(result)
        else:
            assert "profile.db: one of its stacks has more than 1024 frames" in failed(result)
            assert result.stdout == ""
