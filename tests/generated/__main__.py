"""The long run: rounds over all functions, each from the next seed, until the time is up."""

import argparse
import faulthandler
import itertools
import re
import sys
import time
import traceback

from tests.generated import differential, models


def main():
    parser = argparse.ArgumentParser("python -m tests.generated", description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="that of the first round")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--only", default="", metavar="REGEX", help="the functions to test")
    parser.add_argument("--shrink", action="store_true", help="simplify what fails, which is slow")
    options = parser.parse_args()
    names = [name for name in models.recipes_by_function() if re.search(options.only, name)]
    end, failures = time.monotonic() + 60 * options.minutes, []
    faulthandler.enable()
    for runs, (seed, name) in enumerate(
        (s, n) for s in itertools.count(options.seed) for n in names
    ):
        if time.monotonic() > end:
            print(f"{runs} runs, {len(failures)} failed", *failures, sep="\n")
            return bool(failures)
        print(
            command := f"--seed {seed} --only '^{name}$'", flush=True
        )  # the last one, if it crashes
        try:
            differential.run(name, f"{seed} {name}", examples=10, inputs=12, shrinks=options.shrink)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failures.append(command)


if __name__ == "__main__":
    sys.exit(main())
