"""The pages, in Chromium."""

import os
import re
import sys

import pytest
from playwright.sync_api import expect
from support import get, wait_all, wait_until

import skate as ray
from skate.cluster_utils import Cluster
from skate.dashboard import launch

MARKUP = "<img src=x onerror=alert(1)>"


@ray.remote
def fail(text):
    print(text)
    raise KeyError(text)


@ray.remote
def echo(value):
    return value


@ray.remote
class Keeper:
    def __init__(self):
        self.kept = ray.put(bytes(3 * 2**20))
        print(MARKUP)


@pytest.fixture(scope="module")
def trouble(url):
    """One of each thing that an operator looks for, most of them named like markup."""
    keeper = Keeper.options(name=MARKUP).remote()
    ray.kill(Keeper.options(name="dismissed").remote())
    group = ray.util.placement_group([{"CPU": 1}, {"CPU": 99}], name=MARKUP)
    stuck = echo.options(name="needs_gpu", num_gpus=1).remote(1)
    wait_all([keeper.__ray_ready__.remote(), fail.options(name=MARKUP).remote(MARKUP)])
    return keeper, group, stuck


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True))


def go(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title, exact=True).click()


def test_every_page_renders_and_names_stay_text(url, open_page, trouble):
    page = open_page(url)
    expect(card(page, "Functions")).to_contain_text(MARKUP)
    titles = page.get_by_role("navigation").get_by_role("link").all_inner_texts()
    assert titles[:3] == ["Overview", "Jobs", "Tasks"]
    for title in titles[1:]:
        go(page, title)
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        assert (page.inner_text("#trouble"), page.locator("main img").count()) == ("", 0), title
        assert not re.search(r"undefined|NaN|\[object", page.inner_text("main")), title


def test_failure_leads_to_its_traceback_and_a_wait_to_its_cause(url, open_page, trouble):
    page = open_page(url)
    troubles = card(page, "What waits or has failed")
    expect(troubles.locator("summary", has_text="needs_gpu")).to_contain_text("no node has")
    troubles.locator("summary", has_text=f"KeyError: '{MARKUP}'").click()
    troubles.get_by_role("link").first.click()
    expect(card(page, "Error")).to_contain_text("raise KeyError(text)")
    expect(page.locator("log-view")).to_have_text(MARKUP)
    go(page, "Actors")
    expect(page.locator("tr", has_text="dismissed").locator(".badge.idle")).to_have_text("DEAD")
    go(page, "Placement groups")
    page.locator("tr", has_text=MARKUP).get_by_role("link").first.click()
    expect(card(page, "Why it is not placed")).to_contain_text("99")


def test_object_leads_to_its_holder_and_that_to_its_node(url, open_page, trouble):
    page = open_page(f"{url}#/memory")
    largest = card(page, "Largest objects").locator("tbody tr").first
    expect(largest).to_contain_text("3 MiB")
    largest.get_by_role("link").first.click()
    expect(card(page, "What keeps it alive")).to_contain_text("the actor Keeper")
    page.locator("main").get_by_role("link").nth(1).click()
    expect(page.locator("log-view")).to_have_text(MARKUP)
    page.locator(".facts div", has_text="Node").get_by_role("link").click()
    expect(card(page, "Load").locator(".legend")).to_contain_text(re.compile(r"Memory\d+%"))
    page.get_by_role("link", name="Stacks").click()
    expect(page.locator("main")).to_contain_text("actor Keeper")


def test_job_output_is_live(url, client, open_page, gate, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "import os, time\n"
        f"print({MARKUP!r}, '\\x1b[31mred\\x1b[0m\\n10%\\r100%', flush=True)\n"
        f"while not os.path.exists({str(tmp_path / 'gate.open')!r}): time.sleep(0.01)\n"
        "raise ValueError('the end')\n"
    )
    job = {"entrypoint": f"{sys.executable} {program}", "submission_id": "talker"}
    client.post("/api/jobs/", json=job).raise_for_status()
    page = open_page(f"{url}#/jobs")
    page.get_by_role("link", name="talker").click()
    expect(page.locator("log-view")).to_contain_text(f"{MARKUP} red\n100%")
    assert "JobSupervisor" not in client.get("/api/view/rows/actors").text
    gate.open()
    expect(page.locator("log-view")).to_contain_text("ValueError: the end")
    expect(card(page, "Why it failed")).to_contain_text("ValueError: the end")


@pytest.mark.slow
def test_a_hundred_thousand_tasks(url, client, open_page):
    get([echo.remote(number) for number in range(100_000)])
    wait_until(
        lambda: (
            {"FINISHED": 100_000}
            in [c["states"] for c in client.get("/api/view/task-counts").json()]
        ),
        "all are reported",
    )
    page = open_page(f"{url}#/tasks?name=echo&state=FINISHED")
    expect(card(page, "Progress of echo")).to_contain_text("100,000")
    tasks = card(page, "Tasks")
    tasks.get_by_role("button", name="Duration").click()
    tasks.get_by_role("button", name="Next").click()
    with page.expect_response(re.compile("api/view/rows/tasks")):
        page.dblclick("#live")
    expect(tasks.locator("footer")).to_contain_text("26–50 of 250, and there are more")  # noqa: RUF001
    assert page.locator("*").count() < 1000

    page.goto(f"{url}/#/timeline?limit=100000")
    box = page.locator("canvas").bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 30)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 1, box["y"] + 30)
    page.mouse.up()
    expect(page.get_by_role("button", name="Zoom out")).to_be_visible()
    lane, x = page.locator("task-timeline").evaluate(
        """(timeline) => {
            const isInView = ([start, , name]) =>
                timeline.shown.names[name] === "echo" &&
                timeline.x(start) > 200 && timeline.x(start) < timeline.width - 50;
            const spans = timeline.shown.lanes.map((lane) => lane.spans.find(isInView));
            const lane = spans.findIndex(Boolean);
            return [lane, timeline.x(spans[lane][0])];
        }"""
    )
    page.locator("canvas").click(position={"x": x, "y": 35 + 26 * lane})
    expect(card(page, "echo")).to_contain_text("FINISHED")


def test_theme_follows_the_system_until_one_is_chosen(url, open_page):
    def is_dark():
        color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", color)[0]) < 128

    page = open_page(url, color_scheme="dark", viewport={"width": 400, "height": 700})
    expect(card(page, "Load")).to_be_visible()
    assert is_dark()
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    for link in page.get_by_role("navigation").get_by_role("link").all():
        expect(link).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(card(page, "Load")).to_be_visible()
    assert not is_dark()


@pytest.mark.slow
def test_page_rides_out_the_death_of_a_node_and_of_control(open_page):
    cluster = Cluster(initialize_head=True)
    try:
        head, node = cluster.head_node, cluster.add_node(node_name="doomed")
        server = launch.start(cluster.address, head.pid, head.node_id, port=0)
        page = open_page(f"{server.url}#/nodes")
        row = page.locator("tr", has_text="doomed")
        expect(row).to_contain_text("ALIVE")
        cluster.kill_control()
        node.kill_raylet()
        page.dblclick("#live")
        expect(page.get_by_role("alert")).to_contain_text(cluster.address)
        cluster.restart_control()
        expect(row).to_contain_text("DEAD")
        expect(page.get_by_role("alert")).to_be_hidden()
        page.problems[:] = [problem for problem in page.problems if "503" not in problem]
        page.close()
    finally:
        cluster.shutdown()
    assert os.waitpid(server.pid, 0)[1] == 0
