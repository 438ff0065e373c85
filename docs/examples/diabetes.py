"""Blood pressure in a diabetes screening study: Table 2.12 of Xue (2020), and our analysis."""

import textwrap
import warnings

import pandas as pd

import mepenal
from mepenal import RIV, datasets
from mepenal.criteria import BIC
from mepenal.exceptions import WeakInstrumentWarning

FORMULA = "sbp ~ [bmi ~ waist + hip] + [log_glucose ~ glyhb] + chol + hdl + ratio + age + male"
THESIS_FORMULA = FORMULA + " + height + kg"
PUBLISHED = pd.DataFrame(
    {
        "SCAD, RIV": [91.03, 0.48, 0, 0.02, 0, 0, 0.61, 0, 0, 0],
        "SCAD, naive": [107.86, 0, 0, 0, 0, 0, 0.63, 0, 0, 0],
        "full, RIV": [72.68, 1.11, 2.19, 0.04, 0.07, -0.07, 0.55, 4.21, -0.04, -0.16],
        "full, naive": [71.43, 0.46, 1.38, 0.05, 0.04, -0.37, 0.59, 1.28, 0.12, 0.00],
    },
    ["Intercept", "bmi", "log_glucose", "chol", "hdl", "ratio", "age", "male", "height", "kg"],
)


def load():
    """Return the data with the thesis's three derived columns."""
    data = datasets.load_diabetes().eval("log_glucose = log(stab_glu)")
    return data.assign(male=(data.gender == "male").astype(int), kg=0.453592 * data.weight)


def thesis_fits():
    """Return the four fits of Table 2.12, by the thesis's recipe."""
    model = RIV.from_formula(THESIS_FORMULA, load(), first_stage="instruments")
    selected = model.fit(refit=False, criterion=BIC(adjust=False))
    full = model.fit(penalty=None)
    fits = selected, selected.naive(), full, full.naive()
    return dict(zip(PUBLISHED, fits, strict=True))


def default_fits():
    """Return our default fit with the thesis's candidates, and without height and weight."""
    # The weak instruments are the finding here, and the reading below reports them.
    with warnings.catch_warnings(action="ignore", category=WeakInstrumentWarning):
        with_size = RIV.from_formula(THESIS_FORMULA, load()).fit()
    return with_size, RIV.from_formula(FORMULA, load()).fit()


def interval(results):
    low, high = results.conf_int().loc["bmi"]
    return f"{results.params['bmi']:.2f} (95% interval {low:.2f} to {high:.2f})"


def say(text):
    print("\n" + textwrap.fill(" ".join(text.split()), 88))


def main():
    thesis = thesis_fits()
    table = pd.DataFrame({name: results.params for name, results in thesis.items()})
    say("1. Table 2.12 of Xue (2020), by the thesis's recipe: systolic blood pressure.")
    print(table.round(2).to_string())
    gap = (table - PUBLISHED).abs().max(axis=None)
    say(f"No entry is more than {gap:.3f} from the printed one.")

    with_size, default = default_fits()
    say("2. The recipe beside our default, with and without height and weight as candidates.")
    fits = {"recipe": thesis["SCAD, RIV"], "default": with_size, "without": default}
    print(mepenal.compare(fits | {"without, naive": default.naive()}))
    say("3. The analysis that we would report.")
    print(default.summary())

    chosen = default.bootstrap(500, progress=False).selection_frequency
    say(
        f"""4. Reading. The recipe puts bmi's slope at {interval(thesis["SCAD, RIV"])}. Its first
        stage assumes that, given waist and hip, bmi has nothing to do with height and weight,
        from which it is computed. Our default makes no such assumption. With those two treated
        as exact, the instruments have little left to explain: it warns that they are weak and
        gives {interval(with_size)}, so these data cannot tell the three apart."""
    )
    say(
        f"""Without height and weight the instruments are strong, and the slope is
        {interval(default)}, near the thesis's, though now the naive fit keeps bmi too. That
        interval allows for the selection. Bootstrap samples keep age {chosen["age"]:.0%} of the
        time, bmi {chosen["bmi"]:.0%} and chol, the thesis's third term, {chosen["chol"]:.0%}. The
        slope is bmi's own only if waist and hip bear on blood pressure through bmi alone, which
        is doubtful."""
    )


if __name__ == "__main__":
    main()
