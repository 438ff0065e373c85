"""What importing the package needs of its surroundings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mepenal


def run(code, **keywords):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_compiled_code_runs_where_nothing_can_be_cached(tmp_path):
    package = tmp_path / "mepenal"
    shutil.copytree(Path(mepenal.__file__).parent, package, ignore=shutil.ignore_patterns("__py*"))
    # A file in a folder's place stops even a user whom permissions do not.
    blocked = package / "solvers" / "__pycache__"
    blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    code = "from mepenal.solvers import kernel\n"
    code += "print(kernel.__file__, kernel.entry_score(0, .5, 3., 1.))"
    file, score = run(code, cwd=tmp_path, env=os.environ | homes)
    assert Path(file).is_relative_to(tmp_path.resolve())
    assert float(score) == 1.5


def test_a_first_fit_imports_none_of_the_slow_libraries():
    code = (
        "import sys, mepenal; data = mepenal.datasets.load_diabetes();"
        "mepenal.RIV.from_formula('sbp ~ age | bmi | waist', data).fit().bse; print(*sys.modules)"
    )
    assert not {"statsmodels", "scipy.stats", "matplotlib", "joblib", "dask"} & set(run(code))


def test_type_checkers_are_told_to_read_the_annotations():
    assert (Path(mepenal.__file__).parent / "py.typed").is_file()
