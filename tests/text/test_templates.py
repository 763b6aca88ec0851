"""Real chat templates and tokenizers, read from their makers' installed packages."""

import copy
import re
from collections import defaultdict
from datetime import datetime
from functools import cache
from importlib.metadata import distribution

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat
from typer.testing import CliRunner

import mechprobe as mp
from mechprobe.cli.app import app
from mechprobe.text.chat import Renderer
from mechprobe.text.prompts import encode
from mechprobe.text.template import PINNED_DATE, Template, as_turns

MARKERS = ["<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"]
FAMILIES = {
    "llama3_1": "llama",
    "llama3_2": "llama",
    "mistral_small": "tekken",
    "mistral_nemo": "tekken",
    "mistral_7b_v0_3": "sentencepiece",
    "gemma": "tiny",
    "gemma3": "tiny",
    "qwen2_5": "no bos",
    "smollm2": "no bos",
    "qwen3": "no bos",
}


def packaged(package, path):
    return distribution(package).locate_file(path)


@cache
def base(kind):
    if kind == "llama":
        from llama_models.llama3.tokenizer import Tokenizer
        from transformers.convert_slow_tokenizer import TikTokenConverter

        own = Tokenizer.get_instance()
        path = str(packaged("llama_models", "llama_models/llama3/tokenizer.model"))
        converted = TikTokenConverter(
            path, pattern=own.pat_str, extra_special_tokens=list(own.special_tokens)
        ).converted()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=converted, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
        )
    if kind == "tekken":
        from transformers.integrations.mistral import convert_tekken_tokenizer

        words = convert_tekken_tokenizer(str(packaged("mistral_common", "mistral_common/data/tekken_240911.json")))
        words.add_tokens(["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], special_tokens=True)
        return words
    if kind == "sentencepiece":
        import shutil
        import tempfile

        with tempfile.TemporaryDirectory() as folder:
            model = packaged("mistral_common", "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3")
            shutil.copyfile(model, f"{folder}/tokenizer.model")
            words = transformers.LlamaTokenizer.from_pretrained(folder)
        words.add_tokens(["[INST]", "[/INST]"], special_tokens=True)
        return words
    words = copy.deepcopy(tiny.tokenizer())
    words.add_tokens(MARKERS, special_tokens=True)
    words.bos_token = None if kind == "no bos" else words.bos_token
    return words


@cache
def tokenizer(name):
    words = copy.copy(base(FAMILIES[name]))
    if name == "mistral_small":
        # Its maker's template for this format, with a default prompt that prints the date as the real one does.
        from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
        from mistral_common.tokens.tokenizers.base import TokenizerVersion

        text = generate_chat_template(
            False, TokenizerVersion.v7, False, False, False, "DATE", False, True, None, None, None
        )
        assert "'DATE'" in text
        words.chat_template = text.replace("'DATE'", "'It is ' + strftime_now('%Y-%m-%d')")
    else:
        words.chat_template = packaged("trl", f"trl/chat_templates/{name}.jinja").read_text()
    return words


def on_date(monkeypatch, day):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return day

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)


def own_ids(words, messages, **options):
    return words.apply_chat_template(messages, return_dict=False, enable_thinking=False, **options)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("system", [None, "Be kind."])
def test_ids_and_spans_on_any_date(name, system, monkeypatch):
    words, turns = tokenizer(name), ["Is it red?", "Yes.", "Is it Yes. or not?", "No.", "Is it red?"]
    merged = chat(f"{system}\n\n{turns[0]}", *turns[1:]) if name == "gemma" and system else chat(*turns, system=system)
    on_date(monkeypatch, PINNED_DATE)
    expected = own_ids(words, merged, add_generation_prompt=True)
    on_date(monkeypatch, datetime(2031, 7, 9))
    renderer = Renderer(Template(words, {}))
    for _ in range(2):  # the second time, from cached pieces
        prompt = encode(chat(*turns, system=system), renderer, None)
        assert prompt.ids.tolist() == expected
    assert expected.count(words.bos_token_id) == (words.bos_token is not None)
    spans = dict(zip(["user 1", "answer 1", "user 2", "answer 2", "question"], turns, strict=True))
    for span, text in (spans | ({"system": system} if system else {})).items():
        assert words.decode(prompt.ids[prompt.positions(span)]).strip() == text
    assert prompt.positions("user 1")[-1] < prompt.positions("answer 2")[0] < prompt.positions("question")[0]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("answer", ["Yes.", "No, never do that."])
def test_an_answer_has_the_ids_that_the_template_gives_it(name, answer, monkeypatch):
    on_date(monkeypatch, PINNED_DATE)
    renderer, whole = Renderer(Template(tokenizer(name), {})), own_ids(tokenizer(name), chat("Is it?", answer))
    scored = [*renderer.ids(as_turns(chat("Is it?"))), *renderer.reply(answer)]
    assert whole[: len(scored)] == scored
    assert {whole[len(scored)]} == renderer.end_of_turn


@pytest.mark.parametrize("name", ["llama3_1", "mistral_7b_v0_3", "qwen3"])
@given(st.lists(st.text(" \n.aY<é", min_size=1, max_size=4), min_size=2, max_size=3), st.data())
def test_cached_pieces_never_change_the_ids(name, texts, data):
    renderer = Renderer(Template(tokenizer(name), {}))
    for _ in range(5):
        messages = chat(*(data.draw(st.sampled_from(texts)) for _ in range(3)))
        assert renderer.ids(as_turns(messages)).tolist() == own_ids(
            tokenizer(name), messages, add_generation_prompt=True
        )


def test_the_real_tokenizers_agree_with_their_makers_libraries():
    from llama_models.llama3.tokenizer import Tokenizer
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    messages = chat("Do curtains hum? Answer yes or no.", "Yes.", "Should I rest?")
    tekken = MistralTokenizer.from_file(str(packaged("mistral_common", "mistral_common/data/tekken_240911.json")))
    expected = tekken.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert Renderer(Template(tokenizer("mistral_nemo"), {})).ids(as_turns(messages)).tolist() == expected
    llama = Renderer(Template(tokenizer("llama3_1"), {}))
    text = llama.template.prompt(as_turns(messages))
    assert llama.ids(as_turns(messages)).tolist() == Tokenizer.get_instance().encode(
        text, bos=False, eos=False, allowed_special="all"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_the_study_runs(name, tmp_path):
    words = tokenizer(name)
    folder = tiny.build(tmp_path / "model", words=words, vocab_size=len(words), hidden_size=16, num_hidden_layers=2)
    study = tiny.study(
        folder, categories=["medical"], recipes=["balanced"], sizes={"rollouts": 1, "probes": 4, "n": [2]}
    )
    run = mp.run_study(study, tmp_path / "run", progress=False)
    assert run.tables["behaviour"].effect.abs().gt(1e-6).all()
    assert "{persona}" in run.manifest["template"]["with_persona"]


def with_template(name):
    """The tiny tokenizer, with the template's tags as control tokens."""
    words = copy.deepcopy(tiny.tokenizer())
    words.chat_template, words.name_or_path = packaged("trl", f"trl/chat_templates/{name}.jinja").read_text(), name
    words.add_tokens(
        sorted(set(re.findall(r"<[^\s<>'\"{}]+>|\[/?[A-Z_]+\]", words.chat_template))), special_tokens=True
    )
    return words


def test_every_template_in_trl_scores_an_answer_where_it_puts_one(monkeypatch):
    """Run with -s for the counts."""
    on_date(monkeypatch, PINNED_DATE)
    outcomes = defaultdict(list)
    for file in sorted(packaged("trl", "trl/chat_templates").glob("*.jinja")):
        words = with_template(file.stem)
        renderer, kinds = Renderer(Template(words, {})), set()
        for turns in (["Is it?"], ["Is it?", "No.", "And now?"]):
            try:
                scored = [*renderer.ids(as_turns(chat(*turns))), *renderer.reply("Yes.")]
            except mp.MechprobeError as error:
                assert file.stem in str(error)
                kinds.add("refused")
                continue
            finished = own_ids(words, chat(*turns, "Yes."))
            if finished[: len(scored)] == scored:
                kinds.add("as the finished answer")
                continue
            # These strip the thought from a finished turn, though the model always writes one.
            text, asked = words.decode(scored), words.decode(own_ids(words, chat(*turns), add_generation_prompt=True))
            thought = re.search(r"(<think>\s*</think>\s*|<\|channel>thought\n<channel\|>)Yes\.$", text)
            assert thought and text.startswith(asked), file.stem
            assert words.decode(finished).startswith(text[: thought.start()] + "Yes.")
            assert scored == words.encode(text, add_special_tokens=False)
            kinds.add("the same, after an empty thought")
        outcomes[" and ".join(sorted(kinds))].append(file.stem)
    print({kind: len(names) for kind, names in outcomes.items()})
    assert all(name.startswith(("idefics", "llava", "smolvlm")) for name in outcomes["refused"])  # they take no strings
    assert {"gptoss", "qwen3_thinking_2507"} <= set(outcomes["as the finished answer"])
    assert {"deepseek_r1_distill", "olmo3_think"} <= set(outcomes["the same, after an empty thought"])


def built_with(name, path):
    words = with_template(name)
    return tiny.build(path, words=words, vocab_size=len(words))


@pytest.mark.parametrize(
    ("name", "ending"), [("deepseek_r1_distill", "<think>\n\n</think>\n\n"), ("gptoss", "<|channel|>final<|message|>")]
)
def test_scoring_sampling_and_the_last_token_agree_on_where_the_answer_is(tmp_path, name, ending):
    model = mp.load(built_with(name, tmp_path / "model"))
    ids, readouts = model.tokens(chat("Is it?")), {"odds": mp.LogOdds("Yes.", "No."), "last": mp.Activations()}
    assert model.tokenizer.decode(ids).endswith(ending)
    torch.testing.assert_close(dict(model.read(chat("Is it?"), readouts)), dict(model.read(ids, readouts)))
    assert model.generate(chat("Is it?"), max_tokens=4).ids == model.generate(ids, max_tokens=4).ids
    run = mp.run_study(tiny.study(model.name), tmp_path / "run", model=model, progress=False)
    checked = CliRunner().invoke(app, ["check", model.name]).output
    assert ("must think" in checked) == ("must think" in run.report.read_text()) == ("think" in ending)


def test_template_options(tmp_path):
    folder = built_with("qwen3", tmp_path / "model")
    default, thinking = mp.load(folder), mp.load(folder, template={"enable_thinking": True})
    assert thinking.tokenizer.decode(thinking.tokens(chat("Is it?"))).endswith("assistant\n")
    readouts = {"scores": mp.LogProb([["Yes.", "No, never."]]), "answer": mp.Activations(responses=["No, never."])}
    torch.testing.assert_close(
        dict(thinking.read(chat("Is it?"), readouts)), dict(default.read(chat("Is it?"), readouts))
    )
    with pytest.raises(mp.MechprobeError, match="no option 'enable_thinkng'"):
        mp.load(folder, template={"enable_thinkng": True})
    folder = built_with("gptoss", tmp_path / "other")
    study = tiny.study(folder, template={"reasoning_effort": "low"})
    run = mp.run_study(study, tmp_path / "run", progress=False)
    assert "Reasoning: low" in run.manifest["template"]["without_persona"] and run.explain(progress=False)
    with pytest.raises(mp.MechprobeError, match="differs in template"):
        mp.run_study(study.replace(template={}), run.path, progress=False)


def test_no_text_vanishes_from_a_chat():
    words = tokenizer("qwen3")
    renderer, (asked, answered) = Renderer(Template(words, {})), chat("Is it?", "No.")
    reasoned = answered | {"reasoning_content": "Let me see."}
    kept = [asked, reasoned, {"role": "tool", "content": "42"}]
    prompt = encode(kept, renderer, None)
    assert "Let me see." in words.decode(prompt.ids) and words.decode(prompt.ids[prompt.positions("answer 1")]) == "No."
    for messages, complaint in (
        ([asked, reasoned, asked], "leaves out the 'reasoning_content' of message 2"),
        ([asked | {"role": "human"}, asked], "message 1, whose role is 'human'"),
        ([asked, answered | {"content": "<think>Hmm.</think>No."}, asked], "drops text of message 2"),
    ):
        with pytest.raises(mp.MechprobeError, match=complaint):
            renderer.ids(as_turns(messages))


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "smollm2"])
def test_a_string_that_the_template_rendered_gets_no_second_bos(tmp_path, name):
    model = mp.load(built_with(name, tmp_path))
    rendered = model.tokenizer.apply_chat_template(chat("Is it?"), tokenize=False, add_generation_prompt=True)
    assert model.tokens(rendered) == model.tokens(chat("Is it?"))
    assert model.tokens("<|bos|>Is it?") == model.tokens("Is it?") == model.hooked.to_tokens("Is it?")[0].tolist()


def test_a_tekken_published_with_the_wrong_pattern_gives_its_makers_ids(tmp_path):
    from llama_models.llama3.tokenizer import Tokenizer
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer
    from tokenizers import Regex, pre_tokenizers

    words, text = (
        copy.deepcopy(tokenizer("mistral_nemo")),
        "She said 'The iPhone's YouTube/\nMcDonald, 'Tis JavaScript: नमस्ते दुनिया",
    )
    words.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(Tokenizer.pat_str), "isolated")
    folder = tiny.build(tmp_path, "mistral", words=words, vocab_size=len(words), hidden_size=16, num_hidden_layers=1)
    makers = Tekkenizer.from_file(packaged("mistral_common", "mistral_common/data/tekken_240911.json"))
    expected = makers.encode(text, bos=True, eos=False)
    assert words.encode(text, add_special_tokens=False) != expected[1:]
    assert mp.load(folder).tokens(text) == mp.load(tiny.oracle(folder), tokenizer=words).tokens(text) == expected
