"""Timing mechprobe and its peers in turn, and checking that they agree."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import mechprobe as mp

OPTIONS = argparse.Namespace(toy=False, repeats=3)  # each benchmark fills this from its command line
MAX_SECONDS = 30  # no repeat starts after this
MIN_RACE_SECONDS = 8  # short work is repeated for this long


def create_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the options that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="minimal sizes, to test the script")
    return parser


def select_size[T](full: T, toy: T) -> T:
    return toy if OPTIONS.toy else full


def run_cases(
    description: str, sizes: dict[Callable[..., None], tuple[int, ...]], create_work: Callable[[int], Any]
) -> None:
    """Call each case that the command line names with the work for each of its prompt counts."""
    parser = create_parser(description)
    parser.add_argument("cases", nargs="*", default=[case.__name__ for case in sizes])
    parser.parse_args(namespace=OPTIONS)
    with torch.no_grad(), mp.quiet():
        for case, counts in sizes.items():
            for count in select_size(counts, [1]) if case.__name__ in OPTIONS.cases else ():
                case(create_work(count), f"{count} prompts")


def time_in_turn(calls: Sequence[Callable[[], Any]], min_seconds: float = 0) -> list[tuple[float, Any]]:
    """Return each call's median seconds and its result. Calls alternate, so that a change of load affects all alike."""
    times: list[list[float]] = [[] for _ in calls]
    results: list[Any] = [None] * len(calls)
    while len(times[0]) < select_size(OPTIONS.repeats, 1) or sum(map(sum, times)) < select_size(min_seconds, 0):
        for index, call in enumerate(calls):
            start, results[index] = time.perf_counter(), call()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[index].append(time.perf_counter() - start)
        if sum(map(sum, times)) > MAX_SECONDS:
            break
    return list(zip(map(statistics.median, times), results, strict=True))


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    return time_in_turn([work])[0]


def race(
    title: str,
    ours: Callable[[], Any],
    rivals: dict[str, Callable[[], Any]],
    *,
    agree: Callable[..., None],
    scale: int = 1,
) -> None:
    """With `scale`, the rivals do that fraction of the sequences, each of which costs them the same."""
    (own, expected), *rival_timings = time_in_turn([ours, *rivals.values()], MIN_RACE_SECONDS)
    for name, (seconds, found) in zip(rivals, rival_timings, strict=True):
        agree(expected, found)
        print(f"| {title} | {own:.3g} | {name} | {seconds * scale:.3g} | {seconds * scale / own:.1f}× |", flush=True)


def close(ours: Any, theirs: Any) -> None:
    """A peer's float32 unembedding is off by up to 7e-5 on GPT-2, and an effect subtracts two such results."""
    for a, b in zip(ours, theirs, strict=True):
        a = a[tuple(slice(size) for size in b.shape)]
        torch.testing.assert_close(a, b.cpu(), atol=max(3e-4, 1e-5 * b.abs().max().item()), rtol=0)
