"""Runs cases of CPython's test suite, and logs each as it starts and ends.

cpython_cases.py MODULE            prints the names of the module's cases
cpython_cases.py MODULE NAMES LOG  runs those that the file NAMES has
"""

import importlib
import json
import os
import sys
import unittest
from pathlib import Path

from test import support

# By default every resource is allowed, the network among them.
support.use_resources = []
support.verbose = 0


def cases(suite):
    for member in suite:
        yield from cases(member) if isinstance(member, unittest.TestSuite) else [member]


class LoggedResult(unittest.TestResult):
    def __init__(self, log):
        super().__init__()
        self.log = log
        self.pid = os.getpid()

    def record(self, test, outcome, detail=""):
        # A forked child that fails can return into the runner.
        if os.getpid() != self.pid:
            os._exit(1)
        # The log is not kept open, because cases count and close descriptors.
        with open(self.log, "a") as log:
            print(json.dumps([test.id(), outcome, detail]), file=log)

    def startTest(self, test):
        super().startTest(test)
        for earlier in [self.errors, self.failures, self.skipped, self.unexpectedSuccesses]:
            earlier.clear()
        self.record(test, "started")

    def stopTest(self, test):
        super().stopTest(test)
        if not self.wasSuccessful():
            self.record(test, "failed", "".join(text for _, text in self.errors + self.failures))
        elif reasons := [reason for skipped, reason in self.skipped if skipped is test]:
            self.record(test, "skipped", reasons[0])
        else:
            self.record(test, "passed")


def main(module, names=None, log=None):
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module))
    if names is None:
        print(*(case.id() for case in cases(suite)), sep="\n")
    else:
        wanted = set(Path(names).read_text().split())
        chosen = unittest.TestSuite(case for case in cases(suite) if case.id() in wanted)
        chosen.run(LoggedResult(Path(log).absolute()))


main(*sys.argv[1:])
