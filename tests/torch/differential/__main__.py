"""Run many draws, and print each wrong result and the count of each outcome."""

import argparse
import collections
import logging
import sys

import torch

from tests.torch.differential.draws import draw_from
from tests.torch.differential.judge import OUTCOMES, SAVING_JOB, WRONG, try_draw
from tests.torch.differential.routes import ROUTES


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torch.differential", description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--route", action="append", choices=ROUTES, help="only this route; may be repeated")
    parser.add_argument("--show", action="append", choices=OUTCOMES, default=[WRONG], help="print these draws too")
    arguments = parser.parse_args()
    routes = arguments.route or list(ROUTES)
    torch.set_num_threads(1)
    logging.getLogger("zckpt").addHandler(logging.NullHandler())

    counts = collections.Counter()
    for seed in range(arguments.start, arguments.start + arguments.draws):
        draw = draw_from(seed)
        verdicts = try_draw(draw, routes)
        counts.update((route, verdict.outcome) for route, verdict in verdicts.items())
        shown = {route: verdict for route, verdict in verdicts.items() if verdict.outcome in arguments.show}
        if shown:
            print(draw)
        for route, verdict in shown.items():
            print(f"  {route}: {verdict.outcome}: {verdict.reason}", flush=True)

    print(" " * 14, *(f"{outcome:>8}" for outcome in OUTCOMES), sep="  ")
    for route in [*routes, SAVING_JOB]:
        print(f"{route:14}", *(f"{counts[route, one]:{max(8, len(one))}}" for one in OUTCOMES), sep="  ")
    return 1 if any(outcome == WRONG for _, outcome in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
