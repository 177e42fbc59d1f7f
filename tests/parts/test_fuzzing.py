"""Each parser of our own takes damaged input without a crash: a result, or its one kind of error.

`FUZZ_ROUNDS=1000000 ./run-tests tests/parts/test_fuzzing.py --timeout 0` searches for longer.
"""

import argparse
import contextlib
import os
import random
import socket

import msgspec
import pytest

from skate import requirements
from skate.cli.inspecting import parse_filter
from skate.node import logs
from skate.node.output import OutputPipe
from skate.runtime.folding import Folder
from skate.typed_input import parse_json
from skate.wire import control_messages as c
from skate.wire import handshake, messages, state_messages
from skate.wire.framing import BadFrame, FrameDecoder, frame
from skate.wire.ids import TaskID
from skate.wire.packets import Packed
from skate.wire.records import Job, Shape
from skate.wire.shapes import label_matches
from skate.wire.tcp import parse_address

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 2000))
AWKWARD = [b"\0", b"\xff" * 4, b"\n", b"\r", b"\\\n", b"!" * 1500, b"\x91" * 1500, b"9" * 5000]
AWKWARD += ["²٣\u2028".encode(), b"\xed\xa0\x80", b"[" * 1500, messages.LABEL_MARK]


def damaged(samples, rounds=ROUNDS):
    rng = random.Random(0)
    for _ in range(rounds):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 4)):
            at, other = rng.randrange(len(data) + 1), rng.choice(samples)
            piece = rng.choice([rng.randbytes(1), b"", rng.choice(AWKWARD), other[at : at + 9]])
            data[at : at + rng.choice([0, 1, 1, 5])] = piece
        yield bytes(data)


def accepted(parse, inputs, error):
    """Count what parses. Any other error than the one given fails the test."""
    count = 0
    for data in inputs:
        with contextlib.suppress(error):
            parse(data)
            count += 1
    return count


def texts(*samples):
    return map(os.fsdecode, damaged([sample.encode() for sample in samples]))


def test_frames():
    samples = [
        messages.Hello(Job("space", ["path"], "cwd")),
        messages.Values([(1, b"value"), (2, Packed(b"", (b"buffer",), error="text"))]),
        c.Report(1, True, {"CPU": 1}, [c.Want(Shape((("CPU", 1),)), 2)], {3: 4}),
        state_messages.Survey(1, state_messages.Question("log", text="name")),
    ]
    frames = [frame(message) for message in samples]
    assert 0 < accepted(lambda data: FrameDecoder().feed(data), damaged(frames), BadFrame) < ROUNDS
    # With a length that is right, so that the damage reaches the decoder of the body.
    bodies = (len(body).to_bytes(4) + body for body in damaged([each[4:] for each in frames]))
    assert 0 < accepted(lambda data: FrameDecoder().feed(data), bodies, BadFrame) < ROUNDS


@pytest.mark.parametrize("side", ["server", "dialler"])
def test_no_damaged_handshake_is_accepted(side, monkeypatch):
    role = "reader" if side == "server" else ""
    hello = handshake._Hello(handshake.__version__, handshake._PYTHON, bytes(32), role)
    body = msgspec.msgpack.encode(hello)

    def shake(data):
        with socket.create_connection(listener.getsockname()) as stranger:
            ours = listener.accept()[0]
            stranger.sendall(data)
            stranger.shutdown(socket.SHUT_WR)
            if side == "server":
                handshake.accept(ours, b"token", None)
            else:
                with monkeypatch.context() as patch:
                    patch.setattr(socket, "create_connection", lambda *_: ours)
                    handshake.dial(("stranger", 1), b"token", "reader")

    samples = [handshake._GREETING + bytes([len(body)]) + body + bytes(32)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert accepted(shake, damaged(samples, ROUNDS // 4), ConnectionError) == 0


@pytest.mark.parametrize(
    ("parse", "samples", "error"),
    [
        (parse_address, ["10.0.0.1:6379", "[::1]:80", "head"], ValueError),
        (TaskID.parse, ["ab" * 24], ValueError),
        (parse_filter, ["state=RUNNING", "name!=a=b"], argparse.ArgumentTypeError),
        (lambda text: label_matches("a", text), ["!in(a, b)", "exists()", "a"], ()),
        (lambda text: parse_json(text, dict[str, float], "x"), ['{"CPU": 1.5}'], ValueError),
        (lambda text: Folder().fold(text, 0), ["(f pid=1) a\n(f pid=2) a\n"], ()),
    ],
)
def test_text_that_people_type(parse, samples, error):
    assert accepted(parse, texts(*samples), error) > 0


def test_requirements(tmp_path):
    (tmp_path / "more.txt").write_text("six")
    sample = "numpy>=1 # why\n-r more.txt\n--constraint=more.txt\na \\\n --hash=b"
    parse = lambda text: requirements.expand(text.splitlines(), str(tmp_path))  # noqa: E731
    assert accepted(parse, texts(sample), ValueError) > 0


def test_whatever_a_worker_prints_is_passed_on_logged_and_read_back(tmp_path):
    files, printed = logs.Logs(str(tmp_path / "logs")), []
    reading, writing = os.pipe()
    pipe = OutputPipe(reading, False, lambda output: printed.append(frame(output)), files)
    for data in damaged([messages.LABEL_MARK + b"12 name\nline\n\x1e:task:3\nbar\r"]):
        os.write(writing, data)
        pipe.read()
    os.close(writing)
    pipe.close()
    question = state_messages.Question("log", text="worker-0.out", about=12)
    assert "line\n" in logs.read(*files.reading(question)).text
    assert len(printed) > ROUNDS // 2
