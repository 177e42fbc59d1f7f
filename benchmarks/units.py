"""Turning a cost (seconds for one operation or byte, or a number of bytes) into text."""


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{number(seconds)} s"
    if seconds >= 1e-3:
        return f"{number(seconds * 1e3)} ms"
    return f"{number(seconds * 1e6)} µs"


def rate(seconds_each: float) -> str:
    return f"{number(1 / seconds_each)}/s"


def bandwidth(seconds_per_byte: float) -> str:
    return f"{number(1e-9 / seconds_per_byte)} GB/s"


def size(byte_count: float) -> str:
    return f"{number(byte_count / 1e6)} MB" if byte_count >= 1e6 else f"{number(byte_count)} B"


def times(factor: float) -> str:
    return f"{number(factor)}x"
