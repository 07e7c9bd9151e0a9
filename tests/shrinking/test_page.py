"""The report, as a real browser shows it."""

import shutil

import pytest
import tiny

import tapered

playwright = pytest.importorskip("playwright.sync_api")
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")]
MARKUP = "</td><script>document.title='ran'</script><img src=x> {{ 7*7 }} &amp; "


def test_the_page_shows_the_figures_and_the_rows_as_text(tuned, tmp_path):
    rows = [row | {"prompt": MARKUP + row["prompt"]} for row in tiny.requests(200)]
    source = shutil.copytree(tuned, tmp_path / "<b>tuned")
    report = tapered.shrink(
        source, tmp_path / "out", rows, size=0.3, heal_tokens=2000, metric=lambda a, b: (1 + (a == b)) / 2
    )
    changed = sorted(report.comparison.changed, key=lambda row: row.row)
    assert changed

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page(viewport={"width": 400, "height": 800})
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address := (tmp_path / "out/report.html").as_uri())

        assert fetched == [address] and not complaints and page.title().startswith("<b>tuned")
        assert page.locator("script, img, b").count() == 0
        assert page.inner_text("#verdict") == report.verdict()
        assert page.locator("#changed tr").count() == len(changed) + 1
        first = changed[0]
        shown = page.locator("#changed tr").nth(1).locator("td div").all_text_contents()
        assert shown == [first.prompt, *first.other_answer, *first.answer, *first.expected]

        frame = page.locator("#scores").bounding_box()
        dots = [dot.bounding_box() for dot in page.locator("#scores circle").all()]
        assert len(dots) == len(report.rounds)
        assert all(frame["y"] < dot["y"] < frame["y"] + frame["height"] for dot in dots)
        heights = page.locator(".layers").first.evaluate(
            "chart => [...chart.children].map(bar => bar.firstChild.offsetHeight / bar.offsetHeight)"
        )
        assert [round(64 * height) for height in heights] == report.plan.by_source_layer(report.plan.widths)
        assert f"{report.plan.parameters_after:,}" in page.inner_text("#speed")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
