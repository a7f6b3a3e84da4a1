"""What the commands on a saved model print."""

from collections.abc import Mapping
from typing import Any

from hf_nullspace.reporting.tables import format_table, printable

_MAX_CONFUSIONS = 5


def learn_summary(report: Mapping[str, Any]) -> str:
    counts, added, trial = report["images_per_class"], set(report["added"]), report["accuracy"]
    rows = [["Class", "Images", "Status", "Accuracy"]]
    for name, count in counts.items():
        rows.append([name, count, "added" if name in added else "known", trial and trial["per_class"].get(name)])
    lines = [format_table(rows if trial else [row[:3] for row in rows]), "", *report["data"]]

    if trial:
        kind = "held-out images" if trial["held_out"] else "training images, which flatters it"
        lines.append(f"Accuracy on {trial['num_images']} {kind}: {trial['accuracy']:.1f}%.")
        with_old = [c for c in trial["confusions"] if c["taken_for"] not in added][:_MAX_CONFUSIONS]
        pairs = ", ".join(f"{c['class']} as {c['taken_for']} ({c['images']})" for c in with_old)
        if len(trial["per_task"]) > 1:
            lines.append(f"Confused with old classes: {pairs or 'none'}.")
    else:
        lines.append("There are too few images or classes to give an accuracy.")

    if old := report["old_classes"]:
        basis = "measured on the evaluation data" if old["measured"] else "an estimate from their statistics"
        lines.append(f"Old classes, {basis}: {old['before']:.1f}% before, {old['after']:.1f}% after.")
    elif report["num_old_classes"]:
        lines.append("Old classes: there is no estimate of the effect. Evaluation data (--eval_data) measures it.")
    if result := report["evaluation"]:
        lines.append(
            f"Accuracy on all {result['num_images']} images of the evaluation data: {result['accuracy']:.1f}%."
        )

    kept = report["method"].get("update_kept")
    if report["steps"]:
        guard = "" if kept is None else f" The guard kept {kept:.0%} of the update."
        lines.append(f"The model trained for {report['steps']} steps of {report['batch_size']} images.{guard}")
    else:
        lines.append("The adapters did not train: only the head changed.")
    return "\n".join([lines[0], *map(printable, lines[1:])])


def evaluation_summary(result: Mapping[str, Any]) -> str:
    tasks = [[number, accuracy] for number, accuracy in enumerate(result["per_task"])]
    parts = [
        format_table([["Class", "Accuracy"], *result["per_class"].items()]),
        format_table([["Task", "Accuracy"], *tasks]),
        "\n".join(map(printable, result["data"])),
        f"Accuracy on {result['num_images']} images: {result['accuracy']:.2f}%",
    ]
    if unknown := result["unknown_classes"]:
        parts.append(f"The model lacks these classes, whose images count as wrong: {printable(', '.join(unknown))}")
    return "\n\n".join(parts)


def info_summary(info: Mapping[str, Any]) -> str:
    revision = f" at {info['base_revision'][:7]}" if info["base_revision"] else ""
    sizes = (
        f"{info['bytes_to_predict'] / 1e6:.1f} MB to predict, {info['bytes_to_learn'] / 1e6:.1f} MB to go on learning"
    )
    rows: list[list[Any]] = [
        ["Base model", info["base_model"] + revision],
        ["Method", info["method"]],
        ["Size", sizes if info["task_incremental"] else f"{sizes}, beside the base model"],
        ["Stored images", info["stored_images"]],
        ["Classes", len(info["classes"])],
        *([f"Task {number}", ", ".join(names)] for number, names in enumerate(info["tasks"])),
    ]
    return format_table(rows, "<")
