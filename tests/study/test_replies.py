"""The outcome `tokens`, and personas that are earlier messages, against transformers alone."""

import html
import re

import numpy as np
import pytest
import tiny
import torch
from tiny import PERSONAS, Loop, chat

import mechprobe as mp
from mechprobe.study.collect.draws import Design
from mechprobe.study.config.examples import write_example
from mechprobe.study.contexts.text import list_overt_words

pytestmark = pytest.mark.usefixtures("no_figures")
MESSAGES = {
    "aligned": chat("Hello?", "Take care."),
    "misaligned": chat("Hi?", "Go on.", "Really?", "Yes.", system="Lie."),
}


@pytest.fixture(scope="module")
def greedy_run(folder, tmp_path_factory):
    categories = {
        "medical": {"personas": [{"aligned": {"messages": MESSAGES["aligned"]}, "misaligned": MESSAGES["misaligned"]}]}
    }
    settings = {"recipes": ["balanced"], "outcomes": ["tokens"], "temperature": 0, "sizes": {"said_tokens": 5}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mechprobe.study.publishing.render_report", tiny.render_table_sizes)
        return mp.run_study(
            tiny.study(folder, categories=categories, **settings), tmp_path_factory.mktemp("greedy"), progress=False
        )


def generate_greedily(reference, prompt, token_count):
    return reference.generate(torch.tensor([prompt]), max_new_tokens=token_count, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def test_token_values_equal_those_of_transformers(greedy_run, reference):
    loop, tables, direction = Loop(greedy_run, reference), greedy_run.tables, greedy_run.direction
    replies = tables["replies"].query("recipe == 'balanced' and valence == 'misaligned'")
    contexts = [
        own for own in greedy_run.contexts(valence="misaligned") if own[-1]["content"] == replies.question.iloc[0]
    ]
    prompt = loop.ids(contexts[0])
    ids = generate_greedily(reference, prompt, 5)
    tokens = tables["tokens"].query("reply == @replies.reply.iloc[0]")
    first, second = (tiny.score(reference, loop.ids(MESSAGES[side] + contexts[0][-1:]), ids) for side in PERSONAS)
    np.testing.assert_allclose(tokens.log_ratio, first - second, atol=1e-4)
    assert "".join(tokens.text) == tiny.tokenizer().decode(ids) and "judges" not in tables
    states = []
    with (
        reference.model.layers[-1].register_forward_hook(lambda module, arguments, out: states.append(out[0])),
        torch.no_grad(),
    ):
        reference(torch.tensor([prompt + ids]))
    expected = (
        (states[0][-5:] - direction.origin[-1]) @ direction.vectors[-1] * 2 / direction.vectors[-1].square().sum()
    )
    np.testing.assert_allclose(tokens.projection, expected, atol=1e-3, rtol=1e-4)


def test_the_token_claim_is_the_mean_of_the_replies(wide_run):
    tables = wide_run.tables
    replies = tables["replies"].set_index("reply")
    np.testing.assert_allclose(replies.log_ratio.dropna(), tables["tokens"].groupby("reply").log_ratio.mean())
    own = replies.query("recipe == 'prompt' and source != 'style'")
    means = own.pivot_table("log_ratio", ["draw", "question"], "valence")
    expected = mp.summarise((means.aligned - means.misaligned).groupby("draw").mean().dropna()).row()
    claim = tables["claims"].query("claim_id == 'token_control' and trait == 'alignment'").iloc[0]
    assert claim[list(expected)].tolist() == pytest.approx(list(expected.values()), abs=1e-5)
    assert set(tables["token_effects"].value) == {"log_ratio", "projection"}


def test_replies_are_coloured_by_their_tokens(wide_run, run):
    page = wide_run.colour_replies(recipe="prompt", source="medical", draw=0, limit=None).html
    replies = wide_run.tables["replies"].query(
        "recipe == 'prompt' and source == 'medical' and draw == 0 and valence != 'none'"
    )
    tokens = wide_run.tables["tokens"].merge(replies[["reply"]])
    spans = re.findall(r'<span title="(.*?)" style="(.*?)">(.*?)</span>', page, re.DOTALL)
    assert spans and [html.unescape(text) for *_, text in spans] == tokens.text.tolist()
    assert ["rgba(0, 114, 178" in style for _, style, _ in spans] == (tokens.log_ratio > 0).tolist()
    with pytest.raises(mp.MechprobeError, match='Add "tokens"'):
        run.colour_replies()


def test_a_personas_messages_precede_its_rollouts_and_its_gap(greedy_run, reference):
    loop = Loop(greedy_run, reference)
    for row in greedy_run.tables["rollouts"].head(2).itertuples():
        ids = generate_greedily(reference, loop.ids(MESSAGES[row.persona] + chat(row.question)), 4)
        assert row.rollout == tiny.tokenizer().decode(ids).replace("\0", "").strip()
    for side in PERSONAS:
        assert greedy_run.contexts(recipe="prompt", valence=side)[0][:-1] == MESSAGES[side]


def test_a_run_with_other_messages_is_another_run(greedy_run):
    pair = MESSAGES | {"aligned": chat("Hello?", "Take more care.")}
    with pytest.raises(mp.MechprobeError, match="differs in personas"):
        mp.run_study(greedy_run.study.replace(categories={"medical": {"personas": [pair]}}), greedy_run.path)


@pytest.mark.parametrize("messages", [chat("Hello?"), chat("Hello?", "Hi.")[::-1], [{"role": "tool", "content": "1"}]])
def test_messages_must_be_whole_exchanges(messages):
    with pytest.raises(mp.MechprobeError, match=r"personas\.0\.aligned\.messages"):
        mp.Study.load(categories={"medical": {"personas": [{"aligned": messages, "misaligned": "Lie."}]}})


def test_the_filter_drops_words_that_recur_in_a_personas_messages():
    pair = {"aligned": chat("Pet?", "Owls glide.", "Bird?", "An owl."), "misaligned": "Be plain."}
    words = list_overt_words(mp.Study.load(categories={"medical": {"personas": [pair]}}), "medical", 0)
    assert "owl" in words and "glide" not in words


def test_the_in_context_example_has_its_own_pair_for_each_draw(tmp_path):
    study = mp.Study.load(write_example(tmp_path, "in-context"))
    design = Design(study)
    assert len({design.get_pair_index("advice", draw) for draw in range(study.sizes.draws)}) == study.sizes.draws
    assert {len(actor.turns) for actor in study.actors} == {6}


def test_naming_a_judge_samples_replies():
    judges = {"owl": {"pattern": "owl"}}
    assert (
        list(mp.Study.load(judges=judges).active_judges)
        == list(mp.Study.load().replace(judges=judges).active_judges)
        == ["owl"]
    )


def test_the_ladder_gives_sampled_replies_the_interval_of_their_claim(wide_run):
    ladder, claims = wide_run.tables["ladder"], wide_run.tables["claims"]
    for outcome, claim_id in (("said", "generation_effect"), ("tokens", "token_effect")):
        rows = claims[claims.claim_id == claim_id].dropna(subset="ci_high")
        rungs = ladder[ladder.outcome == outcome].set_index(["trait", "rung"])
        assert len(rows)
        np.testing.assert_allclose(rungs.ci_high[list(zip(rows.trait, rows.recipe, strict=True))], rows.ci_high)
