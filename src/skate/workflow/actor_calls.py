"""Serves calls of virtual actors.

Writes to one actor wait in a queue, and take the actor's lock in the database, which orders them
with other processes'. A batch of them is one task and one commit. That commit holds the new state
and a receipt for each call, so a call that comes again gets its receipt and changes nothing.
"""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from typing import Any, Final, NamedTuple

from skate.engine import ray
from skate.workflow import executor
from skate.workflow.context import Setting
from skate.workflow.driver import Driver, execution_error, in_background, pauses
from skate.workflow.exceptions import (
    VirtualActorNotFoundError,
    WorkflowError,
    WorkflowExecutionError,
    WorkflowMismatchError,
    WorkflowStillActiveError,
)
from skate.workflow.executor import MethodCall, MethodOutcome
from skate.workflow.records import (
    ActorClass,
    Bundle,
    Failed,
    Form,
    Program,
    Receipt,
    encode,
    seal,
    unseal,
)
from skate.workflow.storage.database import Statement
from skate.workflow.storage.parts import PartStore
from skate.workflow.storage.store import add_workflow
from skate.workflow.values import Delivery, digest

_LARGEST_BATCH: Final = 256
_LOCK_PAUSE: Final = 0.005
# A call that is not a step's comes again only if its manager dies while it waits.
_LOOSE_RECEIPT_SECONDS: Final = 3600


class _Waiting(NamedTuple):
    call: MethodCall
    answer: "asyncio.Future[Receipt | Failed]"


