"""Runs a command on a dry GPU: python -m tests.dry_gpu [--mib 4096] -- COMMAND ..."""

import argparse
import os

from tests.dry_gpu import environment

parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
for option in ("--mib", "--capability", "--taken-mib", "--count"):
    parser.add_argument(option, type=int)
parser.add_argument("command", nargs="+")
options = vars(parser.parse_args())
command = options.pop("command")
os.execvpe(command[0], command, os.environ | environment(**options))
