"""Reconciles an application: the order of its deployments' updates, its route, and its status."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from skate.serve.config import LoggingConfig, merge_options, resolve_options
from skate.serve.control.records import Action, Room, Version, fits, total
from skate.serve.control.rollout import Rollout
from skate.serve.schema import ApplicationStatus, DeploymentStatus, ServeApplicationSchema


class Part(msgspec.Struct):
    """A deployment as its code defines it."""

    name: str
    code: str
    options: dict[str, Any]
    # The deployments whose handles it is given.
    calls: list[str]


class Origin(msgspec.Struct):
    """What replicas take from the job that deploys them. The controller may be another job's."""

    # The folders of the program's own modules.
    paths: list[str]
    environment: dict[str, Any]


class Blueprint(msgspec.Struct):
    """An application as its code defines it. Each part follows those that it calls."""

    parts: list[Part]
    paths: list[str]
    docs_path: str | None = None

    def versions(
        self, overrides: dict[str, dict[str, Any]], logging: LoggingConfig | None
    ) -> dict[str, Version]:
        names = [part.name for part in self.parts]
        for name in overrides.keys() - names:
            raise ValueError(f"`deployments` names {name!r}, but the application has only {names}")
        versions = {}
        for part in self.parts:
            what = f"Deployment {part.name}"
            options = merge_options(part.options, overrides.get(part.name, {}), what)
            # An override of the actor's options keeps the application's environment.
            if environment := part.options.get("ray_actor_options", {}).get("runtime_env"):
                actor = options["ray_actor_options"] = dict(options.get("ray_actor_options", {}))
                actor["runtime_env"] = merge_environments(environment, actor.get("runtime_env"))
            config = resolve_options(options, what)
            config.logging_config = config.logging_config or logging
            versions[part.name] = Version.of(part.code, self.paths, part.calls, config)
        return versions


def merge_environments(outer: dict[str, Any], inner: dict[str, Any] | None) -> dict[str, Any]:
    merged = {**outer, **(inner or {})}
    if variables := {**outer.get("env_vars", {}), **(inner or {}).get("env_vars", {})}:
        merged["env_vars"] = variables
    return merged


def _callees(rollouts: Iterable[Rollout]) -> set[str]:
    return {name for r in rollouts for replica in r.replicas.values() for name in replica.calls}


class App(msgspec.Struct):
    name: str
    blueprint: Blueprint | None = None
    route_prefix: str | None = None
    # The prefix and deployment in force, which follow the wanted ones once those can answer.
    entry: tuple[str | None, str] | None = None
    rollouts: dict[str, Rollout] = msgspec.field(default_factory=dict)
    deployed_at: float = 0.0
    deleting: bool = False
    # Its part of a config file, if it came from one, and the part from which it was last built.
    declared: ServeApplicationSchema | None = None
    built_from: ServeApplicationSchema | None = None
    logging: LoggingConfig | None = None
    building: bool = False
    build_error: str = ""

    def deploy(
        self, blueprint: Blueprint, versions: dict[str, Version], route_prefix: str | None
    ) -> None:
        self.blueprint, self.route_prefix = blueprint, route_prefix
        self.deleting, self.building, self.build_error = False, False, ""
        for name, version in versions.items():
            self.rollouts.setdefault(name, Rollout(name, version, target=-1)).deploy(version)

    def deploy_declared(self, blueprint: Blueprint) -> None:
        assert self.declared
        versions = blueprint.versions(self.declared.overrides(), self.logging)
        self.deploy(blueprint, versions, self.declared.route_prefix)
        self.built_from = self.declared

    def reusable(self, declared: ServeApplicationSchema) -> Blueprint | None:
        """Return the blueprint, unless its source has changed or its code has never worked."""
        if not self.built_from:
            return None
        sources = ("import_path", "runtime_env", "args")
        same = all(getattr(self.built_from, key) == getattr(declared, key) for key in sources)
        failed = [rollout for rollout in self.current() if rollout.failure]
        sound = all(r.good and r.good.code == r.wanted.code for r in failed)
        return self.blueprint if same and sound else None

    def delete(self) -> None:
        self.deleting, self.building = True, False
        # A config may bring the application back when only some of its deployments are left.
        self.blueprint = self.built_from = self.entry = None
        for rollout in self.rollouts.values():
            rollout.leaving = True

    def current(self) -> list[Rollout]:
        parts = self.blueprint.parts if self.blueprint else []
        return [self.rollouts[part.name] for part in parts]

    def arrange(self, now: float, room: Callable[[], Room]) -> list[Action]:
        """Decide what each deployment may do in its next step."""
        self.rollouts = {n: r for n, r in self.rollouts.items() if r.replicas or not r.deleting}
        if current := self.current():
            self._order_updates(current, now, room)
        leavers = {name for name, rollout in self.rollouts.items() if rollout.leaving}
        uncalled = leavers - _callees(self.rollouts.values())
        # Replicas of two versions can call each other in a circle, and then go together.
        for name in uncalled if uncalled or leavers & _callees(current) else leavers:
            self.rollouts[name].deleting = True
        return [action for rollout in current for action in rollout.abandon(leavers)]

    def _order_updates(self, current: list[Rollout], now: float, room: Callable[[], Room]) -> None:
        assert self.blueprint
        starved = any(self._is_starved(rollout, now, room) for rollout in current)
        for part, rollout in zip(self.blueprint.parts, current, strict=True):
            # A new caller must not replace the old one before what it calls is known to work.
            callees = [self.rollouts[name] for name in part.calls]
            waits = any(callee.failure or not callee.proven for callee in callees)
            begun = any(r.version == rollout.wanted.id for r in rollout.replicas.values())
            rollout.held = waits and not starved and not begun
        ingress = current[-1]
        same = self.entry is not None and self.entry[1] == ingress.name
        works = all(rollout.proven and not rollout.failure for rollout in current)
        if works or starved or not self.entry or (same and not ingress.good):
            self.entry = (self.route_prefix, ingress.name)
        if starved or (works and all(r.phase != DeploymentStatus.UPDATING for r in current)):
            for name in self.rollouts.keys() - {rollout.name for rollout in current}:
                self.rollouts[name].leaving = True

    def _is_starved(self, rollout: Rollout, now: float, room: Callable[[], Room]) -> bool:
        """Say whether it lacks room that the application's former version holds."""
        if not (stuck := rollout.stuck(now)):
            return False
        names = {rollout.name for rollout in self.current()}
        held = [
            replica.needs
            for other in self.rollouts.values()
            if other.held or other.name not in names
            for replica in other.replicas.values()
        ]
        return bool(held) and fits(stuck[0].needs, total([room().free, *held]))

    def status(self, now: float) -> tuple[ApplicationStatus, str]:
        if self.deleting:
            return ApplicationStatus.DELETING, ""
        if self.build_error:
            return ApplicationStatus.DEPLOY_FAILED, self.build_error
        statuses = {rollout.name: rollout.status(now) for rollout in self.current()}
        message = "\n".join(f"{name}: {text}" for name, (_, text) in statuses.items() if text)
        phases = {phase for phase, _ in statuses.values()}
        if DeploymentStatus.DEPLOY_FAILED in phases and not self.building:
            return ApplicationStatus.DEPLOY_FAILED, message
        leftovers = len(self.rollouts) > len(statuses)
        if self.building or leftovers or DeploymentStatus.UPDATING in phases:
            return ApplicationStatus.DEPLOYING, message
        if DeploymentStatus.UNHEALTHY in phases:
            return ApplicationStatus.UNHEALTHY, message
        return ApplicationStatus.RUNNING, message
