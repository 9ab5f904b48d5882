"""This module draws the guides' pictures that no command of theirs draws, from the metrics of a guide's runs."""

import json

# For each guide: the metric of each panel, and the file of each curve.
PICTURES = {
    "first-model": (["loss", "lr"], {"first": "outputs/first/metrics.jsonl"}),
    "loss-spikes": (
        ["loss", "val_loss"],
        {"first run": "outputs/metrics.1.jsonl", "with the guard": "outputs/metrics.2.jsonl"},
    ),
    "phases": (
        ["val_loss/holdout/code", "val_loss/holdout/prose", "lr"],
        {"recipe": "outputs/metrics.jsonl", "branch": "control/metrics.jsonl"},
    ),
    "sparse-model": (
        ["aux_loss", "max_expert_load"],
        {"with the balance loss": "outputs/metrics.jsonl", "without": "unbalanced/metrics.jsonl"},
    ),
}


def draw(guide, folder):
    """Draw the guide's picture beside it, if it has one."""
    from matplotlib.figure import Figure

    if guide.stem not in PICTURES:
        return
    metrics, curves = PICTURES[guide.stem]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, len(metrics))
    for panel, metric in zip(panels, metrics, strict=True):
        for label, file in curves.items():
            rows = map(json.loads, (folder / file).read_text().splitlines())
            points = {row["step"]: row[metric] for row in rows if metric in row}
            panel.plot(list(points), list(points.values()), label=label)
        panel.set(title=metric, xlabel="step")
        panel.spines[["top", "right"]].set_visible(False)
    if len(curves) > 1:
        panels[0].legend(frameon=False)
    figure.savefig(guide.with_suffix(".png"))
