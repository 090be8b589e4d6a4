"""What the runs of suites that others wrote have in common: the verdict, and its counts."""

import sys

PASSED = "passed"

PUBLIC_CODE = "PROT_EXEC is refused on a shared mapping, because the host could change the code"
SHARED_SPACE = "clone refuses a process that shares its parent's memory, unless the parent waits"

# The cases of all suites that fail under Ratel, each with its cause.
EXCEPTIONS = {
    "test.test_mmap.MmapTests.test_access_parameter": PUBLIC_CODE,
    "mmap 4 bytes=1M file mprotect": PUBLIC_CODE,
    "sigpipe 10": SHARED_SPACE,
    "vm-rw 4 bytes=1M": SHARED_SPACE,
}


def passing(outcomes):
    return [case for case, outcome in outcomes.items() if outcome == PASSED]


def compare_outcomes(title, native, inside, at_least, capsys):
    """Outcomes map a case to PASSED, or to what happened instead.

    Of the cases that pass natively, all but the exceptions must pass inside, and those must fail.
    """
    expected = passing(native)
    failed = {case: inside[case] for case in expected if inside[case] != PASSED}
    with capsys.disabled():
        # The stdout of a parallel worker goes nowhere.
        print(
            f"\n{title}: {len(native)} cases, {len(expected)} pass natively,"
            f" {len(expected) - len(failed)} of those under Ratel",
            file=sys.stderr,
        )
    for case, outcome in failed.items():
        print(f"--- {case}: {EXCEPTIONS.get(case, 'not a known exception')}\n{outcome}")
    assert sorted(failed) == sorted(EXCEPTIONS.keys() & expected)
    assert len(expected) >= at_least, {c: o for c, o in native.items() if o != PASSED}
