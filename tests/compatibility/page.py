"""Writes the generated part of docs/reference/compatibility.md, for `scripts/test`."""

import harness
from compatibility.table import CASES, EXCEPTIONS, SIGNED_FAILURES

PAGE = harness.ROOT / "docs" / "reference" / "compatibility.md"
BEGIN = "<!-- From here to the end mark, `scripts/test --compatibility` writes this page. -->\n"
END = "<!-- End of the generated part. -->\n"


def passing(programs, failures):
    return f"{sum(program not in failures for program in programs)} of {len(programs)}"


def total(failures):
    programs = [case.program for case in CASES]
    return f"{passing(programs, failures)} ({1 - len(failures) / len(programs):.1%})"


def package_row(package):
    def shown(program):
        if program in EXCEPTIONS:
            return f"~~`{program}`~~"
        return f"`{program}`†" if program in SIGNED_FAILURES else f"`{program}`"

    programs = [case.program for case in CASES if case.package == package]
    counts = [passing(programs, failures) for failures in (EXCEPTIONS, SIGNED_FAILURES)]
    return f"| {package} | {' | '.join(counts)} | {' '.join(map(shown, programs))} |"


def signed_rows():
    by_cause = {}
    for program, failures in SIGNED_FAILURES.items():
        for failure in failures:
            by_cause.setdefault((failure.kind, failure.cause), []).append(f"`{program}`")
    return [
        f"| {kind} | {cause} | {' '.join(names)} |" for (kind, cause), names in by_cause.items()
    ]


def generated_part():
    packages = sorted({case.package for case in CASES})
    lines = [
        "## Debian's programs",
        "",
        f"Each of {len(CASES)} programs from {len(packages)} packages of Debian 12 does a small "
        "job natively and under Ratel, in the simulator. Its output, its exit status and the files "
        "that it leaves must be the same. Output that varies from run to run, such as a pid, is "
        "left out. Links to one file count as one program.",
        "",
        "| How the program runs | Behave as they do natively |",
        "|---|--:|",
        f"| Plain, with `ratel run PROGRAM` | **{total(EXCEPTIONS)}** |",
        f"| Signed, in an encrypted directory | **{total(SIGNED_FAILURES)}** |",
        "",
        "For a signed run, `ratel init --encrypt .` watches the job, and `ratel sign` takes the "
        "manifest unedited. The job's files are then copied into the encrypted directory, the "
        "image runs there, and the files are copied out to be compared.",
        "",
        "[`tests/compatibility/programs.txt`](../../tests/compatibility/programs.txt) has the "
        "jobs. `scripts/test --compatibility` runs all of them both ways on SGX2. `scripts/test` "
        "runs a sample, and `scripts/test --full` adds the plain runs on SGX1.",
        "",
        "### Exceptions in a plain run",
        "",
        "| Program | Cause |",
        "|---|---|",
        *(f"| `{program}` | {cause} |" for program, cause in sorted(EXCEPTIONS.items())),
        "",
        "### Exceptions in a signed run",
        "",
        "| Kind | Cause | Programs |",
        "|---|---|---|",
        *signed_rows(),
        "",
        "### By package",
        "",
        "A struck-out program differs in a plain run. One marked † differs only when signed.",
        "",
        "| Package | Plain | Signed | Programs |",
        "|---|--:|--:|---|",
        *map(package_row, packages),
    ]
    return "\n".join(lines) + "\n"


def current_page():
    before, rest = PAGE.read_text().split(BEGIN)
    _, after = rest.split(END)
    return f"{before}{BEGIN}\n{generated_part()}\n{END}{after}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
