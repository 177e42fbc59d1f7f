"""Tune's own error."""


class TuneError(Exception):
    """An experiment cannot go on, or some of its trials failed."""
