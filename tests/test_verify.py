"""`ratel verify`. The quote from real hardware is the `dcap-qvl` crate's, read in place.
The loader's own tests alter each of its bytes."""

import base64
import json
import os
import ssl
from pathlib import Path

import pytest

import harness
import services

THEN = ["--at", "2025-07-01"]
STATUS = "ConfigurationAndSWHardeningNeeded"
PLUNDERVOLT = ("--allow-advisory", "INTEL-SA-00289")
OTHER = "11" * 32


@pytest.fixture(scope="session")
def sample():
    platform = ["--filter-platform", "x86_64-unknown-linux-gnu"]
    command = ["cargo", "metadata", "--locked", "--format-version", "1", *platform]
    packages = json.loads(harness.execute(command, os.environ, cwd=harness.ROOT).stdout)["packages"]
    (library,) = (package for package in packages if package["name"] == "dcap-qvl")
    return Path(library["manifest_path"]).with_name("sample")


@pytest.fixture
def quote(sample):
    return (sample / "sgx_quote").read_bytes()


@pytest.fixture
def collateral(sample):
    return json.loads((sample / "sgx_quote_collateral.json").read_text())


@pytest.fixture
def verify(ratel, run, tmp_path, quote, collateral):
    """The files `quote` and `collateral` start as the sample's, which the defaults accept."""
    (tmp_path / "quote").write_bytes(quote)
    (tmp_path / "collateral").write_text(json.dumps(collateral))
    own = ["--mrenclave", quote[112:144].hex()]

    def verify(
        *options,
        who=own,
        source=("--collateral", "collateral"),
        at=THEN,
        tcb=STATUS,
        advisories=PLUNDERVOLT,
        **how,
    ):
        allowed = ["--allow-tcb", tcb, *advisories]
        return run([ratel, "verify", "quote", *who, *source, *at, *allowed, *options], **how)

    return verify


@pytest.fixture
def reasons(verify):
    def reasons(*options, **how):
        result = verify("--json", *options, **how)
        report = json.loads(result.stdout)
        assert (result.status, result.stderr) == (int(not report["accepted"]), "")
        assert report["accepted"] == (not report["reasons"])
        return [reason["code"] for reason in report["reasons"]]

    return reasons


def test_the_real_quote_is_accepted(verify, quote):
    result = verify("--json")
    assert (result.status, result.stderr) == (0, "")
    assert json.loads(result.stdout) == {
        "version": 1,
        "accepted": True,
        "reasons": [],
        "quote": {
            "mrenclave": quote[112:144].hex(),
            "mrsigner": quote[176:208].hex(),
            "product_id": 0,
            "security_version": 0,
            "report_data": quote[368:432].hex(),
            "debug": False,
            "aex_notify": False,
            "simulated": False,
            "tcb_status": STATUS,
            "advisories": ["INTEL-SA-00289", "INTEL-SA-00615"],
        },
    }
    assert verify().stdout.startswith("accepted\n")


def test_each_expectation_counts(reasons, quote):
    signer = ["--mrsigner", "0x" + quote[176:208].hex().upper()]
    assert reasons(who=[*signer, "--product-id", "0"], tcb=STATUS.lower()) == []
    assert reasons("--mrenclave", OTHER, "--report-data", quote[368:432].rstrip(b"\0").hex()) == []
    assert reasons(who=["--mrenclave", OTHER]) == ["mrenclave"]
    assert reasons("--mrsigner", OTHER, "--product-id", "0") == ["mrsigner"]
    assert reasons(who=[*signer, "--product-id", "1"]) == ["product-id"]
    assert reasons("--report-data", quote[368:370].hex()) == ["report-data"]
    assert reasons("--min-version", "1", tcb="SWHardeningNeeded") == ["version", "tcb-status"]


def test_a_rejection_says_why_and_what_to_do(verify):
    result = verify(tcb="UpToDate")
    assert result.status == 1
    for part in (
        "rejected: Intel says",
        "change of configuration",
        f"--allow-tcb {STATUS}",
        "00615",
    ):
        assert part in result.stdout


def test_a_status_admits_no_advisory(verify, reasons):
    assert reasons(advisories=[]) == ["advisories"]
    assert "add --allow-advisory INTEL-SA-00289\n" in verify(advisories=[]).stdout
    assert reasons(advisories=["--allow-advisory", "INTEL-SA-00334"]) == ["advisories"]
    assert reasons(advisories=["--allow-advisory", "INTEL-SA-00334,intel-sa-00289"]) == []


@pytest.mark.simulator
@pytest.mark.parametrize(("cpusvn", "expected"), [(5, []), (6, ["advisories"])])
def test_what_ratel_mitigates_needs_no_flag(cpusvn, expected, reasons, run_ratel, tmp_path):
    made = run_ratel(["cat", "/dev/attestation/quote"], env={"RATEL_SIM": f"cpusvn={cpusvn}"})
    (tmp_path / "quote").write_bytes(harness.as_bytes(made.stdout))
    how = {"who": ["--mrenclave", made.stats["mrenclave"]], "source": [], "at": []}
    leave = ["--allow-simulated", "--allow-debug"]
    assert reasons(*leave, tcb="UpToDate", advisories=[], **how) == expected


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ([], ["expired"]),
        (["--at", "2025-06-01"], ["too-early"]),
        (["--at", "1751328000"], []),
        (["--at", "2025-07-19T12:00:00+02:00"], []),
        (["--at", "2025-07-19T12:00:00Z"], ["expired"]),
    ],
)
def test_collateral_holds_for_a_time(time, expected, reasons):
    assert reasons(at=time) == expected


