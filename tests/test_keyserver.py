"""`ratel keyserver`, `ratel crypt` and RA-TLS."""

import contextlib
import functools
import hashlib
import json
import os
import select
import signal
import socket
import ssl

import pytest

import harness
import key_server
import services
import signing
from key_relay import relaying
from key_server import running_server

pytestmark = pytest.mark.simulator

READ = "print(read('data/file'))"
LABEL = b"Ratel: a request for keys, no. 1"


@pytest.fixture
def keys(project):
    """The lines of a manifest whose directory `data` has a file under the server's key."""
    project.write({"clear/file": "provisioned"})
    project.succeed("keyserver", "--new")
    project.succeed("crypt", "keygen", "data.key")
    project.succeed("crypt", "encrypt", "--key", "data.key", "clear", "data")
    server = {"address": "127.0.0.1:1", "certificate": "keyserver-certificate.pem"}
    return {"encrypted": [{"path": "data", "key": "data"}], "key_server": server}


@pytest.fixture
def serving(project):
    return functools.partial(key_server.serving, project)


def refusal(project, options, **how):
    result = project.run(READ, options=options, **how)
    assert (result.status, result.stdout) == (125, ""), result
    return result.stderr


def test_files_travel_both_ways_and_between_machines(project, keys, serving):
    project.write({"more/deep/large": bytes(range(256)) * 5000, "more/empty": "", "single": "one"})
    (project / "more/link").symlink_to("deep/large")
    (project / "more/empty").chmod(0o750)
    for source in ["more", "single"]:
        project.succeed("crypt", "encrypt", "--key", "data.key", source, "data")
    keys["key_server"]["keys"] = ["data"]
    identity = project.sign(**keys)
    script = """
        print(open("/dev/attestation/keys/data", "rb").read().hex())
        is_whole = open("data/link", "rb").read() == bytes(range(256)) * 5000
        print(read("data/file"), read("data/single"), is_whole)
        os.rename("data/deep", "data/moved"), write("data/moved/reply", "from inside")
    """
    with serving({"mrenclave": identity["mrenclave"]}) as options:
        output = project.output(script, options=options)
        assert output == (project / "data.key").read_text() + "provisioned one True\n"
        assert (
            project.output(READ, options=options, env={"RATEL_SIM": "machine=2"}) == "provisioned\n"
        )
    project.succeed("crypt", "decrypt", "--key", "data.key", "data", "out")
    project.succeed("crypt", "decrypt", "--key", "data.key", "data/moved/reply", "one")
    assert (project / "one/reply").read_text() == "from inside"
    before, after = (harness.snapshot(project / name) for name in ["more", "out"])
    assert [after[name] for name in ["moved/large", "empty", "link"]] == [
        before[name] for name in ["deep/large", "empty", "link"]
    ]


def test_crypt_replaces_nothing_and_names_each_failure(project, keys):
    def failure(*words):
        result = project.command("crypt", *words)
        assert result.status == 125
        return result.stderr

    assert "will not replace" in failure("keygen", "data.key")
    assert "will not replace" in failure("decrypt", "--key", "data.key", "data", "clear")
    project.write({"other.key": "ab" * 16, "phrase": "correct horse battery staple\n"})
    assert "another key" in failure("decrypt", "--key", "other.key", "data", "out")
    assert "it is text" in failure("decrypt", "--key", "phrase", "data", "out")
    project.write({"data/plain": "x"})
    errors = failure("decrypt", "--key", "data.key", "data", "out")
    assert "plain: it is not encrypted" in errors
    assert harness.snapshot(project / "out") == harness.snapshot(project / "clear")


def test_an_image_moves_its_data_from_one_key_to_the_next(project, keys, serving):
    project.sign(encrypted=["own"])
    project.output("write('own/file', 'once sealed')")
    project.succeed("crypt", "keygen", "next.key")
    files = {"data": "data.key", "next": "next.key"}
    for previous, key in [("mrsigner", "data"), ("data", "next")]:
        entry = {"path": "own", "key": key, "previous_key": previous}
        release = {
            "mrenclave": project.sign(**keys | {"encrypted": [entry]})["mrenclave"],
            "keys": [*files],
        }
        with serving(release, keys=files) as options:
            project.output("", options=options)
        assert project.succeed("crypt", "list", "--key", files[key], "own").endswith(" 11 file\n")
    assert "another key" in project.command("crypt", "list", "--key", "data.key", "own").stderr


