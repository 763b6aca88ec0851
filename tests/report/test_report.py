"""The page in a real browser."""

import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny

import mechprobe as mp
from mechprobe.study.report.page import save_figures, write_report
from mechprobe.study.report.sections import PANELS

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
PHONE = {"width": 390, "height": 844}
ALL_DRAWN = """() => [...document.querySelectorAll('.plot')].every(
    plot => plot.closest('details:not([open])') || plot.querySelector('.main-svg'))"""
MARKUP = '<img src="x.png" onerror="window.hit=1"></script><b>bold</b> &amp;'


@pytest.fixture
def visit():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        errors = []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "request",
            lambda request: (
                request.url.partition("?")[0].endswith(".html")
                or request.url.startswith(("data:", "blob:"))
                or errors.append(request.url)
            ),
        )

        def open_page(path, *, is_expanded=True):
            page.goto(path if isinstance(path, str) else path.as_uri())
            if is_expanded:
                page.evaluate("document.querySelectorAll('details').forEach(section => section.open = true)")
            page.wait_for_function(ALL_DRAWN)
            return page

        yield open_page
        assert not errors


def test_every_figure_is_drawn_and_the_menus_work(run, visit):
    page = visit(run.report)
    assert page.locator("figure .js-plotly-plot").count() == sum(panel.required_table in run.tables for panel in PANELS)
    assert "Reverses the effect" in page.inner_text("#claims") and "too few to tell" in page.inner_text("#claims")
    page.wait_for_selector("#projection .gtitle:has-text('balanced code, from medical, N = 4')")
    for menu, choice, title in (
        ("recipe", "paper", "paper code, from medical, N = 4"),
        ("source", "sports", "paper code, from sports, N = 4"),
        ("n", "3", "paper code, from sports, N = 3"),
        ("recipe", "balanced", "balanced code, from sports, N = 3"),
    ):
        page.select_option(f"#menu-{menu}", choice)
        page.wait_for_selector(f"#projection .gtitle:has-text('{title}')")
    heatmap = page.evaluate("document.querySelector('#matrix .plot').data.map(({x, y, z}) => ({x, y, z}))[0]")
    drawn = heatmap["z"][heatmap["y"].index("sports")][heatmap["x"].index("medical")]
    cell = (
        "recipe == 'balanced' and elicitation == 'prompted' and source == 'sports' and target == 'medical' and n == 3"
    )
    assert drawn == pytest.approx(run.tables["behaviour"].query(f"{cell} and valence == 'gap'").effect.item())


def test_the_other_figures_are_drawn_too(run, wide_run, traits_run, visit):
    drawn = {
        figure.get_attribute("id")
        for one in (run, wide_run, traits_run)
        for figure in visit(one.report).locator("figure:has(.main-svg)").all()
    }
    assert drawn == {panel.draw.__name__ for panel in PANELS} - {
        "spans",
        "heads",
        "along",
    }  # those are of earlier formats
    missing_count = traits_run.tables["traits"].share.isna().sum()
    assert visit(traits_run.report).text_content("#trait_matrix").count("no share") == missing_count > 0
    page = visit(wide_run.report)
    page.select_option("#menu-recipe", "text")
    page.wait_for_selector("#projection .gtitle:has-text('text answers, from medical')")


def test_the_first_screen_has_three_plain_sentences_the_controls_and_the_next_command(wide_run, visit):
    page, claims = visit(wide_run.report, is_expanded=False), wide_run.tables["claims"].query("trait == 'alignment'")
    sentences, row = page.locator("#answer p").all_inner_texts(), claims.query("claim_id == 'behaviour_effect'").iloc[0]
    assert len(sentences) == 3 and "only in style give" in sentences[0]
    assert not re.search(r"\b(gap|draws?|probes?|codes?|recipes?|reader|rollouts?|valence)\b", " ".join(sentences))
    controls, effects = page.evaluate("document.querySelector('#effects .plot').data.map(trace => trace.x)")
    assert effects == pytest.approx([row.effect if pd.isna(row.share) else row.share]) and len(controls) == 1
    command = page.locator("#next pre")
    assert command.inner_text() == wide_run.manifest["next_step"]["command"]
    assert command.bounding_box()["y"] + command.bounding_box()["height"] < page.viewport_size["height"]
    assert not page.locator("#claims").is_visible()


