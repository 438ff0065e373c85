"""The simulation tables of Song (2016)."""

from tables import Row, Table

from mepenal.simulate import design, song

METRICS = ("mse:x1", "bias:x1")
RECIPES = {"Cal": song.calibrated, "GL": song.guo_li, "HT": song.hong_tamer}


def rows(labels, simulated, published, recipes):
    """Return a row for each estimator. Our default stands in the first."""
    return [
        Row(
            (*labels, str(name)),
            simulated,
            "{:.4f} {:.3f}".format(*published[name]),
            recipe,
            None if place else song.default,
        )
        for place, (name, recipe) in enumerate(recipes.items())
    ]


known = [
    row
    for (variance, n), cells in song.TABLE_1.items()
    for row in rows((variance, n), design("song", n=n, error_var=variance), cells, RECIPES)
]
estimated = [
    row
    for (n, b), cells in song.TABLE_2.items()
    for row in rows(
        (n, b), design("song", n=n, error_var=2 * b**2), cells, {a: song.kernel(a) for a in cells}
    )
]
TABLES = {
    "song-known": Table("MSE/bias", ("Variance", "n", "Estimator"), METRICS, 1000, known),
    "song-kernel": Table("MSE/bias", ("n", "b", "a"), METRICS, 500, estimated),
}