def test_keys_go_only_to_the_listed_enclaves(project, keys, serving):
    keys |= {"product_id": 3, "security_version": 2}
    release = {"mrsigner": project.sign(**keys)["mrsigner"], "product_id": 3, "min_version": 2}
    old_platform = {"env": {"RATEL_SIM": "cpusvn=-1"}}
    with serving(release | {"allow_simulated": False}) as options:
        assert "from Ratel's simulator" in refusal(project, options)
    with serving(release | {"allow_tcb": ["outofdate"]}) as options:
        assert project.output(READ, options=options, **old_platform) == "provisioned\n"
    with serving({"mrenclave": "00" * 32}) as options:
        assert "another enclave" in refusal(project, options)
    with serving(release) as options:
        assert project.output(READ, options=options) == "provisioned\n"
        assert "lacks security updates" in refusal(project, options, **old_platform)
        for change, cause in [
            ({"security_version": 1}, "security version, 1, is below 2"),
            ({"product_id": 4}, "another product"),
            ({"debug": True}, "debug enclave"),
            ({"key": signing.new_key(project / "other.pem")}, "another key"),
            ({"encrypted": [{"path": "data", "key": "other"}]}, '"other" is released to nobody'),
        ]:
            project.sign(**(keys | change))
            assert cause in refusal(project, options)
    assert "cannot ask the key server" in refusal(project, options)


def test_an_advisory_is_accepted_only_by_name_or_if_it_is_mitigated(project, keys, serving):
    release = {"mrenclave": project.sign(**keys)["mrenclave"]}
    mitigated, open_to_lvi = ({"env": {"RATEL_SIM": f"cpusvn={level}"}} for level in (5, 6))
    with serving(release) as options:
        assert project.output(READ, options=options, **mitigated) == "provisioned\n"
    with serving(release | {"allow_tcb": ["SWHardeningNeeded"]}) as options:
        cause = refusal(project, options, **open_to_lvi)
        assert 'add ["INTEL-SA-00334"] to `allow_advisories`' in cause
    with serving(release | {"allow_advisories": ["intel-sa-00334"]}) as options:
        assert project.output(READ, options=options, **open_to_lvi) == "provisioned\n"


@pytest.fixture
def rules(project, keys):
    """The text of a server's file that releases the key to the image. Its last line can be cut."""
    mrenclave = project.sign(**keys, security_version=1)["mrenclave"]
    text = (
        "private_key = 'keyserver-key.pem'\nkeys.data = 'data.key'\n[[release]]\nkeys = ['data']\n"
        f"mrenclave = '{mrenclave}'\nallow_simulated = true\nmin_version = 1\n"
    )
    project.write({"keyserver.toml": text})
    return text


def raised(rules):
    return rules.replace("min_version = 1", "min_version = 2")


def test_a_changed_file_holds_from_the_next_request(project, rules):
    with running_server(project) as (_, options):
        assert project.output(READ, options=options) == "provisioned\n"
        before = (project / "keyserver.toml").stat()
        project.write({"keyserver.toml": raised(rules)})
        os.utime(project / "keyserver.toml", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert "security version, 1, is below 2" in refusal(project, options)

        project.write({"new.toml": rules})
        (project / "link").symlink_to("new.toml")
        (project / "link").rename(project / "keyserver.toml")
        assert project.output(READ, options=options) == "provisioned\n"


def test_a_changed_key_holds_from_the_next_request(project, keys, serving):
    keys["key_server"]["keys"] = ["data"]
    release = {"mrenclave": project.sign(key_server=keys["key_server"])["mrenclave"]}
    script = "print(open('/dev/attestation/keys/data', 'rb').read().hex())"
    with serving(release) as options:
        for key in ["ab" * 32 + "\n", "cd" * 32 + "\n"]:
            project.write({"data.key": key})
            assert project.output(script, options=options) == key
        project.succeed("keyserver", "--new", "next.toml")
        (project / "next-key.pem").rename(project / "keyserver-key.pem")
        assert "pins the certificate of another server" in refusal(project, options)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("keyserver.toml", lambda path: path.write_text("keys = ['da"), "keyserver.toml:1:"),
        ("keyserver.toml", lambda path: path.write_text("a = " + "[" * 99_999), "of nesting"),
        ("keyserver.toml", lambda path: path.touch(), "has no `private_key`"),
        ("keyserver.toml", os.mkfifo, "keyserver.toml is a FIFO"),
        ("keyserver.toml", lambda _: None, "cannot read keyserver.toml"),
        ("data.key", lambda path: path.write_text("abc"), "data.key is no key"),
        ("keyserver-key.pem", lambda _: None, "keyserver-key.pem: No such file"),
    ],
    ids=["cut", "nested", "empty", "fifo", "missing", "cut-key", "missing-own-key"],
)
@pytest.mark.by_default("cut", "fifo", "cut-key")
def test_nothing_is_released_until_a_bad_file_is_mended(project, rules, name, damage, cause):
    with running_server(project) as (server, options):
        (project / name).rename(project / "aside")
        damage(project / name)
        for _ in range(2):
            assert "cannot use its files; its log says why" in refusal(project, options)
        (project / "aside").rename(project / name)
        assert project.output(READ, options=options) == "provisioned\n"
        server.kill()
        log = server.stderr.read()
    assert (log.count(cause), log.count("reloaded keyserver.toml")) == (1, 1), log


