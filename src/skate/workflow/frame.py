"""Decides which steps of one graph to run, and when. It has no I/O.

A step is needed if it has no recorded result, and either ends the graph or feeds a needed step.
"""

from collections.abc import Callable

from skate.workflow.records import Continued, Done, Graph, Parts, Progress, Task

# A result, and those of its parts that the storage lacks because of `checkpoint=False`.
Result = tuple[Done, Parts | None]


class Frame:
    def __init__(
        self, graph: Graph, first: int, recorded: Callable[[int], Progress | None]
    ) -> None:
        self.graph = graph
        self.numbers = graph.numbers(first)
        self.last = len(graph.steps) - 1
        # The needed steps that wait for no other, but for the last.
        self.ready: list[int] = []
        # How far the needed steps had come before.
        self.progress: dict[int, Progress] = {}
        self._results: dict[int, Result] = {}
        self._dependents: dict[int, list[int]] = {}
        self._unread: dict[int, int] = {}
        self._missing: dict[int, int] = {}
        self._find_needed(recorded)

    def _find_needed(self, recorded: Callable[[int], Progress | None]) -> None:
        dependents = self._dependents
        for index in range(self.last, -1, -1):
            if index != self.last and index not in dependents:
                continue
            self._unread[index] = len(dependents.get(index, ()))
            progress = recorded(self.numbers[index])
            if isinstance(progress, Done):
                self.ready += self.finish(index, (progress, None))
                continue
            if progress is not None:
                self.progress[index] = progress
            needs = () if isinstance(progress, Continued) else self._dependencies(index)
            for dependency in needs:
                dependents.setdefault(dependency, []).append(index)
            self._missing[index] = len(needs)
            if not needs and index != self.last:
                self.ready.append(index)
        self.ready.sort()

    def _dependencies(self, index: int) -> set[int]:
        return set(self.graph.steps[index].dependencies())

    def task(self, index: int) -> Task:
        return self.graph.tasks[self.graph.steps[index].task]

    def take_inputs(self, index: int) -> dict[int, Result]:
        """Return the results that a step needs, and forget those that no other step does."""
        inputs = {}
        for dependency in self._dependencies(index):
            inputs[dependency] = self._results[dependency]
            self._unread[dependency] -= 1
            if not self._unread[dependency]:
                del self._results[dependency]
        return inputs

    def finish(self, index: int, result: Result) -> list[int]:
        """Return the steps, but for the last, that were waiting only for this one."""
        self._results[index] = result
        ready = []
        for dependent in reversed(self._dependents.pop(index)):
            self._missing[dependent] -= 1
            if not self._missing[dependent] and dependent != self.last:
                ready.append(dependent)
        return ready
