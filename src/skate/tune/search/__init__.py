"""Search spaces, and the searchers that choose from them."""

from skate.alias.missing import missing_attribute
from skate.tune.search.basic_variant import BasicVariantGenerator
from skate.tune.search.concurrency_limiter import ConcurrencyLimiter
from skate.tune.search.repeater import Repeater
from skate.tune.search.sample import grid_search
from skate.tune.search.searcher import Searcher

__all__ = [
    "BasicVariantGenerator",
    "ConcurrencyLimiter",
    "Repeater",
    "Searcher",
    "create_searcher",
    "grid_search",
]


def create_searcher(search_alg: str, **kwargs: object) -> Searcher:
    from skate.tune.search.hyperopt import HyperOptSearch
    from skate.tune.search.optuna import OptunaSearch

    kinds: dict[str, type] = {
        "variant_generator": BasicVariantGenerator,
        "random": BasicVariantGenerator,
        "optuna": OptunaSearch,
        "hyperopt": HyperOptSearch,
    }
    if search_alg.lower() not in kinds:
        raise ValueError(f"search_alg is {search_alg!r}; use one of {', '.join(kinds)}")
    searcher: Searcher = kinds[search_alg.lower()](**kwargs)
    return searcher


def __getattr__(name: str) -> object:
    missing_attribute(__name__, name)
