"""Keeps what one run of a layer has computed, so that the next run on the same batch need not compute it again.

What is reused is a *part* of the layer, such as its attention or its MLP. A part that has run gives its output again.
Most parts end in a matrix whose output is their own. One that was stopped at that matrix goes on from its input.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantize.engine.passes.pause import Pass
from quantize.engine.store.activations import ActivationStore, tensors_in

# In copies of the hidden states. Anything larger takes longer to offload and fetch than to compute again.
_WORTH_OFFLOADING = 2

Forward = Callable[..., Any]


class _Ending(NamedTuple):
    """Says that a part's output is that of its last matrix."""

    matrix: nn.Module
    output: Any  # the part's, with its one tensor on the meta device


class Reuse:
    def __init__(self, store: ActivationStore, parts: Collection[nn.Module], spills: bool) -> None:
        """With `spills`, small values are offloaded when memory is short. Otherwise they are dropped."""
        self.within, self.spills = {part: set(part.modules()) for part in parts}, spills
        self.endings: dict[tuple[int, nn.Module], _Ending] = {}  # by batch and part; both streams end alike
        self._store, self._stored = store, set[tuple[Any, ...]]()

    def get(self, entry: tuple[Any, ...]) -> Any:
        """Return a kept value, or None. An entry starts with its pass."""
        if entry not in self._stored:
            return self._store.cached(entry)
        with self._store.borrow(entry) as value:
            return tree_map_only(Tensor, Tensor.clone, value)  # the store may empty its own, and the model change ours

    def put(self, entry: tuple[Any, ...], value: Any, is_small: bool) -> None:
        if self.spills and is_small:
            self._stored.add(entry)
            self._store.put(entry, tree_map_only(Tensor, Tensor.detach, value))
        else:
            self._store.cache(entry, value)

    def last_output(self, key: Pass, matrix: nn.Module) -> Tensor | None:
        """Return a matrix's output, if it is kept as that of the part that it ends."""
        for part in self.within:
            if (ending := self.endings.get((key.batch, part))) and ending.matrix is matrix:
                return next(tensors_in(self.get((key, part, 1))), None)
        return None

    def forget(self, which: Callable[[Pass], bool]) -> None:
        self._store.clear_cache(lambda entry: which(entry[0]))
        for entry in [entry for entry in self._stored if which(entry[0])]:
            self.drop(entry)

    def drop(self, entry: tuple[Any, ...]) -> None:
        self._stored.discard(entry)
        self._store.drop(entry)
        self._store.cache(entry, None)


class ReuseInRun:
    """Stands in for the parts during one run of the layer, and notes what they compute."""

    def __init__(
        self,
        reuse: Reuse,
        key: Pass,
        shape: torch.Size,
        side_state: dict[int, Any],
        stops: Collection[nn.Module],
        stand_ins: Collection[nn.Module],
    ) -> None:
        """`shape` is that of the hidden states. Nothing that follows from `stand_ins` is reused or kept."""
        self._reuse, self._key, self._shape, self._side_state = reuse, key, shape, side_state
        self._stops, self._stand_ins = set(stops), set(stand_ins)
        self._calls, self._is_off = Counter[nn.Module](), False
        self._new: dict[tuple[Any, ...], tuple[Any, list[int]]] = {}  # with its tensors' versions
        self._latest: tuple[nn.Module, Any, list[int]] | None = None  # the matrix that ran last, and its output

    def forwards(self, replaced: Mapping[nn.Module, Forward]) -> dict[nn.Module, Forward]:
        """Return the forwards that do this, around any that are `replaced` already."""
        within = (module for modules in self._reuse.within.values() for module in modules)
        matrices = {*(module for module in within if isinstance(module, nn.Linear)), *self._stand_ins}
        inner = {matrix: partial(self._matrix, matrix, replaced.get(matrix, matrix.forward)) for matrix in matrices}
        known: dict[nn.Module, Forward] = {**replaced, **inner}
        return inner | {part: partial(self._part, part, known.get(part, part.forward)) for part in self._reuse.within}

    def keep(self, stop: nn.Module | None = None, arguments: tuple[Any, ...] = ()) -> None:
        """Keep what the run has computed, and the input of the matrix that it stopped at, if that ends a part."""
        reuse, key, most = self._reuse, self._key, _WORTH_OFFLOADING * self._shape.numel()
        for entry, (output, versions) in self._new.items():
            if versions == _versions(output):  # the model has not changed it in place since
                reuse.drop(entry[:2])
                reuse.put(entry, output, sum(tensor.numel() for tensor in tensors_in(output)) <= most)
        for part in reuse.within if len(arguments) == 1 and not self._is_off else ():
            ending = reuse.endings.get((key.batch, part))
            if ending and ending.matrix is stop and part is not stop and self._calls[part] == 1:
                reuse.put((key, part), arguments[0], arguments[0].numel() <= most)

    def _matrix(self, matrix: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        self._is_off |= matrix in self._stand_ins
        self._calls[matrix] += matrix not in self._reuse.within
        output = forward(*args, **kwargs)
        self._latest = matrix, output, _versions(output)
        return output

    def _part(self, part: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if self._is_off:
            return forward(*args, **kwargs)
        self._calls[part] += 1
        entry, before = (self._key, part, self._calls[part]), self._written()
        changed = (self._stops | self._stand_ins) & self._reuse.within[part]
        if not changed and (output := self._reuse.get(entry)) is not None:
            return output
        ending = self._reuse.endings.get((self._key.batch, part)) if self._calls[part] == 1 else None
        x = self._last_input(part, ending, args, kwargs) if ending and changed <= {ending.matrix} else None
        if ending and x is not None:
            last = ending.matrix(x)
            output = tree_map_only(Tensor, lambda _: last, ending.output)
        else:
            output = forward(*args, **kwargs)
        # A part that writes for later layers has to run.
        if not self._is_off and before is not None and before == self._written():
            self._new[entry] = output, _versions(output)
            self._note_ending(part, output)
        self._latest = None
        return output

    def _last_input(self, part: nn.Module, ending: _Ending, args: Any, kwargs: Any) -> Tensor | None:
        """Return the input of the matrix that ends a part, if it is known. A stand-in needs only its tokens."""
        if ending.matrix not in self._stand_ins:
            return self._reuse.get((self._key, part))
        given, tokens = next(tensors_in((args, kwargs)), None), self._shape[:-1]
        has_all_tokens = next(tensors_in(ending.output)).shape[:-1] == tokens
        return given if has_all_tokens and given is not None and given.shape[:-1] == tokens else None

    def _note_ending(self, part: nn.Module, output: Any) -> None:
        if self._latest and self._calls[part] == 1:
            matrix, last, versions = self._latest
            is_own = [id(tensor) for tensor in tensors_in(output)] == [id(last)] and versions == _versions(last)
            if is_own and matrix in self._reuse.within[part] and self._calls[matrix] == 1:
                form = tree_map_only(Tensor, partial(torch.empty_like, device="meta"), output)
                self._reuse.endings[self._key.batch, part] = _Ending(matrix, form)

    def _written(self) -> list[int] | None:
        """Identify the tensors that the side state holds now. Return None if it is of a kind that hides them."""
        if all(isinstance(state, Mapping | list) for state in self._side_state.values()):
            return [id(tensor) for tensor in tensors_in(self._side_state)]
        return None


def _versions(value: Any) -> list[int]:
    return [tensor._version for tensor in tensors_in(value)]
