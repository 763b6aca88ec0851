"""The prefix tree: sequences that start alike share the nodes of their common start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mechprobe.arrays import Ints
from mechprobe.engine.devices import upload


class _Segment:
    """An unbranched sequence of nodes, as the bytes of their rows."""

    __slots__ = ("children", "data", "start")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.children: dict[bytes, _Segment] = {}
        self.start = 0

    def insert(self, data: bytes, width: int) -> _Segment:
        """Add rows of `width` bytes below this segment; return the segment that ends on the last of them."""
        segment = self
        while data:
            key = data[:width]
            child = segment.children.get(key)
            if child is None:
                child = segment.children[key] = _Segment(data)
            elif not data.startswith(child.data):
                size = min(len(data), len(child.data))
                differs = np.frombuffer(data, np.uint8, size) != np.frombuffer(child.data, np.uint8, size)
                first = int(differs.argmax())
                shared = first // width * width if differs[first] else size
                # The old object keeps the lower half, so segments handed out earlier still end where they did.
                upper = segment.children[key] = _Segment(data[:shared])
                child.data = child.data[shared:]
                upper.children[child.data[:width]] = child
                child = upper
            segment = child
            data = data[len(child.data) :]
        return segment


@dataclass(frozen=True)
class PrefixTree:
    """Nodes in depth-first order, so that `j` is `i` or an ancestor of it exactly when `j <= i < end[j]`.

    A node's row holds its token and then the columns of each edit, which are zero where it does not act.
    Two sequences share a node only if they agree on all of that up to and including it.
    """

    rows: Ints  # [node, column]
    depth: Ints  # [node], the position in the sequence
    end: Ints  # [node]
    leaves: Ints  # [sequence], the node that each sequence ends on

    @classmethod
    def build(cls, prefixes: Sequence[Ints], branches: Sequence[tuple[int, Ints]], *, share: bool = True) -> PrefixTree:
        """One sequence for each branch: the prefix that it names, then its own rows. All rows are int32.

        Without `share`, only identical sequences are merged, and the tree is a list of chains.
        """
        columns = prefixes[0].shape[1]
        width = 4 * columns
        root = _Segment(b"")
        if share:
            ends = [root.insert(prefix.tobytes(), width) for prefix in prefixes]
            last_segments = [ends[prefix].insert(rows.tobytes(), width) for prefix, rows in branches]
        else:
            wholes = (prefixes[prefix].tobytes() + rows.tobytes() for prefix, rows in branches)
            last_segments = [root.children.setdefault(whole, _Segment(whole)) for whole in wholes]

        segments = []
        depths = []
        ends_at = {}
        count = 0
        stack: list[tuple[_Segment, int]] = [(root, 0)]
        while stack:
            segment, depth = stack.pop()
            if depth < 0:
                ends_at[segment] = count
                continue
            segment.start = count
            size = len(segment.data) // width
            count += size
            segments.append(segment)
            depths.append(depth - segment.start)
            stack.append((segment, -1))
            # Sorted, so that the order of the prompts cannot change the arithmetic.
            stack.extend((segment.children[key], depth + size) for key in sorted(segment.children, reverse=True))
        sizes = [len(segment.data) // width for segment in segments]
        return cls(
            rows=np.frombuffer(bytearray().join(segment.data for segment in segments), np.int32).reshape(-1, columns),
            depth=np.arange(count) + np.repeat(depths, sizes),
            end=np.repeat([ends_at[segment] for segment in segments], sizes),
            leaves=np.array([leaf.start + len(leaf.data) // width - 1 for leaf in last_segments]),
        )

    def __len__(self) -> int:
        return len(self.depth)

    def find_ancestors(self, nodes: Ints | int, positions: Ints) -> Ints:
        """Return the node at each position on the path to each node: the last one of that depth not after it."""
        sort_keys: Ints = self._depth_sort_keys[
            np.searchsorted(self._depth_sort_keys, positions * len(self) + nodes, "right") - 1
        ]
        return sort_keys % len(self)

    def get_path(self, node: int) -> Ints:
        """Return every node from the root to `node`."""
        return self.find_ancestors(node, np.arange(self.depth[node] + 1))

    def compute_visibility(self, queries: Ints, keys: Ints, window: int | None, device: torch.device) -> Tensor:
        """Return [query, key]: whether the key node is the query node, or an ancestor of it within `window`."""
        query_nodes, query_depths = upload(np.stack([queries, self.depth[queries]]), device)[..., None]
        key_nodes, key_ends, key_depths = upload(np.stack([keys, self.end[keys], self.depth[keys]]), device)
        is_visible = (key_nodes <= query_nodes) & (query_nodes < key_ends)
        return is_visible if window is None else is_visible & (query_depths - window < key_depths)

    def select_ancestors(self, candidates: Ints, nodes: Ints) -> Ints:
        """Return the `candidates` that are among `nodes`, or ancestors of one."""
        ordered = np.sort(nodes)
        return candidates[np.searchsorted(ordered, candidates) < np.searchsorted(ordered, self.end[candidates])]

    def select_nodes(self, nodes: Ints) -> PrefixTree:
        """Return the tree of `nodes`, which ascend and include their own ancestors. It has no sequences."""
        return PrefixTree(self.rows[nodes], self.depth[nodes], np.searchsorted(nodes, self.end[nodes]), np.arange(0))

    @cached_property
    def _depth_sort_keys(self) -> Ints:
        """Sort keys that order nodes by depth, and then by their own order."""
        return np.sort(self.depth * len(self) + np.arange(len(self)))
