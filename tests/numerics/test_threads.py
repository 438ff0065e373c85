from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from mepenal import PenalizedGLM
from mepenal.exceptions import EstimationError

BLAS = ThreadpoolController().select(user_api="blas")


def threads():
    return {library["num_threads"] for library in BLAS.info()}


class Watched(PenalizedGLM):
    def estimate(self, design, options):
        raise EstimationError(f"threads: {threads()}")


@pytest.mark.skipif(not BLAS.info(), reason="this BLAS has no setting for its threads")
def test_a_fit_limits_blas_from_the_main_thread_alone_and_only_while_it_runs():
    rng = np.random.default_rng(0)
    model = Watched(rng.normal(size=2000), rng.normal(size=(2000, 10)))
    with BLAS.limit(limits=2):
        before = threads()
        with pytest.raises(EstimationError, match=r"threads: \{1\}"):
            model.fit()
        assert threads() == before
        with ThreadPoolExecutor(1) as pool:
            assert str(pool.submit(model.fit).exception()) == f"threads: {before}"
