"""Every row there is of actors, nodes, jobs, groups, workers and objects."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from skate.state import rows
from skate.state.reader import Reader, job_hex
from skate.wire import control_messages as c
from skate.wire import state_messages as s
from skate.wire.ids import ActorID, TaskID, UniqueID, WorkerID
from skate.wire.packets import node_of
from skate.wire.records import RUNNING, NodeInfo, is_internal
from skate.wire.shapes import as_floats

T = TypeVar("T")

_HELD_AS = {
    "object": "CAPTURED_IN_OBJECT",
    "function": "CAPTURED_IN_FUNCTION",
    "job": "PICKLED_UNTIL_JOB_ENDS",
    "recipe": "ARGUMENT_OF_ACTOR",
    "detached": "ACTOR_HANDLE",
}


def node_infos(reader: Reader) -> dict[int, NodeInfo]:
    return {node.info.number: node.info for node in reader.load(with_all_dead=True).nodes}


def whole_node_id(reader: Reader, start: str) -> str:
    """Tables show only the start of a node's id. Text that fits no one node is left as it is."""
    ids = [info.id for info in node_infos(reader).values() if info.id.startswith(start.lower())]
    return ids[0] if len(ids) == 1 else start


def nodes(reader: Reader, silent: list[str]) -> Iterator[rows.NodeState]:
    for node in reader.load().nodes:
        info = node.info
        yield rows.NodeState(
            node_id=info.id,
            node_ip=info.ip,
            is_head_node=info.is_head,
            state="DEAD" if info.death else "ALIVE",
            state_message=f"It {info.death}." if info.death else None,
            node_name=info.name or info.hostname,
            resources_total=as_floats(info.resources.items()),
            resources_available=as_floats(i for i in node.free.items() if i[0] in info.resources),
            labels=info.labels,
        )


def users_actors(reader: Reader) -> list[s.ActorSummary]:
    found = reader.ask(s.ActorSummaries, s.GetActors).actors
    return [actor for actor in found if not is_internal(actor.namespace)]


def actors(reader: Reader, silent: list[str]) -> Iterator[rows.ActorState]:
    found = users_actors(reader)
    infos, spell = node_infos(reader), reader.speller(ActorID)
    for actor in found:
        yield rows.ActorState(
            actor_id=spell(actor.id),
            class_name=actor.class_name,
            state=actor.state,
            job_id=job_hex(actor.job),
            name=actor.name,
            node_id=infos[actor.node].id if actor.node else None,
            pid=actor.pid or None,
            ray_namespace=actor.namespace,
            is_detached=actor.detached,
            num_restarts=actor.restarts,
            required_resources=as_floats(actor.shape.resources),
            placement_group_id=actor.shape.group or None,
            death_cause=actor.error if actor.state == "DEAD" else None,
            ended_on_purpose=actor.ended_on_purpose,
            start_time_ms=rows.milliseconds(actor.created),
            end_time_ms=rows.milliseconds(actor.ended),
        )


def drivers(reader: Reader, silent: list[str]) -> Iterator[rows.JobState]:
    found = reader.ask(s.JobRecords, s.GetJobs).jobs
    infos = node_infos(reader)
    for job in reversed([job for job in found if not is_internal(job.namespace)]):
        node, id = infos[node_of(job.driver)], job_hex(job.id)
        yield rows.JobState(
            job_id=id,
            submission_id=job.submission_id or None,
            type="SUBMISSION" if job.submission_id else "DRIVER",
            status="SUCCEEDED" if job.ended else "RUNNING",
            entrypoint=job.entrypoint,
            driver_info={"id": id, "node_ip_address": node.ip, "pid": str(job.pid)},
            driver_node_id=node.id,
            start_time=int(job.started * 1000),
            end_time=int(job.ended * 1000) or None,
        )


def jobs(reader: Reader, silent: list[str]) -> list[rows.JobState]:
    """Submitted jobs, which need not have a driver, and the drivers of no submitted job."""
    from skate.jobs.listing import list_details

    return msgspec.convert(msgspec.to_builtins(list_details(reader)), list[rows.JobState])


def runtime_envs(reader: Reader, silent: list[str]) -> Iterator[rows.RuntimeEnvState]:
    for job in reader.ask(s.JobRecords, s.GetJobs).jobs:
        env: dict[str, Any] = msgspec.to_builtins(job.env)
        if env and not job.ended and not is_internal(job.namespace):
            env.pop("pickled_hook", None)
            # Values are often secrets, and whoever lists these may be sharing a screen.
            env["env_vars"] = {name: "<hidden>" for name, _ in job.env.env_vars}
            yield rows.RuntimeEnvState(job_hex(job.id), env)


