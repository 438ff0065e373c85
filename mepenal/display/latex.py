"""Text and tables as LaTeX that needs only the booktabs package."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import zip_longest

# What fits on a page: lines, characters in a line, and characters in a cell.
_HEIGHT, _WIDTH, _CELL = 38, 110, 40

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho "
    "varsigma sigma tau upsilon varphi chi psi omega"
)
_CAPITALS = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P - Sigma T Upsilon Phi X Psi Omega"
_SIGNS = {"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty", "√": "surd"}
_MATHS = {
    **dict(enumerate(_GREEK.split(), ord("\N{GREEK SMALL LETTER ALPHA}"))),
    **dict(enumerate(_CAPITALS.split(), ord("\N{GREEK CAPITAL LETTER ALPHA}"))),
    **{ord(sign): name for sign, name in _SIGNS.items()},
}
# The standard fonts lack these characters: pdflatex stops at them, and lualatex leaves them out.
_SYMBOLS = {
    **{code: rf"$\{name}$" if len(name) > 1 else name for code, name in _MATHS.items()},
    **{ord(digit): f"$_{value}$" for value, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{ord(digit): f"$^{value}$" for value, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    ord("\N{MINUS SIGN}"): "$-$",
}
_ESCAPES = _SYMBOLS | str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        '"': r'\texttt{"}',
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After a line break, LaTeX would read these two as its arguments.
        "[": "{[}",
        "*": "{*}",
    }
)
_LIGATURE = re.compile(r"([-',])(?=\1)")
_MINUS = re.compile(r"(?<![\w/])-(?=\d|inf)")


def escape(text: str) -> str:
    """Return LaTeX that prints the text as it is."""
    return _LIGATURE.sub(r"\1\\/", unicodedata.normalize("NFC", text).translate(_ESCAPES))


def tabulars(
    header: Sequence[str] | None, body: Sequence[Sequence[str]], rule_after: int
) -> Iterator[str]:
    """Yield a table in pieces that each fit on a page, and repeat its header and labels."""
    if header is None:
        yield _tabular(
            r"lp{0.65\linewidth}", [" & ".join(map(escape, row)) + r" \\" for row in body]
        )
        return
    for columns in _across([header, *body]):
        head, kinds = [*_lines(header, columns), r"\midrule"], "l" + "r" * len(columns)
        lines: list[str] = []
        for place, row in enumerate(body, 1):
            # A row with no label, such as a standard error, stays with the one above.
            if len(lines) >= _HEIGHT and row[0]:
                yield _tabular(kinds, head + lines)
                lines = []
            lines += _lines(row, columns) + [r"\midrule"] * (place == rule_after)
        yield _tabular(kinds, head + lines)


def centred(tabular: str) -> str:
    """Centre a table, even one that is wider than the text."""
    return f"\\begin{{center}}\\makebox[0pt]{{{tabular}}}\n\\end{{center}}"


def _across(cells: Sequence[Sequence[str]]) -> list[list[int]]:
    """Share the columns of figures among as few pieces as the page's width allows."""
    label, *widths = (min(max(map(len, column)), _CELL) + 2 for column in zip(*cells, strict=True))
    pieces: list[list[int]] = []
    room = 0
    for column, width in enumerate(widths, 1):
        if width > room:
            pieces.append([])
            room = _WIDTH - label
        pieces[-1].append(column)
        room -= width
    return pieces


def _lines(row: Sequence[str], columns: Sequence[int]) -> list[str]:
    """Set a row's label and some of its figures, on several lines if a cell is long."""
    cells = [row[j] for j in (0, *columns)]
    wrapped = (textwrap.wrap(cell, _CELL) if len(cell) > _CELL else [cell] for cell in cells)
    return [
        " & ".join([escape(label), *(_MINUS.sub("$-$", escape(each)) for each in figures)]) + r" \\"
        for label, *figures in zip_longest(*wrapped, fillvalue="")
    ]


def _tabular(columns: str, rows: Sequence[str]) -> str:
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}"])
