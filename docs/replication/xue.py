"""The simulation tables of Xue (2020), and the same comparison on two further designs."""

from functools import partial

from tables import Row, Table

from mepenal import RIV
from mepenal.criteria import AIC, BIC, CV
from mepenal.simulate import design, error_free, naive, riv

SELECTION = ("fp", "fn", "mcc", "mse")
TITLE = "FP/FN/MCC/MSE"
CRITERIA = {"BIC": BIC(adjust=False), "AIC": AIC(adjust=False), "CV": CV()}

FITS = ("true x", "naive", "RIV")
DEFAULTS = dict(zip(FITS, (error_free(), naive(), riv()), strict=True))

# The published figures, in the order of FITS.
LINEAR = {
    "G1": (".1 0 .97 .03", "1.1 0 .76 1.77", ".1 0 .97 .07"),
    "G2": (".1 0 .97 .03", "1.1 .9 .46 7.26", ".1 0 .97 .20"),
}
NONLINEAR = {
    "L1": (".4 0 .90 1.51", "1.1 .1 .75 3.20", ".6 0 .87 1.62"),
    "L2": (".2 0 .94 1.35", "1.2 .9 .53 11.68", ".8 0 .84 5.02"),
    "P1": ("0 0 .99 .03", "2.6 .7 .32 25.68", ".3 0 .94 .07"),
    "P2": ("0 0 .98 .02", "2.4 .3 .49 5.72", "1.4 0 .73 .07"),
}
G4 = {
    ("SCAD", "BIC"): (".8 .2 .88 .155", "2.1 1.2 .60 1.466", ".8 .3 .86 .197"),
    ("MCP", "BIC"): (".5 .1 .92 .118", "1.9 1.1 .62 1.387", ".4 .2 .91 .155"),
    ("lasso", "BIC"): ("1.6 0 .82 .097", "3.3 .5 .61 1.265", "1.8 0 .80 .137"),
    ("SCAD", "AIC"): ("3.4 0 .67 .188", "5.0 .6 .48 1.323", "3.4 .1 .66 .231"),
    ("MCP", "AIC"): ("2.9 .1 .70 .194", "4.3 .7 .51 1.311", "2.9 .1 .69 .238"),
    ("lasso", "AIC"): ("4.6 0 .60 .124", "5.8 .3 .47 1.234", "4.4 0 .61 .166"),
    ("SCAD", "CV"): ("2.7 .1 .71 .148", "4.7 .7 .48 1.335", "2.5 .2 .72 .187"),
    ("MCP", "CV"): ("1.9 .2 .78 .145", "3.7 .8 .53 1.343", "1.7 .2 .77 .200"),
    ("lasso", "CV"): ("4.3 0 .62 .119", "5.5 .3 .50 1.240", "4.4 0 .61 .151"),
}
# From here on the thesis gives the last two of FITS alone.
G4_BY_ERROR = {
    2: ("2.4 1.7 .48 2.09", ".7 .5 .85 .279"),
    5: ("2.3 2.0 .45 2.218", ".8 .7 .80 .461"),
}
BY_SIZE = {
    ("G1", 50): (".5 0 .87 .87", ".3 0 .92 .52"),
    ("G1", 100): (".6 0 .85 .71", ".2 0 .96 .19"),
    ("G1", 200): (".8 0 .82 .64", ".1 0 .98 .07"),
    ("G2", 50): ("1 .9 .51 7.46", ".5 .2 .77 3.34"),
    ("G2", 100): (".9 .9 .53 6.17", ".3 0 .88 .91"),
    ("G2", 200): ("1 .8 .54 5.69", ".2 0 .96 .34"),
    ("G3", 100): (".1 .9 .67 .49", ".2 .8 .67 .24"),
    ("G3", 500): ("0 1 .70 .45", ".1 .5 .80 .07"),
    ("G3", 1000): ("0 1 .70 .44", "0 .1 .96 .02"),
}
BY_SIZE_CHANGES = {"G1": {"u_var": 1, "error_var": 1}, "G2": {"u_var": 1}, "G3": {}}
MEANS = {"G1": ("3.66 .59 .61", "3.01 1.51 0"), "G2": (".05 1.15 -1.20", "1.49 3.00 0")}