@pytest.mark.parametrize("at", [112, 400, 450, 520, 700, 960, 1020])
def test_an_altered_quote_shows_nothing(at, verify, reasons, quote, tmp_path):
    (tmp_path / "quote").write_bytes(quote[:at] + bytes([quote[at] ^ 1]) + quote[at + 1 :])
    assert reasons() == ["bad-signature"]
    assert json.loads(verify("--json", "--save-collateral", "kept").stdout)["quote"] is None
    assert not (tmp_path / "kept").exists()


def test_bad_collateral_is_told_apart(reasons, collateral, sample, tmp_path):
    collateral["tcb_info"] = collateral["tcb_info"].replace(STATUS, "UpToDate")
    (tmp_path / "collateral").write_text(json.dumps(collateral))
    assert reasons() == ["bad-collateral"]
    other = ["--collateral", sample / "tdx_quote_collateral.json"]
    assert reasons(source=other) == ["wrong-collateral"]


@pytest.mark.simulator
def test_simulated_and_debug_quotes_need_leave(reasons, run_ratel, tmp_path):
    made = run_ratel(["cat", "/dev/attestation/quote"])
    simulated = harness.as_bytes(made.stdout)
    (tmp_path / "quote").write_bytes(simulated)
    how = {"who": ["--mrenclave", made.stats["mrenclave"]], "source": [], "at": []}
    assert reasons(**how) == ["simulated", "debug"]
    assert reasons("--allow-debug", **how) == ["simulated"]
    assert reasons("--allow-simulated", **how) == ["debug"]
    assert reasons("--allow-simulated", "--allow-debug", **how) == []

    # Without its mark, it is held against Intel's root.
    (tmp_path / "quote").write_bytes(simulated.replace(b"RATEL SIMULATION", bytes(16), 1))
    assert reasons("--allow-simulated", "--allow-debug", who=how["who"]) == ["bad-certificate"]


def test_files_may_be_as_people_save_them(reasons, quote, collateral, tmp_path):
    text = json.dumps(collateral, indent=2)
    (tmp_path / "collateral").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "quote").write_text(base64.encodebytes(quote).decode(), "utf-8-sig", newline="\r\n")
    assert reasons() == []


@pytest.mark.parametrize(
    ("files", "how", "cause", "remedy"),
    [
        ({"quote": b""}, {}, "quote is no quote", "name a DCAP quote"),
        ({"quote": b"\3\0\2\0"}, {}, "cut short", "name a DCAP quote"),
        ({"collateral": b"{}"}, {}, "missing field", "--save-collateral"),
        ({"collateral": b'{"version": 2}'}, {}, "has version 2", "newer Ratel"),
        ({}, {"source": ["--collateral", "/dev/zero"]}, "larger than 4 MiB", "name a file"),
        ({}, {"source": []}, "only with its collateral", "--pccs URL"),
        ({}, {"who": []}, "say which you expect", "add --mrenclave"),
        ({}, {"who": ["--mrsigner", OTHER]}, "required", "--product-id"),
        ({}, {"who": ["--mrenclave", "abcd"]}, "--mrenclave", "64 hexadecimal digits, not 4"),
        ({}, {"at": ["--at", "01/07/2025"]}, "--at", "YYYY-MM-DD"),
        ({}, {"advisories": ["--allow-advisory", "289"]}, "--allow-advisory", "INTEL-SA-00334"),
        ({}, {"tcb": "Revoked"}, "--allow-tcb", "OutOfDate"),
    ],
)
def test_what_cannot_be_judged_is_an_error(files, how, cause, remedy, verify, tmp_path):
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    result = verify(**how)
    assert (result.status, result.stdout) == (125, "")
    assert cause in result.stderr
    assert remedy in result.stderr


def test_collateral_is_fetched_and_kept(verify, reasons, collateral, tmp_path):
    resources = services.pccs_resources(collateral)
    with services.pccs(resources) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        assert reasons("--save-collateral", "kept", source=["--pccs", url]) == []
        assert reasons(source=["--pccs", url + "/sgx/certification/v4/"]) == []
        resources["rootcacrl"] = ({}, b"<html>")
        assert "rootcacrl has no revocation list" in verify(source=["--pccs", url]).stderr
        del resources["qe/identity"]
        assert "qe/identity: the answer is 404" in verify(source=["--pccs", url]).stderr
    assert json.loads((tmp_path / "kept").read_text()) == collateral | {"version": 1}
    assert reasons(source=["--collateral", "kept"]) == []


def test_a_pccs_must_have_a_known_certificate(verify, reasons, collateral, run, tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    assert run([*request.split(), "-keyout", "key", "-out", "certificate"]).status == 0
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    with services.pccs(services.pccs_resources(collateral), tls) as server:
        source = ["--pccs", f"https://127.0.0.1:{server.server_port}"]
        refused = verify(source=source)
        assert refused.status == 125
        assert "--pccs-insecure" in refused.stderr
        assert reasons("--pccs-insecure", source=source) == []
        assert reasons(source=source, env={"SSL_CERT_FILE": "certificate"}) == []