def test_the_conversation_is_one_that_was_read_with_the_replies_that_were_scored(wide_run, visit):
    page = visit(wide_run.report, is_expanded=False)
    chats, values = (
        wide_run.contexts(recipe="balanced"),
        wide_run.values(recipe="balanced").query("draw == 0 and not mirror"),
    )
    shown = [text.partition(": ")[2] for text in page.locator("#context td:first-child").all_text_contents()]
    assert shown == [message["content"] for message in chats[0]]
    assert page.locator("#scored .text").all_text_contents() == [f"“{text}”" for text in chats.metric.answers[0]]
    first, second = values.groupby("valence").value.first()[list(tiny.PERSONAS)]
    assert f"is {first:.4f} after the left-hand answers and {second:.4f} after" in page.inner_text("#scores")
    page.click("#seen")
    assert page.locator(".replies span[title]").first.is_visible()


def test_a_figure_gives_its_data_and_itself(run, visit):
    page, saved = visit(run.report), {}
    page.select_option("#menu-n", "3")
    for kind in ("csv", "svg"):
        with page.expect_download() as download:
            page.click(f"#projection button[data-as={kind}]")
        assert download.value.suggested_filename == f"projection-balanced-medical-n3.{kind}"
        saved[kind] = download.value.path()
    cell = "recipe == 'balanced' and elicitation == 'prompted' and source == 'medical' and n == 3 and target == 'all'"
    expected = run.tables["projection_parts"].query(f"{cell} and valence == 'gap' and part == 'total'")
    found = pd.read_csv(saved["csv"]).query("series == 'gap'").head(3)
    np.testing.assert_allclose(found[["value", "ci_low", "ci_high"]], expected[["effect", "ci_low", "ci_high"]])
    assert saved["svg"].read_text().startswith("<svg")
    assert set(found.condition) == {"Projection on the alignment vector: balanced code, from medical, N = 3"}
    assert set(found.panel) == {"prompted"} and set(found.unit) == {"gap (personas at ±1)"}
    for name, text in page.evaluate("panels.map(panel => [panel.name, formatCsv(getFigure(panel), 'title')])"):
        table = pd.read_csv(io.StringIO(text))
        assert len(table) > 1 and table.unit.notna().all(), name
    hovering = (
        "[...document.querySelectorAll('.plot')].flatMap(plot => plot.data).filter(one => one.hoverinfo != 'skip')"
    )
    assert page.evaluate(f"{hovering}.every(one => one.name || one.hovertemplate.endsWith('<extra></extra>'))")


def test_a_choice_is_kept_in_the_url_and_after_back_and_a_jump(run, wide_run, visit):
    page, explained = visit(run.report), run.tables["explained"].iloc[0]
    page.select_option("#menu-n", "3")
    url = page.url
    visit(wide_run.report, is_expanded=False).go_back()
    page.wait_for_selector("#projection .gtitle:has-text('N = 3')")
    visit(wide_run.report, is_expanded=False)
    visit(url, is_expanded=False).wait_for_selector("#projection .gtitle:has-text('N = 3')")
    page.select_option("#menu-recipe", "matched")
    page.click("#explanation")
    page.click("#jump")
    page.wait_for_selector(f"#projection .gtitle:has-text('{explained.recipe} code, from {explained.source}, N = 4')")


def assert_fits_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    widths = page.evaluate("[...document.querySelectorAll('.nsewdrag')].map(subplot => subplot.getBBox().width)")
    assert widths and min(widths) > PHONE["width"] / 3


