"""Draws the loss of each source of a run, with its phases and its changes."""

from typing import Any

from hf_multifile.errors import printable
from hf_multifile.history.run_history import RunHistory


def draw(history: RunHistory, logs: list[dict[str, Any]], path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('--plot needs matplotlib: pip install "hf_multifile[plot]".') from error
    if not any("loss" in log for log in logs):
        raise ValueError(f"{history.folder} has no trainer_state.json with a logged loss.")
    figure = Figure((8, 4), layout="constrained")
    axes, curves = figure.subplots(), []
    sources = sorted({key.removeprefix("loss_") for log in logs for key in log if key.startswith("loss_")})
    for key, label in ("loss", "all"), *((f"loss_{name}", name) for name in sources), ("eval_loss", "evaluation"):
        if points := [(log["step"], log[key]) for log in logs if key in log]:
            style: dict[str, Any] = {
                "loss": {"color": "black"},
                "eval_loss": {"color": "grey", "marker": "o", "linestyle": ""},
            }
            curves.append((axes.plot(*zip(*points, strict=True), linewidth=1.2, **style.get(key, {}))[0], label))
    marks = {step: [f"phase {number}"] for number, step in enumerate(history.phases(), 2)}
    for change in history.changes().to_pylist():
        what = "settings changed" if change["change"] == "setting" else "data changed"
        marks[change["step"]] = list(dict.fromkeys([*marks.get(change["step"], []), what]))
    for step, labels in marks.items():
        axes.axvline(step - 0.5, color="grey", linestyle="--", linewidth=0.8)
        place: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "rotation": 90, "va": "top", "ha": "left"}
        axes.text(step, 0.98, ", ".join(labels), color="dimgrey", fontsize=9, **place)
    axes.set(xlabel="step", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)
    labels = [printable(label).replace("$", r"\$") for _, label in curves]  # a source's name is no formula
    figure.legend([curve for curve, _ in curves], labels, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
