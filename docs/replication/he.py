"""The simulation tables of He (2020), and two designs whose columns correlate with the error."""

from pathlib import Path

import pandas as pd
from tables import Row, Table

from mepenal.criteria import EBIC
from mepenal.simulate import design, naive

# Where the source prints an exogenous cell twice, this is the first printing.
PUBLISHED = pd.read_csv(Path(__file__).with_name("he_published.csv"), dtype=str)
SELECTORS = {
    "lasso": "lasso",
    "sequential_lasso": "sequential",
    "scad": "SCAD",
    "adaptive_lasso": "adaptive",
    "mcp": "MCP",
}


def row(labels, simulated, selector, published=None):
    """Rerun one selector. Our default is SCAD, so it stands in SCAD's row."""
    recipe = naive(penalty=selector, criterion=EBIC(adjust=False), protect=False)
    default = naive() if selector == "scad" else None
    return Row((*labels, SELECTORS[selector]), simulated, published, recipe, default)


def table(headings, rows):
    return Table("PDR/FDR/size", (*headings, "Selector"), ("pdr", "fdr", "size"), 200, rows)


def published_table(setting):
    rows = [
        row(
            (cell.covariance, cell.n),
            design(f"{cell.covariance}-{setting}", n=int(cell.n)),
            cell.selector,
            f"{cell.pdr} {cell.fdr} {cell.size}",
        )
        for cell in PUBLISHED[PUBLISHED.setting == setting].itertuples()
    ]
    return table(("Columns", "n"), rows)


TABLES = {
    **{f"he-{setting}": published_table(setting) for setting in PUBLISHED.setting.unique()},
    "he-correlated": table(
        ["Design"], [row([name], design(f"S2-{name}"), "scad") for name in ("shifted", "additive")]
    ),
}
