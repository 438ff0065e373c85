"""A design whose rows stay in the partitions of a Dask DataFrame."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from mepenal.design.design import Design
from mepenal.least_squares.rows import Rows, Tile
from mepenal.linalg.arrays import Floats, Ints
from mepenal.linalg.products import Scaled
from mepenal.sampling.design import Sampling

# The number of sums that one task adds.
_FAN_IN = 8


def refuse(purpose: str = "This method") -> NoReturn:
    """Say that something cannot be done on a Dask DataFrame."""
    raise ValueError(
        f"{purpose}: not available for a Dask DataFrame, as the rows must be in memory. Fit the "
        "model to data.compute(), or to a sample: data.sample(frac=0.01).compute()."
    )


class Remote:
    """A placeholder for an array or table that stays on the workers. It refuses to be read."""

    def __init__(self, width: int = 1) -> None:
        self.width = width

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse()

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse()

    __array__ = __len__ = __iter__ = __getitem__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse


@dataclass(frozen=True)
class PartitionedDesign(Design):
    """The names, terms and roles of a design. Each of its arrays is a `Remote`.

    Attributes
    ----------
    frames : sequence of Delayed
        The partitions.
    read : Delayed
        A function from a partition to its design, or to None if it has no complete row.
    first : Design
        A few of the rows, in memory.
    counts : tuple
        The numbers of rows used and of clusters.
    """

    frames: Sequence[Any] = ()
    read: Any = None
    first: Any = None
    counts: tuple[int, int | None] = (0, None)

    @property
    def nobs(self) -> int:
        return self.counts[0]

    @property
    def n_groups(self) -> int | None:
        return self.counts[1]

    @property
    def head(self) -> Design:
        return self.first

    def reduce(self, function: Callable[[Design], Any]) -> Any:
        import dask

        apply = dask.delayed(partial(_apply, function), pure=False)
        return tree_reduce([apply(self.read, frame) for frame in self.frames], _add)

    def require_rows(self, purpose: str) -> None:
        refuse(purpose)

    def narrowed(self, terms: Iterable[int]) -> tuple[Design, Ints]:
        """Keep every term, as nothing is copied from the partitions."""
        return self, np.arange(len(self.names))

    def as_exact(self) -> Self:
        import dask

        read = dask.delayed(_exact_reader, pure=False)(self.read)
        return replace(super().as_exact(), read=read, first=self.first.as_exact())


@dataclass(frozen=True)
class PartitionedRows(Remote):
    """The interface of `Rows`, computed by adding up the partitions.

    Attributes
    ----------
    design : Design
        The data.
    sampling : Sampling
        How they were sampled.
    lay_out : callable
        Gives the `Rows` of a design in memory, under a sampling design.
    first : Rows
        A few of the rows.
    """

    design: Design
    sampling: Sampling
    lay_out: Callable[[Design, Sampling], Rows]
    first: Rows
    width: int

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return self.design.nobs

    @property
    def is_sparse(self) -> bool:
        """Whether some columns may be, which each partition decides for itself."""
        return self.design.encoder.has_large_factors

    def head(self, count: int) -> Floats:
        """Copy the first rows."""
        return self.first.head(count)

    def reduce(
        self,
        function: Callable[[Tile], Any],
        columns: Ints | None,
        shift: Floats,
        whole: bool = False,
    ) -> Any:
        """Add up `Rows.reduce`."""
        return self.over_partitions(lambda rows: rows.reduce(function, columns, shift, whole))

    def products(
        self, shift: Floats, parts: Sequence[Scaled] = (), dtype: Any = np.float64
    ) -> Floats:
        """Add up `Rows.products`."""
        return self.over_partitions(lambda rows: rows.products(shift, parts, dtype))

    def under(self, sampling: Sampling) -> PartitionedRows:
        """Return the same rows under another design."""
        return replace(self, sampling=sampling)

    def reweighted(self, factors: Callable[[Rows], Floats]) -> Sampling:
        """Return the design whose weights are to be multiplied by a function of the rows."""
        return replace(self.sampling, factors=factors)

    def over_partitions(self, function: Callable[[Rows], Any]) -> Any:
        """Add up a function of the partitions."""
        lay_out, sampling = self.lay_out, self.sampling  # The workers are not sent the design.
        return self.design.reduce(lambda part: function(lay_out(part, sampling.within(part))))


def tree_reduce(tasks: Sequence[Any], merge: Callable[..., Any]) -> Any:
    """Compute delayed values, merging neighbours on the workers until one is left."""
    import dask

    while len(tasks) > 1:
        starts = range(0, len(tasks), _FAN_IN)
        tasks = [dask.delayed(merge, pure=False)(*tasks[i : i + _FAN_IN]) for i in starts]
    return tasks[0].compute()


def _apply[T](function: Callable[[Design], T], read: Callable[[Any], Any], frame: Any) -> T | None:
    part = read(frame)
    return None if part is None else function(part)


def _add(*parts: Any) -> Any:
    present = [part for part in parts if part is not None]
    # Some sums add in place, and a task may not change its inputs.
    return sum(present[1:], copy.deepcopy(present[0])) if present else None


def _exact_reader(read: Callable[[Any], Any]) -> Callable[[Any], Design | None]:
    return partial(_apply, Design.as_exact, read)
