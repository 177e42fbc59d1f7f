"""An async actor: each concurrency group has an event loop of its own."""

import asyncio
import contextlib
import contextvars
import os
import threading
import time
from collections import deque
from inspect import isasyncgen, iscoroutine
from typing import TYPE_CHECKING, Any, NoReturn

from skate.runtime.actor_host import DRAIN_SECONDS, ActorHost, new_buffer
from skate.runtime.executor import Outcome
from skate.runtime.routes import Outflow, Route
from skate.wire.messages import BecomeActor, Cancel
from skate.wire.packets import STREAMING, Spec
from skate.wire.polling import Poller

if TYPE_CHECKING:
    from skate.runtime.worker import Worker


class _LoopGroup:
    def __init__(self, host: "AsyncHost", poller: Poller, limit: int) -> None:
        self.loop = asyncio.new_event_loop()
        self._poller = poller
        self.running: dict[int, asyncio.Task[None]] = {}
        self._host = host
        self._limit = limit
        self._pid = os.getpid()
        self._queued: deque[tuple[Route, Spec]] = deque()
        self._context = contextvars.copy_context()

    def run(self) -> NoReturn:
        asyncio.set_event_loop(self.loop)
        host, poller, buffer = self._host, self._poller, new_buffer()
        self.loop.add_reader(
            poller.fileno(), lambda: host.serve(poller, poller.wait(0), buffer, self.submit)
        )
        try:
            while True:
                self.loop.run_forever()
        except BaseException as error:
            self._host.worker.exit_for(error)

    def submit(self, route: Route, spec: Spec) -> None:
        if len(self.running) < self._limit:
            # A task that is cancelled before its first step never runs its body, and so would never
            # answer. Take that step now: it ends at the top of `outcome`.
            (call := self._call(route, spec)).send(None)
            self.running[spec.ticket] = self.loop.create_task(call)
        else:
            self._queued.append((route, spec))

    def cancel(self, ticket: int) -> None:
        if task := self.running.get(ticket):
            task.cancel()

    async def _call(self, route: Route, spec: Spec) -> None:
        host = self._host
        try:
            outcome = await host.outcome(route, spec)
            if os.getpid() != self._pid:
                host.worker.exit(0)
            host.executor.answer(route, outcome)
        finally:
            del self.running[spec.ticket]
            if self._queued and not host.executor.exiting:
                # The next call must not inherit this one's context variables.
                self._context.run(self.submit, *self._queued.popleft())


class AsyncHost(ActorHost):
    def __init__(self, worker: "Worker", order: BecomeActor) -> None:
        self._groups: dict[str, _LoopGroup] = {}
        super().__init__(worker, order)
        limits = self.spec.concurrency
        if len(limits) > 1:
            self.pollers = {name: Poller() for name in limits}
        self._groups = {name: _LoopGroup(self, self.pollers[name], limits[name]) for name in limits}
        self._main = self._groups[""]
        self.executor.loops = [group.loop for group in self._groups.values()]

    def run(self) -> NoReturn:
        loop = self._main.loop
        asyncio.set_event_loop(loop)
        # Inside a task, so that the constructor can use all of asyncio.
        loop.run_until_complete(self._construct())
        if len(self._groups) == 1:
            self._main.run()
        # No group's loop reads the orders, so that one which is blocked holds up no other.
        for group in self._groups.values():
            threading.Thread(target=group.run, daemon=True).start()
        self.serve_forever(self.worker.poller, self.run_call)

    async def outcome(self, route: Route, spec: Spec) -> Outcome | None:
        executor = self.executor
        try:
            await asyncio.sleep(0)
            self.mark_started(route, spec)
            if spec.parcel:
                spec = executor.open_parcel(spec)
            result = executor.begin(spec, self.method)
            if iscoroutine(result):
                result = await result
            options = spec.options
            if options and options.num_returns == STREAMING:
                await self._stream(executor.open_outflow(route, spec, options), spec, result)
                result = None
            elif options and options.num_returns != 1 and isasyncgen(result):
                result = [item async for item in result]
            return executor.returned(spec, result)
        except BaseException as error:
            return executor.raised(spec, error)

    def stop_call(self, message: Cancel) -> None:
        super().stop_call(message)
        for group in self._groups.values():
            group.loop.call_soon_threadsafe(group.cancel, message.ticket)

    def retire(self, patient: bool) -> None:
        self.executor.exiting = True
        give_up = time.monotonic() + DRAIN_SECONDS
        self._main.loop.call_soon_threadsafe(self._retire_after_calls, patient, give_up)

    def _retire_after_calls(self, patient: bool, give_up: float) -> None:
        if any(group.running for group in self._groups.values()) and time.monotonic() < give_up:
            self._main.loop.call_later(0.005, self._retire_after_calls, patient, give_up)
        else:
            super().retire(patient)

    async def _construct(self) -> None:
        self.construct()

    async def _stream(self, outflow: Outflow, spec: Spec, items: Any) -> None:
        async def send(item: object) -> None:
            if room := outflow.send(item):
                await self.worker.core.loops.readiness(room)
            self.executor.check_cancelled(spec)

        if isasyncgen(items):
            async with contextlib.aclosing(items):
                async for item in items:
                    await send(item)
        else:
            for item in items:
                await send(item)
