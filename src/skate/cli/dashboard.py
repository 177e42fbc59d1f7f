"""Print a link that signs a browser in to a cluster's dashboard."""

import argparse

from skate.dashboard.launch import sign_in_link
from skate.jobs.server_client import ServerClient
from skate.state.finding import find_address


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="URL|HOST:PORT",
        help="the dashboard's or the cluster's; default: RAY_ADDRESS, or this machine's cluster",
    )


def main(flags: argparse.Namespace) -> int:
    server = ServerClient(find_address(flags.address, clusters_only=True))
    print(sign_in_link(server.get_address(), server.ask("POST", "/api/sign-in-codes")["code"]))
    return 0
