"""The table of running jobs."""

from typing import TYPE_CHECKING

from skate.wire import control_messages as c
from skate.wire.packets import node_of
from skate.wire.records import Job

if TYPE_CHECKING:
    from skate.control.control import Control


class JobTable:
    def __init__(self, control: "Control") -> None:
        self.running = {job.id: job for job in control.restore("job", Job)}
        self._control = control
        self._started = next(control.restore("jobs-started", int), 0)
        for job in self.running.values():
            control.tasks.job_started(job, 0)
        control.handlers |= {
            c.StartJob: self._on_start,
            c.JobSeen: lambda node, message: self.reconcile(node, [message.job]),
            c.JobEnded: lambda _, message: self._end(message.job),
        }

    def node_died(self, node: int) -> None:
        for job in [job for job in self.running.values() if node_of(job.driver) == node]:
            self._end(job.id)

    def reconcile(self, node: int, jobs: list[int]) -> None:
        for job in jobs:
            if job not in self.running:
                self._control.send(node, c.JobEnded(job))

    def _on_start(self, node: int, request: c.StartJob) -> None:
        driver = request.job.driver
        job = next((job for job in self.running.values() if job.driver == driver), request.job)
        if job.id not in self.running:
            job.id = self._started = self._started + 1
            self.running[job.id] = job
            self._control.save("jobs-started", self._started)
            self._control.save(f"job/{job.id}", job)
            self._control.tasks.job_started(job, request.pid)
        self._control.send(node, c.JobStarted(request.request, job.id))

    def _end(self, job: int) -> None:
        if self.running.pop(job, None):
            self._control.save(f"job/{job}", None)
            self._control.broadcast(c.JobEnded(job))
            self._control.job_ended(job)
