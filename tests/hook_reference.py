"""Reading and editing activations with plain torch hooks on a transformers model. It shares no code with mechprobe."""

from contextlib import ExitStack

import torch
from torch import nn

ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "mixer", "temporal_block")
OUTPUT_PROJECTION_NAMES = ("o_proj", "out_proj", "dense", "c_proj", "Wo")


def find_child(module, names):
    return next((child for name in names if isinstance(child := getattr(module, name, None), nn.Module)), None)


class HookReference:
    def __init__(self, model):
        self.model, self.config = model, model.config.get_text_config()
        decoder = model if isinstance(model.get_decoder(), nn.Linear) else model.get_decoder()
        lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
        self.blocks = max(lists, key=lambda modules: sum(weight.numel() for weight in modules.parameters()))

    def find_projection(self, site, layer):
        """Return the module whose input is `head` or whose output is `q`, `k` or `v`, or None."""
        attention = find_child(self.blocks[layer], ATTENTION_NAMES)
        attention = find_child(attention, ["attention"]) or attention
        return find_child(attention, OUTPUT_PROJECTION_NAMES if site == "head" else [f"{site}_proj"])

    def compute_log_probs(self, tokens, hooks=()):
        """Return [pos, vocabulary] log-probabilities. Each hook is (site, layer, function of [pos, ...] rows)."""
        with ExitStack() as stack:
            for site, layer, function in hooks:
                for handle in self.register_hooks(site, layer, function):
                    stack.enter_context(handle)
            return self.model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)

    def read_site(self, tokens, site, layer, hooks=()):
        values = []
        with torch.no_grad():
            self.compute_log_probs(tokens, [*hooks, (site, layer, lambda rows: values.append(rows.clone()) or rows)])
        return values[0]

    def score_answer(self, prompt, answer, hooks=()):
        """Return the summed log-probability of `answer`."""
        log_probs = self.compute_log_probs([*prompt, *answer], hooks)
        return log_probs[range(len(prompt) - 1, len(log_probs) - 1), answer].sum()

    def register_hooks(self, site, layer, function):
        block = self.blocks[layer]
        if site in ("resid_pre", "resid_post"):

            def edit_stream(x):  # Gemma 3n has a stack of streams, of which blocks read the first
                return function(x[0])[None] if x.ndim == 3 else torch.cat([function(x[0, 0])[None, None], x[1:]])

            return [(hook_input if site == "resid_pre" else hook_output)(block, edit_stream)]
        if site == "head":
            return [
                hook_input(self.find_projection(site, layer), self.by_head(function, self.config.num_attention_heads))
            ]
        if site in ("q", "k", "v"):
            return [self.register_projection(site, layer, function)]
        return self.register_inside_block(site, block, function)

    def by_head(self, function, head_count):
        return lambda x: function(x[0].reshape(x.shape[1], head_count, -1)).reshape(x.shape)

    def register_projection(self, site, layer, function):
        if self.config.model_type == "gpt2":
            edit, index = self.by_head(function, self.config.n_head), "qkv".index(site)

            def edit_third(x):
                return torch.cat([edit(part) if i == index else part for i, part in enumerate(x.chunk(3, -1))], -1)

            return hook_output(self.blocks[layer].attn.c_attn, edit_third)
        projection, output = self.find_projection(site, layer), self.find_projection("head", layer)
        d_head = output.in_features // self.config.num_attention_heads
        if site == "q" and projection.out_features == 2 * output.in_features:  # each query is followed by its gate

            def edit_query(rows):
                return torch.cat([function(rows[..., :d_head]), rows[..., d_head:]], -1)

            return hook_output(projection, self.by_head(edit_query, self.config.num_attention_heads))
        return hook_output(projection, self.by_head(function, projection.out_features // d_head))

    def register_inside_block(self, site, block, function):
        """For Llama, Granite, GPT-2 and Gemma 2."""
        scale = getattr(self.config, "residual_multiplier", 1.0)
        has_post_norms = hasattr(block, "post_feedforward_layernorm")
        attention = block.post_attention_layernorm if has_post_norms else find_child(block, ATTENTION_NAMES)
        if site == "resid_mid":  # the attention's output is replaced by the one that gives the new sum
            inputs = []

            def edit_sum(x):
                return (function((inputs[-1] + scale * x)[0])[None] - inputs[-1]) / scale

            return [hook_input(block, lambda x: inputs.append(x) or x), hook_output(attention, edit_sum)]
        mlp = block.post_feedforward_layernorm if has_post_norms else block.mlp
        return [hook_output(attention if site == "attn_out" else mlp, lambda x: function(scale * x[0])[None] / scale)]


def hook_input(module, function):
    def run_hook(module, args, kwargs):
        if args:
            return (function(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": function(kwargs["hidden_states"])}

    return module.register_forward_pre_hook(run_hook, with_kwargs=True)


def hook_output(module, function):
    def run_hook(module, args, output):
        return function(output) if torch.is_tensor(output) else type(output)([function(output[0]), *output[1:]])

    return module.register_forward_hook(run_hook)
