"""The monitors' generated constants are those of the DynamoRIO that is built."""

import re

import harness

API = harness.ROOT / "dynamorio-sgx" / "monitors" / "src" / "dr" / "api.rs"


def test_the_generated_constants_match_the_headers(ratel, run, tmp_path):
    text = API.read_text()
    constants = re.findall(r"^pub const (\w+): u32 = (\d+);$", text, re.MULTILINE)
    assert 0 < len(constants) == text.count("pub const")
    checks = [f'_Static_assert({name} == {value}, "{name}");\n' for name, value in constants]
    (tmp_path / "check.c").write_text('#include "dr_api.h"\n' + "".join(checks))

    assert run([ratel, "client-kit", "."]).status == 0
    result = run(["gcc", "@compile_flags.txt", "-fsyntax-only", "check.c"])
    assert result.status == 0, f"run dynamorio-sgx/monitors/generate-api\n{result.stderr}"
