"""What the runs of suites that others wrote have in common: the verdict, and its counts."""

import sys

PASSED = "passed"


def passing(outcomes):
    return [case for case, outcome in outcomes.items() if outcome == PASSED]


def judge(title, native, inside, exceptions, at_least, capsys):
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
        print(f"--- {case}: {exceptions.get(case, 'not a known exception')}\n{outcome}")
    assert sorted(failed) == sorted(exceptions.keys() & expected)
    assert len(expected) >= at_least, {c: o for c, o in native.items() if o != PASSED}
