"""What the words of an error say of its kind. The rules and the gatherers both go by these."""

from __future__ import annotations

import re

from nbguard.model.culprit import Kind

CUDA = re.compile(
    r"\bCUDA (?:runtime |driver )?error|CUDA out of memory|THCudaCheck FAIL|CU(?:DNN|BLAS|SOLVER"
    r"|SPARSE)_STATUS_\w+"
    r"|cuDNN error|AcceleratorError|Triton Error \[CUDA\]",
    re.IGNORECASE,
)
# After one of these, every CUDA call in the process fails until it is restarted.
STICKY = re.compile(
    r"an illegal memory access was encountered|the launch timed out and was terminated"
    r"|device-side assert triggered|hardware stack error|an illegal instruction was encountered"
    r"|misaligned address|operation not supported on global/shared address space|invalid program counter"
    r"|unspecified launch failure"
)
DEVICE_ASSERT = re.compile(r"thread: ?\[[\d, ]+\] Assertion .* failed|\[CUDA_KERNEL_ASSERT\]")
GPU_MEMORY = re.compile(
    r"(?:CUDA|HIP|XPU|MPS backend) out of memory|CUDA (?:runtime )?error(?: \(2\))? ?: out of memory"
    r"|CU(?:DNN|BLAS)_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
MAY_HIDE_AN_ASSERT = re.compile(r"device-side assert|CUBLAS_STATUS_(?:ALLOC_FAILED|NOT_INITIALIZED)")
# gather, one_hot and compiled code check a label as they would any index.
_ANY_INDEX = re.compile(
    r"Assertion .*(?:index out of bounds|indexValue >= 0|idx_dim >= 0 && idx_dim < index_size)"
)
_DATA: tuple[tuple[Kind, re.Pattern[str]], ...] = (
    (
        "label",
        re.compile(
            r"Target -?\d+ is out of bounds|t >= 0 && \w+ < n_classes|target out of range"
            r"|Class values must be (?:smaller than num_classes|non-negative)"
        ),
    ),
    (
        "probability",
        re.compile(
            r"all elements of (?:input|target) should be between 0 and 1|input value should be between 0~1"
            r"|(?:input|target)_val >= zero|input >= 0\. && \*?input <= 1\."
        ),
    ),
    (
        "index",
        re.compile(
            r"index out of range in self|srcIndex < srcSelectDimSize"
            r"|index out of range: Tried to access index"
            r"|which is not in the valid range \[0,|idx < num_embeddings|input_idx < numRows"
        ),
    ),
)


def data_faults(text: str) -> tuple[Kind, ...]:
    """The kinds of bad value that an error, or a device-side assert, may complain of, the likeliest first."""
    named = [kind for kind, pattern in _DATA if pattern.search(text)]
    return (named[0],) if named else ("index", "label") if _ANY_INDEX.search(text) else ()
