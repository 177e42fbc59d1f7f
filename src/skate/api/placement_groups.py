"""Placement groups: bundles of resources, reserved all together or not at all."""

from collections.abc import Mapping, Sequence
from typing import Any

from skate.api import options as opts
from skate.api import session
from skate.exceptions import RaySystemError, TaskPlacementGroupRemoved
from skate.runtime import current
from skate.runtime.object_ref import ObjectRef, new_ref, resolve
from skate.wire.control_messages import AwaitGroup, CreateGroup, FindGroups, Groups, RemoveGroup
from skate.wire.ids import PlacementGroupID
from skate.wire.messages import Answer
from skate.wire.packets import failure
from skate.wire.records import Group, GroupSpec
from skate.wire.shapes import as_floats

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")

Bundle = dict[str, float]


class PlacementGroup:
    def __init__(self, id: PlacementGroupID, bundle_cache: list[Bundle] | None = None) -> None:
        self.id = id
        self.bundle_cache = bundle_cache

    @staticmethod
    def empty() -> "PlacementGroup":
        return PlacementGroup(PlacementGroupID.nil())

    @property
    def is_empty(self) -> bool:
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[Bundle]:
        if self.bundle_cache is None:
            found = _find(group=self.id.hex()).groups
            if not found:
                raise ValueError(f"There is no placement group {self.id.hex()}")
            self.bundle_cache = _bundles_of(found[0])
        return self.bundle_cache

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)

    def ready(self) -> ObjectRef["PlacementGroup"]:
        """Return a reference that resolves to this group once all its bundles are reserved."""
        core = session.core()
        ref = new_ref(core, core.next_id(), 0)
        payload, kept = core.values.pack(self)

        def settle(answer: Answer | None) -> None:
            if not isinstance(answer, Groups):
                resolve(ref, failure(core.closed or RaySystemError()))
            elif answer.groups:
                resolve(ref, payload, kept)
            else:
                resolve(ref, failure(TaskPlacementGroupRemoved("The placement group was removed.")))

        core.link.ask_later(settle, AwaitGroup, self.id.hex())
        return ref

    def wait(self, timeout_seconds: float = 30) -> bool:
        """Wait for the group to be ready, and say whether it is."""
        core, ready = session.core(), self.ready()
        if not core.wait_until_ready([ready], 1, timeout_seconds):
            # The answer for a group that was ready may have needed longer than the timeout.
            return any(group.state == "CREATED" for group in _find(group=self.id.hex()).groups)
        return ready.exception() is None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"


def placement_group(
    bundles: list[Bundle],
    strategy: str = "PACK",
    name: str = "",
    lifetime: str | None = None,
    bundle_label_selector: list[dict[str, str]] | None = None,
) -> PlacementGroup:
    """Ask for bundles of resources, and return at once. `ready` says when they are held."""
    _check(bundles, strategy, lifetime, bundle_label_selector)
    core = session.core()
    id = PlacementGroupID.of(core.next_id(), core.session)
    actor = current.executor.actor if current.executor else None
    spec = GroupSpec(
        id=id.hex(),
        job=core.job.id,
        owner_actor=actor.id if actor else 0,
        bundles=[tuple(sorted(opts.in_parts(bundle).items())) for bundle in bundles],
        selectors=[tuple(s.items()) for s in bundle_label_selector or [{}] * len(bundles)],
        strategy=strategy,
        name=name or "",
        namespace=core.job.namespace,
        detached=lifetime == "detached",
    )
    if not name:
        core.link.post(CreateGroup(core.next_id(), spec))
    elif core.link.ask(Groups, CreateGroup, spec).groups[0].spec.id != spec.id:
        raise ValueError(f"A placement group named {name!r} exists already")
    return PlacementGroup(id, _bundles_of(Group(spec)))


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Free a group's resources. Its actors are killed, and its tasks fail."""
    if not isinstance(placement_group, PlacementGroup):
        raise TypeError(f"Expected a PlacementGroup, not {type(placement_group).__name__}")
    session.core().link.ask(Groups, RemoveGroup, placement_group.id.hex())


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    found = _find(name=placement_group_name).groups if placement_group_name else []
    if not found:
        raise ValueError(f"No placement group is named {placement_group_name!r}")
    return PlacementGroup(PlacementGroupID.from_hex(found[0].spec.id), _bundles_of(found[0]))


def get_current_placement_group() -> PlacementGroup | None:
    """Return the group that the running task or actor is in."""
    group = current.executor.shape.group if current.executor else ""
    return PlacementGroup(PlacementGroupID.from_hex(group)) if group else None


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """Describe one group, or all of them by id."""
    found = _find(group=placement_group.id.hex() if placement_group else "")
    table = {group.spec.id: describe_group(group, found.node_ids) for group in found.groups}
    return table.get(placement_group.id.hex(), {}) if placement_group else table


def describe_group(group: Group, node_ids: Mapping[int, str]) -> dict[str, Any]:
    indices = range(len(group.spec.bundles))
    progress = {"CREATED": "FINISHED", "REMOVED": "REMOVED"}.get(group.state, "NO_RESOURCES")
    return {
        "placement_group_id": group.spec.id,
        "name": group.spec.name,
        "bundles": dict(enumerate(_bundles_of(group))),
        "bundles_to_node_id": {i: node_ids.get(group.nodes.get(i, 0), "") for i in indices},
        "strategy": group.spec.strategy,
        "state": group.state,
        "stats": {"scheduling_state": progress},
    }


def _find(group: str = "", name: str = "") -> Groups:
    core = session.core()
    return core.link.ask(Groups, FindGroups, group, name, core.job.namespace)


def _bundles_of(group: Group) -> list[Bundle]:
    return [as_floats(amounts) for amounts in group.spec.bundles]


def _check(
    bundles: list[Bundle],
    strategy: str,
    lifetime: str | None,
    selectors: Sequence[Mapping[str, str]] | None,
) -> None:
    if not isinstance(bundles, list) or not bundles:
        raise ValueError(f"bundles is {bundles!r}; use a list of one or more dicts of resources")
    for index, bundle in enumerate(bundles):
        if not isinstance(bundle, dict) or not all(isinstance(name, str) for name in bundle):
            raise ValueError(f"Bundle {index} is {bundle!r}; use a dict of resources")
        for name, amount in bundle.items():
            check = opts.check_gpus if name == "GPU" else opts.check_amount
            check(f"{name} of bundle {index}", amount)
        if not any(bundle.values()):
            raise ValueError(f"Bundle {index} is {bundle!r}, which reserves nothing")
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}; use one of {', '.join(STRATEGIES)}")
    if lifetime not in (None, "detached"):
        raise ValueError(f"lifetime is {lifetime!r}; use None or 'detached'")
    if selectors and len(selectors) != len(bundles):
        raise ValueError(f"{len(selectors)} label selectors were given for {len(bundles)} bundles")
    for selector in selectors or ():
        opts.check_selector("bundle_label_selector", selector)
