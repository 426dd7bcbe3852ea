"""Compile a LightGBM model file to a shared library: `python forest_compile.py PEER MODEL ROWS.npy LIBRARY`.

It is a script of its own so that a time limit can end it, and because lleaves needs an older llvmlite than Numba.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np


def with_tl2cgen(model: str, rows: str, library: str, scratch: Path, quantize: int = 0) -> None:
    import tl2cgen
    import treelite

    trees, counts = treelite.frontend.load_lightgbm_model(model), str(scratch / "branches.json")
    tl2cgen.annotate_branch(trees, tl2cgen.DMatrix(np.load(rows).astype(np.float64)), counts, nthread=1)
    settings = {"parallel_comp": 32, "quantize": quantize, "annotate_in": counts}
    tl2cgen.export_lib(trees, "gcc", library, settings, nthread=1, options=["-march=native"])


def with_lleaves(model: str, rows: str, library: str, scratch: Path) -> None:
    import lleaves

    lleaves.Model(model).compile(cache=str(scratch / "forest.o"), raw_score=True)
    subprocess.run(["gcc", "-shared", scratch / "forest.o", "-o", library], check=True)


COMPILERS = {"tl2cgen": with_tl2cgen, "tl2cgen-quantized": partial(with_tl2cgen, quantize=1), "lleaves": with_lleaves}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        COMPILERS[sys.argv[1]](*sys.argv[2:], Path(folder))
