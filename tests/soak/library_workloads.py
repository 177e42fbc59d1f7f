"""Workloads of the libraries. Each imports its own, so the others need not be installed."""

import contextlib
import http.client
import math
import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import skate as ray


def kill_process_of(actor):
    """Actors on other machines kill themselves, which their caller need not wait for."""
    actor.__ray_call__.options(max_task_retries=0).remote(
        lambda _: os.kill(os.getpid(), signal.SIGKILL)
    )


def impala(rng, cluster, folder):
    """One fragment is the whole batch, so the learner's thread reads it in shared memory."""
    import gymnasium
    import numpy as np

    from skate.rllib.algorithms.impala import IMPALAConfig

    class Signals(gymnasium.Env):
        """Pays for naming the sign of what it shows: 20 an episode at best, and 10 by chance."""

        observation_space = gymnasium.spaces.Box(-1, 1, (256,))
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, config=None):
            self.steps = self.sign = 0

        def show(self):
            self.sign = self.np_random.integers(2)
            return np.full(256, self.sign * 2 - 1, np.float32)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = 0
            return self.show(), {}

        def step(self, action):
            self.steps += 1
            reward = float(action == self.sign)
            return self.show(), reward, self.steps == 20, False, {}

    algorithm = (
        IMPALAConfig()
        .environment(Signals)
        .env_runners(num_env_runners=2, num_envs_per_env_runner=8, rollout_fragment_length=50)
        .training(train_batch_size_per_learner=400, gamma=0.5)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .reporting(min_time_s_per_iteration=0.5)
        .debugging(seed=rng.randrange(1000))
        .build_algo()
    )
    try:
        counted = 0
        while True:
            result = algorithm.train()
            steps = result["num_env_steps_sampled_lifetime"]
            if steps > 100_000:
                assert result["env_runners"]["episode_return_mean"] > 17, result
                assert math.isfinite(result["learners"]["default_policy"]["policy_loss"])
            yield steps - counted
            counted = steps
    finally:
        algorithm.stop()


def pbt(rng, cluster, folder):
    """A checkpoint holds every rate that led to it, so a mixed-up or partial one shows."""
    from skate import tune
    from skate.tune.schedulers import PopulationBasedTraining

    class Climber(tune.Trainable):
        def setup(self, config):
            self.rates, self.height = [], 0

        def step(self):
            self.rates.append(self.config["rate"])
            self.height += self.config["rate"]
            if int.from_bytes(os.urandom(2)) % 100 == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"height": self.height, "sum": sum(self.rates), "steps": len(self.rates)}

        def save_checkpoint(self, checkpoint_dir):
            return {"rates": self.rates, "height": self.height}

        def load_checkpoint(self, checkpoint):
            self.rates, self.height = checkpoint["rates"], checkpoint["height"]

    rates = {"rate": list(range(1, 10))}
    while True:
        results = tune.run(
            Climber,
            config={"rate": tune.grid_search(rng.sample(rates["rate"], 4))},
            scheduler=PopulationBasedTraining(
                "training_iteration", perturbation_interval=3, hyperparam_mutations=rates
            ),
            metric="height",
            mode="max",
            stop={"steps": 20},
            max_failures=-1,
            storage_path=str(folder / "pbt"),
            verbose=0,
        )
        finals = [trial.last_result for trial in results.trials]
        assert [(last["steps"], last["height"] - last["sum"]) for last in finals] == [(20, 0)] * 4
        shutil.rmtree(folder / "pbt")
        yield 80


def serving(rng, cluster, folder):
    """No request fails during an update or the controller's death; a replica's may fail a few."""
    from skate import serve

    @serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0})
    class Doubler:
        def __init__(self, version):
            self.version = version

        async def __call__(self, request):
            return f"{self.version} {2 * int(await request.body())}"

        def pid(self):
            return socket.gethostname(), os.getpid()

    def ask(connection, number):
        connection.request("POST", "/", str(number))
        reply = connection.getresponse()
        return reply.status, reply.read().split()

    def ask_until(done, versions):
        answered = failed = 0
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            while not done.is_set():
                status, words = ask(connection, answered)
                if status == 200:
                    assert int(words[0]) in versions and int(words[1]) == 2 * answered, words
                    answered += 1
                else:
                    failed += 1
        return answered, failed

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"port": port})
    version, clients = 0, 2
    handle = serve.run(Doubler.bind(version))
    try:
        with ThreadPoolExecutor(clients) as pool:
            while True:
                version += 1
                done, victim = threading.Event(), rng.choice([None, "replica", "controller"])
                host, pid = handle.pid.remote().result()
                asking = [
                    pool.submit(ask_until, done, (version - 1, version)) for _ in range(clients)
                ]
                try:
                    if victim == "controller":
                        kill_process_of(ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve"))
                    elif victim == "replica" and host == socket.gethostname():
                        os.kill(pid, signal.SIGKILL)
                    handle = serve.run(Doubler.bind(version))
                finally:
                    done.set()
                answered, failed = map(sum, zip(*(each.result() for each in asking), strict=True))
                assert failed <= clients * (victim == "replica"), (failed, victim)
                yield answered
    finally:
        serve.shutdown()


def workflows(rng, cluster, folder):
    """Steps die before and after their writes to a virtual actor, which must count each once."""
    from skate import workflow

    @workflow.virtual_actor
    class Counter:
        def __init__(self):
            self.count = 0

        def add(self, amount):
            self.count += amount
            return self.count

    def maybe_die():
        if int.from_bytes(os.urandom(2)) % 50 == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    @ray.remote(max_retries=-1)
    def count(counter, *earlier):
        maybe_die()
        counter.add.run(1)
        maybe_die()
        return sum(earlier) + 1

    workflow.init(str(folder / "workflows"))
    counter, total = Counter.get_or_create("counter"), 0
    while True:
        steps, values = [], []
        for place in range(30):
            inputs = {place - 1, rng.randrange(place)} if place else ()
            steps.append(count.bind(counter, *(steps[at] for at in inputs)))
            values.append(sum(values[at] for at in inputs) + 1)
        assert workflow.run(steps[-1], workflow_id=f"after-{total}") == values[-1]
        workflow.delete(f"after-{total}")
        total += len(steps)
        assert counter.add.run(0) == total
        yield len(steps)


WORKLOADS = (impala, pbt, serving, workflows)
