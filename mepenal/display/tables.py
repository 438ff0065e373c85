"""Numbers as text, and tables of them for a terminal, HTML, LaTeX or a spreadsheet."""

import csv
import html
import io
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

from mepenal.display import latex

WIDTH = 78

_NUMBER = re.compile(r"-?[\d.]+(e[-+]\d+)?\**|-inf")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class TextTable(SimpleTable):
    """A statsmodels table whose cells stay text in every format.

    Parameters
    ----------
    rows : iterable of sequence of str
        The cells. The first of each row is its label.
    header : sequence of str, optional
        Heads columns of numbers. Without it, each row is a label and a phrase.
    rule_after : int, optional
        The number of rows above a rule that sets the rest apart.
    """

    def __init__(
        self,
        rows: Iterable[Sequence[str]],
        header: Sequence[str] | None = None,
        rule_after: int = 0,
    ) -> None:
        self.rule_after = rule_after
        self.header = header and [_one_line(cell) for cell in header]
        self.body = [[_one_line(cell) for cell in row] for row in rows]
        self.cells = [self.header, *self.body] if self.header else self.body
        super().__init__(self.cells)

    @property
    def width(self) -> int:
        """The number of characters that a line needs."""
        return sum(self._widths()) + 2 * (len(self.cells[0]) - 1) if self.header else 0

    def as_text(self, width: int = WIDTH) -> str:
        """Lay the table out in `width` characters, or more if it needs them."""
        first, *others = self._widths()
        if not self.header:
            indent = " " * (first + 3)
            return "\n".join(
                _wrap(phrase, width, f"{label}:".ljust(len(indent)), indent)
                for label, phrase in self.body
            )
        gap = 2 + min(max(width - self.width, 0) // len(others), 6)
        first += min(max(width - first - sum(others) - gap * len(others), 0), 12)
        lines = [
            label.ljust(first)
            + "".join(cell.rjust(size + gap) for cell, size in zip(cells, others, strict=True))
            for label, *cells in self.cells
        ]
        for place in (self.rule_after + 1, 1) if self.rule_after else (1,):
            lines.insert(place, "-" * max(width, self.width))
        return "\n".join(line.rstrip() for line in lines)

    def as_html(self) -> str:
        """Return the table as HTML."""

        def line(row: Sequence[str], tag: str) -> str:
            label, *cells = map(html.escape, row)
            side = "right" if self.header else "left"
            values = "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for cell in cells)
            return f'<tr><th style="text-align:left">{label}</th>{values}</tr>'

        head = [line(self.header, "th")] if self.header else []
        body = [line(row, "td") for row in self.body]
        return "\n".join(['<table class="simpletable">', *head, *body, "</table>"])

    def as_latex_tabular(self, center: bool = True) -> str:
        """Return the table as LaTeX for the booktabs package, in pieces if a page is too small."""
        pieces = latex.tabulars(self.header, self.body, self.rule_after)
        return "\n\n".join(map(latex.centred, pieces) if center else pieces)

    def as_csv(self) -> str:
        """Return the table as comma-separated values."""
        return _csv(self.cells)

    def __reduce__(self) -> tuple[Any, ...]:
        return TextTable, (self.body, self.header, self.rule_after)

    def _widths(self) -> list[int]:
        return [max(map(len, column)) for column in zip(*self.cells, strict=True)]


class Report(Summary):
    """A statsmodels summary: a title, tables and numbered notes.

    Attributes
    ----------
    title : str
    tables : list of TextTable
    notes : list of str
    """

    def __init__(self, title: str, tables: Iterable[TextTable], notes: Iterable[str] = ()) -> None:
        super().__init__()
        self.title = _one_line(title)
        self.tables = list(tables)
        self.notes = [_one_line(note) for note in notes]

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        """Return plain text."""
        width = max(WIDTH, *(table.width for table in self.tables))
        lines = [self.title.center(width).rstrip(), "=" * width]
        for table in self.tables:
            lines += [table.as_text(width), "=" * width]
        lines += [_wrap(note, width, "", " " * 4) for note in self._footnotes()]
        return "\n".join(lines)

    def as_html(self) -> str:
        """Return HTML."""
        parts = [f"<p><b>{html.escape(self.title)}</b></p>"]
        parts += [table.as_html() for table in self.tables]
        parts += [f"<p>{html.escape(note)}</p>" for note in self._footnotes()]
        return "\n".join(parts)

    def as_latex(self) -> str:
        """Return LaTeX, for the booktabs package."""
        title = rf"\begin{{center}}\textbf{{{latex.escape(self.title)}}}\end{{center}}"
        tables = [table.as_latex_tabular() for table in self.tables]
        notes = [rf"\noindent {latex.escape(note)}" for note in self._footnotes()]
        return "\n\n".join([title, *tables, *notes])

    def as_csv(self) -> str:
        """Return comma-separated values."""
        notes = _csv([note] for note in self._footnotes())
        return "\n".join([_csv([[self.title]]), *(t.as_csv() for t in self.tables), notes])

    def _repr_latex_(self) -> None:
        # Notebooks typeset only mathematics, and some prefer LaTeX to HTML when offered both.
        return None

    def _footnotes(self) -> list[str]:
        numbered = [f"[{i}] {note}" for i, note in enumerate(self.notes, 1)]
        return numbered + (self.extra_txt or "").splitlines()


class Printable:
    """Shows its summary when printed, or displayed in a notebook."""

    def summary(self) -> Report:
        """Describe this object in tables and notes."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def number(value: float, origin: float = 0.0) -> str:
    """Print four decimals, or more if a value lies near 0 or `origin`; nothing for NaN."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if value and not 1e-5 <= abs(value) < 1e9:
        return f"{value:.3e}"
    if abs(value) >= 1e4:
        return f"{value:.1f}"
    distance = min(abs(value), abs(value - origin))
    decimals = 2 - math.floor(math.log10(distance)) if 0 < distance < 1e-3 else 4
    return f"{value:.{min(decimals, 12)}f}"


def statistic(value: float) -> str:
    """Print a test statistic."""
    return "" if math.isnan(value) else f"{value:.2f}" if abs(value) < 1e7 else f"{value:.2e}"


def pvalue(value: float) -> str:
    """Print a p-value as journals do."""
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def limits(alpha: float) -> list[str]:
    """Head the two columns of an interval."""
    return [f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]


def estimate_table(
    names: Iterable[str], figures: Any, alpha: float, title: str, letter: str, origin: float = 0.0
) -> TextTable:
    """Print rows of an estimate, its error, statistic, p-value and limits, and any other error."""
    rows = []
    for name, (coef, se, t, p, *rest) in zip(names, figures.tolist(), strict=True):
        cells = number(coef, origin), number(se), statistic(t), pvalue(p)
        ends = (number(end, origin) for end in rest[:2])
        rows.append([name, *cells, *ends, *map(number, rest[2:])])
    header = ["", title, "std err", letter, f"P>|{letter}|", *limits(alpha), "given sel."]
    return TextTable(rows, header[: figures.shape[1] + 1])


def degrees(count: float, df: float) -> str:
    """Print the degrees of freedom of a chi-squared statistic or, with a finite `df`, of an F."""
    return "" if not count > 0 else f"{count:g}" + (f", {df:.0f}" if math.isfinite(df) else "")


def _one_line(text: str) -> str:
    return _CONTROL.sub(" ", str(text))


def _wrap(text: str, width: int, first: str, indent: str) -> str:
    return textwrap.fill(
        text,
        width,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _csv(rows: Iterable[Sequence[str]]) -> str:
    """Write rows, with an apostrophe before any text that a spreadsheet would run."""

    def inert(cell: str) -> str:
        runs = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
        return "'" + cell if runs else cell

    out = io.StringIO()
    # Quoting every cell also holds where the spreadsheet splits at semicolons.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_ALL)
    writer.writerows([inert(cell) for cell in row] for row in rows)
    return out.getvalue()
