"""Type aliases for arrays."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

# The aliases tell the reader the dtype; NumPy's stubs lose it in most arithmetic.
Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Flags: TypeAlias = NDArray[Any]
#: A ``scipy.sparse.csr_array``.
Sparse: TypeAlias = Any