def placement_groups(reader: Reader, silent: list[str]) -> Iterator[rows.PlacementGroupState]:
    answer = reader.ask(c.Groups, c.FindGroups)
    for group in answer.groups:
        spec, ids = group.spec, answer.node_ids
        bundles = [
            {"unit_resources": as_floats(amounts), "node_id": ids.get(group.nodes.get(index, 0))}
            for index, amounts in enumerate(spec.bundles)
        ]
        yield rows.PlacementGroupState(
            spec.id,
            spec.name,
            job_hex(spec.job),
            group.state,
            spec.strategy,
            spec.detached,
            bundles,
        )


def responses(
    reader: Reader, kind: type[T], question: s.Question, silent: list[str], node_id: str = ""
) -> Iterator[tuple[NodeInfo, T]]:
    findings = reader.survey(kind, question, node_id)
    infos = {info.id: info for info in node_infos(reader).values()}
    for id, finding in findings.items():
        if finding is None:
            silent.append(f"the node {id}")
        else:
            yield infos[id], finding


def users_processes(
    reader: Reader, question: s.Question, silent: list[str], node_id: str = ""
) -> list[tuple[NodeInfo, s.Process]]:
    found = list(responses(reader, list[s.Process], question, silent, node_id))
    internal = _internal_jobs(reader)
    return [
        (node, each) for node, processes in found for each in processes if each.job not in internal
    ]


def _internal_jobs(reader: Reader) -> set[int]:
    """The head's server and the supervisors of submitted jobs would only confuse."""
    return {
        job.id for job in reader.ask(s.JobRecords, s.GetJobs).jobs if is_internal(job.namespace)
    }


def workers(reader: Reader, silent: list[str]) -> Iterator[rows.WorkerState]:
    worker, actor, task = map(reader.speller, (WorkerID, ActorID, TaskID))
    running = reader.ask(c.Tasks, c.ListTasks, c.TaskFilter(state=RUNNING), 1 << 31).rows
    retried = {row.ticket: row.id for row in running}
    for node, process in users_processes(reader, s.Question("processes"), silent):
        ticket = process.ticket
        yield rows.WorkerState(
            worker_id=worker(process.number),
            is_alive=True,
            worker_type="DRIVER" if process.is_driver else "WORKER",
            node_id=node.id,
            ip=node.ip,
            pid=process.pid,
            job_id=job_hex(process.job),
            actor_id=actor(process.actor) if process.actor else None,
            task_id=task(retried.get(ticket, ticket)) if ticket else None,
            memory_bytes=process.memory,
        )


def objects(reader: Reader, silent: list[str], about: int = 0) -> Iterator[rows.ObjectState]:
    """Yield a row for each holder of each object."""
    spell, actor, task = map(reader.speller, (UniqueID, ActorID, TaskID))
    found = list(responses(reader, s.Holdings, s.Question("objects", about=about), silent))
    handles = {summary.id: summary for summary in reader.ask(s.ActorSummaries, s.GetActors).actors}
    internal = _internal_jobs(reader)
    # A process that has not read a value does not know its size, but some node does.
    sizes = {id: size for _, holdings in found for id, size in holdings.sizes.items()}
    for node, holdings in found:
        for process in (each for each in holdings.processes if each.job not in internal):
            if process.finding is None:
                silent.append(f"the process {process.pid} on {node.ip}")
                continue
            for ref in msgspec.msgpack.decode(process.finding, type=list[s.HeldRef]):
                size = sizes.get(ref.id) if ref.size is None else ref.size
                ways = {
                    "USED_BY_PENDING_TASK": list(map(task, ref.argument_of)),
                    "CAPTURED_IN_OBJECT": list(map(spell, ref.within)),
                }
                plain = "ACTOR_HANDLE" if ref.id in handles else "LOCAL_REFERENCE"
                for how in [how for how in ways if ways[how] and ref.id not in handles] or [plain]:
                    yield rows.ObjectState(
                        object_id=spell(ref.id),
                        object_size=size,
                        task_status="PENDING" if size is None else "FINISHED",
                        reference_type=how,
                        type="DRIVER" if process.is_driver else "WORKER",
                        pid=process.pid,
                        ip=node.ip,
                        node_id=node.id,
                        actor_id=actor(process.actor) if process.actor else None,
                        contained_in=ways.get(how, []),
                        variables=ref.variables,
                    )
        for id, kind, holder in holdings.others:
            if about in (0, id) and not (holder in handles and handles[holder].job in internal):
                yield rows.ObjectState(
                    object_id=spell(id),
                    object_size=sizes.get(id),
                    task_status="FINISHED" if id in sizes else "PENDING",
                    reference_type=_HELD_AS[kind],
                    type=None,
                    pid=None,
                    ip=node.ip,
                    node_id=node.id,
                    actor_id=actor(holder) if kind in ("recipe", "detached") else None,
                    contained_in=[spell(holder)] * (kind == "object"),
                    variables=[],
                )
