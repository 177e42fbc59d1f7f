"""The error of the state API."""


class RayStateApiException(Exception):
    """Some node or process did not respond, so the result would lack its rows."""
