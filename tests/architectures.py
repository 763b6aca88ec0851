"""Tiny random instances of any causal language model type in transformers, built by shrinking its default config."""

import dataclasses

import tiny
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LAYER_COUNT = 4
MAX_PARAMETERS = 20_000_000

# The value for each config field, under all the names that architectures give it.
_FIELDS_BY_VALUE = [
    (tiny.VOCAB, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (32, "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size emb_dim lru_width dim block_dim"),
    (32, "attention_hidden_size mm_embed_dim out_hidden_size output_proj_dims vision_output_dim projector_input_dim"),
    (32, "projector_output_dim moe_latent_size embedding_dim"),
    (48, "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size block_ff_dim"),
    (48, "intermediate_size_mlp dense_intermediate_size d_inner dim_ff mlp_dim feed_forward_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (16, "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim"),
    (LAYER_COUNT, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (4, "attention_heads linear_num_value_heads index_n_heads"),
    (2, "num_key_value_heads num_kv_heads num_global_key_value_heads linear_num_key_heads o_groups"),
    (8, "head_dim d_head dim_head kv_channels qk_nope_head_dim qk_rope_head_dim linear_key_head_dim"),
    (8, "linear_value_head_dim hidden_size_per_layer_input laurel_rank mamba_n_heads mamba_num_heads mamba_d_head"),
    (8, "mamba_head_dim chunk_size mamba_chunk_size attention_chunk_size"),
    (16, "v_head_dim global_head_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim state_size mamba_d_state"),
    (4, "ssm_state_size time_step_rank mamba_dt_rank"),
    (2, "num_experts_per_tok moe_k top_k_experts moe_topk"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (6, "sliding_window attention_window_size window_size"),
    (64, "mamba_d_ssm"),
    (512, "max_position_embeddings n_positions max_seq_len"),
    (0, "num_nextn_predict_layers num_kv_shared_layers"),
]
SMALL_VALUES = {name: value for value, names in _FIELDS_BY_VALUE for name in names.split()}
_OPTIONAL_FIELDS = {"num_key_value_heads", "num_experts", "num_local_experts", "num_experts_per_tok"}
_PER_LAYER_FIELDS = ("layer_types", "mlp_layer_types", "layers_block_type", "no_rope_layers", "moe_layers")

_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_QUERY_SCALING = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 8}
_QUERY_SCALING |= {"llama_4_scaling_beta": 1.0}
_MULTIMODAL_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
    "head_dim": 16,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}

# What the generic shrinking gets wrong, or leaves too plain, for the text config of a model type.
REQUIRED_OPTIONS = {
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "ministral": {"head_dim": 8},
    "zaya": {"num_experts_per_tok": 1},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "residual_multiplier": 0.5},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"floor_scale": 4, "attn_scale": 1.0},
    "mamba2": {"num_heads": 8},
    "qwen3_5_text": _HYBRID | _MULTIMODAL_ROPE,
    "qwen3_5_moe_text": _HYBRID | _MULTIMODAL_ROPE,
    "qwen3_next": _HYBRID,
}

# Unusual config options: the variant's name, then its model type and the options.
VARIANTS = {
    "cohere, query and key norms": ("cohere", {"use_qk_norm": True}),
    "deepseek_v3, no query compression": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "falcon, ALiBi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}),
    "falcon, new decoder": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gemma2, strong soft caps": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma4_text, keys as values": (
        "gemma4_text",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
        | {"hidden_size_per_layer_input": 0},
    ),
    "gemma4_text, experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    "gpt_bigcode, multi-head": ("gpt_bigcode", {"multi_query": False}),
    "gpt_neox, sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "granite, multipliers": ("granite", {"residual_multiplier": 0.5, "logits_scaling": 4.0}),
    "granitemoehybrid, dense": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 4, "num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "llama, biases and tied embeddings": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 16},
    ),
    "llama, YaRN": ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    "ministral3, query scaling": ("ministral3", {"rope_parameters": _QUERY_SCALING}),
    "olmo, clipped": ("olmo", {"clip_qkv": 0.5}),
    "opt, post-norm and projection": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "phi, query and key norms": ("phi", {"qk_layernorm": True}),
    "phi3, LongRoPE": ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": _LONG_ROPE}),
    "qwen2, some windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "stablelm, parallel": ("stablelm", {"use_parallel_residual": True, "qk_layernorm": True}),
}

# Checkpoints that are published inside a multimodal wrapper.
WRAPPERS = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
# Gemma 3n's wrapper cannot be built without timm. test_architecture_sweep.py loads a checkpoint in its layout.
CLASS_NAMES = {name: cls for name, cls in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name != "gemma3n"} | WRAPPERS
ALL_NAMES = sorted([*CLASS_NAMES, *VARIANTS])


def shrink_config(default, options):
    """Return a config of the same class as `default` with small sizes. `options` go to the text config."""
    settings = {}
    is_text = default.get_text_config() is default
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = shrink_config(value, options if value is default.get_text_config() else {})
        elif name in SMALL_VALUES and (field.default is not None or name in _OPTIONAL_FIELDS):
            settings[name] = SMALL_VALUES[name]
        elif name in _PER_LAYER_FIELDS and value and name != "moe_layers" and len(set(value)) > 1:
            settings[name] = (list(dict.fromkeys(value)) * LAYER_COUNT)[:LAYER_COUNT]
        elif name.endswith("token_id") and is_text and value is not None:
            settings[name] = {"bos_token_id": 0, "eos_token_id": 1}.get(name, 2)
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:  # latent attention has no grouped keys
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return type(default)(**settings | REQUIRED_OPTIONS.get(default.model_type, {}) | (options if is_text else {}))


def build_model(name):
    """Return the transformers model for a model type or a variant, with eager attention and large random weights."""
    model_type, options = VARIANTS.get(name, (name, {}))
    config = shrink_config(transformers.AutoConfig.for_model(model_type), options)
    model_class = getattr(transformers, CLASS_NAMES[model_type])
    with torch.device("meta"):
        parameter_count = model_class._from_config(config, attn_implementation="eager").num_parameters()
    if parameter_count > MAX_PARAMETERS:
        raise MemoryError(f"The shrunken config still has {parameter_count:,} parameters.")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith("layer_scalar"):  # Gemma 4 multiplies each block's output by this
                buffer.uniform_(0.5, 1.0)
    return model
