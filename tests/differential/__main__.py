"""Runs seeds, ranges of seeds and applications in the active configuration, past any failure."""

import argparse
import gc
import logging
import os
import sys
import time
import traceback
import warnings

from tests.differential.agreement import StockIsWrong
from tests.differential.configurations import SETTINGS, command


def cases_of(words):
    for word in words:
        if ":" in word:
            yield from range(*map(int, word.split(":")))
        else:
            yield int(word) if word.isdigit() else word


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help="such as 7, 0:100 or MobileNet")
    cases = list(cases_of(parser.parse_args().cases))
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)

    # The frameworks read those settings as they are imported.
    from tests.differential import applications, generator, runner
    from tests.support import CONFIGURATION

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    failed = False
    for case in cases:
        # Tracing makes millions of objects, and each collection would walk all of them again.
        gc.disable()
        gc.collect()
        gc.freeze()
        program = generator.generate(case) if isinstance(case, int) else case
        started, verdict, report = time.process_time(), "agreed", ""
        try:
            (runner if isinstance(case, int) else applications).check(program)
        except Exception as error:
            verdict = "unsound" if isinstance(error, StockIsWrong) else "failed"
            failed |= verdict == "failed"
            cause = f"{type(error).__name__}: {str(error).strip()[:600]}"
            if len(cases) == 1:
                cause = traceback.format_exc()
            report = f"\n{program}\n{cause}\nagain: {command(CONFIGURATION, case)}"
            report = report.replace("\n", "\n  ")
        print(f"{verdict} {case} in {time.process_time() - started:.1f} s{report}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
