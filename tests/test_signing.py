"""`ratel sign`, `ratel measure`, mistakes in manifests, and what `ratel run` allows an image."""

import hashlib
import json
import os
import shutil

import pytest

import harness
import signing

MINIMAL = 'program = "/bin/true"\n'


def identity(project, *words, **how):
    return json.loads(project.succeed("measure", "--json", *words, **how))


@pytest.mark.both_versions
def test_an_image_runs_and_measure_agrees_with_its_quote(project, sgx):
    signed = project.sign(product_id=7, security_version=3, sgx=int(sgx[1]))
    quote = bytes.fromhex(
        project.output("print(open('/dev/attestation/quote', 'rb').read().hex())")
    )
    measured = identity(project, "app.img")
    assert measured.items() <= signed.items()
    assert (measured["mrenclave"], measured["mrsigner"]) == (
        quote[112:144].hex(),
        quote[176:208].hex(),
    )
    assert (quote[96] & 2, quote[304], quote[306]) == (0, 7, 3)
    assert not measured["debug"]
    assert identity(project, "ratel.toml", "--key", project.key) == measured

    modulus = project.run_anything(["openssl", "rsa", "-in", project.key, "-noout", "-modulus"])
    little_endian = bytes.fromhex(modulus.stdout.split("=")[1])[::-1]
    assert measured["mrsigner"] == hashlib.sha256(little_endian).hexdigest()
    assert f"MRENCLAVE         {measured['mrenclave']}" in project.succeed("measure", "app.img")


def test_the_measurement_depends_on_the_inputs_alone(project, tmp_path):
    project.write({"code/a": "1", "code/b": "2", "data/x": "3"})
    keys = {"trusted": ["."], "encrypted": ["data"]}
    first = project.sign(**keys)["mrenclave"]
    # Neither the image, the manifest's comments, the data nor a file's times count.
    other = shutil.copytree(project.directory, tmp_path / "a" / "longer" / "path")
    os.utime(other / "code/a", (1, 1))
    (other / "data/y").write_text("4")
    (other / "ratel.toml").write_text("# Again\n" + (other / "ratel.toml").read_text())
    project.succeed("sign", other / "ratel.toml", "--key", project.key, "-o", "../b.img")
    assert identity(project, "../b.img")["mrenclave"] == first

    changes = [
        {"arguments": ["-x"]},
        {"environment": {"A": "b"}},
        {"signals": ["SIGHUP"]},
        {"plain": ["log"]},
        {"monitors": {"wrpkru": "log"}},
        {"translator_flags": ["-max_bb_instrs", "9"]},
        {"shared_memory": "public"},
        {"isolate": True},
        {"debug": True},
    ]
    seen = [first, *(project.sign(**keys, **change)["mrenclave"] for change in changes)]
    project.write({"code/b": "3"})
    seen.append(project.sign(**keys)["mrenclave"])
    assert len(set(seen)) == len(seen)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_a_build_in_another_checkout_gives_the_same_measurement(project, tmp_path):
    checkout = tmp_path / "another" / "checkout"
    shutil.copytree(harness.ROOT, checkout, ignore=shutil.ignore_patterns("target", ".git"))
    variables = os.environ | {"CARGO_TARGET_DIR": str(checkout / "target")}
    built = harness.execute(
        ["cargo", "build", "--release", "--locked"], variables, cwd=checkout, timeout=None
    )
    assert built.status == 0, built.stderr
    first = project.sign()
    project.ratel = checkout / "target" / "release" / "ratel"
    assert project.sign() == first


def test_without_a_key_the_users_own_signs(project, tmp_path):
    project.write({"ratel.toml": MINIMAL})
    home = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    first, second = (project.command("sign", "--json", "-o", "a.img", env=home) for _ in range(2))
    path = tmp_path / "config/ratel/signing-key.pem"
    assert f"signing with your own key, {path}, which is new" in first.stderr
    assert f"your own key, {path}\n" in second.stderr
    assert first.stdout == second.stdout
    assert path.stat().st_mode & 0o777 == 0o600


def test_signing_in_two_steps_gives_the_same_image(project):
    project.sign("whole.img")
    project.succeed("sign", "--prepare", "data", "-o", "app.img")
    assert "has no signature yet" in project.run("pass").stderr
    other = signing.new_key(project / "other.pem")
    project.run_anything(
        ["openssl", "rsa", "-in", project.key, "-pubout", "-out", project / "public"]
    )

    def finish(key):
        sign = ["openssl", "dgst", "-sha256", "-sign", key, "-out", "signature", "data"]
        assert project.run_anything(sign).status == 0
        return project.command(
            "sign", "--signature", "signature", "--public-key", "public", "-o", "app.img"
        )

    assert "is not that key's signature" in finish(other).stderr
    assert finish(project.key).status == 0
    assert (project / "app.img").read_bytes() == (project / "whole.img").read_bytes()


