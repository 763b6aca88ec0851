"""The entry point: selects a backend for a job and runs it, and leaves the model as it was."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mechprobe.arrays import Ints
from mechprobe.engine import self_test
from mechprobe.engine.backends import plain
from mechprobe.engine.backends.cached import CachedBackend
from mechprobe.engine.backends.module_clone import ClonePool, UnpackableError
from mechprobe.engine.backends.packed import KeyValueCache, NonFiniteAttentionError, PackedBackend, Resume
from mechprobe.engine.bridge.architecture import (
    find_unpackable_reason,
    get_processing,
    get_rotary_limit,
    is_offloaded,
    list_block_matrices,
    list_modules,
)
from mechprobe.engine.bridge.protocol import HookedModel, find_transformers_model
from mechprobe.engine.bridge.user_code import find_user_hooks
from mechprobe.engine.config import EngineConfig
from mechprobe.engine.devices import CPU
from mechprobe.engine.job import LOGITS, PATTERN, Job, Path, is_outside_blocks
from mechprobe.engine.kernels import precision, selection
from mechprobe.engine.kernels.matmul import Kernel, Matmul
from mechprobe.engine.memory import get_free_bytes, is_out_of_memory
from mechprobe.engine.prefix_tree import PrefixTree
from mechprobe.engine.sites import Site, Sites
from mechprobe.engine.sizes import ModelShape
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.progress import Task, quiet

log = logging.getLogger("mechprobe")

USER_HOOKS = "the model has hooks of the user's own"
_MIN_PASS_SIZE = 16


class _OutOfMemoryError(MechprobeError):
    """Memory ran out on the smallest pass."""


@dataclass(frozen=True)
class OutsideHook:
    """A hook that acts only on calls made outside the engine. The engine makes the same edit through its job."""

    engine: Engine
    site: Site
    change: Callable[[Tensor], Tensor]

    def __call__(self, module: nn.Module, inputs: tuple[Tensor], x: Tensor) -> Tensor:
        return x if self.engine.is_active else self.site.write_back(inputs[0], self.site.map_rows(self.change, x))


class Engine:
    """Runs jobs on one model.

    Attributes:
        token_count: All tokens computed so far, without those of self-tests.
        kernel_errors: What `select_kernel` measured.
        require_current: Raises if the model that the user handed in has changed.
    """

    def __init__(self, hooked: HookedModel, dtype: torch.dtype) -> None:
        self.hooked, self.sites, self.shape = hooked, Sites(hooked), ModelShape.from_lens_config(hooked.cfg)
        self.token_count = 0
        self.kernel_errors: dict[Kernel, selection.KernelError] = {}
        self.require_current: Callable[[], None] = lambda: None
        self._default_config, self._configured_device = EngineConfig.create(self.device, dtype), self.device
        self._active_configs: list[EngineConfig] = []  # one for each open `activate` block
        self._active_modules: list[nn.Module] = []
        self._self_test_failures: dict[tuple[str, str], str | None] = {}
        self._clones = ClonePool(hooked, self.sites)

    @property
    def device(self) -> torch.device:
        return torch.device(self.hooked.cfg.device)

    @property
    def accelerators(self) -> list[torch.device]:
        """The devices that hold the blocks; empty on a CPU."""
        devices = {next(block.parameters()).device for block in self.hooked.blocks} if self.device != CPU else set()
        return sorted((device for device in devices if device.type not in ("cpu", "meta")), key=str)

    def get_free_bytes(self) -> int | None:
        """Return the least free memory of any of `accelerators`, or None on a CPU."""
        return min(map(get_free_bytes, self.accelerators), default=None)

    @property
    def config(self) -> EngineConfig:
        """That of the innermost `activate` block, or else the default for the device that the model is on now."""
        return self._active_configs[-1] if self._active_configs else self._get_default_config()

    def configure(self, **changes: Any) -> None:
        """Replace fields of the default config."""
        if self.is_active:
            raise MechprobeError(f"{', '.join(changes)} cannot change while the model is running.")
        self._default_config, self._configured_device = replace(self._get_default_config(), **changes), self.device

    @property
    def is_active(self) -> bool:
        return bool(self._active_configs)

    @contextmanager
    def activate(self, config: EngineConfig | None = None) -> Iterator[EngineConfig]:
        """Compute as `config` says inside the block, without dropout, autocast, TF32 or gradients."""
        if not self.is_active:
            self.require_current()
        with ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            dtype = (config or self.config).dtype
            if not self.is_active or dtype != self.config.dtype:
                modules = self._active_modules = list_modules(self.hooked)
                undo.enter_context(precision.cast_weights(self.hooked, modules, dtype))
                undo.enter_context(precision.use_exact_arithmetic(modules, self.device))
            self._active_configs.append(config or (self.config if self.is_active else self._fit_config_to_memory()))
            undo.callback(self._active_configs.pop)
            yield self.config

    def run(
        self,
        tree: PrefixTree,
        job: Job,
        path: Path,
        *,
        config: EngineConfig | None = None,
        kv_cache: KeyValueCache | None = None,
        resume: Resume | None = None,
    ) -> int:
        """Run `job` on `tree`, and return the number of tokens computed. Only the packed path takes the last two."""

        def run_once(*, is_guarded: bool = False) -> int:
            for observer in (*job.pre_edit_observers, *job.observers):
                observer.reset()
            with Task("reading", 1) as task:
                if path == "plain":
                    return plain.run(self.hooked, self.sites, tree, job, task)
                if path == "cached":
                    return self.create_cached_backend().run(tree, job, task)
                backend = replace(self.create_packed_backend(job.list_sites()), is_guarded=is_guarded)
                return backend.run(tree, job, task, kv_cache=kv_cache, resume=resume)

        with self.activate(config):
            try:
                token_count = self.retry_on_out_of_memory(run_once)
            except NonFiniteAttentionError:
                token_count = self.retry_on_out_of_memory(partial(run_once, is_guarded=True))
        self.token_count += token_count
        return token_count

    def retry_on_out_of_memory[T](self, attempt: Callable[[], T]) -> T:
        """Halve the pass size after each failure. It stays halved until the innermost `activate` block ends."""
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if (pass_size := self.config.pass_size) <= _MIN_PASS_SIZE:
                raise _OutOfMemoryError(
                    f"{self.device} ran out of memory even on passes of {pass_size} tokens. Free some "
                    "memory, or shorten the prompts."
                )
            self._active_configs[-1] = self.config.limit_pass_size(pass_size // 2)
            log.warning("Out of memory; continuing with passes of %d tokens.", pass_size // 2)

    def create_packed_backend(self, sites: set[str], *, may_compile: bool = False) -> PackedBackend:
        """The result is valid only while the engine is active, as are those of the next two methods."""
        matmul = Matmul(self.config.kernel, may_compile=may_compile)
        return PackedBackend(self._clones.get_clone(sites), self.config, matmul, self.get_unembedding(matmul))

    def create_cached_backend(self, *, may_compile: bool = False) -> CachedBackend:
        matmul = Matmul(self.config.kernel, may_compile=may_compile)
        return CachedBackend(self.hooked, self.sites, self.config, matmul, self.get_unembedding(matmul))

    def get_unembedding(self, matmul: Matmul | None = None) -> Unembedding:
        return Unembedding(self.hooked, matmul or Matmul(self.config.kernel), self.config.dtype)

    def select_path(self, sites: set[str], length: int) -> Path:
        """Return the fastest path that is correct for a job on `sites`, with sequences of up to `length` tokens."""
        if not self.find_unpackable_reason(sites):
            return "packed"
        if PATTERN in sites or any(map(is_outside_blocks, sites)):  # these hooks need whole sequences
            return "plain"
        return "cached" if self.may_cache(length) and not self._find_path_failure("cached", sites) else "plain"

    def find_unpackable_reason(self, sites: set[str]) -> str | None:
        """Return why a job on `sites` cannot take the packed path, or None."""
        return find_unpackable_reason(self.hooked) or self.find_user_code() or self._find_path_failure("packed", sites)

    def may_cache(self, length: int) -> bool:
        """A user's hooks may depend on seeing whole sequences."""
        return length <= get_rotary_limit(self.hooked) and self.find_user_code() != USER_HOOKS

    def find_user_code(self) -> str | None:
        """Describe the code in the model that a packed pass would skip, if there is any."""
        hooks = find_user_hooks(modules := self._active_modules if self.is_active else list_modules(self.hooked))
        if not all(isinstance(hook, OutsideHook) and hook.engine is self for hook in hooks):
            return USER_HOOKS
        return "some weights are offloaded" if is_offloaded(modules) else None

    def select_kernel(self, sequences: Sequence[Ints]) -> None:
        """Configure the float32 kernel. On an accelerator, each candidate's error is measured on `sequences`."""
        weights = list_block_matrices(self.hooked)
        if self.config.dtype != torch.float32 or find_transformers_model(self.hooked) is None or not weights:
            return
        if self.device == CPU:
            self.configure(kernel=selection.select_cpu_kernel(tuple(weights[0].shape), weights[0].dtype))
        elif (path := self.select_path(set(), max(map(len, sequences)))) != "plain":
            with self.activate() as config:
                seconds = selection.measure_kernels(weights, config.pass_size // 2)
            kernel, self.kernel_errors = self.select_exact_kernel(seconds, sequences, path)
            self.configure(kernel=kernel)

    def select_exact_kernel(
        self, seconds: dict[Kernel, float], sequences: Sequence[Ints], path: Path
    ) -> tuple[Kernel, dict[Kernel, selection.KernelError]]:
        """`seconds` has the time of each candidate, as from `measure_kernels`."""
        if len(seconds) == 1:
            return next(iter(seconds)), {}
        with self.activate() as config, self._exclude_from_count():

            def run_with(kernel: Kernel, tree: PrefixTree, job: Job) -> None:
                self.run(tree, job, path, config=replace(config, kernel=kernel))

            return selection.select_exact_kernel(
                seconds, self_test.create_error_function(run_with, sequences, self.shape)
            )

    def run_self_test(self, name: str, test: Callable[[], bool]) -> str | None:
        """Return why `test` fails in float32 on small passes, or None. Only a failure of the device is not cached."""
        if (key := (get_processing(self.hooked), name)) not in self._self_test_failures:
            config = replace(self.config, dtype=torch.float32, pass_size=7, tile_size=4, max_tile_size=4)
            with self.activate(config), self._exclude_from_count():
                try:
                    failure = None if test() else f"{name} differs from the model's own"
                except Exception as error:  # an architecture may fail in any way
                    if isinstance(error, _OutOfMemoryError | torch.AcceleratorError) or is_out_of_memory(error):
                        raise
                    failure = str(error) if isinstance(error, UnpackableError) else f"{name} failed: {error!r:.200}"
            self._self_test_failures[key] = failure
        return self._self_test_failures[key]

    def can_skip_layers(self) -> bool:
        """Return whether a packed pass can start at a block. It cannot if blocks share keys or other state."""
        return not self.run_self_test("resuming", partial(self_test.check_resume, self.run, self.shape))

    def has_mid_residual(self) -> bool:
        """Return whether `resid_mid` is all that the rest of a block depends on."""
        test = partial(self_test.check_mid_residual, self.run, self.sites.get_layers("resid_mid"), self.shape)
        return not self.run_self_test("resid_mid", test)

    def can_edit(self, site: str) -> bool:
        """Return whether an edit at `site` reaches the output."""
        test = partial(self_test.check_edit_acts, self.run, site, self.sites.get_layers(site), self.shape)
        return not self.run_self_test(f"an edit at {site}", test)

    def can_unembed_states(self) -> bool:
        """Return whether the final norm and the unembedding alone lead from the last block to the logits."""
        return not self.run_self_test(
            "unembedding", lambda: self_test.check_unembedding(self.run, self.get_unembedding(), self.shape)
        )

    def _get_default_config(self) -> EngineConfig:
        is_moved = self.device != self._configured_device
        return EngineConfig.create(self.device, self._default_config.dtype) if is_moved else self._default_config

    def _find_path_failure(self, path: Path, sites: set[str]) -> str | None:
        for site in [LOGITS, *sorted(sites - {LOGITS})]:
            test = partial(self_test.check_path, self.run, path, site, self.sites, self.shape)
            if failure := self.run_self_test(f"{site} on a {path} pass", test):
                return failure
        return None

    @contextmanager
    def _exclude_from_count(self) -> Iterator[None]:
        initial_count = self.token_count
        try:
            with quiet():
                yield
        finally:
            self.token_count = initial_count

    def _fit_config_to_memory(self) -> EngineConfig:
        """A pass may take half of an accelerator's free memory."""
        config, free_bytes = self.config, self.get_free_bytes()
        while free_bytes is not None and config.pass_size > _MIN_PASS_SIZE:
            if 2 * self.shape.estimate_read_bytes(self.device, config.pass_size, 0) <= free_bytes:
                break
            config = config.limit_pass_size(config.pass_size // 2)
        return config
