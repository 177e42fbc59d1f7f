"""The page of workflows."""

import pytest

import skate as ray
from skate import workflow

pytestmark = pytest.mark.slow


def test_the_graph_shows_each_steps_state(url, client, open_page, tmp_path, gate):
    from playwright.sync_api import expect

    @ray.remote
    def work(*_, then=None):
        return then and then()

    def step(task_id, *after, **then):
        return work.options(**workflow.options(task_id=task_id)).bind(*after, **then)

    def fail():
        gate.pass_through()
        raise ValueError("<b>out of stock</b>")

    workflow.init(tmp_path / "storage")
    first, name = step("<i>first</i>"), "order/1?<script>"
    outer = step("outer", first, then=lambda: step("inner", then=fail))
    ref = workflow.run_async(step("last", outer, workflow.sleep(1000)), workflow_id=name)
    page = open_page(f"{url}#/workflows")
    page.get_by_role("link", name=name).click()

    def expect_states(states):
        for task_id, state in states.items():
            expect(page.locator(f'g[data-step="{task_id}"]')).to_have_attribute("data-state", state)

    expect_states({"<i>first</i>": "SUCCESSFUL", "outer": "CONTINUED", "inner": "RUNNING"})
    expect_states({"sleep": "SLEEPING", "last": "WAITING"})
    expect(page.locator("svg[role=img] path")).to_have_count(4)
    gate.open()
    expect_states({"inner": "FAILED"})
    expect(page.locator("pre")).to_contain_text("ValueError: <b>out of stock</b>")
    with pytest.raises(workflow.WorkflowExecutionError):
        ray.get(ref)
    assert client.get("/api/workflows/unknown", params={"id": name}).status_code == 404
