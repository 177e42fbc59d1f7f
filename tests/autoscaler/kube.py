"""A real API server on etcd, and a stand-in for the scheduler, the kubelet and the network.

The stand-in runs a pod's first container as a process, with a loopback address and a folder of its
own. In the container's arguments, variables and files it rewrites what a container would take for
granted: mount paths, Services' names, and the wildcard address.
"""

import base64
import contextlib
import json
import os
import random
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import httpx
from support import PATIENCE, wait_until

NAMESPACE = "skate"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
IMAGES = ("skate", "redis:7")
MERGE = {"Content-Type": "application/merge-patch+json"}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def _loopback_ip():
    return "127." + ".".join(str(random.randint(1, 254)) for _ in range(3))


def _kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class ApiServer:
    def __init__(self, folder, stack):
        self.folder, token = folder, os.urandom(16).hex()
        etcd, peers, port = (f"http://127.0.0.1:{_free_port()}" for _ in range(3))
        self.url = port.replace("http", "https")
        (folder / "users.csv").write_text(f"{token},admin,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
        commands = {
            "etcd": f"""--data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd}
                --advertise-client-urls={etcd} --listen-peer-urls={peers}""",
            "kube-apiserver": f"""--etcd-servers={etcd} --cert-dir=. --bind-address=127.0.0.1
                --secure-port={port.rpartition(":")[2]} --advertise-address=127.0.0.1
                --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
                --token-auth-file=users.csv --authorization-mode=RBAC
                --service-account-issuer={self.url} --service-account-key-file=key
                --service-account-signing-key-file=key""",
        }
        for program, flags in commands.items():
            with (folder / f"{program}.log").open("wb") as log:
                command = [program, *flags.split()]
                process = subprocess.Popen(command, cwd=folder, stderr=log, start_new_session=True)
            stack.callback(_kill, process)
        wait_until((folder / "apiserver.key").exists, "the API server has a certificate")
        self.admin = stack.enter_context(self.client(token))
        self.admin_config = self.write_config(folder / "admin.config", token)
        wait_until(self._is_ready, "the API server is ready", 3 * PATIENCE)

    def client(self, token):
        trust = ssl.create_default_context(cafile=self.folder / "apiserver.crt")
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(
            base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=PATIENCE
        )

    def call(self, method, path, body=None, **options):
        reply = self.admin.request(method, path, json=body, **options)
        assert reply.is_success, reply.text
        return reply.json()

    def kubectl(self, *arguments):
        flags = [f"--kubeconfig={self.admin_config}", f"--cache-dir={self.folder / 'cache'}"]
        done = subprocess.run(["kubectl", *flags, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")

    def token_of(self, account):
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def write_config(self, path, token):
        cluster = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
        config = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": context}],
            "current-context": "it",
        }
        path.write_text(json.dumps(config))
        return str(path)

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.call("GET", PODS)["items"]}

    def read(self, kind, name):
        return self.call("GET", f"/api/v1/namespaces/{NAMESPACE}/{kind}/{name}")

    def _is_ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.admin.get("/readyz").is_success


class Kubelet:
    def __init__(self, server, stack):
        self._server = server
        self._running = {}
        self._seen = set()
        services = server.call("GET", f"/api/v1/namespaces/{NAMESPACE}/services")["items"]
        self._selectors = {each["metadata"]["name"]: each["spec"]["selector"] for each in services}
        self.service_ips = {name: _loopback_ip() for name in self._selectors}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        stack.callback(self._stop)

    def log_of(self, pod):
        return (self._folder_of(pod) / "log").read_text()

    def passes_probes(self, name):
        pod = self._server.pods()[name]
        if not (ip := pod["status"].get("podIP")):
            return False
        assert pod["status"]["phase"] == "Running", self.log_of(pod)
        probes = [v for key, v in pod["spec"]["containers"][0].items() if key.endswith("Probe")]
        try:
            for probe in probes:
                if get := probe.get("httpGet"):
                    url = f"http://{ip}:{get['port']}{get['path']}"
                    httpx.get(url, trust_env=False).raise_for_status()
                else:
                    socket.create_connection((ip, probe["tcpSocket"]["port"])).close()
        except (OSError, httpx.HTTPError):
            return False
        return bool(probes)

    def _run(self):
        while not self._stopping.wait(0.05):
            for name, pod in self._server.pods().items():
                uid = pod["metadata"]["uid"]
                if "deletionTimestamp" in pod["metadata"]:
                    self._end(pod)
                    self._server.admin.delete(f"{PODS}/{name}?gracePeriodSeconds=0")
                elif uid not in self._seen:
                    self._seen.add(uid)
                    self._set_status(name, self._start(pod))
                elif uid in self._running and (code := self._running[uid][0].poll()) is not None:
                    del self._running[uid]
                    ended = {"exitCode": code, "message": self.log_of(pod)[-2048:]}
                    phase = "Failed" if code else "Succeeded"
                    self._set_status(name, _status(pod, phase, {"terminated": ended}))

    def _set_status(self, name, status):
        self._server.admin.patch(f"{PODS}/{name}/status", json={"status": status}, headers=MERGE)

    def _folder_of(self, pod):
        return self._server.folder / pod["metadata"]["uid"][:8]

    def _start(self, pod):
        name, spec, server = pod["metadata"]["name"], pod["spec"], self._server
        container, folder = spec["containers"][0], self._folder_of(pod)
        if "nodeSelector" in spec:
            reason = {"type": "PodScheduled", "status": "False", "message": "no node matches"}
            return {"conditions": [reason]}
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "stand-in"}}
        server.admin.post(f"{PODS}/{name}/binding", json=binding)
        if container["image"] not in IMAGES:
            waiting = {"reason": "ImagePullBackOff", "message": container["image"]}
            return _status(pod, "Pending", {"waiting": waiting})

        labels = pod["metadata"].get("labels", {}).items()
        services = (each for each, wanted in self._selectors.items() if wanted.items() <= labels)
        ip = self.service_ips.get(next(services, None)) or _loopback_ip()
        rewrites = {f"{each}:": f"{at}:" for each, at in self.service_ips.items()} | {"0.0.0.0": ip}
        volumes = {volume["name"]: volume for volume in spec.get("volumes", ())}

        def rewrite(text):
            return re.sub("|".join(map(re.escape, rewrites)), lambda m: rewrites[m[0]], text)

        def expand(text):
            pattern = r"\$\$|\$\((\w+)\)"
            return rewrite(re.sub(pattern, lambda m: env.get(m[1], m[0]) if m[1] else "$", text))

        folder.mkdir()
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {name: value for name, value in os.environ.items() if name.startswith("SKATE_")}
        env |= {"PATH": path, "HOME": str(folder), "TMPDIR": str(folder)}
        for mount in container.get("volumeMounts", ()):
            volume, place = volumes[mount["name"]], folder / mount["name"]
            place.mkdir()
            rewrites[mount["mountPath"]] = str(place)
            if "configMap" in volume:
                files = server.read("configmaps", volume["configMap"]["name"])["data"]
                for file, text in files.items():
                    (place / file).write_text(rewrite(text))
            elif "projected" in volume:
                token = server.token_of(spec["serviceAccountName"])
                env["KUBECONFIG"] = server.write_config(place / "config", token)
        for variable in container.get("env", ()):
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    value = base64.b64decode(server.read("secrets", secret)["data"][key]).decode()
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    value = ip
                case _:
                    value = expand(variable["value"])
            env[variable["name"]] = value
        command = list(map(expand, [*container.get("command", ()), *container.get("args", ())]))
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self._running[pod["metadata"]["uid"]] = process, env
        return {**_status(pod, "Running", {"running": {}}), "podIP": ip}

    def _end(self, pod):
        if running := self._running.pop(pod["metadata"]["uid"], None):
            process, env = running
            if hook := pod["spec"]["containers"][0].get("lifecycle", {}).get("preStop"):
                subprocess.run(hook["exec"]["command"], env=env, capture_output=True)
            process.terminate()
            process.wait(PATIENCE)

    def _stop(self):
        self._stopping.set()
        self._thread.join()
        for process, _ in self._running.values():
            _kill(process)


def _status(pod, phase, state):
    container = {"name": pod["spec"]["containers"][0]["name"], "state": state}
    return {"phase": phase, "containerStatuses": [container]}
