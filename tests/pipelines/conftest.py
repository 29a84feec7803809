import numpy as np
import pytest

import uapforge
from testbed import toy
from uapforge.pipelines.checks import Run
from uapforge.schemas.results import Diagnostic


@pytest.fixture(scope="session")
def run(cnn):
    """Makes runs from a real one, with their figures set to the case at hand."""
    real = uapforge.attack(cnn, *toy.stripes(600), mean=0.5, std=0.25, budget={"gradients": 1024})
    hardness = np.random.default_rng(0).random(2000)

    def make(rate, weights="new", seed=0, noise=0.0, code=None, images=2000, **changes):
        fooled = (hardness + np.random.default_rng(seed).normal(0, 0.03, 2000) < rate)[:images]
        provenance = real.result.provenance
        changes = {
            "fooling_rate": fooled.mean(),
            "images": images,
            "controls": real.result.controls.model_copy(
                update={"images": 500, "delta": rate, "noise": noise, "pattern": 0}
            ),
            "diagnostics": [Diagnostic(code=code, message="", remedy="")] if code else [],
            "provenance": provenance.model_copy(
                update={
                    "hashes": provenance.hashes | {"model Sequential": weights},
                    "spec": provenance.spec | {"seed": seed},
                }
            ),
        } | changes
        bits = "".join(map(str, fooled.astype(int)))
        return Run(real.result.model_copy(update=changes), real.evidence.model_copy(update={"fooled": bits}))

    return make
