"""source-build: an installer or torch is compiling, which can take a long time and print nothing."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.diagnoses.core.diagnosis import Diagnosis
from nbguard.model.builds import Build, normalized
from nbguard.model.evidence import Evidence
from nbguard.model.report import Finding, Fix
from nbguard.model.traits import Trait
from nbguard.model.units import duration

_AFTER_S = 7.0  # of compiling
# PyTorch Geometric keeps the wheels of these on its own site, on one page for each version of torch.
_GEOMETRIC = ("torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv")
_GEOMETRIC_PAGE = "https://data.pyg.org/whl/torch-{torch.__version__}.html"
_REASONS = {
    "index": "No wheel (a ready-made binary) that fits this Python and machine was found for this version",
    "no-binary": "The command has --no-binary, which forbids a wheel (a ready-made binary)",
    "repository": "It comes from a Git repository, which has source code and no wheel (a ready-made binary)",
    "folder": "It comes from a folder of source code, and not from a wheel (a ready-made binary)",
}
_WAIT = Fix("Wait for it to finish. Next time, add -v to the command to see its progress")
_ONE_GPU = Fix(
    "Next time, compile only for your GPU: first set the environment variable TORCH_CUDA_ARCH_LIST to its "
    'compute capability, such as "8.0". torch.cuda.get_device_capability() gives it'
)


def _get_a_wheel(build: Build) -> Fix:
    """Return the way to get a ready-made package in place of this build."""
    if build.origin == "no-binary":
        return Fix("Leave out --no-binary, unless you need a build of your own")
    name = normalized(build.name)
    can_install = build.tool == "pip" and build.origin == "index"
    if can_install and name in _GEOMETRIC:
        code = f"import torch\n\n%pip install --only-binary {name} {name} -f {_GEOMETRIC_PAGE}"
        return Fix("Stop the cell, and install the wheel for your torch, if its makers have one", code)
    if build.uses_torch:
        return Fix(
            "Look in the package's instructions for a wheel that matches your versions of Python, torch and "
            "CUDA. The newest torch often has none yet"
        )
    if build.origin != "index":
        return Fix("If the package is also published as a wheel, install that")
    summary = "Stop the cell, and ask for a version that has a wheel. This fails at once if there is none"
    if can_install and not build.own_index:
        return Fix(summary, f"%pip install --only-binary {name} {name}")
    return Fix(f"{summary}: leave out the version, and add --only-binary {name} to the command")


def _keep_the_wheel(build: Build) -> Fix:
    command = "uv build --wheel" if build.tool == "uv" and build.origin == "folder" else "pip wheel"
    return Fix(
        f"If you will need it on a new machine or runtime, make a wheel once with {command}, keep that "
        "file, and install from it"
    )


def _watch(evidence: Evidence) -> Iterator[Finding]:
    build = evidence.build
    if build is None or build.seconds < _AFTER_S:
        return
    at_work = f"{build.compiler} is compiling {build.file or 'it'}"
    lines = [f"{at_work}. The build has run for at least {duration(build.seconds)}"]
    if build.origin in _REASONS:
        lines.append(_REASONS[build.origin])
    lines += build.said
    if build.tool == "torch":
        title = f"torch is compiling the extension {build.name} from source"
        fixes = [
            Fix("Wait for it to finish. torch keeps the result, and uses it again until the source changes"),
            Fix("On a machine whose disk is not kept, set TORCH_EXTENSIONS_DIR to a folder that is"),
        ]
    else:
        title = f"{build.tool} is compiling {build.name or 'a package'} from source"
        if build.origin in ("index", "no-binary") or build.uses_torch:
            fixes = [_get_a_wheel(build), _WAIT, _keep_the_wheel(build)]
        else:  # there may be no wheel of it anywhere
            fixes = [_WAIT, _get_a_wheel(build), _keep_the_wheel(build)]
    if build.gpu_targets > 1 and build.uses_torch:
        lines.append(f"It is compiled for {build.gpu_targets} kinds of GPU, and each takes its own time")
        fixes.append(_ONE_GPU)
    why = "It is not stuck. Compiling can take from minutes to hours, and often prints nothing."
    yield Finding("source-build", "note", title, tuple(lines), tuple(fixes), why)


SOURCE_BUILD = Diagnosis(
    "source-build",
    priority=337,
    section="Commands, locks and the network",
    manual="""A note: the cell waits for pip, uv, a `setup.py` or `torch.utils.cpp_extension`, and a compiler
    has been at work for it for 7 s. The finding names the package and the file, says why no wheel was used
    where that is known, and how to get one. A compiler that you run yourself, and `torch.compile`, are no
    finding.""",
    watch=_watch,
    traits=Trait.SLOW,
)
