"""How much longer many tasks take while a page of the dashboard is open in Chromium.

The browser runs on the same machine, so its work counts too. A few percent would drown in the
machine's noise, so short turns with one refresh alternate with turns that have none. The time that
a refresh takes from the tasks is then set against the shortest time between two refreshes.
"""

import shutil
import statistics
import subprocess
import sys
import time

import ray
from measure import BATCH, CPUS, run_cases
from playwright.sync_api import sync_playwright

PAGES = ("overview", "tasks", "timeline", "memory")
TURNS = 12
TURN_SECONDS = 0.25
# Resuming a page refreshes it, and the end of a refresh clears this mark.
REFRESH = "document.querySelector('main').ariaBusy = 'mixed'; live.click(); live.click()"
IS_DONE = "document.querySelector('main').ariaBusy === 'false'"
PERIOD = "async name => (await import(`./static/pages/${name}.js`)).default.refreshMs ?? 2000"


@ray.remote
def echo(value):
    return value


def one_round():
    values = list(range(BATCH))
    assert ray.get([echo.remote(value) for value in values]) == values


def turn(page, script):
    """Return the rounds and the seconds of a turn, which lasts until the page is at rest."""
    rounds, start = 0, time.perf_counter()
    page.evaluate(script)
    while True:
        end = time.perf_counter() + TURN_SECONDS
        while time.perf_counter() < end:
            one_round()
            rounds += 1
        if page.evaluate(IS_DONE):
            return rounds, time.perf_counter() - start


def slowdown(name):
    context = ray.init(num_cpus=CPUS, include_dashboard=True, dashboard_port=0)
    with context, sync_playwright() as playwright:
        link = subprocess.check_output(
            [sys.executable, "-m", "skate", "dashboard", "--address", context["address"]], text=True
        )
        for _ in range(100):
            one_round()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{link.strip()}#/{name}")
        page.wait_for_selector("main .card")
        page.click("#live")
        losses = []
        for _ in range(TURNS):
            calm_rounds, calm_seconds = turn(page, "0")
            rounds, seconds = turn(page, REFRESH)
            losses.append(seconds - rounds * calm_seconds / calm_rounds)
        assert page.is_hidden("#trouble")
        return 1 / (1 - statistics.fmean(losses) / (page.evaluate(PERIOD, name) / 1000))


if __name__ == "__main__":
    run_cases(**{f"dashboard_{name}": lambda n=name: slowdown(n) for name in PAGES})
