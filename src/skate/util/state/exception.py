"""The errors of the state API."""


class RayStateApiException(Exception):
    """Some node or process did not respond, so the result would lack its rows."""


class ServerUnavailable(RayStateApiException, ConnectionError):
    """There is no cluster, or its head does not answer."""
