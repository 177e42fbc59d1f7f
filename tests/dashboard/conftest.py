"""A runtime with a dashboard, and a browser to look at it."""

import os
import shutil

import httpx
import pytest
from support import PATIENCE, require

import skate as ray


@pytest.fixture(scope="module")
def url():
    """The dashboard of a runtime that the tests of one file share."""
    context = ray.init("local", num_cpus=4, include_dashboard=True, dashboard_port=0)
    yield f"http://{context.dashboard_url}"
    ray.shutdown()


def _client(url):
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False)


@pytest.fixture(scope="module")
def client(url):
    """An HTTP client that has the token."""
    with _client(url) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    # Not for longer than a file, since Playwright keeps an event loop running in this thread.
    from playwright.sync_api import expect, sync_playwright

    path = shutil.which("chromium")
    require(path, "chromium")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser):
    """A function from a dashboard's URL, with any `#/page`, to a Playwright page that is signed in.

    An error in the console, or a request to another host, fails the test.
    """
    pages = []

    def open_page(url, **options):
        base, _, place = url.partition("#")
        with _client(base) as client:
            code = client.post("/api/sign-in-codes").json()["code"]
        page = browser.new_page(**options)
        pages.append(page)
        page.problems = problems = []
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(base) or problems.append(sent.url))
        page.goto(f"{base.rstrip('/')}/sign-in?code={code}#{place}")
        return page

    yield open_page
    problems = [problem for page in pages for problem in page.problems]
    for page in pages:
        page.close()
    assert not problems
