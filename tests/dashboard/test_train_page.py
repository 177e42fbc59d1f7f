"""The page of training runs."""

import json

import pytest

from skate import train
from skate.engine import kv
from skate.train.data_parallel_trainer import DataParallelTrainer

pytestmark = pytest.mark.slow


def test_a_run_shows_its_curves_and_its_error(url, open_page, tmp_path):
    from playwright.sync_api import expect

    def loop():
        for step in range(1, 50):
            train.report({"loss": 1 / step, "<i>accuracy</i>": 1 - 1 / step**0.5})
        raise ValueError("<b>diverged</b>")

    run_config = train.RunConfig("<u>run", tmp_path)
    with pytest.raises(train.TrainingFailedError):
        DataParallelTrainer(loop, run_config=run_config).fit()
    page = open_page(f"{url}#/train")
    page.get_by_role("link", name="<u>run").click()
    expect(page.locator("pre")).to_contain_text("ValueError: <b>diverged</b>")
    expect(page.get_by_role("heading", name="<i>accuracy</i>")).to_be_visible()


def test_a_run_whose_driver_fell_silent_is_shown_as_lost(url, open_page):
    from playwright.sync_api import expect

    run = {"name": "old", "state": "RUNNING", "started": 1, "heard": 60}
    run |= {"workers": 1, "reports": 0, "restarts": 0}
    kv._internal_kv_put("train/1", json.dumps(run), namespace="dashboard")
    expect(open_page(f"{url}#/train").get_by_role("row", name="old")).to_contain_text("LOST")
