"""Type aliases for arrays."""

from typing import Any

from numpy.typing import NDArray

# The aliases tell the reader the dtype; NumPy's stubs lose it in most arithmetic.
type Floats = NDArray[Any]
type Ints = NDArray[Any]
type Flags = NDArray[Any]
#: A ``scipy.sparse.csr_array``.
type Sparse = Any
