"""What a program can ask of the autoscaler."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from skate.api import options
from skate.autoscaler.records import NAMESPACE, REQUEST_KEY, Request
from skate.experimental.internal_kv import _internal_kv_put
from skate.wire.records import RESOURCE_PARTS, Shape

__all__ = ["request_resources"]


def request_resources(
    num_cpus: int | None = None,
    bundles: Sequence[Mapping[str, float]] | None = None,
    bundle_label_selectors: Sequence[Mapping[str, str]] | None = None,
) -> None:
    """Keep the cluster large enough for this many CPUs and these bundles, whatever runs on it.

    The request stands, also after its program has ended, until the next one replaces it. Call it
    with no arguments to withdraw it. It is not slowed by `upscaling_speed`.
    """
    if num_cpus is not None and not isinstance(num_cpus, int):
        raise TypeError(f"num_cpus must be an int, not {type(num_cpus).__name__}")
    options.check_amount("num_cpus", num_cpus or 0)
    bundles = _list_of_dicts("bundles", bundles)
    selectors = _list_of_dicts("bundle_label_selectors", bundle_label_selectors)
    if bundle_label_selectors is not None and len(selectors) != len(bundles):
        raise ValueError(
            f"There are {len(selectors)} bundle_label_selectors for {len(bundles)} bundles"
        )
    counts = Counter({Shape((("CPU", RESOURCE_PARTS),)): num_cpus or 0})
    for bundle, selector in zip(bundles, selectors or [{}] * len(bundles), strict=True):
        for name, amount in bundle.items():
            if not isinstance(name, str):
                raise TypeError(f"A bundle must have strings as keys, not {name!r}")
            options.check_amount(f"A bundle's {name}", amount)
        options.check_selector("bundle_label_selectors", selector)
        amounts = tuple(sorted(options.in_parts(bundle).items()))
        counts[Shape(amounts, selectors=(tuple(selector.items()),) if selector else ())] += 1
    request = Request(list((+counts).items()))
    _internal_kv_put(REQUEST_KEY, msgspec.json.encode(request), namespace=NAMESPACE)


def _list_of_dicts(name: str, value: Any) -> list[dict[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, list | tuple) or not all(isinstance(item, dict) for item in value):
        raise TypeError(f"{name} must be a list of dicts")
    return list(value)
