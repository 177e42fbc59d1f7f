"""A driver that makes one change for the head's HTTP server, which is no driver itself.

`python -m skate.serve.command ADDRESS apply|shutdown` reads a config as JSON from its input. If the
change is refused, it prints why and exits with `REFUSED`.
"""

import sys
from typing import Final

import msgspec

from skate.engine import ray
from skate.serve import api
from skate.serve.client import apply_config
from skate.serve.exceptions import RayServeException
from skate.serve.schema import parse_config
from skate.serve.traffic.protocol import NAMESPACE

REFUSED: Final = 3


def main(address: str, action: str) -> int:
    try:
        config = None
        if action == "apply":
            config = parse_config(msgspec.json.decode(sys.stdin.buffer.read()), "The config")
        ray.init(address, namespace=NAMESPACE, log_to_driver=False)
        apply_config(config) if config else api.shutdown()
    except (ValueError, RuntimeError, RayServeException) as error:
        print(error)
        return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
