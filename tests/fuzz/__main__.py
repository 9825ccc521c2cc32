"""Fuzz for a given time, or replay saved cases."""

import argparse
import itertools
import pickle
import sys
import tempfile
import time
from pathlib import Path

from fuzz import campaign, trial


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--findings", type=Path, default=Path("build/fuzz"), help="where cases are saved")
    parser.add_argument("--replay", type=Path, nargs="+", help="try saved cases in this process, as for a debugger")
    arguments = parser.parse_args()
    if arguments.replay:
        return replay(arguments.replay)
    end = time.monotonic() + 60 * arguments.minutes
    numbers = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())
    counts = campaign.run(arguments.seed, numbers, arguments.findings)
    for kind, count in counts.most_common():
        print(f"{count:8}  {kind}")
    return any(trial.Outcome(kind).is_finding for kind in counts)


def replay(paths):
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        trial.prepare_process(Path(scratch))
        for path in paths:
            outcomes.append(trial.attempt(pickle.loads(path.read_bytes())))
            print(f"{path}: {outcomes[-1].kind}\n{outcomes[-1].details}".strip())
    return any(outcome.is_finding for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
