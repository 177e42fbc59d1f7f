"""Print a link that signs a browser in to a cluster's dashboard."""

import argparse
import http.client
import urllib.error
import urllib.request

import msgspec

from skate.dashboard.launch import sign_in_link
from skate.dashboard.lookup import find_url
from skate.state.finding import find_address
from skate.wire.tokens import find_token


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="URL|HOST:PORT",
        help="the dashboard's or the cluster's; default: RAY_ADDRESS, or this machine's cluster",
    )


def main(flags: argparse.Namespace) -> int:
    address = find_address(flags.address, clusters_only=True)
    url = address.rstrip("/") if "://" in address else find_url(address)
    request = urllib.request.Request(f"{url}/api/sign-in-codes", method="POST")
    request.add_unredirected_header("Authorization", f"Bearer {find_token().decode('latin-1')}")
    # A proxy that the environment names would see the token.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=30) as response:
            print(sign_in_link(url, msgspec.json.decode(response.read())["code"]))
    except urllib.error.HTTPError as error:
        raise ConnectionError(
            f"{url} refused: {error.read(200).decode(errors='replace')}"
        ) from None
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise ConnectionError(f"No dashboard answers at {url}: {reason}") from None
    return 0
