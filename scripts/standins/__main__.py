"""Prints the paths of stand-ins for hybrid models, and first writes those that are not yet in EDGESPEC_DEV_CACHE.

A graft is SmolLM2 with recurrent layers added. The others have a published model's shapes and random weights.
"""

import argparse

from scripts.standins.cache import NAMES, stand_in

parser = argparse.ArgumentParser(prog="python -m scripts.standins", description=__doc__)
parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
parser.add_argument("--anew", action="store_true", help="write them even if they are there")
args = parser.parse_args()
for name in args.names:
    print(stand_in(name, args.anew), flush=True)
