"""Polls control and the provider, and carries out what the fleet decides.

Only the main thread touches the fleet. Whatever may block runs on another, and sends back what to
tell it, so a slow provider delays nothing but its own machines.
"""

import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final, NoReturn

import msgspec

from skate.autoscaler import records
from skate.autoscaler.config import read_config
from skate.autoscaler.fleet import Fleet
from skate.autoscaler.plan import Removal
from skate.autoscaler.providers import LaunchError, Machine, Provider, provider_class
from skate.state.reader import Reader

# The pause between plans: longer than nodes take to report a change, and longer still where a
# snapshot is large, so that control spends little of its time on them.
_SHORTEST_PAUSE: Final = 0.15
_LONGEST_PAUSE: Final = 0.9
_SHORTEST_REPORT_GAP: Final = 0.5
_CALLS_AT_ONCE: Final = 10

_log = logging.getLogger("skate")


class Autoscaler:
    def __init__(self, address: str, config_path: str) -> None:
        self._address = address
        self._path = os.path.expanduser(config_path)
        self._file_stamp = self._stamp()
        self._fleet = Fleet(read_config(self._path))
        self._reader = Reader(address)
        self._provider: Provider | None = None
        self._news: queue.SimpleQueue[Callable[[float], None]] = queue.SimpleQueue()
        self._listing_is_due = threading.Event()
        self._launchers = ThreadPoolExecutor(_CALLS_AT_ONCE, "launch")
        self._removers = ThreadPoolExecutor(_CALLS_AT_ONCE, "remove")
        self._problems: dict[str, str] = {}
        self._reported: records.Report | None = None
        self._logged: records.Decision | None = None
        # The time of day, but never set back.
        self._epoch = time.time() - time.monotonic()

    def run(self) -> NoReturn:
        threading.Thread(target=self._keep_listing, daemon=True).start()
        while True:
            began = time.monotonic()
            try:
                self._step_safely()
                self._report()
                self._set_problem("control", "")
            except ConnectionError as error:
                self._set_problem("control", str(error))
            cost = time.monotonic() - began
            time.sleep(min(max(10 * cost, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _step_safely(self) -> None:
        """Nothing would start the process again, and the next snapshot may be harmless."""
        try:
            self._step()
            self._set_problem("plan", "")
        except ConnectionError:
            raise
        except Exception as error:
            self._set_problem("plan", f"Cannot plan: {_describe(error)}", error)

    def _step(self) -> None:
        if not self._reported:
            self._resume()
        self._reload()
        with contextlib.suppress(queue.Empty):
            while True:
                self._news.get_nowait()(self._now())
        # Without a listing, every machine would seem to be missing.
        provider, is_listed = self._provider, self._problems.get("provider") == ""
        if is_listed and provider and provider.config is self._fleet.config:
            load, requested = self._reader.load(), records.read_request(self._reader)
            launches, removals = self._fleet.decide(load, requested, self._now())
            for machine in launches:
                self._launchers.submit(self._launch, provider, machine)
            for removal in removals:
                self._removers.submit(self._remove, provider, removal)

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _resume(self) -> None:
        if (earlier := records.read_report(self._reader)) and not self._fleet.decisions:
            self._fleet.decisions += earlier.decisions
            self._logged = earlier.decisions[-1] if earlier.decisions else None

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = os.stat(self._path)
        except OSError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _reload(self) -> None:
        if (stamp := self._stamp()) == self._file_stamp:
            return
        self._file_stamp = stamp
        try:
            old, new = self._fleet.config, read_config(self._path)
            if (new.cluster_name, new.provider["type"]) != (old.cluster_name, old.provider["type"]):
                raise ValueError("another cluster_name or provider would abandon the machines")
            self._fleet.follow(new)
            self._set_problem("file", "")
            self._listing_is_due.set()
        except (OSError, ValueError) as error:
            self._set_problem("file", f"The changed file is not in use: {error}")

    def _report(self) -> None:
        decisions = list(self._fleet.decisions)
        known = [index for index, each in enumerate(decisions) if each is self._logged]
        for self._logged in decisions[known[0] + 1 if known else 0 :]:
            _log.info("%s: %s", self._logged.action, self._logged.reason)
        last, now = self._reported, time.time()  # Readers compare it with their own clocks.
        if last and 0 <= now - last.time < _SHORTEST_REPORT_GAP:
            return
        report = self._fleet.report(list(filter(None, self._problems.values())), now)
        if (
            not last
            or abs(now - last.time) > records.REPORT_SECONDS
            or msgspec.structs.replace(report, time=last.time) != last
        ):
            self._reader.kv_put(records.REPORT_KEY, msgspec.json.encode(report), records.NAMESPACE)
            self._reported = report

    def _set_problem(self, part: str, text: str, cause: Exception | None = None) -> None:
        if text and text != self._problems.get(part):
            _log.warning("%s", text, exc_info=cause)
        self._problems[part] = text

    # ---- On other threads

    def _keep_listing(self) -> None:
        while True:
            self._listing_is_due.clear()
            config, asked_at, pause = self._fleet.config, self._now(), Provider.poll_seconds
            try:
                if not self._provider or self._provider.config is not config:
                    self._provider = provider_class(config.provider["type"])(config, self._address)
                pause = self._provider.poll_seconds
                self._news.put(partial(self._on_listed, self._provider.machines(), asked_at))
            except Exception as error:
                self._news.put(partial(self._on_not_listed, _describe(error)))
            time.sleep(_SHORTEST_PAUSE)
            self._listing_is_due.wait(pause - _SHORTEST_PAUSE)

    def _on_listed(self, machines: list[Machine], asked_at: float, now: float) -> None:
        self._fleet.listed(machines, asked_at, now)
        self._set_problem("provider", "")

    def _on_not_listed(self, error: str, _: float) -> None:
        self._set_problem("provider", f"Cannot list the machines: {error}")

    def _launch(self, provider: Provider, machine: Machine) -> None:
        error = _attempt(provider.launch, machine.id, machine.node_type)
        self._tell(self._fleet.launched, machine, error)
        if error:
            self._tell(self._fleet.terminated, machine, _attempt(provider.terminate, machine.id))

    def _remove(self, provider: Provider, removal: Removal) -> None:
        machine = removal.machine
        if removal.node_id:
            try:
                with Reader(self._address) as reader:
                    refusal = reader.drain(removal.node_id)
            except Exception as error:
                refusal = f"could not be asked to drain: {_describe(error)}"
            if refusal:
                self._tell(self._fleet.refused, machine, refusal)
                return
        self._tell(self._fleet.terminated, machine, _attempt(provider.terminate, machine.id))

    def _tell(self, note: Callable[[str, str, float], None], machine: Machine, text: str) -> None:
        at = self._now()
        self._news.put(lambda _: note(machine.id, text, at))
        self._listing_is_due.set()


def _attempt(call: Callable[..., None], *arguments: str) -> str:
    """Return what went wrong, if anything. A provider may be a user's, and raise anything."""
    try:
        call(*arguments)
    except Exception as error:
        return _describe(error)
    return ""


def _describe(error: Exception) -> str:
    is_plain = isinstance(error, LaunchError) and str(error)
    return str(error) if is_plain else f"{type(error).__name__}: {error}"
