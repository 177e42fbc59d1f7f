"""How much longer many tasks take while a page of the dashboard is open in Chromium.

The browser runs on the same machine, so its work counts too. The page is live and paused by turns,
which cancels slow drifts in the machine's speed.
"""

import shutil
import subprocess
import sys

import ray
from measure import BATCH, CPUS, mean_round_seconds, run_cases
from playwright.sync_api import sync_playwright

TURNS = 10
# The page refreshes this often, and at once when it is resumed.
TURN_SECONDS = 2


@ray.remote
def echo(value):
    return value


def one_round():
    values = list(range(BATCH))
    assert ray.get([echo.remote(value) for value in values]) == values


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
        seconds = {"Live": 0.0, "Paused": 0.0}
        for _ in range(2 * TURNS):
            state = page.evaluate("live.click(), live.textContent")
            seconds[state] += mean_round_seconds(one_round, TURN_SECONDS)
        assert page.is_hidden("#trouble")
        return seconds["Live"] / seconds["Paused"]


if __name__ == "__main__":
    run_cases(**{f"dashboard_{name}": lambda n=name: slowdown(n) for name in ("overview", "tasks")})
