"""Loading a local HTTP server with `wrk`."""

import functools
import http.client
import json
import socket
import subprocess
import tempfile
import time

from measure import SECONDS

MEGABYTE = b"x" * 10**6
_REPORT = """
done = function(summary, latency)
  local e = summary.errors
  io.write(string.format('\\n{"requests": %d, "seconds": %f, "failed": %d, "p99": %f, "worst": %f}',
    summary.requests, summary.duration / 1e6, e.connect + e.read + e.write + e.status + e.timeout,
    latency:percentile(99) / 1e6, latency.max / 1e6))
end
"""

with socket.create_server(("127.0.0.1", 0)) as _probe:
    PORT = _probe.getsockname()[1]


def fetch(body=None):
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=30)
    try:
        connection.request(
            "POST" if body else "GET", "/", body, {"Content-Type": "application/json"}
        )
        return connection.getresponse().read()
    finally:
        connection.close()


def await_answer(expected, body=None):
    give_up, answer = time.monotonic() + 60, None
    while answer != expected:
        assert time.monotonic() < give_up, f"the answer is still {answer!r:.200}"
        try:
            answer = fetch(body)
        except OSError:
            time.sleep(0.005)


def start_wrk(seconds, connections, body=None):
    """Start `wrk`, and return its process and a function that waits for its figures."""
    script = tempfile.NamedTemporaryFile("w", suffix=".lua")  # noqa: SIM115
    if body:
        script.write(f"wrk.method = 'POST'\nwrk.body = [==[{body.decode()}]==]\n")
        script.write("wrk.headers['Content-Type'] = 'application/json'\n")
    script.write(_REPORT)
    script.flush()
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "30s", "-s", script.name]
    process = subprocess.Popen(
        ["wrk", *options, f"http://127.0.0.1:{PORT}/"], stdout=subprocess.PIPE
    )

    def finish():
        with script:
            return json.loads(process.communicate()[0].splitlines()[-1])

    return process, finish


def load(connections=32, body=None, warm_up=True):
    if warm_up:
        start_wrk(1, connections, body)[1]()
    figures = start_wrk(max(round(SECONDS), 2), connections, body)[1]()
    assert figures["requests"] and not figures["failed"], figures
    return {**figures, "each": figures["seconds"] / figures["requests"]}


def noop_cases(prepare, body=None):
    """The cases of a server that `prepare` makes answer at once."""

    @functools.cache
    def busy():
        prepare()
        return load(body=body)

    return {
        "serve_noop": lambda: busy()["each"],
        "serve_noop_p99": lambda: busy()["p99"],
        "serve_noop_single": lambda: busy() and load(1, body, warm_up=False)["each"],
    }
