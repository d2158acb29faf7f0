"""Write docs/findings.md from the diagnoses' own entries."""

from __future__ import annotations

import inspect
from pathlib import Path

from nbguard.diagnoses.core.diagnosis import catalogue

PAGE = Path(__file__).parents[1] / "docs" / "findings.md"
_HEAD = """\
<!-- Made from nbguard/diagnoses by `python dev.py docs`. -->
# Findings

An **error** has failed or cannot finish. A **warning** is suspected or at risk. A **note** is slow, has
passed, or was repaired. The root cause comes first, and what followed from it is folded under it. Your
cell's own exception always passes through unchanged.

`num_workers=0` is offered wherever it would help. It is not offered where it would move a crash or a
stuck sample into the kernel. It skips your `worker_init_fn`.
"""
_SECTIONS = {
    "Loader": """\
A worker is a helper process that loads batches; `num_workers` says how many there are. On Linux it is
*forked*, as a copy of the kernel. On Windows and macOS it is *spawned*, as a fresh Python.""",
    "Host": """\
Each is an error when the limit was hit. Open files, shared memory and memory are also a warning while steady
growth is heading for it.""",
    "Kernel": "",
    "Commands, locks and the network": "",
    "Data": """\
These come from a CPU's error or a GPU's assert. Those of a range
[name the sample](gpu.md#the-search-for-a-bad-sample).""",
    "GPU": """\
After an assert, an illegal access or a launch failure, the kernel must be restarted, and weights on the
GPU cannot be saved. A later cell that fails only for that reason is told so.""",
    "Ranks": """\
A rank is one process of a distributed training. A collective is a call that all ranks must make together.""",
}


def render() -> str:
    blocks, diagnoses = [_HEAD.strip()], catalogue().values()
    for section in dict.fromkeys([*_SECTIONS, *(each.section for each in diagnoses)]):
        blocks += [f"## {section}", _SECTIONS.get(section, "")]
        blocks += [
            f"### {each.code}\n{inspect.cleandoc(each.manual)}"
            for each in diagnoses
            if each.section == section
        ]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
