"""Copy a Python program to a cluster's head and run it there."""

import argparse
import os

from skate.cli import cluster_flags
from skate.launcher import sessions


def add_flags(parser: argparse.ArgumentParser) -> None:
    cluster_flags.add_file(parser)
    cluster_flags.add_command(parser)
    # The only kind of argument that keeps a `--`, up to which options are still ours.
    parser.add_argument(
        "words", nargs=argparse.PARSER, metavar="SCRIPT", help="its arguments follow a --"
    )


def main(flags: argparse.Namespace) -> int:
    script, *words = flags.words
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser("skate submit", allow_abbrev=False)
    cluster_flags.add_file(parser)
    cluster_flags.add_command(parser)
    _, plain = parser.parse_known_args([flags.file, *words[:split]], flags)
    if options := [word.partition("=")[0] for word in plain if word.startswith("-")]:
        raise argparse.ArgumentTypeError(f"unknown option {options[0]}; the program's follow a --")
    if not os.path.isfile(script):
        raise FileNotFoundError(f"{script} is not a file")
    arguments = [*plain, *words[split + 1 :]]
    return cluster_flags.run_command(
        flags, lambda cluster: sessions.send_script(cluster, script, arguments)
    )
