"""Native libraries that end the process: duplicate-openmp and cuda-library-missing."""

from __future__ import annotations

import re

from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.rules.failures import Failure

_OPENMP = re.compile(r"OMP: Error #15\b.*|Initializing lib\w*omp\w*\.\w+, but found .*")
_LIBRARY = r"(?:lib)?(?:cu(?:dnn|blas|dart|fft|sparse|solver|rand|pti)|nvrtc|nvJitLink|nccl|zlibwapi)[\w.-]*"
_MISSING = re.compile(
    rf"(?:Could not (?:load library|locate)|Unable to load any of) \{{?(?P<a>{_LIBRARY}).*"
    rf"|Invalid handle\. Cannot load symbol (?P<b>cu(?:dnn|blas)).*"
    rf"|(?:ImportError|OSError): (?P<c>{_LIBRARY}): cannot open shared object.*"
    rf"|WinError 12[67]\].*Error loading \W.*?(?P<d>{_LIBRARY}).*"
)


def explain(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.printed:
        return None
    if match := _OPENMP.search(failure.text):
        return failure.finding(
            "duplicate-openmp",
            "Two copies of the OpenMP library were loaded",
            "torch brings one copy, and Anaconda's numpy (MKL) brings another. The second one to start ends "
            "the process. KMP_DUPLICATE_LIB_OK=TRUE only hides this, and can give wrong results.",
            [match[0][:300]],
            [
                Fix(
                    "Get torch, numpy and the rest from one source. A fresh environment is the surest way: "
                    "in a terminal, run `conda create -n train python`, `conda activate train`, and then "
                    "`pip install torch numpy matplotlib jupyterlab`"
                ),
                Fix(
                    "Or replace Anaconda's numpy with one that needs no MKL",
                    "%pip install --force-reinstall numpy",
                ),
            ],
        )
    if match := _MISSING.search(failure.text):
        name = next(filter(None, match.groups())).rstrip(".")
        return failure.finding(
            "cuda-library-missing",
            f"A CUDA library could not be loaded: {name}",
            "It is missing, or another version of it is found first. torch brings its own copies, but "
            "other packages may expect them on the search path.",
            [match[0][:300]],
            [
                Fix(
                    "Take other CUDA and cuDNN folders off the search path, then start Jupyter again. In "
                    "its terminal, `unset LD_LIBRARY_PATH` does that; on Windows, look through PATH"
                ),
                Fix(
                    "Reinstall torch with the command that pytorch.org gives for your driver, and check that "
                    "your other GPU packages want the same cuDNN",
                    "import torch; print(torch.version.cuda, torch.backends.cudnn.version())",
                ),
            ],
        )
    return None
