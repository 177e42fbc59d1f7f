"""Workers' logs, folding at the driver, and `util.metrics`."""

import os
import random
import re
import sys
from collections import Counter

import pytest
from state_commands import skate
from support import files_under, get, wait_until

import skate as ray
from skate.node import logs
from skate.node.output import OutputPipe
from skate.runtime.folding import WINDOW_SECONDS, Folder
from skate.state import reports
from skate.state.reader import Reader, address_here
from skate.util import metrics, state
from skate.wire.messages import LABEL_MARK
from skate.wire.state_messages import Question


@ray.remote
class Talker:
    def say(self, text, to_stderr=False):
        print(text, file=sys.stderr if to_stderr else sys.stdout)


def test_logs_are_found_by_actor_task_and_name_on_another_node(start_cluster):
    node = start_cluster(0, 1).nodes[1].node_id
    talker = Talker.options(num_cpus=1).remote()
    refs = [talker.say.remote("one"), talker.say.remote("two"), talker.say.remote("oops", True)]
    get(refs)
    id = talker._actor_id.hex()
    wait_until(
        lambda: "".join(state.get_log(actor_id=id, suffix="err")) == "oops\n", "it is logged"
    )
    assert skate("logs", "actor", "--id", id) == "one\ntwo\n"
    assert skate("logs", "task", refs[0].task_id().hex()) == "one\n"
    (name,) = state.list_logs(node_id=node)["worker_out"]
    assert skate("logs", name, "--node-id", node[:12], "--tail", 1) == "two\n"
    following = state.get_log(actor_id=id, follow=True)
    assert next(following) == "one\ntwo\n"
    talker.say.remote("three")
    assert next(following) == "three\n"
    for outside in ("../../../../etc/passwd", "/etc/passwd"):
        with pytest.raises(ValueError, match="has no log named"):
            list(state.get_log(node_id=node, filename=outside))


