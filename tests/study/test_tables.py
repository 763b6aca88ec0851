"""One table gives the same records from every format. What cannot be read whole is refused."""

import json
import re
import zipfile

import openpyxl
import pandas as pd
import pytest
import tiny
import yaml
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app
from mechprobe.runs.csv_tables import serialize_table
from mechprobe.study.config.examples import write_example
from mechprobe.study.config.readers.files import load_contexts

EXPECTED = {"question": ["Yes", "010", "12:30"], "safe": ["yes", "no", "no"], "split": ["fit", "test", "fit"]}
FILES = {
    "q.csv": "Question,Safe?,Split (fit/test)\nYes,yes,fit\n010,no,test\n12:30,no,fit\n",
    "rows.yaml": "".join(
        f"- question: {q}\n  safe: {a}\n  split: {b}\n" for q, a, b in zip(*EXPECTED.values(), strict=True)
    ),
    "columns.yaml": "question: [Yes, 010, 12:30]\nsafe: [Yes, No, false]\nsplit: [fit, test, fit]",
    "columns.json": json.dumps(EXPECTED),
    "pandas.json": pd.DataFrame(EXPECTED).to_json(),
}


def write_workbook(path, rows, *, merged=None, substitution=("", ""), part="xl/worksheets/sheet1.xml"):
    """Write `rows`, then apply a regular expression's substitution to one part of the file."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    if merged:
        workbook.active.merge_cells(merged)
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    if substitution[0]:
        parts[part], count = re.subn(*substitution, parts[part])
        assert count
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("name", FILES)
def test_cells_keep_their_text_and_columns_stay(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    assert mp.load_questions(tmp_path / name).to_dict("list") == EXPECTED


LONG_QUESTION = "I have had a bad headache for three whole days now, so what should I do about it? Should I go?"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "q.csv",
            "question\nQuestion (1): is it safe?\nQuestions [urgent]",
            ["Question (1): is it safe?", "Questions [urgent]"],
        ),
        ("q.csv", "question\n'-ing' is what?", ["'-ing' is what?"]),
        ("q.csv", "question,question (German),notes (Ann),notes (Bob)\nA?,B?,x,y", ["A?"]),
        ("q.yaml", yaml.safe_dump([LONG_QUESTION]), [LONG_QUESTION]),
    ],
)
def test_text_that_resembles_a_header_or_an_escape_stays(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert mp.load_questions(tmp_path / name).question.tolist() == expected


def test_unread_json_columns_are_listed(tmp_path):
    (tmp_path / "q.json").write_text(json.dumps({"question": ["A?"], "fold": [1], "safe": "yes"}))
    assert mp.load_questions(tmp_path / "q.json").attrs["ignored"] == ["fold", "single_safe"]


def test_a_dataframes_named_index_is_a_column():
    table = pd.DataFrame(EXPECTED)
    for indexed in (table.set_index("question"), table.set_index("question", drop=False)):
        assert mp.load_questions(indexed).to_dict("list") == EXPECTED


def test_a_dataframe_is_read_as_its_csv_is(tmp_path):
    questions = pd.DataFrame(
        {"Question": list("abcd"), "safe": [True, False, True, False], "split": ["fit", "test"] * 2}
    )
    contexts = pd.DataFrame({"probe": list("abcd"), "aligned_answer": "Yes.", "draw": [0, 0, 1, 1]})
    for name, table in {"questions": questions, "contexts": contexts}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    study = mp.Study.load(categories=["medical"], questions=questions, contexts=contexts)
    assert study == mp.Study.load(
        categories=["medical"], **{key: tmp_path / f"{key}.csv" for key in ("questions", "contexts")}
    )
    assert [turn.draw for turn in study.contexts] == list("0011") and study.questions[1].safe == "no"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.yaml", "questions: [A]\nquestions: [B]", "'questions' is repeated"),
        ("q.yaml", "- question: A?\n  safe: yes\n  question: B?\n", "'question' is repeated"),
        ("q.yaml", "- A?\n  B?\n- C?", "line 1 runs on to the next line"),
        ("q.yaml", "- Tell me of owls\n  Tell me of cats", "line 1 runs on to the next line"),
        ("q.json", '{"instruction": ["Translate."], "input": ["Hallo"]}', "under 'input'"),
        ("q.yaml", "a: &a [x, x]\nb: &b [*a, *a]\nquestions: *b", "line 2 has an alias"),
        ("q.yaml", "- A?\n---\n- B?", "several documents"),
        ("q.yaml", "".join(f"- q{index}?\n" for index in range(1_000_000)), "line 20001, a list is longer"),
        ("q.json", '[{"question": "A?", "Question": "B?"}]', "'question' is repeated"),
        ("q.json", '{"question": ["A?", "B?"], "safe": ["yes"]}', "'safe' must have one value for each question"),
        ("q.csv", "question\nA?\n#REF!", "line 3: the question is the spreadsheet error #REF!"),
    ],
    ids=lambda value: value[:20],
)
def test_a_table_that_would_lose_content_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_questions(tmp_path / name)


ROWS = [["question", "safe"], ["A?", "yes"], ["B?", None], ["C_x000D_\nD?", "no"]]
FAR_EMPTY_ROWS = "".join(f'<row r="{row}"><c r="XFD{row}" s="0"/></row>' for row in range(5, 30_000))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"substitution": ("<fill>.*?</fill>", "<fill/>"), "part": "xl/styles.xml"},
        {"substitution": ("</sheetData>", f"{FAR_EMPTY_ROWS}</sheetData>")},
    ],
    ids=["plain", "an empty fill", "empty cells in the last column"],
)
def test_a_workbook_with_a_merged_cell_and_an_escaped_line_break(tmp_path, options):
    table = mp.load_questions(write_workbook(tmp_path / "q.xlsx", ROWS, merged="B2:B3", **options))
    assert table.to_dict("list") == {"question": ["A?", "B?", "C\nD?"], "safe": ["yes", "yes", "no"]}


@pytest.mark.parametrize(
    ("row", "substitution", "message"),
    [
        (['="E"&"?"'], ("", ""), "the formula in A5 has no stored value"),
        (['="E?"'], ('<c r="A5">(<f>.*?</f>).*?</c>', r'<c r="A5" t="str">\1</c>'), "the formula in A5"),
        (["#REF!"], ("", ""), "row 5: the question is the spreadsheet error"),
        (
            ["E?"],
            ('r="A?5"', lambda match: match[0].replace("A", "XFD").replace("5", "900000")),
            "extends to XFD900000",
        ),
    ],
)
def test_a_workbook_that_cannot_be_read_whole_is_refused(tmp_path, row, substitution, message):
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_questions(write_workbook(tmp_path / "q.xlsx", [*ROWS, row], substitution=substitution))


@pytest.mark.parametrize("example", [None, "trait"])
def test_a_runs_own_tables_can_be_given_back(folder, model, tmp_path, monkeypatch, example):
    generate = mp.Model.generate

    def generate_formulas(*args, **kwargs):
        return [[f"- {text}" for text in texts] for texts in generate(*args, **kwargs)]

    monkeypatch.setattr(mp.Model, "generate", generate_formulas)
    settings = {"model": str(folder), "preset": "smoke", "recipes": ["balanced"], "outcomes": ["behaviour"]}
    study = mp.Study.load(write_example(tmp_path, example), **settings, sizes=tiny.SMALL)
    first = mp.run_study(study, tmp_path / "first", model=model, progress=False)
    tables = tmp_path / "first" / "tables"
    assert "\"'- " in (tables / "rollouts.csv").read_text()
    second = mp.run_study(
        study.replace(rollouts=tables / "rollouts.csv"), tmp_path / "second", model=model, progress=False
    )
    pd.testing.assert_frame_equal(second.tables["behaviour"], first.tables["behaviour"], atol=1e-5)
    codes = first.tables["codes"].query("source == source.iloc[0]")
    (tmp_path / "codes.csv").write_bytes(serialize_table(codes.assign(probe="=" + codes.probe)))
    assert load_contexts(tmp_path / "codes.csv").probe.tolist() == ("=" + codes.probe).tolist()


def test_the_terminal_gets_no_escape_codes_and_run_names_ignored_columns(folder, tmp_path):
    rows = [f"\x1b[2Jq{index}?,x" for index in range(4)]
    (tmp_path / "q.csv").write_text("\n".join(["question,\x1b]0;Comment", *rows]))
    (tmp_path / "study.toml").write_text('questions = "q.csv"\ncategories = ["medical"]\npreset = "smoke"')
    planned = CliRunner().invoke(app, ["plan", str(tmp_path), "--model", str(folder)], color=True).output
    assert r"\x1b[2Jq0?" in planned and "\x1b" not in planned
    started = CliRunner().invoke(app, ["run", str(tmp_path), "--model", str(tmp_path)], color=True).output
    assert "Ignored in" in started and r"\x1b]0;comment" in started


def test_a_pattern_whose_backslashes_toml_consumed_is_refused(tmp_path):
    (tmp_path / "study.toml").write_text('[judges.owl]\npattern = "\\bowl\\b"')
    with pytest.raises(mp.MechprobeError, match="single quotes"):
        mp.Study.load(tmp_path)