def test_keys_as_people_save_them(project):
    expected = project.sign()["mrsigner"]
    convert = ["openssl", "rsa", "-in", project.key]
    older = project.run_anything([*convert, "-traditional"]).stdout
    for text in [older, "\ufeff" + older.replace("\n", " \r\n"), f"A note\n\n{older}\n\n"]:
        project.write({"key.pem": text})
        assert project.sign(key="key.pem")["mrsigner"] == expected
    for command, cause in [
        ([*convert, "-aes128", "-passout", "pass:word"], "under a passphrase"),
        (["openssl", "genrsa", "2048"], "3072 bits with the exponent 3"),
    ]:
        project.write({"key.pem": project.run_anything(command).stdout})
        result = project.command("sign", "--key", "key.pem", "-o", "app.img")
        assert (result.status, cause in result.stderr) == (125, True), result


def test_sign_lists_what_the_host_can_do(project):
    closed = "\n".join(project.sign(host_arguments=False)["host_can"])
    project.write_manifest(
        plain=["out"], host_environment=["MODE"], shared_memory="public", debug=True
    )
    opened = project.succeed("sign", "--key", project.key, "-o", "app.img").split(
        "The host can still:"
    )[1]
    for words in ['"out"', '"MODE"', "shared mappings", "debug", "add arguments"]:
        assert (words in closed, words in opened) == (False, True)


def test_sign_shows_progress_on_a_terminal(project):
    project.write_manifest()
    master, slave = os.openpty()
    project.succeed(
        "sign", "--key", project.key, "-o", "a.img", stderr=slave, env={"TERM": "xterm"}
    )
    os.close(slave)
    assert b"hashing" in os.read(master, 4096)
    os.close(master)


def test_an_image_behind_a_link_finds_its_files(project):
    project.write({"far/away/.keep": "", "file": "found"})
    (project / "app.img").symlink_to("far/away/real.img")
    project.sign(trusted=["file"])
    assert project.output("print(read('file'))") == "found\n"


def test_sign_replaces_only_an_image(project):
    project.write({"ratel.toml": MINIMAL, "notes": "mine"})
    for name in ["notes", "ratel.toml"]:
        assert "is no image" in project.command("sign", "--key", project.key, "-o", name).stderr
    assert (project / "notes").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('trustd = ["/bin"]', "unknown key `trustd`|did you mean `trusted`?"),
        ("Debug = true", "did you mean `debug`?"),
        ('plain = [{ path = "a", hots = "b" }]', "did you mean `host`?"),
        ("zzz = 1", "the keys here are: version, program"),
        ('trusted = "/bin"', "expected a sequence"),
        ('trusted = ["missing"]', 'cannot trust "missing": No such file'),
        ('trusted = ["/proc/cpuinfo"]', "list it in `plain`"),
        ('trusted = ["~/x"]', "no home directory"),
        ('plain = ["/bin/true"]', "listed in two ways"),
        ('plain = ["/bin/true/x"]', "is a file"),
        ('plain = [{ path = "a", key = "k" }]', "only an encrypted directory"),
        ('encrypted = ["ratel.toml"]', "only a directory"),
        ('encrypted = [{ path = "a", key = "mrsinger" }]', 'key server|"mrsigner"'),
        ('signals = ["SIGTREM"]', "did you mean `SIGTERM`?"),
        ('arguments = ["\\u0000"]', "NUL"),
        ('environment = { "A=B" = "c" }', "hold `=`"),
        ('directory = "here"', "absolute path"),
        ('size = "3G"', "the next is 4G"),
        ('size = "1M"', "too small"),
        ("product_id = 65536", "u16"),
        ('monitors = { pkru = "off" }', "`wrpkru`"),
        ('translator_flags = ["-loglevel", "2"]', "-loglevel would show the host|debug = true"),
        ('clients = ["missing.so"]', "cannot load the client"),
        ('encrypted = [{ path = "a", volume = "a" }]', "has a sealing key"),
        ('encrypted = [{ path = "a", rollback_window = "5s" }]', "with a `volume`"),
        ('encrypted = [{ path = "a", rollback_window = "5" }]', 'such as "5s"'),
        ('key_server = { address = [], certificate = "c" }', "HOST:PORT"),
        ('key_server = { address = "x", certificate = "c" }', "HOST:PORT"),
        ('plain = [{ pattern = "*/a" }]', "only the last name"),
        ('plain = [{ pattern = "a", path = "b" }]', "either a `path` or a `pattern`"),
        ("plain = [{ pattern = 'a\\q' }]", "a backslash comes before"),
        ('trusted = [{ pattern = "*.none" }]', "no name matches"),
        ('encrypted = [{ pattern = "a*" }]', "only a whole directory"),
        ('opened_for_writing = ["a"]', "no trusted file"),
        ('base = "missing"', "no directory"),
        ("version = 2", "newer Ratel"),
        ('program = "/bin/false"', "duplicate key"),
        ('plain = ["a"', "`]`"),
    ],
)
def test_a_mistake_is_blamed_on_its_line(project, line, words):
    project.write({"ratel.toml": f"{MINIMAL}\n{line}\n"})
    result = project.command("sign", "--key", project.key, "-o", "app.img")
    assert result.status == 125
    assert result.stderr.startswith("ratel: ratel.toml:3:"), result.stderr
    for part in [f"3 | {line}", "help: ", *words.split("|")]:
        assert part in result.stderr
    assert not (project / "app.img").exists()


