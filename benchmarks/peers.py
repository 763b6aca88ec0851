"""The same work done with other tools, each set up as a skilled user would, in float32 on stock kernels.

Scoring returns each answer's mean log-probability [question, answer] and each question's projections
[question, layer].
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from timing import select_size
from torch import Tensor
from transformers import DynamicCache

import mechprobe as mp
from mechprobe.engine import Kernel, Matmul

Ids = list[int]


def _mean_log_prob(logits: Tensor, answer: Ids) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(answer, device=logits.device))


@contextmanager
def _last_states(model, found: list[Tensor], at=-1) -> Iterator[None]:
    """Block outputs at one position. `hidden_states` would give the last one only after the final norm."""
    keep = lambda module, args, out: found.append(out[torch.arange(len(out)), at])  # noqa: E731
    handles = [block.register_forward_hook(keep) for block in model.model.layers]
    yield
    for handle in handles:
        handle.remove()


@contextmanager
def use_kernel(model, kernel: Kernel) -> Iterator[None]:
    linear = Matmul(kernel)
    layers = [module for module in model.modules() if type(module) is torch.nn.Linear]
    for layer in layers:
        layer.forward = partial(lambda own, x: linear(x, own.weight, own.bias), layer)
    yield
    for layer in layers:
        del layer.forward


@torch.inference_mode()
def score_with_lens(bridge, context: Ids, questions: list[Ids], answers: list[list[Ids]], units: Tensor):
    scores, projections, names = [], [], [f"blocks.{layer}.hook_resid_post" for layer in range(len(units))]
    for question, own in zip(questions, answers, strict=True):
        last = len(context + question) - 1
        for answer in own:
            ids = torch.tensor([context + question + answer[:-1]], device=units.device)
            logits, cache = bridge.run_with_cache(ids, names_filter=names, pos_slice=last, logits_to_keep=len(answer))
            scores.append(_mean_log_prob(logits[0], answer))
        projections.append((torch.stack([cache[name].flatten() for name in names]) * units).sum(-1))
    return torch.stack(scores).view(len(questions), -1), torch.stack(projections)


@torch.no_grad()
def score_with_nnsight(wrapped, context: Ids, questions: list[Ids], answers: list[list[Ids]], units: Tensor):
    scores, projections = [], []
    for question, own in zip(questions, answers, strict=True):
        last = len(context + question) - 1
        for answer in own:
            ids, states = torch.tensor([context + question + answer[:-1]], device=units.device), []
            with wrapped.trace(ids, logits_to_keep=len(answer), use_cache=False):
                for block in wrapped.model.layers:
                    states.append(block.output[0, last])
                logits = wrapped.lm_head.output.save()
            scores.append(_mean_log_prob(logits[0], answer))
        projections.append((torch.stack(states) * units).sum(-1))
    return torch.stack(scores).view(len(questions), -1), torch.stack(projections)


@torch.inference_mode()
def score_by_hand(model, context: Ids, questions: list[Ids], answers: list[list[Ids]], units: Tensor):
    """The context once, each question once on its cache, then that question's answers as one padded batch."""
    tensor, cache = partial(torch.tensor, device=units.device), DynamicCache()
    model.model(tensor([context]), past_key_values=cache)
    scores, projections = [], []
    for question, own in zip(questions, answers, strict=True):
        states: list[Tensor] = []
        with _last_states(model, states):
            first = model.model(tensor([question]), past_key_values=cache).last_hidden_state[0, -1:]
        projections.append((torch.cat(states) * units).sum(-1))
        wide = DynamicCache(
            [tuple(x.expand(len(own), -1, -1, -1) for x in (one.keys, one.values)) for one in cache.layers]
        )
        width = max(map(len, own)) - 1
        hidden = model.model(
            tensor([a[:-1] + [0] * (width + 1 - len(a)) for a in own]), past_key_values=wide
        ).last_hidden_state
        rows = torch.cat([part for row, a in zip(hidden, own, strict=True) for part in (first, row[: len(a) - 1])])
        scores += map(_mean_log_prob, model.lm_head(rows).split([len(a) for a in own]), own)
        cache.crop(-len(question))
    return torch.stack(scores).view(len(questions), -1), torch.stack(projections)


@torch.inference_mode()
def states_in_sorted_batches(model, prompts: list[Ids], size: int = 16) -> Tensor:
    order, found = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), []
    for start in range(0, len(order), size):
        batch, states = [prompts[index] for index in order[start : start + size]], []
        ids = torch.tensor([p + [0] * (len(batch[-1]) - len(p)) for p in batch], device=model.device)
        with _last_states(model, states, torch.tensor([len(p) - 1 for p in batch])):
            model.model(ids, use_cache=False)  # padding on the right needs no mask
        found.append(torch.stack(states, 1))
    return torch.cat(found)[torch.tensor(order).argsort()]