def test_the_valid_half_of_a_file_releases_nothing(project, rules):
    first, key, last = raised(rules).partition("min_version")
    with running_server(project) as (_, options):
        with (project / "keyserver.toml").open("w") as file:
            print(first, file=file, flush=True)
            assert "cannot use its files" in refusal(project, options)
            file.write(key + last)
        assert "security version, 1, is below 2" in refusal(project, options)


def test_sighup_reloads_and_says_how_it_went(project, rules):
    with running_server(project) as (server, options):
        for text, verdict in [
            (rules, "reloaded keyserver.toml"),
            ("junk", "no key is released"),
            ("junk", "no key is released"),
            (raised(rules), "reloaded keyserver.toml"),
        ]:
            project.write({"keyserver.toml": text})
            server.send_signal(signal.SIGHUP)
            lines = (line for line in server.stderr if "reloaded" in line or "released" in line)
            assert verdict in next(lines)
        assert "security version, 1, is below 2" in refusal(project, options)


def test_a_key_from_a_pipe_outlasts_a_reload(project, rules):
    rules = rules.replace("data.key", "/dev/stdin")
    project.write({"keyserver.toml": raised(rules)})
    with running_server(project, stdin=(project / "data.key").read_text()) as (_, options):
        project.write({"keyserver.toml": rules})
        assert project.output(READ, options=options) == "provisioned\n"


def exchange(options, request):
    host, port = options[1].split(":")
    with socket.create_connection((host, port)) as connection:
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_the_host_cannot_plant_a_key(project, keys, serving):
    release = {"mrenclave": project.sign(**keys)["mrenclave"]}
    project.succeed("keyserver", "--new", "hosts.toml")
    with serving(release, private_key="hosts-key.pem") as options:
        assert "pins the certificate of another server" in refusal(project, options)

    replies = []

    def replay_the_first_answer(frame, is_request):
        replies.extend([] if is_request else [frame])
        return [frame if is_request or len(replies) <= 2 else replies[0]]

    with serving(release) as options, relaying(options[1], replay_the_first_answer) as through:
        assert project.output(READ, options=through) == "provisioned\n"
        assert "not from the server whose certificate" in refusal(project, through)
    assert bytes.fromhex((project / "data.key").read_text()) not in b"".join(replies)


def test_junk_is_refused_without_waiting_for_its_end(project, rules):
    with running_server(project) as (_, options):
        for junk in [b"\x16\3\1", b"\1" * 999, b"\1\x41" + bytes(200_000), b"RATELKS2\xff\xff"]:
            with socket.create_connection(options[1].split(":")) as connection:
                connection.sendall(junk)
                assert b"no request that the server knows" in connection.makefile("rb").read()


def test_silent_strangers_keep_nobody_out(project, rules):
    """The server has too few descriptors for all of them, and drops the oldest."""
    command = ["prlimit", "--nofile=128", project.ratel, "keyserver", "--listen", "127.0.0.1:0"]
    with project.start(command) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        address = server.stderr.readline().split()[-1]
        strangers = [socket.create_connection(address.split(":")) for _ in range(300)]
        for stranger in strangers:
            stack.enter_context(stranger)
        assert project.output(READ, options=["--key-server", address]) == "provisioned\n"
        assert strangers[0].recv(1) == b""
        # The run has not had to wait until they were all dropped.
        assert select.select([strangers[-1]], [], [], 0)[0] == []


def test_the_health_check_follows_the_servers_files(project, rules):
    with running_server(project) as (_, options):
        assert [key_server.health(options[1], it) for it in ["/health", "/"]] == [200, 404]
        project.write({"keyserver.toml": "junk"})
        assert key_server.health(options[1]) == 503
    project.write({"keyserver.toml": "database = 'missing/roots.sqlite'\n" + rules})
    with running_server(project) as (_, options):
        assert key_server.health(options[1]) == 503


@pytest.mark.parametrize("defended", [True, False])
def test_a_program_that_quotes_for_others_gives_no_key_away(
    project, keys, serving, ratel_test_build, defended
):
    project.ratel = ratel_test_build
    identity = project.sign(**keys, env={"RATEL_TEST_DISABLE": "" if defended else "key-requests"})
    certificate = ssl.PEM_cert_to_DER_cert((project / "keyserver-certificate.pem").read_text())
    point = b"\x41" + certificate.split(b"\x03\x42\x00")[1][:65]
    asked = point + point + b"\1\4data"
    script = """
        with open("/dev/attestation/user_report_data", "wb") as file:
            file.write(bytes.fromhex(sys.argv[1]))
        print(open("/dev/attestation/quote", "rb").read().hex())
    """
    with serving({"mrenclave": identity["mrenclave"]}) as options:
        result = project.run(
            script, (LABEL + hashlib.sha256(asked).digest()).hex(), options=options
        )
        quote = bytes.fromhex(result.stdout)
        reply = exchange(options, b"\1" + asked + services.varint(len(quote)) + quote)
    assert (reply[0] == 1, "PermissionError" in result.stderr) == (not defended, defended)


