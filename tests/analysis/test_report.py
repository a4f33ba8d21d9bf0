"""The page in a real browser. Set MOELM_BROWSER if Chromium or Chrome is not on the PATH."""

import json
import os
import re
import shutil
from xml.etree import ElementTree

import pytest

import moelm
from tests.helpers import stored_model

BROWSER = os.environ.get("MOELM_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "</script><img src=x onerror=alert(1)><!-- {{7*7}} 猫🦉"


@pytest.fixture
def visit(tmp_path):
    if not BROWSER:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))

        def open_report(analysis, width):
            analysis.save_html(tmp_path / "report.html")
            page.set_viewport_size({"width": width, "height": 900})
            page.goto((tmp_path / "report.html").as_uri())
            page.wait_for_selector("body[data-ready]")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert (tmp_path / "report.html").stat().st_size < 5e6
            return page

        yield open_report
    assert not faults


@pytest.fixture(scope="module")
def analysis(run, corpus, tmp_path_factory):
    odd = tmp_path_factory.mktemp("odd") / "odd.json"
    odd.write_text(json.dumps([{"text": MARKUP, "domain": MARKUP}]))
    found = moelm.load(run, "cpu").analyze(corpus, odd, text="The cat" + MARKUP)
    found.ablate(300)
    found.saturate()
    return found


def test_the_page_answers_clicks_and_shows_markup_as_text(visit, analysis):
    page, trace = visit(analysis, 1280), analysis.first
    first = page.locator(".token").first
    assert page.locator("#text > div").first.text_content() == "The cat" + MARKUP
    assert not page.locator("img").count()
    assert "a sample of" in page.inner_text("#sampling")
    assert page.locator(".chart svg.marks").count() == page.locator("figure").count() == 11

    before = page.inner_html("#chart-domains")
    for layer, choice in [(1, 0), (0, 0), (0, 1)]:
        page.locator("#layers button").nth(layer).click()
        page.locator("#choices button").nth(choice).click()
        assert int(first.get_attribute("data-expert")) == trace.experts[0, layer, choice]
    assert page.inner_html("#chart-domains") != before

    page.locator(".token").nth(1).hover()
    pairs = zip(trace.experts[1].flatten().tolist(), trace.weights[1].flatten().tolist(), strict=True)
    assert page.locator("#path .share").all_inner_texts() == [f"{expert} · {weight:.0%}" for expert, weight in pairs]

    page.locator("#legend button").nth(2).click()
    cost = float(re.search(r"it costs (\S+) nats", page.inner_text("#expert"))[1])
    assert cost == pytest.approx(analysis.layers[0]["ablation"]["experts"][2]["loss"], abs=1e-3)
    assert "Expert 2 in layer 0" in page.inner_text("#expert")
    assert page.locator("#expert mark").count() == 10
    assert set(page.locator(".token:not(.faded)").evaluate_all("all => all.map(each => each.dataset.expert)")) == {"2"}


def test_256_experts_fit_a_narrow_window(visit, data, corpus, tmp_path):
    lm = moelm.load(stored_model(tmp_path / "many", data.tokenizer, "moe.n_experts=256", "moe.top_k=8"), "cpu")
    page = visit(lm.analyze(corpus), 380)
    page.locator("#legend button").last.click()
    assert "Expert 255" in page.inner_text("#expert")
    assert page.is_checked("#numbers")


def test_charts_are_saved_for_papers(analysis, tmp_path):
    analysis.save_charts(tmp_path / "charts", layer=0)
    assert len(list(tmp_path.glob("charts/*.svg"))) == 11
    assert "Domain by expert, layer 0" in "".join(
        ElementTree.parse(tmp_path / "charts/domains.svg").getroot().itertext()
    )
    assert (tmp_path / "charts/load.png").read_bytes().startswith(b"\x89PNG")
