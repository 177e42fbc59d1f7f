"""How a browser signs in: a link's code works once, and buys a session that may only read.

The token itself never reaches a browser, which sends its cookies to every port of a host. A session
is signed and not stored, so it outlasts a restart of the server and ends when the token changes.
"""

import hmac
import secrets
from typing import Final

CODE_SECONDS: Final = 15 * 60
SESSION_SECONDS: Final = 7 * 24 * 3600


class Sessions:
    def __init__(self, token: bytes, first_code: str, now: float) -> None:
        self._token = token
        self._expiry_of_code = {first_code: now + CODE_SECONDS}
        # Clusters with different tokens, on one host, must not overwrite each other's cookies.
        self.cookie_name = f"skate-session-{self._sign('name')[:8]}"

    def new_code(self, now: float) -> str:
        codes = self._expiry_of_code
        while codes and codes[oldest := next(iter(codes))] <= now:
            del codes[oldest]
        code = secrets.token_hex(16)
        codes[code] = now + CODE_SECONDS
        return code

    def redeem(self, code: str, now: float) -> str | None:
        """Return a session, unless the code is unknown, used or old."""
        if self._expiry_of_code.pop(code, now) <= now:
            return None
        expiry = str(int(now + SESSION_SECONDS))
        return f"{expiry}.{self._sign(expiry)}"

    def is_valid(self, session: str, now: float) -> bool:
        expiry, _, signature = session.partition(".")
        is_ours = hmac.compare_digest(signature.encode(), self._sign(expiry).encode())
        return is_ours and expiry.isdecimal() and now < int(expiry)

    def _sign(self, text: str) -> str:
        return hmac.new(self._token, f"dashboard session {text}".encode(), "sha256").hexdigest()
