"""What `importlib.metadata` reports for the distribution `ray`."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from skate.version import RAY_VERSION


class RayDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        return f"Metadata-Version: 2.1\nName: ray\nVersion: {RAY_VERSION}\nSummary: skate, as Ray\n"

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[2] / path