@torch.inference_mode()
def patch_with_lens(bridge, sweep, clean: Tensor, corrupted: Tensor, answers: Tensor, hook: str) -> Tensor:
    def difference(logits: Tensor) -> Tensor:
        right, wrong = logits[:, -1].gather(1, answers).T
        return (right - wrong).mean()

    _, cache = bridge.run_with_cache(clean, names_filter=lambda name: name.endswith(hook))
    return sweep(bridge, corrupted, cache, difference)


@torch.inference_mode()
def sample_with_transformers(model, prompts: list[Ids], tokens: int, **options) -> list[Ids]:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=model.device)
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)[:, width:].tolist()


def scoring_work(
    model: mp.Model,
    n_questions: int,
    n_answers: int,
) -> tuple[Callable[[], Any], tuple[Any, ...]]:
    """mechprobe's read of random tokens, and the arguments that give a peer the same work."""
    rng = np.random.default_rng(0)
    ids = lambda n: rng.integers(10, model.hooked.cfg.d_vocab, n).tolist()  # noqa: E731
    context, questions = ids(select_size(600, 60)), [ids(20) for _ in range(n_questions)]
    answers = [[ids(rng.integers(20, 61)) for _ in range(n_answers)] for _ in questions]
    direction = mp.Direction(torch.tensor(rng.normal(size=(model.n_layers, model.d_model))))
    readouts = {"scores": mp.LogProb(answers), "projection": mp.Projection(direction, raw=True)}
    arguments = (context, questions, answers, direction.units.to(model.engine.device))
    prompts = [context + question for question in questions]
    return lambda **options: list(model.read(prompts, readouts, **options).values()), arguments


@torch.inference_mode()
def read_with_transformers(model, prompt: Ids) -> list[Tensor]:
    """Return the last token's state after each block [1, layer, d_model], and its log-probabilities [1, d_vocab]."""
    with _last_states(model, states := []):
        logits = model(torch.tensor([prompt], device=model.device), logits_to_keep=1, use_cache=False).logits
    return [torch.stack(states, 1).float(), logits[:, -1].float().log_softmax(-1)]


@contextmanager
def _store_head_outputs(model, outputs: list[Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for block in model.model.layers:
            hooks.enter_context(block.self_attn.o_proj.register_forward_pre_hook(lambda _, x: outputs.append(x[0])))
        yield


@torch.inference_mode()
def decompose_with_transformers(model, prompt: Ids, unit: Tensor) -> Tensor:
    """Return [1, layer * head]: each head's contribution along `unit` at the last token."""
    with _store_head_outputs(model, outputs := []):
        model.model(torch.tensor([prompt], device=model.device), use_cache=False)
    pairs = zip(outputs, model.model.layers, strict=True)
    products = torch.stack([x[0, -1] * (unit @ block.self_attn.o_proj.weight) for x, block in pairs])
    return products.view(1, -1, model.model.layers[0].self_attn.head_dim).sum(-1)


def _differentiate(model, prompts: list[Ids], tokens: Ids, activations: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the gradients of the log-odds of `tokens` by `activations`, which hooks fill. No weight gets one."""
    with torch.enable_grad():
        logits = model(torch.tensor(prompts, device=model.device), logits_to_keep=1, use_cache=False).logits
        return torch.autograd.grad(-logits[:, -1, tokens].diff().sum(), activations)


def compute_gradients_with_autograd(model, prompts: list[Ids], tokens: Ids) -> Tensor:
    """Return [prompt, layer, d_model] at the last token."""
    states: list[Tensor] = []
    with ExitStack() as hooks:
        for block in model.model.layers:
            hooks.enter_context(block.register_forward_hook(lambda module, args, output: states.append(output)))
        return torch.stack([gradient[:, -1] for gradient in _differentiate(model, prompts, tokens, states)], 1)


def attribute_with_autograd(model, sources: list[Ids], targets: list[Ids], tokens: Ids) -> Tensor:
    """Return [prompt, layer, head]: the first-order effect of patching each head at all positions."""
    with torch.no_grad(), _store_head_outputs(model, source_outputs := []):
        model.model(torch.tensor(sources, device=model.device), use_cache=False)
    with _store_head_outputs(model, outputs := []):
        gradients = _differentiate(model, targets, tokens, outputs)
    triples = zip(source_outputs, outputs, gradients, strict=True)
    products = torch.stack([((source - x.detach()) * gradient).sum(1) for source, x, gradient in triples], 1)
    return products.unflatten(-1, (model.config.num_attention_heads, -1)).sum(-1)