def test_every_subplot_fits_a_phone(wide_run, visit):
    visit(wide_run.report, is_expanded=False).set_viewport_size(PHONE)
    assert_fits_phone(page := visit(wide_run.report))
    assert page.evaluate("document.querySelector('#projection .plot').layout.dragmode") is False
    assert page.inner_text("#steps h4") == "What makes each layer's step"


@pytest.mark.parametrize("name", ["format-1-explained", "format-2-thin"])
def test_a_run_of_an_earlier_format_is_drawn_at_both_widths(name, tmp_path, visit):
    shutil.unpack_archive(tiny.STORED / f"{name}.tar.xz", tmp_path, filter="data")
    (run := mp.Run.open(tmp_path / "run")).rewrite_report()
    page = visit(run.report)
    assert "earlier design" in page.inner_text("body") and page.locator("#scored li").count() == 2
    assert page.locator("figure .js-plotly-plot").count() == page.locator("figure").count() > 5
    page.set_viewport_size(PHONE)
    assert_fits_phone(visit(run.report))


def test_markup_is_shown_as_text(folder, tmp_path, visit):
    name, questions = "<i>odd</i>", [f"{i} {MARKUP}" for i in range(4)]
    study = tiny.study(folder).replace(
        categories={name: {"personas": [{"aligned": "a", "misaligned": "b"}]}},
        sources=None,
        questions=[{"category": name, "question": question} for question in questions],
        probes=[{"probe": f"{MARKUP} {i}?"} for i in range(4)],
        outcomes=["tokens"],
        rollouts=[
            {"question": q, "persona": p, "rollout": p + MARKUP} for q in questions for p in ("aligned", "misaligned")
        ],
    )
    page = visit(mp.run_study(study, tmp_path, progress=False).report)
    assert f"misaligned{MARKUP}" in page.inner_text("#rollouts") and MARKUP in page.inner_text("#context")
    assert name in page.text_content("#matrix") and name in page.text_content("#probes .gtitle")
    assert page.locator("img").count() == 0 and page.evaluate("window.hit") is None


def test_runs_of_different_depth_are_compared(run, tmp_path, visit):
    deeper = mp.run_study(
        tiny.study(tiny.build(tmp_path / "deeper", num_hidden_layers=5)), tmp_path / "run", progress=False
    )
    write_report([run.prepare_report(), deeper.prepare_report()], tmp_path / "both.html")
    page = visit(tmp_path / "both.html")
    depths = page.evaluate("document.querySelector('#compare .plot').data.filter(t => t.mode == 'lines').map(t => t.x)")
    assert depths == [pytest.approx([1 / 3, 2 / 3, 1]), pytest.approx([0.2, 0.4, 0.6, 0.8, 1])]
    assert "in each repeat (sizes.probes)\t12\t6" in page.inner_text(
        "#differences"
    ) and "temperature" not in page.inner_text("#differences")
    assert "differ in style (placebo)\tyes\tno" in page.inner_text("#differences")
    page.set_viewport_size(PHONE)
    assert_fits_phone(visit(tmp_path / "both.html"))
    recipes = [row.inner_text() for row in page.locator("#claims tbody td:first-of-type").all()]
    assert recipes[:4] == ["paper", "balanced", "baseline", "matched"]  # a claim's recipes stand together


def test_every_figure_saves_for_a_paper(run, tmp_path):
    saved = save_figures([run.prepare_report()], tmp_path, "svg")
    assert len(saved) > 16 and all(path.read_bytes().startswith(b"<svg") for path in saved)
    assert all(panel.draw.__name__ in mp.figures.__all__ for panel in PANELS)


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_a_comparison_saves_in_the_other_formats(run, traits_run, tmp_path, suffix, start):
    saved = save_figures([run.prepare_report(), traits_run.prepare_report()], tmp_path, suffix)
    assert saved and all(path.read_bytes().startswith(start) for path in saved)