def thesis_riv(fit, draw):
    """Fit by the thesis's recipe, in which each covariate has only its own instrument."""
    if len(draw.error_var) == 1:
        weighting = {} if draw.family == "gaussian" else {"weighting": "two-step"}
        return riv("instruments", **fit, **weighting)(draw)
    brackets = " + ".join(f"[x{j + 1} ~ w{j + 1}]" for j in range(len(draw.error_var)))
    formula = f"y ~ {brackets} + " + " + ".join(name for name in draw.names if name[0] == "z")
    return RIV.from_formula(formula, draw.frame(), first_stage="instruments").fit(**fit)


def recipes(penalty="SCAD", criterion="BIC"):
    """Return the thesis's estimators, by the names in FITS."""
    fit = {"penalty": penalty.lower(), "criterion": CRITERIA[criterion], "refit": False}
    fit["cov_type"] = "HC0"
    estimators = error_free(**fit), naive(**fit), partial(thesis_riv, fit)
    return dict(zip(FITS, estimators, strict=True))


def rows(labels, simulated, published, defaults=DEFAULTS, **tuning):
    """Return a row for each of the last fits in FITS, as many as there are published cells."""
    recipe = recipes(**tuning)
    return [
        Row((*labels, name), simulated, figures, recipe[name], defaults.get(name))
        for name, figures in zip(FITS[-len(published) :], published, strict=True)
    ]


def tuned(penalty, criterion):
    """Return G4's rows for one penalty and criterion, and RIV with them and its other defaults."""
    defaults = {"RIV": riv(penalty=penalty.lower(), criterion=criterion.lower())}
    labels, published = (f"{penalty}, {criterion}",), G4[penalty, criterion]
    return rows(labels, design("G4"), published, defaults, penalty=penalty, criterion=criterion)


def selection_table(headings, blocks):
    lines = [row for block in blocks for row in block]
    return Table(TITLE, (*headings, "Fit"), SELECTION, 1000, lines, coverage=True)


def by_name(published):
    return [rows((name,), design(name), figures) for name, figures in published.items()]


def likelihood(name):
    return [Row((name, "likelihood"), design(name), None, None, riv(method="likelihood"))]


def given_selection(draw):
    """Fit by default, with the errors that the thesis reports."""
    return riv()(draw).given_selection()


def spread(metric, title, published):
    metrics = tuple(f"{metric}:{term}" for term in ("z1", "x1", "z4"))
    lines = rows(("G1",), design("G1"), [published], {"RIV": given_selection})
    return Table(f"{title} for z1/x/z4", ("Design", "Fit"), metrics, 1000, lines)


def berkson(n):
    return rows((f"{n:,}",), design("berkson", n=n), [None] * 3)[:2]


L1, L2, P1, P2 = by_name(NONLINEAR)
TABLES = {
    "xue-linear": selection_table(["Design"], by_name(LINEAR)),
    "xue-means": Table(
        "Mean estimates of z1/x/z2",
        ("Design", "Fit"),
        ("mean:z1", "mean:x1", "mean:z2"),
        1000,
        [row for block in by_name(MEANS) for row in block],
    ),
    "xue-sd": spread("sd", "Standard deviations of the estimates", ".180 .146 .151"),
    "xue-se": spread("se", "Mean standard errors", ".178 .138 .140"),
    "xue-sizes": selection_table(
        ["Design", "n"],
        [
            rows((name, f"{n:,}"), design(name, n=n, **BY_SIZE_CHANGES[name]), figures)
            for (name, n), figures in BY_SIZE.items()
        ],
    ),
    "xue-penalties": selection_table(["Tuning"], [tuned(*how) for how in G4]),
    "xue-errors": selection_table(
        ["Error SD"],
        [rows((str(sd),), design("G4", error_var=sd**2), G4_BY_ERROR[sd]) for sd in G4_BY_ERROR],
    ),
    "xue-berkson": selection_table(["n"], [berkson(200), berkson(2000)]),
    "xue-logistic": selection_table(["Design"], [L1, L2]),
    "xue-poisson": selection_table(["Design"], [P1, likelihood("P1"), P2, likelihood("P2")]),
    "leaks": selection_table(
        ["Design"], by_name({"leak-active": [None] * 2, "leak-null": [None] * 2})
    ),
}
