"""HTTP on LitServe, and on bare ASGI servers, which are the limit. One worker each."""

import os
import signal
import subprocess
import sys
from pathlib import Path

HEADERS = [(b"content-type", b"text/plain"), (b"content-length", b"2")]
LITSERVE = """
import sys, litserve

class Noop(litserve.LitAPI):
    def predict(self, request):
        return "ok"

if __name__ == "__main__":
    server = litserve.LitServer(Noop(api_path="/"), accelerator="cpu")
    server.run("127.0.0.1", int(sys.argv[1]), log_level="error", generate_client_file=False)
"""


async def echo(receive, send):
    pieces = [await receive()]
    while pieces[-1].get("more_body"):
        pieces.append(await receive())
    body = b"".join(piece.get("body", b"") for piece in pieces)
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def app(scope, receive, send):
    if scope["method"] == "POST":
        return await echo(receive, send)
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": b"ok"})


def main():
    from tempfile import TemporaryDirectory

    from measure import run_cases
    from serve_load import MEGABYTE, PORT, await_answer, load, noop_cases

    def large_bodies():
        await_answer(MEGABYTE, MEGABYTE)
        return load(8, MEGABYTE)["each"]

    name = sys.argv.pop(1)
    common = f"serve_peers:app --host 127.0.0.1 --port {PORT} --log-level error --loop uvloop"
    with TemporaryDirectory() as folder:
        (script := Path(folder, "noop.py")).write_text(LITSERVE)
        command, answer, body = {
            "uvicorn": (f"-m uvicorn {common} --lifespan off --no-access-log", b"ok", None),
            "granian": (f"-m granian {common} --interface asginl", b"ok", None),
            "litserve": (f"{script} {PORT}", b'"ok"', b"{}"),
        }[name]
        here = Path(__file__).parent
        server = subprocess.Popen([sys.executable, *command.split()], cwd=here, process_group=0)
        try:
            run_cases(
                **noop_cases(lambda: await_answer(answer, body), body), serve_1mb=large_bodies
            )
        finally:
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
