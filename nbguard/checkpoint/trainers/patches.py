"""Wrap the trainers' `fit` and `train` for the time of one cell."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import threading
from typing import TYPE_CHECKING, Any

from nbguard.loader.patches import Patches, Places
from nbguard.log import logger

if TYPE_CHECKING:
    from nbguard.checkpoint.keeper import Keeper

_PLACES: Places = {
    "lightning.pytorch.trainer.trainer": (("Trainer", "fit", "lightning"),),
    "pytorch_lightning.trainer.trainer": (("Trainer", "fit", "lightning"),),
    "transformers.trainer": (("Trainer", "train", "transformers"),),
}


def _wrap(keeper: Keeper, library: str, stock: Any) -> Any:
    home = os.getpid(), threading.get_ident()

    @functools.wraps(stock)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_free = keeper.context.is_open and not keeper.loops.path and not keeper.is_in_a_trainer
        if not is_free or (os.getpid(), threading.get_ident()) != home:
            return stock(trainer, *args, **kwargs)
        arguments = inspect.signature(stock).bind(trainer, *args, **kwargs)
        driver = importlib.import_module(f"{__package__}.{library}").Driver(keeper, trainer, arguments)
        return driver.run(stock)

    return train


def for_cell(keeper: Keeper) -> Patches:
    wrappers = {name: functools.partial(_wrap, keeper, name) for name in ("lightning", "transformers")}
    return Patches(_PLACES, wrappers, lambda error: logger.debug("A trainer is not wrapped: %r", error))
