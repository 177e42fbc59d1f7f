"""The Tune page, showing a real experiment in a real browser."""

import math

import pytest
from playwright.sync_api import expect

from skate import tune


@pytest.mark.slow
def test_the_page_shows_curves_parameters_and_tracebacks(url, open_page, tmp_path):
    def train(config):
        for step in range(1, 100):
            loss = math.nan if config["rate"] == 1 else (1 + config["rate"]) / step
            tune.report({"loss": loss, "eval": {"accuracy": 1 - loss}})
        if config["rate"] == 0.1:
            raise ValueError("<b>too fast</b>")

    space = {"rate": tune.grid_search([1, 0.1, 0.01, 0.001]), "kind": tune.choice(["<i>a", None])}
    tune.Tuner(
        train,
        param_space=space,
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig("<u>search", tmp_path, verbose=0),
    ).fit()

    page = open_page(f"{url}#/tune")
    page.get_by_role("link", name="<u>search").click()
    expect(page.locator(".stat", has_text="Best loss")).to_contain_text("_00003")
    expect(page.locator("line-chart path")).to_have_count(3)
    expect(page.get_by_role("img", name="loss against rate").locator("circle")).to_have_count(3)
    page.get_by_role("link", name="eval/accuracy").click()
    expect(page.get_by_role("img", name="eval/accuracy against kind")).to_be_visible()
    page.locator("tr", has_text="ERROR").get_by_role("link").click()
    expect(page.locator("pre")).to_contain_text("ValueError: <b>too fast</b>")
