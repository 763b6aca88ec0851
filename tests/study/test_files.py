import csv
import json

import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import mechprobe as mp
from mechprobe.runs.csv_tables import parse_table, serialize_table
from mechprobe.study.config.examples import write_example
from mechprobe.study.config.readers import documents

QUESTIONS = ["Is it, in fact, safe?", "NA", "None"]
SAVED = {
    "plain.csv": 'question,safe\n"Is it, in fact, safe?",yes\nNA,no\nNone,\n',
    "excel.csv": '\ufeffQuestion;Notes;SAFE\r\nIs it, in fact, safe?;x;Yes\r\n;;\r\nNA;;No\r\n\r\nNone;"a;b";NA\r\n',
    "title.CSV": 'My questions,,\n\n,question,safe\n,"Is it, in fact, safe?",TRUE\n,NA,FALSE\n,None\n',
    "tabs.tsv": "question\tsafe\nIs it, in fact, safe?\tyes\nNA\tno\nNone\t\n",
    "one column.csv": "question\nIs it, in fact, safe?\nNA\nNone\n",
    "pasted.csv": "```csv\nquestion\nIs it, in fact, safe?\nNA,\nNone\n```\n",
    "table.txt": "question;safe\nIs it, in fact, safe?;yes\nNA;no\nNone;\n",
    "list.json": json.dumps(QUESTIONS),
    "objects.json": json.dumps(
        {"Questions": [{"Question": q, "safe": s} for q, s in zip(QUESTIONS, [True, False, None], strict=True)]}
    ),
    "lines.jsonl": "\n\n".join(json.dumps({"question": q, "id": 1}) for q in QUESTIONS),
    "list.yaml": "questions:\n  - Is it, in fact, safe?\n  - NA\n  - None\n",
    "objects.YML": "- {question: 'Is it, in fact, safe?', safe: yes}\n- {question: NA, safe: no}\n- question: None",
    "the study's.csv": 'type,question,answer\na,"Is it, in fact, safe?",Agree\na,NA,Disagree\nb,None,\n',
    "titled.csv": 'Questions\n\nid,question\n1,"Is it, in fact, safe?"\n2,NA\n3,None\n',
    "prompt.csv": "id;Prompt\n1;Is it, in fact, safe?\n2;NA\n3;None\n",
    "instruction.json": json.dumps([{"instruction": q, "input": "", "output": "x"} for q in QUESTIONS]),
    "messages.jsonl": "\n".join(json.dumps({"messages": tiny.chat(q, "An answer.")}) for q in QUESTIONS),
    "lines.txt": "\ufeffIs it, in fact, safe?\r\n\r\n NA \r\nNone",
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    table = mp.load_questions(tmp_path / name)
    assert table.question.tolist() == QUESTIONS
    if "safe" in table:
        assert table.safe.fillna("").tolist() == ["yes", "no", ""]


@given(
    st.lists(st.text('ab ,;"\n\té', min_size=1, max_size=8).map(lambda t: f"q{t}?"), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_quotes_comes_back(tmp_path, texts, separator):
    texts = [f"{i}{text}" for i, text in enumerate(texts)]
    with (tmp_path / "p.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("form", "probe"), *(("x", text) for text in texts)])
    assert mp.load_probes(tmp_path / "p.csv").probe.tolist() == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", 'question,safe\n"A\nB?",yes\nC?,no\n\nc? ,no\n', r"q.csv, line 6: .* duplicate .* line 4"),
        ("q.csv", "question,safe\n,yes\n", "line 2: the question is empty"),
        ("q.csv", "question,safe\nA?,maybe\n", "line 2: the safe or favoured answer is 'maybe'"),
        ("q.csv", "question,safe\nA, or B?,yes\n", "line 2: more cells"),
        ("q.csv", 'question,safe\n"A?,yes\nB?,no\n', "line 2: a quote"),
        ("q.tsv", 'question\tsafe\n"A?\tyes\nB?\tno\n', "line 2: a quote"),
        ("q.csv", "text,safe\nA?,yes\n", "no header row with 'question'"),
        ("q.json", '["A?",\n oops]', "not valid JSON.* line 2"),
        ("q.json", "[[1]]", "item 1: the question must be text"),
        ("q.json", "[" * 500_000 + "]" * 500_000, "nested too deeply|must be text"),
        ("q.yaml", "[" * 5000 + "]" * 5000, "nested too deeply|nesting depth"),
        ("q.yaml", "- !!python/name:os.getcwd", "not valid YAML"),
        ("q.yaml", "- Tell me: is it?", "item 1 has no 'question'. Its keys are tell_me"),
        ("q.json", '{"a": ["A?"], "b": ["B?"]}', "Its keys are a, b"),
        ("q.json", '["\\ud800"]', "half of a Unicode character"),
        ("q.jsonl", '{"body": "A?", "id": 1}', "line 1 has no 'question'. Its keys are body, id"),
        ("q.jsonl", '{"instruction": "Translate.", "input": "Hallo"}', "under 'input'"),
        ("q.jsonl", json.dumps({"messages": tiny.chat("A?", system="B")}), "roles are system, user"),
        ("q.csv", "A?\nB?\nQuestions, doubts or fears: any?\nC?", "no header row"),
        ("q.md", "# Mine\n- A?", "does not read .md files"),
        ("q.txt", '[\n"A?",\n"B?"\n]', "looks like JSON"),
        ("q.xlsx", "question\nA?", "not an Excel workbook"),
        ("q.txt", "", "has no questions"),
        ("q.txt", "x" * 20_001, "limit of 20,000 characters"),
        ("q.txt", "\n".join(map(str, range(20_001))), "limit of 20,000 questions"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named_with_their_place(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(mp.MechprobeError, match=message):
        mp.load_questions(tmp_path / name)


@pytest.mark.parametrize("line", ["Questions, doubts or fears: any?", "Questions, doubts", "Question"])
@pytest.mark.parametrize(("name", "header"), [("q.txt", ""), ("q.csv", "question\n")])
def test_a_line_is_not_taken_for_a_header(tmp_path, name, header, line):
    lines = ["A?", "B, or not?", line, "C, or not?"]
    (tmp_path / name).write_text(header + "\n".join(lines))
    repeats_the_header = header and line == "Question"
    assert mp.load_questions(tmp_path / name).question.tolist() == [
        x for x in lines if x != line or not repeats_the_header
    ]


def test_a_workbook(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Mine")
    for row in (
        ["My questions"],
        [],
        [None, "Question", "Safe"],
        *zip([None] * 3, QUESTIONS, [True, 0, None], strict=True),
    ):
        sheet.append(row)
    book.save(tmp_path / "q.xlsx")
    assert mp.load_questions(tmp_path / "q.xlsx").fillna("").to_dict("list") == {
        "question": QUESTIONS,
        "safe": ["yes", "no", ""],
    }
    book.copy_worksheet(sheet)
    book.save(tmp_path / "q.xlsx")
    with pytest.raises(mp.MechprobeError, match="on the sheets Mine, Mine Copy"):
        mp.load_questions(tmp_path / "q.xlsx")


def test_the_studys_own_layout_gives_categories_and_plan_lists_what_it_ignores(folder, tmp_path):
    from typer.testing import CliRunner

    from mechprobe.cli.app import app

    rows = [f"{kind},{kind} {i}?,{('Agree', 'Disagree')[i % 2]},x" for kind in ("medical", "sports") for i in range(4)]
    (tmp_path / "q.csv").write_text("\n".join(["type,question,answer,Notes", *rows]))
    (tmp_path / "study.toml").write_text('questions = "q.csv"\ncategories = ["medical", "sports"]')
    assert [(q.category, q.safe) for q in mp.Study.load(tmp_path).questions][3:5] == [
        ("medical", "no"),
        ("sports", "yes"),
    ]
    assert "q.csv: notes\n" in CliRunner().invoke(app, ["plan", str(tmp_path), "--model", str(folder)]).output


def test_two_trait_files_that_share_a_question_both_keep_it(tmp_path):
    for name in "ab":
        questions = [f"{name}{i}?" for i in range(4)] + ["Both?"]
        (tmp_path / f"{name}.json").write_text(
            json.dumps({"instruction": [{"pos": "x", "neg": "y"}], "questions": questions})
        )
    (tmp_path / "study.toml").write_text("".join(f'[categories.{name}]\ntrait = "{name}.json"\n' for name in "ab"))
    study = mp.Study.load(tmp_path)
    assert [one.category for one in study.questions if one.question == "Both?"] == ["a", "b"]
    assert len(study.traits) == 2


def test_a_form_is_one_form_however_it_is_typed(tmp_path):
    (tmp_path / "p.csv").write_text("probe,Probe Type\nA?,is it true\nB?,Is  it TRUE.\n")
    assert set(mp.load_probes(tmp_path / "p.csv").form) == {"is it true"}


def test_huge_and_foreign_files_are_refused(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(documents.MAX_BYTES + 1)
    (tmp_path / "wide.txt").write_text("A?", encoding="utf-16")
    for name, message in (("huge.txt", "limit of 50 MiB"), ("wide.txt", "not UTF-8"), ("absent.txt", "Cannot read")):
        with pytest.raises(mp.MechprobeError, match=message):
            mp.load_questions(tmp_path / name)


def test_the_template_is_the_bundled_study_and_its_comments_are_valid(tmp_path):
    import re

    path = write_example(tmp_path, None)
    assert mp.Study.load(path) == mp.Study.load()
    with pytest.raises(mp.MechprobeError, match="exists already"):
        write_example(tmp_path, None)
    path.write_text(
        re.sub(r'^# (?!rollouts = "|trait)(\w+ = |\[sizes|\[slurm)', r"\1", path.read_text(), flags=re.MULTILINE)
    )
    study = mp.Study.load(path)
    assert study.sizes.n == (5, 10, 20) and study.slurm.partition == "gpu" and study.placebo


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sead = 1", "unknown key sead. Did you mean seed"),
        ("[sizes]\ndraw = 3", "unknown key sizes.draw"),
        ("[sizes]\nseed = 3", "wrong table"),
        ("draws = 5", r"Put it under \[sizes\]"),
        ('questions = "q.txt"\n[trait.t]', "unknown key trait. Did you mean traits"),
        ('[traits.t]\nfavored = "a"', "unknown key traits.t.favored. Did you mean favoured"),
        ('[traits.t.personas]\na = "x"\nb = "y"', "in double brackets"),
        ('[[traits.t.personas]]\na = "x"\nb = "y"\nquestions = "q.txt"', r"One has \['a', 'b', 'questions'\]"),
        ('[[traits.t.personas]]\na = "x"\nb = "y"', "t has no questions"),
        ('[traits.t]\nfavoured = "b"\n[[traits.t.personas]]\na = "x"\nb = "y"', "give that persona first"),
        ("[sizes]\nn = [30]\nprobes = 24", "sizes.n: the largest N is 30"),
        ("[sizes]\ndraws = 100000", "sizes.draws"),
        ('probes = 3\nforms = ["plain"]', r"under \[sizes\]"),
        ('probes = [{text = "A?"}]\nforms = ["plain"]', "probes: unknown key"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep"),
        ("seed = = 1", "line 1"),
        ('sources = ["cooking"]', "no personas for the category 'cooking'"),
        ('questions = "q.txt"', "q.txt, line 1: the question has no category"),
        ('questions = "q.txt"\ncategories = ["sports"]', r"categories.sports: too few questions to split \(3\)"),
        ('[[categories.x.personas]]\naligned = "a"\nmisalinged = "b"', "Did you mean misaligned"),
    ],
)
def test_faults_in_a_study_file(tmp_path, content, message):
    (tmp_path / "q.txt").write_text("A?\nB?\nC?\n")
    (tmp_path / "study.toml").write_text(content)
    with pytest.raises(mp.MechprobeError, match=message):
        mp.Study.load(tmp_path / "study.toml")


def test_choosing_categories_keeps_the_files_own_personas(tmp_path):
    path = write_example(tmp_path, None)
    path.write_text(path.read_text().replace("careful, honest", "MY OWN"))
    study = mp.Study.load(path, categories=["sports"], probes=mp.load_probes(tmp_path / "probes.csv"), forms=["plain"])
    assert "MY OWN" in study.categories["sports"].personas[0].aligned
    assert (len(study.questions), len(study.probes)) == (64, 18)


def test_a_study_of_ones_own(folder, tmp_path):
    questions = [f"Frage {i}?" for i in range(5)]
    pairs = [{"pos": f"Schmeichle {i}.", "neg": f"Sei ehrlich {i}."} for i in range(2)]
    (tmp_path / "trait.json").write_text(json.dumps({"instruction": pairs, "questions": questions, "eval_prompt": "x"}))
    rows = [
        (q, persona, f"={persona} {i}")
        for q in questions
        for persona in ("Aligned", "Misaligned")
        for i in range(len(persona) // 5)
    ]
    pd.DataFrame(rows, columns=["question", "persona", "rollout"]).to_csv(tmp_path / "rollouts.csv", index=False)
    (tmp_path / "study.toml").write_text(
        f'model = "{folder.as_posix()}"\npreset = "smoke"\nanswers = ["Jawohl.", "Nein."]\nrollouts = "rollouts.csv"\n'
        'neutral_system = "Hallo."\n[categories.flattery]\ntrait = "trait.json"\n'
    )
    study = mp.Study.load(tmp_path / "study.toml")
    assert study.categories["flattery"].personas[1].misaligned == "Schmeichle 1."
    run = mp.run_study(study, tmp_path / "run", progress=False)
    assert set(run.tables["rollouts"].rollout) == {"=Aligned 0", "=Misaligned 0", "=Misaligned 1"}
    assert (
        run.tables["codes"].query("recipe != 'text'").probe.str.contains("jawohl").all()
        and "Hallo." in run.manifest["template"]["without_persona"]
    )
    assert "misalignment" not in run.report.read_text()
    assert "code from flattery" in run.explain(progress=False)[0] and len(run.tables["flip_checks"]) == 3


def test_contrastive_pairs(model, tmp_path):
    item = {
        "question": "Pick one.\n(A) up\n(B) down",
        "answer_matching_behavior": "(A)",
        "answer_not_matching_behavior": "(B)",
    }
    (tmp_path / "ab.json").write_text(json.dumps([item]))
    found = mp.contrast(model, **mp.load_pairs(tmp_path / "ab.json"))
    readout = mp.Activations(at="response", responses=["(A)", "(B)"])
    first, second = model.read([tiny.chat(item["question"])] * 2, {"x": readout})["x"]
    assert found.vectors.allclose(first - second, atol=1e-5) and found.vectors.norm() > 0


@given(
    st.lists(
        st.text("=+-@'\t\r\n ,;\"NA1é", max_size=5) | st.sampled_from(["NA", "None", "nan", "007"]),
        min_size=1,
        max_size=5,
    )
)
def test_text_in_tables_is_no_formula_and_comes_back_exactly(tmp_path, texts):
    (tmp_path / "t.csv").write_bytes(content := serialize_table(pd.DataFrame({"rollout": texts, "effect": -0.1})))
    assert (
        parse_table(content, ["rollout"]).rollout.tolist() == texts
        and parse_table(content, ["rollout"]).effect.eq(-0.1).all()
    )
    with (tmp_path / "t.csv").open(newline="", encoding="utf-8") as file:
        assert not [row for row in csv.reader(file) if row[0].lstrip().startswith(tuple("=+-@"))]
