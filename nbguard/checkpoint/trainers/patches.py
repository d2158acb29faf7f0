"""Wrap the trainers' `fit` and `train` for the time of one cell."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import threading
from typing import TYPE_CHECKING, Any

from nbguard.hooks import registry
from nbguard.hooks.installer import Installer

if TYPE_CHECKING:
    from nbguard.checkpoint.keeper import Keeper

_PACKAGES = ("lightning", "pytorch_lightning", "transformers")


def _wrap(keeper: Keeper, library: str, stock: Any) -> Any:
    if str(stock.__module__).partition(".")[0] not in _PACKAGES:
        return stock  # somebody's wrapper hides its arguments, so its loop is treated as any library's
    home = os.getpid(), threading.get_ident()

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_free = keeper.context.is_open and not keeper.loops.path and not keeper.is_in_a_trainer
        if not is_free or (os.getpid(), threading.get_ident()) != home:
            return stock(trainer, *args, **kwargs)
        arguments = inspect.signature(stock).bind(trainer, *args, **kwargs)
        driver = importlib.import_module(f"{__package__}.{library}").Driver(keeper, trainer, arguments)
        return driver.run(stock)

    return train


def install(keeper: Keeper, hooks: Installer) -> None:
    hooks.install(registry.LIGHTNING_FIT, functools.partial(_wrap, keeper, "lightning"))
    hooks.install(registry.TRANSFORMERS_TRAIN, functools.partial(_wrap, keeper, "transformers"))
