"""Helpers for the tests of Serve."""

import collections
import http.client
import socket
import threading
import time

from support import PATIENCE, wait_until

import skate as ray
from skate import serve
from skate.serve.client import Client
from skate.serve.traffic.protocol import CONTROLLER, NAMESPACE


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def controller():
    return ray.get_actor(CONTROLLER, namespace=NAMESPACE)


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: __import__("os").getpid()))


def replicas(deployment, app="default"):
    details = Client.find().ask("describe")
    return details["applications"][app]["deployments"][deployment]["replicas"]


def pids(deployment, app="default"):
    return {r["pid"] for r in replicas(deployment, app) if r["state"] == "RUNNING"}


def status_of(deployment, app="default"):
    return serve.status().applications[app].deployments[deployment]


def wait_for_replicas(deployment, count):
    wanted = {"RUNNING": count} if count else {}
    wait_until(lambda: status_of(deployment).replica_states == wanted, f"{count} replicas run")


def fetch(port, path="/"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Traffic:
    """Clients that keep asking, with no retries, and count what they get."""

    def __init__(self, port, clients=2):
        self.answers = collections.Counter()
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._ask, args=(port,)) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.go_on()
        return self

    def __exit__(self, *_):
        self.go_on()
        self._done.set()
        for thread in self._threads:
            thread.join()

    def go_on(self):
        count = sum(list(self.answers.values()))
        wait_until(lambda: sum(list(self.answers.values())) > count + 4, "requests are answered")

    def _ask(self, port):
        while not self._done.is_set():
            try:
                status, body = fetch(port)
                self.answers[body if status == 200 else status] += 1
            except OSError as error:
                self.answers[repr(error)] += 1
            time.sleep(0.002)
