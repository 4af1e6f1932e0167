"""The pages in a real browser."""

import shutil

import numpy as np
import pytest

from crswin_nnunet.brats.volumes import read_labels, write_mask
from crswin_nnunet.evaluation import compare, evaluate
from crswin_nnunet.preprocessing.phantoms import write_phantoms

NAME = "<b>{}<img src=x onerror=alert(1)>"
COUNT = 17


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def scored(browser, tmp_path_factory):
    """Case n is predicted n voxels off, and the last not at all."""
    folder = tmp_path_factory.mktemp("pages")
    cases = write_phantoms(folder / "cases", COUNT, (24, 24, 32), name=NAME)
    for shift, case in enumerate(cases[:-1]):
        mask = read_labels(case / f"{case.name}_seg.nii.gz")
        write_mask(np.roll(mask.array, shift, axis=2), mask.grid, folder / "<i>ours" / f"{case.name}.nii.gz")
    (folder / "sites.csv").write_text(f"site,case\n<u>here,{cases[0].name}")
    shared = {"output": folder, "sites": folder / "sites.csv"}
    perfect = shutil.copytree(folder / "cases", tmp_path_factory.mktemp("perfect") / "cases")
    compare([folder / "<i>ours", perfect], folder / "cases", **shared)
    return evaluate(folder / "<i>ours", folder / "cases", title="<i>Title", notes=["<u>Synthetic"], **shared)


@pytest.fixture
def visit(browser, scored):
    """Open a page. It may ask for nothing else, and may raise no error."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
    for kind in "console", "pageerror", "dialog":
        page.on(kind, lambda event: events.append(event))

    def go(name="report.html"):
        page.goto((scored.output / name).as_uri())
        return page

    yield go
    page.close()
    assert not events


def column(page, number):
    return page.locator(f"#cases tbody tr:visible td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize("name", ["report.html", "comparison.html"])
def test_users_text_stays_text(visit, name):
    page = visit(name)
    assert NAME.format(COUNT - 1) in page.inner_text("#problems")
    assert page.locator("b, u, i:not(.legend i), img[src=x]").count() == 0


def test_the_report_shows_scores_plots_and_pictures(visit, scored):
    page = visit()
    assert (page.inner_text("h1"), page.inner_text(".banner")) == ("<i>Title", "<u>Synthetic")
    assert page.inner_text("#means tbody td:nth-child(2)").split()[0] == f"{scored.mean('dice', 'ET'):.3f}"
    assert page.locator(".plot figcaption").all_inner_texts()[-2:] == ["Sensitivity", "Specificity"]
    assert page.locator(".plot").first.locator(".box").first.bounding_box()["height"] > 5
    kinds = [text.split(": ") for text in page.locator("#examples strong").all_inner_texts()]
    assert [kind for kind, _ in kinds] == ["Worst", "Median", "Best"]
    assert kinds[2][1] == NAME.format(0)
    assert page.locator("#examples img").evaluate_all("images => images.map(image => image.naturalWidth)") == [900] * 3


def test_a_click_sorts_by_number_and_typing_filters(visit):
    page = visit()
    heading = page.locator("#cases thead tr:last-child th:nth-child(9) button")  # HD95 of WT
    values = sorted(map(float, column(page, 9)))
    assert values != sorted(values, key=str)
    for expected in values, values[::-1]:
        heading.click()
        assert list(map(float, column(page, 9))) == expected
    page.fill("input[type=search]", "<B>12")
    assert column(page, 1) == [NAME.format(12)]


def test_the_page_fits_a_phone(visit):
    page = visit()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
