"""From the names that users give to a design's terms."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

from mepenal.design.design import Design


def find_terms(design: Design, names: str | Iterable[str], argument: str) -> tuple[int, ...]:
    """Return the terms with these names, or with columns of these names."""
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        return ()
    terms = design.terms
    known = dict(zip(design.names, terms.of_column.tolist(), strict=True))
    known.update(zip(terms.names, range(len(terms)), strict=True))
    if inexact := [name for name in names if name not in known]:
        plain = {_plain(name): term for name, term in known.items()}
        for name in inexact:
            if _plain(name) not in plain:
                near = difflib.get_close_matches(str(name), terms.names, cutoff=0.4)
                hint = f" The nearest are {', '.join(map(repr, near))}." if near else ""
                raise ValueError(f"{argument} names {name!r}, which is no term of the model.{hint}")
            known[name] = plain[_plain(name)]
    return tuple(known[name] for name in names)


def _plain(name: Any) -> tuple[str, ...]:
    """Ignore spaces, and the order of an interaction's factors."""
    return tuple(sorted(str(name).replace(" ", "").split(":")))
