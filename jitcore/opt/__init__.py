"""Gradient-based optimizers, their learning rates, loss scaling and checkpoints."""

from jitcore.opt.averaging import EMA
from jitcore.opt.checkpoints import load_checkpoint, save_checkpoint
from jitcore.opt.muon import Muon
from jitcore.opt.optimizer import Optimizer
from jitcore.opt.rules import SGD, Adam, AdamW, RMSProp
from jitcore.opt.scaler import GradScaler
from jitcore.opt.schedules import (
    Schedule,
    cosine_decay,
    exponential_decay,
    piecewise_constant,
    warm_up,
)

__all__ = [
    "Optimizer", "SGD", "RMSProp", "Adam", "AdamW", "Muon", "GradScaler", "EMA",
    "Schedule", "cosine_decay", "exponential_decay", "piecewise_constant", "warm_up",
    "save_checkpoint", "load_checkpoint",
]  # fmt: skip
