"""A reader's way to control through the head's server, whose port is often the only open one."""

import contextlib
from typing import Final

from skate.exceptions import AuthenticationError
from skate.extras import import_from_extra
from skate.wire.framing import FrameDecoder, frame
from skate.wire.messages import Message, Request
from skate.wire.tokens import find_token

PATH: Final = "/api/reader"


class Tunnel:
    def __init__(self, url: str, shown: str, timeout: float) -> None:
        errors = self._errors = import_from_extra("websockets.exceptions", "default")
        self._exit = contextlib.ExitStack()
        try:
            opening = import_from_extra("websockets.sync.client", "default").connect(
                f"ws{url.removeprefix('http').rstrip('/')}{PATH}",
                # The usual header may be taken by a proxy's own login.
                additional_headers={
                    "X-Ray-Authorization": f"Bearer {find_token().decode('latin-1')}"
                },
                open_timeout=timeout,
                close_timeout=1,
                **dict.fromkeys(("proxy", "compression", "max_size", "ping_interval")),
            )
            self._socket = self._exit.enter_context(opening)
        except errors.InvalidStatus as error:
            status, body = error.response.status_code, bytes(error.response.body)
            kind = AuthenticationError if status in (401, 403) and body else ConnectionError
            reason = body[:200].decode(errors="replace") or "It may not be skate's dashboard."
            raise kind(f"{shown} refused with the status {status}: {reason}") from None
        except errors.InvalidURI as error:
            raise ValueError(f"{shown} is not a dashboard's URL: {error.msg}") from None
        except (OSError, errors.WebSocketException) as error:
            raise ConnectionError(f"No dashboard answers at {shown}: {error}") from None

    def exchange(self, request: Request, timeout: float | None) -> Message | None:
        try:
            self._socket.send(frame(request))
            return FrameDecoder().feed(self._socket.recv(timeout))[0]
        except (TimeoutError, self._errors.ConnectionClosed):
            return None

    def has_ended(self) -> bool:
        return bool(self._socket.state.name != "OPEN")

    def close(self) -> None:
        self._exit.close()