def test_collateral_comes_from_files_or_a_pccs(project, keys, serving):
    identity = project.sign(**keys)
    release = {"mrenclave": identity["mrenclave"]}
    project.sign("quoting.img", plain=["quote"])
    project.output("os.system('cat /dev/attestation/quote > quote')", image="quoting.img")
    project.command("verify", "quote", "--mrenclave", "00" * 32, "--save-collateral", "saved.json")
    collateral = json.loads((project / "saved.json").read_text())
    with serving(release, collateral=["saved.json"]) as options:
        assert project.output(READ, options=options) == "provisioned\n"
        project.write({"saved.json": json.dumps(collateral).replace("OutOfDate", "UpToDate")})
        assert "collateral was altered" in refusal(project, options)

    resources = services.pccs_resources(collateral)
    with (
        services.pccs(resources) as pccs,
        serving(release, pccs=f"http://127.0.0.1:{pccs.server_port}") as options,
    ):
        assert project.output(READ, options=options) == "provisioned\n"
        resources.clear()
        assert "cannot get collateral" in refusal(project, options)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", "releases no key"),
        ("[[release]]\nreplicas = ['a/b']", "starts with a letter"),
        ("[[release]]\nkeys = ['data']", "toml:4:1: this does not say which enclave"),
        ("[[release]]\nkeys = ['data']\nmrsigner = 'HASH'", "`product_id`"),
        ("[[release]]\nkeys = ['date']\nmrenclave = 'HASH'", "did you mean `data`?"),
        ("[[release]]\nmrenclave = 'abc'", "toml:5:13: this is no hash"),
        ("[[release]]\nmin_verison = 1", "did you mean `min_version`?"),
        ("[[release]]\nkeys = ['data']\nmrenclave = 'HASH'", "no address to listen on"),
    ],
)
def test_a_mistake_in_the_servers_file_is_named(project, keys, lines, words):
    start = "private_key = 'keyserver-key.pem'\n[keys]\ndata = 'data.key'\n"
    project.write({"keyserver.toml": start + lines.replace("HASH", "ab" * 32)})
    result = project.command("keyserver")
    assert (result.status, words in result.stderr) == (125, True), result


def test_an_unmodified_server_proves_its_identity(project, start_ratel):
    arguments = ["s_server", "-accept", "127.0.0.1:0", "-naccept", "1", "-rev"]
    arguments += ["-key", "tls/key.pem", "-cert", "tls/certificate.pem"]
    watch = [project.ratel, "init", "--ra-tls", "tls", "openssl", *arguments]

    def certificate_of(process):
        line = next(line for line in process.stdout if line.startswith("ACCEPT"))
        return ssl.get_server_certificate(("127.0.0.1", int(line.split(":")[1])))

    with project.start(watch) as watched:
        certificate_of(watched)
    assert not (project / "tls").exists()
    identity = json.loads(project.succeed("sign", "--json", "--key", project.key, "-o", "app.img"))
    first, second = (
        certificate_of(start_ratel([project / "app.img"], text=True)) for _ in range(2)
    )
    assert not (project / "tls").exists()

    def reasons(certificate, mrenclave=identity["mrenclave"]):
        project.write({"peer": certificate})
        report = project.command(
            "verify", "peer", "--json", "--allow-simulated", "--mrenclave", mrenclave
        )
        return [reason["code"] for reason in json.loads(report.stdout)["reasons"]]

    assert reasons(first) == reasons(second.replace("\n", "\r\n")) == []
    assert reasons(first, "00" * 32) == ["mrenclave"]
    both = [ssl.PEM_cert_to_DER_cert(text) for text in (first, second)]
    first_key, second_key = (der.split(b"\x03\x42\x00")[1][:65] for der in both)
    assert reasons(both[0].replace(first_key, second_key)) == ["certificate-key"]


def test_the_example_runs(ratel, run, tmp_path):
    script = harness.ROOT / "examples" / "secret-service" / "run.sh"
    result = run([script, tmp_path / "demo"], env={"RATEL": str(ratel)})
    assert result.status == 0, result
    assert [line for line in result.stdout.splitlines() if not line.startswith("#")] == [
        "stored",
        "4711",
        "the host finds no 4711",
        "4711",
        "door",
        "version 1 is refused its key",
        "the service ends with 125: the encrypted directory /app/data was changed or damaged",
    ]
