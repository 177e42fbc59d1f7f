import contextlib
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from skate import serve


def test_the_serve_page_shows_applications_load_and_a_failure(url, open_page):
    @serve.deployment(name="<b>Model</b>", max_constructor_retry_count=1)
    class Model:
        def __init__(self, divisor):
            self.answer = 1 / divisor

        def __call__(self):
            return self.answer

    page = open_page(f"{url}#/serve")
    expect(page.get_by_text("Serve is not running")).to_be_visible()
    serve.start("Disabled")
    handle = serve.run(Model.bind(1), name="shop")
    with ThreadPoolExecutor() as pool:  # Playwright keeps an event loop running in this thread.
        assert sum(pool.map(lambda _: handle.remote().result(), range(37))) == 37
    expect(page.get_by_role("row").filter(has_text="<b>Model</b>")).to_contain_text("37")
    with contextlib.suppress(RuntimeError):
        serve.run(Model.bind(0), name="shop")
    page.get_by_role("link", name="shop").first.click()
    expect(page.get_by_text("ZeroDivisionError")).to_be_visible()
    expect(page.get_by_role("cell", name="former")).to_be_visible()
