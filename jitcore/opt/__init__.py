"""Gradient-based optimizers, loss scaling and checkpoints."""

from jitcore.opt.checkpoints import load_checkpoint, save_checkpoint
from jitcore.opt.optimizer import Optimizer
from jitcore.opt.rules import SGD, Adam, AdamW, RMSProp
from jitcore.opt.scaler import GradScaler

__all__ = [
    "Optimizer", "SGD", "RMSProp", "Adam", "AdamW", "GradScaler",
    "save_checkpoint", "load_checkpoint",
]  # fmt: skip
