"""Each stated limit refuses before the memory is spent."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys
import numpy as np, pandas as pd, patsy, scipy.interpolate
from mepenal.outcomes.families import get_family
from mepenal.design.build import from_formula

rng = np.random.default_rng(0)
tall = pd.DataFrame({"y": rng.random(200_000), "x": rng.random(200_000), "id": range(200_000)})
wide = pd.DataFrame(rng.random((5, 3000))).add_prefix("v").assign(y=rng.random(5))
cases = {
    "5,000,000 characters": ("y ~ " + "x + " * 2_000_000 + "x", tall),
    "10,000 characters": ("y ~ I(" + "x + " * 5000 + "x)", tall),
    "limit of 50": ("y ~ " + "(" * 5000 + "x" + ")" * 5000, tall),
    "200,000 terms": ("y ~ .**3", wide),
    "8 factors": ("y ~ " + "*".join(wide.columns[:40]), wide),
    "10,000 columns a term": ("y ~ C(id)", tall),
    "limit is 4 GiB": ("y ~ C(id % 90):C(id % 89)", tall),
    "5.4 GiB; the limit": ("y ~ C(id % 61, Sum):C(id % 59, Sum)", tall),
    "200 knots": ("y ~ bs(x, df=100000)", tall),
    "200 knots or columns": ("y ~ te(cr(x, 30), cr(id, 30))", tall),
    "1,000 levels": ("y ~ C(id, Sum)", tall),
    "out of range": ("y ~ I(x + 9**9**9**9)", tall),
}
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for expected, (formula, data) in cases.items():
    try:
        from_formula(formula, data, family=get_family("gaussian"), instruments=False)
    except ValueError as error:
        assert expected in str(error), (expected, str(error)[:200])
    else:
        sys.exit(f"not refused: {expected}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space as Linux does")
def test_refusals_fit_in_a_gibibyte():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
