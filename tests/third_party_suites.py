"""What the runs of suites that others wrote have in common: the verdict, and its counts."""

PASSED = "passed"
COUNTS = "counts of a suite"

PUBLIC_CODE = "PROT_EXEC is refused on a shared mapping, because the host could change the code"
SHARED_SPACE = "clone refuses a process that shares its parent's memory, unless the parent waits"

# The cases of all suites that fail under Ratel, each with its cause.
EXCEPTIONS = {
    "mmap 4 bytes=1M file mprotect": PUBLIC_CODE,
    "sigpipe 10": SHARED_SPACE,
    "vm-rw 4 bytes=1M": SHARED_SPACE,
}


def summary(reports):
    """The lines that end the session: the counts of each part that ran, and their sums."""
    parts = sorted(value for it in reports for name, value in it.user_properties if name == COUNTS)
    sums = {}
    for title, *counts in parts:
        sums.setdefault(title.split()[0], []).append(counts)
    if parts:
        sums["All suites"] = [counts for _, *counts in parts]
    totals = [[title, *map(sum, zip(*rows, strict=True))] for title, rows in sums.items()]
    return [
        f"{title}: {cases:,} cases, {native:,} pass natively, {inside:,} of those under Ratel"
        for title, cases, native, inside in [*parts, *totals]
    ]


def passing(outcomes):
    return [case for case, outcome in outcomes.items() if outcome == PASSED]


def compare_outcomes(title, native, inside, at_least, record_property):
    """Outcomes map a case to PASSED, or to what happened instead.

    Of the cases that pass natively, all but the exceptions must pass inside, and those must fail.
    """
    expected = passing(native)
    failed = {case: inside[case] for case in expected if inside[case] != PASSED}
    record_property(COUNTS, [title, len(native), len(expected), len(expected) - len(failed)])
    for case, outcome in failed.items():
        print(f"--- {case}: {EXCEPTIONS.get(case, 'not a known exception')}\n{outcome}")
    assert sorted(failed) == sorted(EXCEPTIONS.keys() & expected)
    assert len(expected) >= at_least, {c: o for c, o in native.items() if o != PASSED}
