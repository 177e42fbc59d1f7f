"""Small made-up records."""

from skate.wire.packets import NOTHING
from skate.wire.records import RESOURCE_PARTS, ActorSpec, GroupSpec, Job, NodeInfo, Shape


def amounts(**resources):
    return tuple((name, round(n * RESOURCE_PARTS)) for name, n in sorted(resources.items()) if n)


def node_info(index, labels=None, **resources):
    devices = [str(device) for device in range(resources.get("GPU", 0))]
    ip, total = f"10.0.{index // 250}.{index % 250}", dict(amounts(**resources))
    return NodeInfo(
        *(f"node{index}", ip, f"host{index}", total, labels or {}, devices, False, 0, "", ""),
        is_head=index == 1,
        port=10_000 + index,
    )


def new_job(driver=0):
    return Job("space", [], "", driver=driver)


def actor_spec(id, job, owner, shape=None, class_key=0, args=NOTHING, **options):
    return ActorSpec(id, job, owner, "Actor", class_key, args, [], shape or Shape(), b"", **options)


def group_spec(number, job, bundles, strategy, selectors=None, owner_actor=0, **options):
    selectors = selectors or [()] * len(bundles)
    return GroupSpec(f"{number:036x}", job, owner_actor, bundles, selectors, strategy, **options)
