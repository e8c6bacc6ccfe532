"""The report's page in headless Chromium."""

from contextlib import contextmanager

from benchmarks.report.browser import chromium


@contextmanager
def opened(path):
    """The page, once it is drawn, and a list of everything that goes wrong in it."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(120_000)
        faults = []
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        own = ("data:", "blob:", path.as_uri())
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request))
        page.goto(path.as_uri())
        page.wait_for_selector("body.drawn")
        yield page, faults


def clear_filters(page):
    page.fill("#search", "")
    for name in ("tag", "source", "set", "versus"):
        if page.is_visible(f"#{name}"):
            page.select_option(f"#{name}", "")


def choices(page, name):
    """What a filter offers, beside no choice."""
    return page.locator(f"#{name} option").all_text_contents()[1:]


def close_prompt(page):
    page.keyboard.press("Escape")
    page.wait_for_function("() => !history.state")


def column(page, number):
    return page.locator(f"#prompts td:nth-child({number})").all_text_contents()


def legend(page, chart):
    return page.locator(f"[data-chart={chart}] .legend button").all_text_contents()


def curves(page, chart):
    """The steps and the rates of each line of a chart."""
    return page.eval_on_selector(f"[data-chart={chart}] .plot", "plot => plot.data.map(trace => [trace.x, trace.y])")


def export(page, path):
    """Click the export button, and save its file at `path`."""
    with page.expect_download() as started:
        page.click("#csv")
    started.value.save_as(path)
    return path
