"""The controller's state as `GET /api/serve/applications/` gives it, in Ray's shape."""

from typing import Any, Final

import msgspec

from skate.engine import ray
from skate.serve.control.application import App
from skate.serve.control.replicas import actor_name
from skate.serve.control.rollout import Rollout
from skate.serve.control.store import State
from skate.serve.schema import DeploymentStatus, ProxyStatus
from skate.serve.traffic.protocol import CONTROLLER

_TRIGGERS: Final = {
    DeploymentStatus.UPDATING: "CONFIG_UPDATE_STARTED",
    DeploymentStatus.HEALTHY: "CONFIG_UPDATE_COMPLETED",
    DeploymentStatus.UNHEALTHY: "HEALTH_CHECK_FAILED",
    DeploymentStatus.DEPLOY_FAILED: "REPLICA_STARTUP_FAILED",
}


def describe(state: State, proxies: dict[str, ProxyStatus], now: float) -> dict[str, Any]:
    http, here = state.http, ray.get_runtime_context()
    return {
        "controller_info": {
            "actor_name": CONTROLLER,
            "actor_id": here.get_actor_id(),
            "node_id": here.get_node_id(),
        },
        "proxy_location": state.proxy_location.value,
        "http_options": {
            name: getattr(http, name) for name in ("host", "port", "root_path", "request_timeout_s")
        },
        "proxies": {node: {"node_id": node, "status": s.value} for node, s in proxies.items()},
        "applications": {name: _application(app, now) for name, app in state.apps.items()},
        "target_capacity": state.target_capacity,
    }


def _application(app: App, now: float) -> dict[str, Any]:
    status, message = app.status(now)
    return {
        "name": app.name,
        "route_prefix": app.route_prefix,
        "docs_path": app.blueprint and app.blueprint.docs_path,
        "status": status.value,
        "message": message,
        "last_deployed_time_s": app.deployed_at,
        "deployed_app_config": app.declared and _declared(app),
        "source": "declarative" if app.declared else "imperative",
        "external_scaler_enabled": False,
        "deployments": {name: _deployment(app, r, now) for name, r in app.rollouts.items()},
    }


def _declared(app: App) -> dict[str, Any]:
    assert app.declared
    return {
        "name": app.name,
        "route_prefix": app.declared.route_prefix,
        **app.declared.model_dump(),
    }


def _deployment(app: App, rollout: Rollout, now: float) -> dict[str, Any]:
    status, message = rollout.status(now)
    config = msgspec.to_builtins(rollout.wanted.config)
    scaling = "AUTOSCALING" if config["autoscaling_config"] else "CONFIG_UPDATE_STARTED"
    if not config["placement_group_bundles"]:
        del config["placement_group_strategy"]
    return {
        "name": rollout.name,
        "status": status.value,
        "status_trigger": "DELETING" if rollout.deleting else _TRIGGERS.get(status, scaling),
        "message": message,
        "deployment_config": {"name": rollout.name}
        | {name: value for name, value in config.items() if value is not None},
        "target_num_replicas": 0 if rollout.deleting else max(rollout.target, 0),
        "target_version": rollout.wanted.id,
        "required_resources": rollout.wanted.needs(),
        "replicas": [
            {
                "replica_id": replica.id,
                "actor_name": actor_name(app.name, rollout.name, replica),
                "state": replica.state.value,
                "node_id": replica.node or None,
                "pid": replica.pid or None,
                "start_time_s": replica.since,
                "version": replica.version,
            }
            for replica in rollout.replicas.values()
        ],
    }