class ActorCalls:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._database = driver.store.database
        self._remote = ray.remote(num_cpus=0, name="virtual actor")(executor.run_methods)
        self._queues: dict[str, deque[_Waiting]] = {}
        self._servers: set[asyncio.Task[None]] = set()
        self._locked: set[str] = set()
        # For each actor that is being written, those that its method waits to write.
        self._waits_for: dict[str, Counter[str]] = {}
        self._pruned = 0.0

    def describe(self, actor_id: str) -> ActorClass:
        return self._load(actor_id)[0]

    async def create(self, cls: ActorClass, call: MethodCall) -> None:
        """Run the constructor unless the actor exists. From then on, it runs this class's code."""
        actor_id, sealed = call.actor, seal(cls)
        if (stored := self._class_row(actor_id)) is None:
            async with self._lock(actor_id):
                if (stored := self._class_row(actor_id)) is None:
                    state, (outcome,) = await self._execute(cls, None, [call])
                    if isinstance(outcome, Failed):
                        raise _error(call, outcome)
                    row = actor_id, sealed, seal(state)
                    await self._driver.commits.write([("INSERT INTO actors VALUES (?, ?, ?)", row)])
                    return
        if stored != sealed:
            if (name := self.describe(actor_id).name) != cls.name:
                raise WorkflowMismatchError(
                    f"The virtual actor {actor_id!r} is a {name}, not a {cls.name}"
                )
            sql = "UPDATE actors SET class = ? WHERE id = ?"
            await self._driver.commits.write([(sql, (sealed, actor_id))])

    async def call(self, call: MethodCall) -> Delivery:
        answer = await (self._read(call) if call.readonly else self._write(call))
        if isinstance(answer, Failed):
            if call.catch and answer.error:
                return Delivery(answer.error, Form.NONE_AND_ERROR)
            raise _error(call, answer)
        form = Form.VALUE_AND_NONE if call.catch else Form.PLAIN
        if isinstance(answer.result, Bundle):
            return Delivery(answer.result, form)
        with contextlib.suppress(WorkflowStillActiveError):
            await self._driver.resume(answer.result)
        try:
            delivery = await self._driver.output(answer.result, adopt=True)
        except WorkflowExecutionError as error:
            if call.catch and error.step_error:
                return Delivery(error.step_error.bundled, Form.NONE_AND_ERROR)
            raise
        return Delivery(delivery.bundled, delivery.form or form)

    async def _read(self, call: MethodCall) -> Receipt | Failed:
        cls, state = self._load(call.actor)
        _, (outcome,) = await self._execute(cls, state, [call])
        statements: list[Statement] = []
        answer = await self._answer(cls, call, outcome, statements)
        if statements:
            await self._driver.commits.write(statements)
        return answer

    async def _write(self, call: MethodCall) -> Receipt | Failed:
        if self._leads_to(call.actor, call.from_actor):
            raise WorkflowError(
                f"A method of {call.from_actor!r} cannot write to {call.actor!r}, which is waiting "
                "for it to end. Return the call as a workflow, with .step(), instead"
            )
        if call.actor not in self._queues:
            self._queues[call.actor] = deque()
            self._servers.add(server := in_background(self._serve(call.actor)))
            server.add_done_callback(self._servers.discard)
        answer: asyncio.Future[Receipt | Failed] = asyncio.get_running_loop().create_future()
        self._queues[call.actor].append(_Waiting(call, answer))
        if waits := self._waits_for.get(call.from_actor):
            waits[call.actor] += 1
        elif call.from_actor:
            waits = self._waits_for[call.from_actor] = Counter([call.actor])
        try:
            # A caller that is cancelled does not take back its write.
            return await asyncio.shield(answer)
        finally:
            if waits is not None:
                waits -= Counter([call.actor])
                if not waits:
                    del self._waits_for[call.from_actor]

    def _leads_to(self, actor_id: str, target: str) -> bool:
        return actor_id == target or any(
            self._leads_to(other, target) for other in self._waits_for.get(actor_id, ())
        )

    async def _serve(self, actor_id: str) -> None:
        waiting = self._queues[actor_id]
        while waiting:
            batch = [waiting.popleft() for _ in range(min(len(waiting), _LARGEST_BATCH))]
            try:
                async with self._lock(actor_id):
                    answers = await self._apply([call for call, _ in batch])
            except Exception as error:
                for _, answer in batch:
                    answer.set_exception(error)
            else:
                for call, answer in batch:
                    answer.set_result(answers[call.key])
        del self._queues[actor_id]

    async def _apply(self, calls: list[MethodCall]) -> dict[str, Receipt | Failed]:
        cls, state = self._load(calls[0].actor)
        answers: dict[str, Receipt | Failed] = {}
        new: dict[str, MethodCall] = {}
        for call in calls:
            sql = "SELECT receipt FROM receipts WHERE workflow = ? AND key = ?"
            if rows := self._database.rows(sql, call.workflow, call.key):
                answers[call.key] = unseal(rows[0][0], Receipt, f"result of {call.actor!r}")
            else:
                new.setdefault(call.key, call)
        if not new:
            return answers
        changed, outcomes = await self._execute(cls, state, list(new.values()))
        statements: list[Statement] = []
        for call, outcome in zip(new.values(), outcomes, strict=True):
            answer = answers[call.key] = await self._answer(cls, call, outcome, statements)
            if isinstance(answer, Receipt):
                row = call.workflow, call.key, time.time(), seal(answer)
                statements.append(("INSERT INTO receipts VALUES (?, ?, ?, ?)", row))
        if statements:
            sql = "UPDATE actors SET state = ? WHERE id = ?"
            statements.append((sql, (seal(changed), calls[0].actor)))
            await self._driver.commits.write(statements + self._pruning())
        return answers

    async def _execute(
        self, cls: ActorClass, state: Bundle | None, calls: list[MethodCall]
    ) -> tuple[Bundle | None, list[MethodOutcome]]:
        setting = encode(Setting(self._driver.settings, cls.search_path))
        try:
            result: tuple[Bundle | None, list[MethodOutcome]]
            result = await self._remote.remote(setting, encode(cls.code), state, calls)
            return result
        except ray.exceptions.RayError as error:
            if len(calls) == 1:
                return state, [Failed(0, 0, f"{type(error).__name__}: {error}", None)]
        # A call that kills its process must not fail the others of its batch.
        outcomes = []
        for call in calls:
            state, outcome = await self._execute(cls, state, [call])
            outcomes += outcome
        return state, outcomes

    async def _answer(
        self, cls: ActorClass, call: MethodCall, outcome: MethodOutcome, statements: list[Statement]
    ) -> Receipt | Failed:
        """A workflow that a method returns is stored by the commit that stores its write."""
        if not isinstance(outcome, Program):
            return outcome if isinstance(outcome, Failed) else Receipt(outcome)
        workflow_id = f"{call.actor[:400]}.{call.method[:64]}.{call.key}"
        if not self._driver.store.find(workflow_id):
            workflow = self._driver.new_workflow(workflow_id, "{}", cls.search_path)
            statements += add_workflow(workflow, outcome.graph)
            statements += await PartStore(self._driver.store, workflow).prepare(outcome.parts)
        return Receipt(workflow_id)

    def _pruning(self) -> list[Statement]:
        if (now := time.time()) < self._pruned + _LOOSE_RECEIPT_SECONDS / 10:
            return []
        self._pruned = now
        sql = "DELETE FROM receipts WHERE workflow = 0 AND written < ?"
        return [(sql, (now - _LOOSE_RECEIPT_SECONDS,))]

    def _class_row(self, actor_id: str) -> Any:
        rows = self._database.rows("SELECT class FROM actors WHERE id = ?", actor_id)
        return rows[0][0] if rows else None

    def _load(self, actor_id: str) -> tuple[ActorClass, Bundle]:
        rows = self._database.rows("SELECT class, state FROM actors WHERE id = ?", actor_id)
        if not rows:
            raise VirtualActorNotFoundError(actor_id)
        what = f"virtual actor {actor_id!r}"
        return unseal(rows[0][0], ActorClass, what), unseal(rows[0][1], Bundle, what)

    @contextlib.asynccontextmanager
    async def _lock(self, actor_id: str) -> AsyncIterator[None]:
        # Whoever is next holds a second lock, so that a busy process cannot keep the first.
        number = int(digest(actor_id.encode())[:15], 16) * 2
        while actor_id in self._locked:  # A connection's locks do not exclude itself.
            await asyncio.sleep(_LOCK_PAUSE)
        with contextlib.ExitStack() as held:
            self._locked.add(actor_id)
            held.callback(self._locked.remove, actor_id)
            await self._acquire(number + 1)
            try:
                await self._acquire(number)
                held.callback(self._database.unlock, number)
            finally:
                self._database.unlock(number + 1)
            yield

    async def _acquire(self, number: int) -> None:
        looks = pauses(_LOCK_PAUSE)
        while not self._database.try_lock(number):
            await asyncio.sleep(next(looks))


def _error(call: MethodCall, failure: Failed) -> WorkflowExecutionError:
    return execution_error(f"The method {call.method} of {call.actor!r} failed:\n", failure)
