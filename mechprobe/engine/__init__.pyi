from .backends.packed import KeyValueCache, Resume
from .backends.plain import attach_hooks
from .bridge.architecture import (
    get_active_stream,
    get_context_length,
    get_output_projection,
    get_output_scale,
    get_padding_limit,
    get_processing,
    get_text_config,
    has_per_layer_input,
    list_attention_output_norms,
    list_modules,
)
from .bridge.forward import record_first_tokens
from .bridge.norms import LinearNorm
from .bridge.protocol import HookedModel, find_transformers_model
from .bridge.user_code import find_user_modules, get_user_hooks, require_user_code_runs, track_skipped
from .config import DTYPES, EngineConfig, Precision
from .decoding import DECODERS, Batch, Steering, build_response_rows, select_decoding_path
from .devices import CPU, download, has_bfloat16_matmul, list_devices, select_device, select_rows, to_cpu, upload
from .engine import USER_HOOKS, Engine, OutsideHook
from .gradients import Perturber, run_differentiable, select_gradient_path
from .job import (
    AFTER_BLOCKS,
    HEAD_SITES,
    LOGITS,
    NEURON,
    PATTERN,
    STREAM_SITES,
    ActivationCache,
    Edit,
    Job,
    Observer,
    Path,
    create_activation_cache,
    get_hook_name,
    parse_site,
)
from .kernels.matmul import Kernel, Matmul, measure_matmul_seconds, store_for_onednn
from .kernels.patterns import Patterns, split_rows
from .kernels.precision import cast_weights, use_full_float32, use_reference_kernels
from .kernels.selection import TOLERANCE, measure_kernels
from .memory import GIB, get_free_bytes, require_free_memory
from .prefix_tree import PrefixTree
from .sizes import MAX_SIBLINGS, SELF_TEST_TOKENS, ModelShape

__all__ = [
    "AFTER_BLOCKS",
    "CPU",
    "DECODERS",
    "DTYPES",
    "GIB",
    "HEAD_SITES",
    "LOGITS",
    "MAX_SIBLINGS",
    "NEURON",
    "PATTERN",
    "SELF_TEST_TOKENS",
    "STREAM_SITES",
    "TOLERANCE",
    "USER_HOOKS",
    "ActivationCache",
    "Batch",
    "Edit",
    "Engine",
    "EngineConfig",
    "HookedModel",
    "Job",
    "Kernel",
    "KeyValueCache",
    "LinearNorm",
    "Matmul",
    "ModelShape",
    "Observer",
    "OutsideHook",
    "Path",
    "Patterns",
    "Perturber",
    "Precision",
    "PrefixTree",
    "Resume",
    "Steering",
    "attach_hooks",
    "build_response_rows",
    "cast_weights",
    "create_activation_cache",
    "download",
    "find_transformers_model",
    "find_user_modules",
    "get_active_stream",
    "get_context_length",
    "get_free_bytes",
    "get_hook_name",
    "get_output_projection",
    "get_output_scale",
    "get_padding_limit",
    "get_processing",
    "get_text_config",
    "get_user_hooks",
    "has_bfloat16_matmul",
    "has_per_layer_input",
    "list_attention_output_norms",
    "list_devices",
    "list_modules",
    "measure_kernels",
    "measure_matmul_seconds",
    "parse_site",
    "record_first_tokens",
    "require_free_memory",
    "require_user_code_runs",
    "run_differentiable",
    "select_decoding_path",
    "select_device",
    "select_gradient_path",
    "select_rows",
    "split_rows",
    "store_for_onednn",
    "to_cpu",
    "track_skipped",
    "upload",
    "use_full_float32",
    "use_reference_kernels",
]
