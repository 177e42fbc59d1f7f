"""Joins a reader that knows only this server's URL to control."""

import asyncio
import contextlib

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from skate.dashboard.guard import lacks_token, refusal
from skate.dashboard.head import head_of
from skate.state.tunnel import PATH
from skate.wire import asking
from skate.wire.connection import Connection
from skate.wire.framing import BadFrame, FrameDecoder, frame


async def relay(socket: WebSocket) -> None:
    if lacks_token(socket):
        await socket.send_denial_response(refusal(socket, 403, "This needs the token."))
        return
    try:
        control = await asyncio.to_thread(asking.connect, head_of(socket).address)
    except OSError as error:
        await socket.send_denial_response(refusal(socket, 503, str(error)))
        return
    with contextlib.closing(control):
        control.sock.setblocking(False)
        await socket.accept()
        ways = [asyncio.create_task(way(socket, control)) for way in (_requests, _answers)]
        try:
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for way in ways:
                way.cancel()
            await asyncio.wait(ways)


async def _requests(socket: WebSocket, control: Connection) -> None:
    with contextlib.suppress(BadFrame):
        while data := (await socket.receive()).get("bytes"):
            for request in FrameDecoder().feed(data):
                control.send(request)
            while not control.flush():
                await asyncio.sleep(0.01)


async def _answers(socket: WebSocket, control: Connection) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(control.fd, readable.set)
    try:
        with contextlib.suppress(WebSocketDisconnect):
            while control.read():
                while control.received:
                    await socket.send_bytes(frame(control.received.popleft()))
                readable.clear()
                await readable.wait()
    finally:
        loop.remove_reader(control.fd)


ROUTES = [WebSocketRoute(PATH, relay)]