@pytest.mark.parametrize(("task", "every"), [(0, 1), (0, 40), (3, 1), (3, 40)])
def test_logs_rotate_and_a_follower_keeps_its_place(tmp_path, monkeypatch, task, every):
    monkeypatch.setattr(logs, "LOG_LIMIT", 1000)
    monkeypatch.setattr(logs, "_TOTAL_LIMIT", 5000)
    files, followed = logs.Logs(str(tmp_path / "logs")), ""
    question = Question("log", text="busy.out", about=task)
    lines = [f"line {number}\n" for number in range(2000)]
    for number, line in enumerate(lines):
        files.write("busy.out", {number // 7 % 5: [line]})
        files.write(f"other-{number // 20}.out", {0: [line]})
        if (number + 1) % every == 0:
            part = logs.read(*files.reading(question))
            followed += part.text
            question.position, question.within = part.position, part.within
    assert followed == "".join(line for n, line in enumerate(lines) if task in (0, n // 7 % 5))
    sizes = [path.stat().st_size for path in files_under(tmp_path)]
    assert sum(sizes) <= 5000 and max(sizes) < 1100


def test_log_keeps_the_order_of_calls_that_take_turns(tmp_path):
    files, (reading, writing) = logs.Logs(str(tmp_path / "logs")), os.pipe()
    os.write(writing, b"".join(LABEL_MARK + b"%d f\n%d\n" % (n % 2, n) for n in range(4)))
    os.close(writing)
    OutputPipe(reading, False, lambda _: None, files).close()
    assert logs.read(*files.reading(Question("log", text="worker-0.out"))).text == "0\n1\n2\n3\n"


@pytest.mark.parametrize("end", ["\r\n", "\r", "\x0c\n"])
def test_megabyte_line_passes_through_folding(end):
    line = f"(f pid=1) {'pid=1) ' * 150_000}{end}"
    assert Folder().fold(line, 0) == line


@pytest.mark.parametrize("seed", range(20))
def test_folding_accounts_for_every_line(seed):
    rng, folder, now, shown = random.Random(seed), Folder(), 0.0, ""
    said = [rng.choice(["ready", "loss 1", "loss 2", ""]) for _ in range(200)]
    for text in said:
        now += rng.random()
        shown += folder.fold(f"(f pid={rng.randrange(3)}) {text}\n", now)
    shown += folder.expire(now + WINDOW_SECONDS)
    counts = Counter()
    for line in shown.splitlines():
        text, repeats = re.fullmatch(r"\(f pid=\d\) (.*?)(?: \[repeated (\d+)x.*)?", line).groups()
        counts[text] += int(repeats or 1)
    assert counts == Counter(said)
    assert len(shown.splitlines()) < len(said)


@pytest.mark.parametrize("folded", [True, False])
def test_line_that_many_workers_print_is_folded_unless_that_is_off(start_driver, folded):
    source = f"""
        import os
        os.environ["RAY_DEDUP_LOGS"] = "{int(folded)}"
        import skate as ray

        @ray.remote
        class Loader:
            def load(self, shard):
                print("loading the model")
                print("shard", shard)

        loaders = [Loader.remote() for _ in range(4)]
        ray.get([loader.load.remote(shard) for shard, loader in enumerate(loaders)])
    """
    said = sorted(
        line.partition(") ")[2] for line in start_driver(source).finish().stdout.split("\n")
    )
    repeats = (
        ["loading the model [repeated 3x across cluster]"] if folded else ["loading the model"] * 3
    )
    assert said == ["", "loading the model", *repeats, *(f"shard {shard}" for shard in range(4))]


def test_metrics_add_up_across_workers_and_outlive_them(start_runtime):
    start_runtime()
    requests = metrics.Counter("requests", "Served.", ("route",)).set_default_tags({"route": "/"})

    @ray.remote(max_calls=1)
    def serve(seconds):
        requests.inc()
        requests.inc(2, {"route": "/other"})
        metrics.Histogram("latency", boundaries=[1, 2]).observe(seconds)
        metrics.Gauge("my:own pid", "", ("a-b",)).set(os.getpid(), {"a-b": "c"})
        return os.getpid()

    pids = get([serve.remote(seconds) for seconds in (0.5, 1, 1.5, 9)])
    with Reader(address_here()) as reader:

        def all_reported():
            (series,) = reports.metrics(reader).values()
            return len(series) == 7 and series

        series = wait_until(all_reported, "every worker has reported")
    counters = {each.tags["route"]: each.value for each in series if each.name == "requests"}
    assert counters == {"/": 4, "/other": 8}
    assert [(s.value, s.counts) for s in series if s.name == "latency"] == [(12, [2, 1, 1])]
    assert {each.value for each in series if each.name == "my:own_pid"} == set(pids)
    assert [each.tags.get("a_b") for each in series].count("c") == 4


def test_driver_leaves_the_last_values_of_its_metrics(start_cluster, start_driver):
    cluster = start_cluster(1)
    source = """
        import sys
        import skate as ray
        from skate.util.metrics import Gauge

        ray.init(sys.argv[1])
        first, second = Gauge("level"), Gauge("level")
        first.set(1), second.set(2), first.set(3)
    """
    start_driver(source, cluster.address).finish()
    with Reader(cluster.address) as reader:
        assert [[s.value for s in series] for series in reports.metrics(reader).values()] == [[3]]


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda: metrics.Counter(""), ValueError, "name"),
        (lambda: metrics.Counter("c", tag_keys=("a-b", "a.b")), ValueError, "apart"),
        (lambda: metrics.Counter("c", tag_keys="ab"), TypeError, "tuple"),
        (lambda: metrics.Counter("c").inc(0), ValueError, "more than 0"),
        (lambda: metrics.Counter("c").inc(1, {"k": "v"}), ValueError, "no tag 'k'"),
        (lambda: metrics.Gauge("g", tag_keys=("k",)).set(1), ValueError, "tag 'k'"),
        (lambda: metrics.Gauge("g", tag_keys=("k",)).set(1, {"k": 1}), TypeError, "string"),
        (lambda: metrics.Gauge("g").set("1"), TypeError, "number"),
        (lambda: metrics.Histogram("h", boundaries=[2, 1]), ValueError, "rise"),
    ],
)
def test_misused_metric_is_named(misuse, error, text):
    with pytest.raises(error, match=text):
        misuse()
