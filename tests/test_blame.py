"""Seeded batches of several parts, with one planted fault or none, through the real search.

The search's jobs run in this process, since a thousand forks would take minutes.
"""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from nbguard.culprit import child, search
from nbguard.loader.launch import Wiring
from nbguard.loader.slots import Slots
from nbguard.loader.tap import Tap
from nbguard.loader.variables import Variable
from nbguard.patterns.bad_values import kinds_in

ASSERTS = {"label": "Assertion `t >= 0 && t < n_classes` failed.", "index": "srcIndex < srcSelectDimSize"}
PAD_AND_SPECIALS = [(0, 1, 2), (1, 0, 2), (0, 2, 3)]  # padding, first and last token


@dataclass
class Case:
    rows: list
    step: object
    layers: dict
    batch_size: int
    fault: str  # label, index, or loop: no sample is at fault
    planted: int | None


def make_case(seed):
    dice = random.Random(seed)
    task = dice.choice(["sentences", "tags", "tags, masked", "shifted", "shifted and padded", "next token"])
    fault = dice.choice(["label", "label", "index", "loop"])
    words, length, batch_size = dice.choice([30, 100, 5000]), dice.choice([6, 16, 40]), dice.choice([1, 4, 8])
    classes = dice.choice([2, 2, 3, 10]) if task[0] == "t" or task == "sentences" else words
    (pad, first, last), count = dice.choice(PAD_AND_SPECIALS), batch_size * 4
    rows = []
    for number in range(count):
        inner = [dice.randrange(4, words) for _ in range(dice.randint(2, length - 2))]
        ids = torch.tensor([first, *inner, last] + [pad] * (length - 2 - len(inner)))
        mask = (torch.arange(length) < len(inner) + 2).long()
        tags = torch.tensor([dice.randrange(classes) for _ in ids]) if task[0] == "t" else ids.clone()
        labels = (
            torch.tensor(dice.randrange(classes))
            if task == "sentences"
            else tags.masked_fill(mask == 0, -100)
        )
        rows.append(
            {"input_ids": ids, "attention_mask": mask, "labels": labels, "length": mask.sum(), "id": number}
        )
    planted = None if fault == "loop" else dice.randrange(count)
    part = "input_ids" if fault == "index" or task == "next token" else "labels"
    if planted is not None:
        size = words if part == "input_ids" else classes
        rows[planted][part].view(-1)[dice.choice([1, 2]) * (part != "labels" or task != "sentences")] = (
            dice.choice([size, size, size + 1, size + 7, -1])
        )
    kept = ["input_ids", *dice.sample(["attention_mask", "length", "id"], dice.randint(0, 3))]
    kept += ["attention_mask"] * (task == "tags, masked" and "attention_mask" not in kept)
    kept += ["labels"] * (task != "next token")
    dice.shuffle(kept)
    named = dice.random() < 0.5
    embed, head = nn.Embedding(words, 1), nn.Linear(1, classes)

    def step(batch):
        batch = batch if named else dict(zip(kept, batch, strict=True))
        ids, labels = batch["input_ids"], batch.get("labels")
        if task == "next token":
            ids, labels = ids[:, :-1], ids[:, 1:]
        scores = head(embed(ids))
        if task == "sentences":
            scores = scores.mean(1)
        elif task == "tags, masked":
            scores, labels = scores[batch["attention_mask"] == 1], labels[batch["attention_mask"] == 1]
        elif task == "shifted":
            scores, labels = scores[:, :-1], labels[:, 1:]
        elif task == "shifted and padded":
            labels = F.pad(labels, (0, 1), value=-100)[:, 1:]
        if fault == "loop":
            labels = torch.where(labels == -100, labels, labels + classes - labels.max())
        F.cross_entropy(scores.reshape(-1, classes), labels.reshape(-1))

    rows = [{key: row[key] for key in kept} if named else [row[key] for key in kept] for row in rows]
    return Case(rows, step, {"embed": embed, "head": head}, batch_size, fault, planted)


def culprit_of(case, on_gpu):
    tap = Tap(Wiring(Slots(lambda: None)), pytest.fail, None, {})
    loader = DataLoader(case.rows, case.batch_size)
    tap.install()
    try:
        with pytest.raises(IndexError) as raised:
            list(map(case.step, loader))
    finally:
        tap.remove()
    kinds = kinds_in(str(raised.value))
    known = [Variable(name, layer) for name, layer in case.layers.items()]
    return search.find(
        raised.value, kinds, ASSERTS[kinds[0]] if on_gpu else None, tap.tracks, known, [], lambda: False
    )


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.long)])
@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
def test_no_innocent_is_certain_and_the_planted_one_is_found(monkeypatch, on_gpu, count):
    monkeypatch.setattr(
        child, "run", lambda job, source, cancelled, enough_s=0: ([] if enough_s else list(job()), "")
    )
    certain_innocents, innocents, missed, planted = [], [], [], 0
    for seed in range(count):
        case = make_case(seed)
        culprit = culprit_of(case, on_gpu)
        if set(culprit.samples) - {case.planted}:
            (certain_innocents if culprit.certain else innocents).append(seed)
        planted += case.planted is not None
        missed += [seed] * (case.planted is not None and culprit.samples != (case.planted,))
    print(f"found {planted - len(missed)} of {planted}; missed {missed}; innocent candidates {innocents}")

    assert certain_innocents == []
    assert len(missed) <= 0.05 * planted
