"""Linux is the oracle: each program in programs/ must behave under Ratel as it does natively."""

import pytest

from harness import PROGRAMS


@pytest.mark.parametrize(
    "source", sorted([*PROGRAMS.glob("*.c"), *PROGRAMS.glob("*.cc")]), ids=lambda path: path.stem
)
def test_matches_linux(source, compile_c, compare):
    result = compare([compile_c(source)])
    assert result.stdout, "the program printed nothing to compare"
