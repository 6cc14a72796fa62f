"""The report's page, in headless Chromium."""

import os
import shutil
import subprocess

import pytest
import torch
from support.driving import cli, tend
from support.reports import DAY, aged
from support.saves import state_at

pytestmark = pytest.mark.integration

HOSTILE = os.fsdecode(
    b"<img src=x onerror=alert(1)> <!--<script> \"'&amp; {{7*7}} `touch pwned`\n  $(touch pwned) \xff"
)
SHOWN = HOSTILE.replace("\n", "\\n").replace("\udcff", "\\xff")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the page of a path. The test fails on any other request, dialog or error."""
    file, events, contexts = tmp_path / "report.html", [], []

    def open_page(path, *flags, **options):
        assert cli("report", path, "-o", file, "--settle", 0, *flags).code == 0
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert events == []


@pytest.fixture
def lab(tmp_path):
    aged(tmp_path / "lab/run_2", "10:0.5 20:0.3", age=2 * DAY, size=40000)
    aged(tmp_path / "lab/run_10", "10:0.9 20:0.8 30:torn", age=30 * DAY)
    aged(tmp_path / "lab/other", "10:0.2 20:0.1 30:0.4 40:0.6", age=60, size=9000)
    aged(tmp_path / "lab/unscored", "10", age=9 * DAY)
    return tmp_path / "lab"


def names(page):
    return page.locator("#table tbody:visible th").all_inner_texts()


def test_runs_are_sorted_by_value_and_those_without_one_come_last(opened, lab):
    page = opened(lab)
    assert names(page) == ["run_2", "other", "run_10", "unscored"]
    for heading, order in (
        ("Size", ["unscored", "run_10", "other", "run_2"]),
        ("Run", ["other", "run_2", "run_10", "unscored"]),
        ("Last save", ["other", "run_2", "unscored", "run_10"]),
        ("Best score", ["run_10", "run_2", "other", "unscored"]),
        ("Best score", ["other", "run_2", "run_10", "unscored"]),
    ):
        page.locator("#table thead button", has_text=heading).click()
        assert names(page) == order and page.locator("[aria-sort]").inner_text() == heading


def test_runs_are_filtered_by_name_and_state(opened, lab):
    page = opened(lab)
    page.fill("#name", "RUN_")
    assert names(page) == ["run_2", "run_10"] and page.inner_text("#shown") == "2 of 4 shown"
    page.select_option("#state", "trouble")
    assert names(page) == ["run_10"]
    page.fill("#name", "")
    page.select_option("#state", "live")
    assert names(page) == ["other"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a run away")
def test_runs_are_filtered_by_owner(opened, lab):
    os.chown(lab / "run_2", 61011, 61011)
    page = opened(lab)
    page.select_option("#owner", "user 61011")
    assert names(page) == ["run_2"]


def test_the_keyboard_reaches_each_save_and_its_reason(opened, lab):
    tend(lab / "other", latest=1, best=1, metric="loss:min")
    page = opened(lab)
    page.focus("#table thead th:nth-child(6) button")
    for key in ("Tab", "Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    assert page.inner_text(".readout").startswith("step_40.pt (step 40, loss 0.6, ")
    assert "is kept, resume point: " in page.inner_text(".readout")
    page.keyboard.press("ArrowLeft")
    assert "is in the trash" in page.inner_text(".readout")
    page.locator(".chart g", has=page.locator(".best")).hover()
    assert page.inner_text(".readout").startswith("step_20.pt")
    heights = [point.bounding_box() for point in page.locator(".chart g > circle").all()]
    assert sorted(range(4), key=lambda index: -heights[index]["y"]) == [1, 0, 2, 3]


def test_a_hostile_name_stays_text_in_the_page_and_in_its_commands(opened, tmp_path):
    run = aged(tmp_path / "lab" / HOSTILE, "1 2:torn 3 4 5 6")
    metric = "</script><script>alert(2)</script>loss"
    for step in (7, 8):
        torch.save(state_at(step) | {"metrics": {metric: 1 / step}}, run / f"step_{step}.pt")
    page = opened(run.parent, "--metric", f"{metric}:min", permissions=["clipboard-read", "clipboard-write"])
    assert page.locator("#table tbody th").text_content() == SHOWN and metric in page.inner_text(".plot")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    page.locator("#savings summary").last.click()
    page.locator("#savings summary").nth(2).click()
    page.locator(".command button:visible").first.click()
    page.get_by_text("Copied").wait_for()
    copied = page.evaluate("navigator.clipboard.readText()")
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {copied}"], cwd=tmp_path).split(b"\0")
    assert os.fsencode(run) in words and not (tmp_path / "pwned").exists()


def test_it_fits_a_phone_and_follows_the_colour_scheme(opened, lab):
    aged(lab / ("a_very_long_name_" * 8), "1:0.5 2:torn 3:0.4")
    colours = set()
    for scheme in ("light", "dark"):
        page = opened(lab, viewport={"width": 360, "height": 640}, color_scheme=scheme)
        for control in page.locator("#table tbody button, #savings summary").all():
            control.click()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_a_page_without_runs_says_so(opened, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no saves" in opened(tmp_path / "empty").inner_text("#runs")
