"""The result of `%nbguard scan`, as text."""

from __future__ import annotations

import textwrap

from nbguard.model.samples import ScanGroup, ScanResult
from nbguard.model.units import counted, duration
from nbguard.views.text import printable

_VERBS = {
    "raises": "Raising",
    "crashes": "Crashing",
    "hangs": "Hanging",
    "not-finite": "Not finite",
    "differs": "Unlike the rest",
}
_MOST_SHOWN = 20


def _is_the_rule(group: ScanGroup, result: ScanResult) -> bool:
    return group.count * 3 >= max(result.done, 12)


def _group(group: ScanGroup, result: ScanResult, data: str) -> str:
    lines = [f"{_VERBS[group.kind]}, {counted(group.count, 'sample')}: {group.cause}"]
    if _is_the_rule(group, result):
        meaning = (
            "which is fine if the loss masks it"
            if group.kind == "not-finite"
            else "so the code or a path is wrong"
        )
        return f"{lines[0]}\n  That is {group.count / result.done:.0%} of them, {meaning}."
    lines += [f"  {data}[{index}]  {file}".rstrip() for index, file in group.samples[:_MOST_SHOWN]]
    if group.count > _MOST_SHOWN:
        lines.append(f"  and {group.count - _MOST_SHOWN:,} more")
    return "\n".join(lines)


def leaving_out(result: ScanResult, data: str) -> str:
    bad = sorted(
        {index for each in result.groups if not _is_the_rule(each, result) for index, _ in each.samples}
    )
    if not bad:
        return ""
    listed = f"bad_samples = {{{', '.join(map(str, bad))}}}"
    kept = f"[i for i in range({result.total}) if i not in bad_samples]"
    lines = [
        "import torch",
        *textwrap.wrap(listed, 100, subsequent_indent="    "),
        f"if len({data}) == {result.total}:  # else they are left out already, and these numbers mean others",
        f"    sound_samples = torch.utils.data.Subset({data}, {kept})",
    ]
    return "\n".join(lines)


def render(result: ScanResult, data: str) -> str:
    """`data` is the expression that gives the dataset."""
    whole = result.done >= result.total
    tried = (
        f"all {counted(result.total, 'sample')}"
        if whole
        else f"{result.done:,} of {counted(result.total, 'sample')}"
    )
    headline = f"nbguard tried {tried} of {data}, in {duration(result.seconds)}."
    if result.trouble:
        headline += f" It stopped, since {result.trouble}."
    blocks = [headline, *(_group(group, result, data) for group in result.groups)]
    if result.done and not result.groups:
        blocks.append("None of them raises an error, crashes, hangs, holds NaN or differs from the rest.")
    blocks += [
        f"{path} has no usual shape, so a batch needs it resized or padded." for path in result.varying
    ]
    if code := leaving_out(result, data):
        more = any(
            each.count > len(each.samples) and not _is_the_rule(each, result) for each in result.groups
        )
        blocks.append(
            f"To leave {'the first of them' if more else 'them'} out, run this, and give the loader "
            f"sound_samples:\n\n{code}"
        )
    return printable("\n\n".join(blocks))