@pytest.mark.parametrize("key", ["trusted", "plain", "encrypted", "private", "directories"])
def test_a_path_of_any_length_is_taken_or_refused(project, key):
    for names, status in [(20_000, 125), (2000, 125 if key == "trusted" else 0)]:
        project.write({"ratel.toml": f'{MINIMAL}\n{key} = ["{"/a" * names}"]'})
        result = project.command("measure")
        assert (result.status, "4095 bytes" in result.stderr) == (status, names > 2000)


@pytest.mark.parametrize("defended", [True, False])
def test_a_quote_of_a_nonce_cannot_pass_for_the_tls_certificates(
    project, ratel_test_build, defended
):
    env = project.without(ratel_test_build, "" if defended else "key-requests")
    project.sign(ra_tls=True, env=env)
    project.sign("other.img")
    script = """
        for length in [0, 16, 32, 33]:
            write("/dev/attestation/user_report_data", "x" * length)
            print(attempt(lambda: open("/dev/attestation/quote", "rb").read()[368:432].count(b"x")))
    """
    assert project.output(script).split() == ["0", "16", "EPERM" if defended else "32", "33"]
    assert project.output(script, image="other.img").split() == ["0", "16", "32", "33"]


def test_a_manifest_as_people_save_it(project):
    text = MINIMAL + 'signals = ["SIGTERM"]\nshared_memory = "public"\nplain = ["a/b"]\n'
    respelt = text.replace("SIGTERM", "term").replace("public", "Public")
    seen = set()
    for variant in [text, "\ufeff" + text.replace("\n", "\r\n"), f"\n\n{text.strip()}", respelt]:
        project.write({"ratel.toml": variant})
        seen.add(identity(project)["mrenclave"])
    assert len(seen) == 1
    project.write({"ratel.toml": text.encode("utf-16")})
    assert "is not text in UTF-8" in project.command("measure").stderr


@pytest.mark.parametrize(
    "options",
    [
        "--strace",
        "--stats s",
        "-loglevel 2",
        "-debug",
        "-prof_pcs",
        "-disable_traces",
        "--tool icount",
        "--monitor wrpkru=off",
        "--shared-memory public",
        "--sgx 1",
        "--size 1G",
    ],
)
def test_no_option_weakens_a_release_image(project, options):
    project.sign()
    result = project.run("print('ran')", options=options.split())
    assert (result.status, result.stdout) == (125, "")
    assert "image refuses" in result.stderr


def test_a_debug_image_can_be_traced_and_have_a_client(project):
    project.succeed("client-kit", "kit")
    assert project.run_anything(["make", "-C", project / "kit"]).status == 0
    project.sign(debug=True, clients=["kit/template.so"])
    result = project.run("os.getppid()", options=["--strace", "--stats", "stats.json"])
    assert (result.status, "getppid()" in result.stderr) == (0, True)
    assert json.loads((project / "stats.json").read_text())["syscalls"]["getppid"] == 1


@pytest.mark.parametrize("option", ["--jail", "--confine"])
def test_an_image_runs_in_a_sandbox(project, option, require):
    require([option])
    project.sign(encrypted=["data"])
    script = "write('data/a', 'x'); write('/tmp/b', 'y'); os.system('cat data/a /tmp/b')"
    assert project.output(script, options=[option]) == "xy"


@pytest.mark.skipif(os.path.exists("/dev/sgx_enclave"), reason="this machine has SGX")
@pytest.mark.simulator
def test_a_release_image_never_falls_back_to_the_simulator(project):
    project.sign()
    result = project.run("print('ran')", env={"RATEL_BACKEND": None})
    assert (result.status, result.stdout) == (125, "")
    assert "never falls back" in result.stderr
    project.sign(debug=True)
    assert project.run("print('ran')", env={"RATEL_BACKEND": None}).stdout == "ran\n"


def test_a_changed_image_does_not_run(project):
    project.sign()
    whole = (project / "app.img").read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]

    for changed, cause in [
        (whole[:100_000], "cut short or damaged"),
        (flipped(100_000), "cut short or damaged"),
        (flipped(9), "newer format"),
        (flipped(len(whole) - 2), "not the one that was signed"),
    ]:
        project.write({"app.img": changed})
        result = project.run("print('ran')")
        assert (result.status, result.stdout, cause in result.stderr) == (125, "", True), result


def test_a_name_that_is_an_image_and_a_program_is_refused(project):
    project.sign("true")
    assert "both an image here and the program" in project.command("run", "true").stderr
    assert project.output("print(1)", image="./true") == "1\n"
