"""Changes the length and the peak rate of a learning-rate schedule in place.

transformers builds each step-based schedule as a LambdaLR over `functools.partial`s, whose keywords hold its length.
"""

import itertools
import math
from functools import partial
from typing import Any

from hf_multifile.compat import set_last_rates

_LENGTH_KEYWORDS = ("num_training_steps", "num_stable_steps")
_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")  # of a group of parameters; the last two are OneCycleLR's


class Schedule:
    """Reads and sets the length and the warm-up of a scheduler."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it
        self.name = type(self.scheduler).__name__
        self.optimizer = getattr(self.scheduler, "optimizer", None)
        self.functions = getattr(self.scheduler, "lr_lambdas", [])
        self.keywords = [function.keywords if isinstance(function, partial) else {} for function in self.functions]

    @property
    def has_length(self) -> bool:
        return any(name in keywords for keywords in self.keywords for name in _LENGTH_KEYWORDS)

    @property
    def is_opaque(self) -> bool:
        """Tell whether the scheduler may depend on a length that we cannot see."""
        if not self.functions:
            return self.name not in ("ReduceLROnPlateau", "GreedyLR", "AdafactorSchedule", "NoneType")
        return not all(
            "num_training_steps" in keywords
            or getattr(function, "func", function).__module__ == "transformers.optimization"
            for function, keywords in zip(self.functions, self.keywords, strict=True)
        )

    @property
    def warmup(self) -> int:
        return min((keywords.get("num_warmup_steps", 0) for keywords in self.keywords), default=0)

    @property
    def rate(self) -> float:
        """Return the rate of the next step, or NaN if the scheduler does not show it."""
        groups = getattr(self.optimizer, "param_groups", [])
        return float(groups[0]["lr"]) if groups and groups[0]["lr"] is not None else math.nan

    def refuse_placeholder(self, steps: int, warmup: float | None) -> None:
        """Refuse an opaque scheduler that was built for `steps`. DeepSpeed fills its own "auto" from `max_steps`."""
        wrong = {steps, math.ceil(steps * warmup)} if warmup and warmup < 1 else {steps}
        if self.is_opaque and any(isinstance(value, int) and value in wrong for value in vars(self.scheduler).values()):
            raise ValueError(
                f"This {self.name} was built for {steps:,} steps, the placeholder of a stream, and cannot be resized. "
                "Use lr_scheduler_type in its place (with DeepSpeed, take the scheduler out of its config), "
                "set max_steps, or do not stream."
            )

    def resize(self, steps: int | None, warmup: int | None, fixed: Any) -> list[str]:
        """Set the length and the warm-up, where given, but no keyword in `fixed`. Return each change in words."""
        changes: dict[str, str] = {}
        for at, old in enumerate(self.keywords):
            new = dict(old)
            if warmup is not None and "num_warmup_steps" in old:
                new["num_warmup_steps"] = warmup
                if old.get("timescale") == (old["num_warmup_steps"] or 10_000):  # inverse-sqrt's default
                    new["timescale"] = warmup or 10_000
            if steps is not None and "num_training_steps" in old:
                new["num_training_steps"] = steps
            if steps is not None and "num_stable_steps" in old:
                new["num_stable_steps"] = steps - new["num_warmup_steps"] - new["num_decay_steps"]
            new |= {name: old[name] for name in fixed if name in old}
            if new != old:
                changes |= {name: f"{name} {old[name]:,} -> {new[name]:,}" for name in old if new[name] != old[name]}
                function = self.functions[at]
                self.functions[at], self.keywords[at] = partial(function.func, *function.args, **new), new
        if changes:
            self.refresh()
        return list(changes.values())

    def rescale(self, old: list[float], new: list[float]) -> None:
        """Change the peak rates from `old` to `new`. Each holds a rate for each group of parameters, or one for all."""
        groups, bases = getattr(self.optimizer, "param_groups", []), getattr(self.scheduler, "base_lrs", [])
        for at, (group, was, now) in enumerate(zip(groups, itertools.cycle(old), itertools.cycle(new))):
            for key in (key for key in _RATE_KEYS if group.get(key) is not None):
                _set_rate(group, key, _rescaled(float(group[key]), was, now))
            if bases:
                bases[at] = _rescaled(float(bases[at]), was, now)
        set_last_rates(self.scheduler, [group["lr"] for group in groups])

    def rewind(self) -> None:
        self.scheduler.last_epoch = 0
        self.refresh()

    def refresh(self) -> None:
        """Compute the rate of the next step again, since the optimizer holds the old one already."""
        scheduler = self.scheduler
        rates = [base * f(scheduler.last_epoch) for base, f in zip(scheduler.base_lrs, self.functions, strict=True)]
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            _set_rate(group, "lr", rate)
        set_last_rates(scheduler, rates)


def peak_rates(optimizer: Any) -> list[float]:
    """Return each group's rate before any schedule, or nothing if the optimizer finds its own rates."""
    rates = [group.get("initial_lr", group.get("lr")) for group in getattr(optimizer, "param_groups", [])]
    return [] if None in rates else list(map(float, rates))


def _rescaled(rate: float, old: float, new: float) -> float:
    return new if rate == old or not old else rate * new / old


def _set_rate(group: dict[str, Any], key: str, rate: float) -> None:
    if hasattr(group[key], "fill_"):  # a compiled optimizer holds its rate in a tensor
        group[key].fill_(rate)
    else:
        group[key] = rate
