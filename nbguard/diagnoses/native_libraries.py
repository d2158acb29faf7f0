"""Native libraries that end the process: duplicate-openmp and cuda-library-missing."""

from __future__ import annotations

import re

from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.diagnoses.core.failures import Failure
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.patterns.errors import says

# An error about a CUDA library that could not be loaded. Its group is the library's name.
_LIBRARY = re.compile(
    r"(?:Could not (?:load library|locate) |Unable to load any of \{?|Cannot load symbol "
    r"|(?:Import|OS)Error: |WinError 12[67]\].*Error loading \W.*?)"
    r"((?:lib)?(?:cu(?:dnn|blas|dart|fft|sparse|solver|rand|pti)|nvrtc|nvJitLink|nccl|zlibwapi)[\w.-]*).*"
)


def _openmp(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.printed:
        return None
    return failure.finding(
        "duplicate-openmp",
        "Two copies of the OpenMP library were loaded",
        "torch brings one copy, and Anaconda's numpy (MKL) brings another. The second one to start ends "
        "the process. KMP_DUPLICATE_LIB_OK=TRUE only hides this, and can give wrong results.",
        [line[:300] for line in failure.text.splitlines() if says(line, DUPLICATE_OPENMP.phrases)][:1],
        [
            Fix(
                "Get torch, numpy and the rest from one source. A fresh environment is the surest way: in a "
                'terminal, run "conda create -n train python", "conda activate train", and then '
                '"pip install torch numpy matplotlib jupyterlab"'
            ),
            Fix(
                "Or replace Anaconda's numpy with one that needs no MKL",
                "%pip install --force-reinstall numpy",
            ),
        ],
    )


def _missing(failure: Failure, evidence: Evidence) -> Finding | None:
    if failure.printed:
        return None
    match = _LIBRARY.search(failure.text)
    if match is None:
        return None
    return failure.finding(
        "cuda-library-missing",
        f"A CUDA library could not be loaded: {match[1].rstrip('.')}",
        "It is missing, or another version of it is found first. torch brings its own copies, but other "
        "packages may expect them on the search path.",
        [match[0][:300]],
        [
            Fix(
                "Take other CUDA and cuDNN folders off the search path, then start Jupyter again. In its "
                'terminal, "unset LD_LIBRARY_PATH" does that; on Windows, look through PATH'
            ),
            Fix(
                "Reinstall torch with the command that pytorch.org gives for your driver, and check that "
                "your other GPU packages want the same cuDNN",
                "import torch; print(torch.version.cuda, torch.backends.cudnn.version())",
            ),
        ],
    )


DUPLICATE_OPENMP = Diagnosis(
    "duplicate-openmp",
    priority=60,
    section="Kernel",
    manual="""OMP error 15: two copies of the OpenMP library. Get torch and numpy from one source.
    `KMP_DUPLICATE_LIB_OK=TRUE` hides the error and can give wrong results.""",
    phrases=("OMP: Error #15", "Initializing lib…omp…, but found lib"),
    explain=_openmp,
    traits=Trait.ALWAYS_FATAL,
)


CUDA_LIBRARY_MISSING = Diagnosis(
    "cuda-library-missing",
    priority=70,
    section="Kernel",
    manual="""cuDNN or another CUDA library could not be loaded. Take other CUDA folders off the search
    path.""",
    phrases=(
        "Could not load library",
        "Could not locate",
        "Unable to load any of",
        "Cannot load symbol",
        ": cannot open shared object",
        'Error loading "',
    ),
    explain=_missing,
)
