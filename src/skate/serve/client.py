"""A program's line to the controller: starting it, and calling it across its restarts."""

import time
from typing import Any, Final

import msgspec

from skate.engine import ray
from skate.extras import import_from_extra
from skate.serve.config import HTTPOptions, LoggingConfig, ProxyLocation
from skate.serve.control import controller as controller_actor
from skate.serve.control.build import own_origin
from skate.serve.control.store import State
from skate.serve.exceptions import RayServeException
from skate.serve.schema import ApplicationStatus, ServeDeploySchema
from skate.serve.traffic.directory import find_controller
from skate.serve.traffic.logs import logger
from skate.serve.traffic.protocol import CONTROLLER, NAMESPACE

_RESTARTS_AWAITED: Final = 20


class Client:
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    @classmethod
    def find(cls) -> "Client | None":
        if not ray.is_initialized():
            try:
                ray.init(address="auto", namespace=NAMESPACE)
            except ConnectionError:
                return None
        return cls(controller) if (controller := find_controller()) else None

    @classmethod
    def start(
        cls,
        http: HTTPOptions | None = None,
        location: ProxyLocation | None = None,
        logging: LoggingConfig | None = None,
    ) -> "Client":
        """Start Serve with these settings, unless it is running."""
        import_from_extra("uvloop", "serve")
        if not ray.is_initialized():
            ray.init(namespace=NAMESPACE)
        http = http or HTTPOptions()
        state = State(http, location or _location_in(http) or ProxyLocation.EveryNode, logging)
        named = {"name": CONTROLLER, "namespace": NAMESPACE, "lifetime": "detached"}
        return cls(
            controller_actor.actor_class().options(**named, get_if_exists=True).remote(state)
        )

    def ask(self, method: str, *args: Any) -> Any:
        for attempts_left in reversed(range(_RESTARTS_AWAITED)):
            try:
                return ray.get(getattr(self._controller, method).remote(*args))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayActorError:
                if not attempts_left or not (found := find_controller()):
                    raise
                self._controller = found
                time.sleep(0.1)

    def conflicts(self, http: HTTPOptions | None, location: ProxyLocation | None) -> str:
        """Say which of the settings that were given differ from those in force."""
        running = self.ask("settings")
        given = {name: getattr(http, name) for name in msgspec.to_builtins(http) or ()}
        given.pop("location", None)
        names = [f"http_options.{n}" for n, v in given.items() if getattr(running.http, n) != v]
        location = location or (http and _location_in(http)) or running.proxy_location
        names += ["proxy_location"] * (location != running.proxy_location)
        if not names:
            return ""
        return f"Serve is running with another {', '.join(names)}; shut it down first"

    def await_proxy(self) -> None:
        while (error := self.ask("wait_for_proxy")) is None:
            pass
        if error:
            if not any(
                app["status"] == "RUNNING" for app in self.ask("describe")["applications"].values()
            ):
                self.shut_down()  # So that the next start can choose another port.
            raise RayServeException(f"Serve's proxy cannot listen: {error}")

    def await_app(self, name: str) -> None:
        said = ""
        while True:
            status, message = self.ask("wait_for_app", name)
            if status == ApplicationStatus.RUNNING:
                return
            if status != ApplicationStatus.DEPLOYING:
                raise RuntimeError(f"Deploying application {name} failed: {message}")
            if message and message != said:
                logger.warning("Application %s is still deploying. %s", name, said := message)

    def shut_down(self) -> None:
        while not self.ask("shut_down"):
            pass
        ray.kill(self._controller)
        while find_controller():
            time.sleep(0.005)


def apply_config(config: ServeDeploySchema, wait: bool = False, rebuild: bool = False) -> None:
    """With `rebuild`, import again even the applications whose source looks the same."""
    client = Client.start(config.http_options, config.proxy_location)
    if conflicts := client.conflicts(config.http_options, config.proxy_location):
        raise ValueError(conflicts)
    client.await_proxy()
    client.ask("apply", config, own_origin(), rebuild)
    for app in config.applications if wait else ():
        client.await_app(app.name)


def _location_in(http: HTTPOptions) -> ProxyLocation | None:
    if http.host is None or http.location == "NoServer":
        return ProxyLocation.Disabled
    return ProxyLocation(http.location) if http.location else None
