"""What the commands on a saved model print."""

from collections.abc import Mapping
from typing import Any

from hf_nullspace.reporting.tables import format_table, printable

_MAX_CONFUSIONS, _MAX_NAMED = 5, 20
# With fewer independent images than this, a share is typically over 4 points off. Only the counts are printed.
MIN_FOR_SHARE = 40


def learn_summary(report: Mapping[str, Any]) -> str:
    lines = [*report["data"], *_repeats(report["repeats"])]
    if report["task"] is None:
        return "\n".join(map(printable, [*lines, *_measured(report), "No image is new. Nothing changed."]))

    added, trial = set(report["added"]), report["accuracy"]
    rows: list[list[Any]] = [["Class", "Images", "Status", "Right"]]
    for name, count in report["images_per_class"].items():
        right = trial and name in trial["counts"] and "{}/{}".format(*trial["counts"][name])
        rows.append([name, count, "added" if name in added else "known", right or None])

    if trial:
        lines.append(_accuracy(trial))
        if report["num_old_classes"]:
            with_old = [confusion for confusion in trial["confusions"] if confusion["taken_for"] not in added]
            lines.append(f"Confused with old classes: {_confusions(with_old) or 'none'}.")
    else:
        lines.append("There are too few classes, or images that are not near-copies, to give an accuracy.")
    suspects = [
        "{image}: labelled {label}, looks like {looks_like} ({score:.0%})".format(**s) for s in report["suspects"]
    ]
    lines += _listed("These labels look wrong, and were learned as given:", suspects)
    if report["num_old_classes"] and not report["old_classes"]:
        lines.append("Old classes: the effect on them is not known. Evaluation data (--eval_data) measures it.")
    lines += _measured(report)

    kept = report["method"].get("update_kept")
    if report["steps"]:
        guard = "" if kept is None else f" The guard kept {kept:.0%} of the update."
        lines.append(f"The model trained for {report['steps']} steps of {report['batch_size']} images.{guard}")
    else:
        lines.append("The adapters did not train: only the head changed.")
    lines.append(f"This is task {report['task']}.")
    return "\n".join([format_table(rows if trial else [row[:3] for row in rows]), "", *map(printable, lines)])


def _accuracy(trial: Mapping[str, Any]) -> str:
    count, share, n = trial["num_images"], trial["accuracy"] / 100, trial["independent_images"]
    if not trial["held_out"]:
        return f"Accuracy on {count} training images, which flatters it: {share:.1%}."
    if n < MIN_FOR_SHARE:
        return f"Of {count} held-out images, {round(share * count)} were right. That is too few to give an accuracy."
    # Wilson's interval, at two standard errors.
    middle, half = (n * share + 2) / (n + 4), 2 * (n * share * (1 - share) + 1) ** 0.5 / (n + 4)
    likely = f"{middle - half:.0%} to {middle + half:.0%}"
    return f"Accuracy on {count} held-out images: {share:.1%}, with a 95% interval of {likely}."


def _measured(report: Mapping[str, Any]) -> list[str]:
    lines = []
    if old := report["old_classes"]:
        lines.append(
            "Old classes, measured on the evaluation data: {before:.1f}% before, {after:.1f}% after.".format(**old)
        )
    if result := report["evaluation"]:
        lines.append("Accuracy on all {num_images} images of the evaluation data: {accuracy:.1f}%.".format(**result))
    return lines


def _repeats(repeats: Mapping[str, Any]) -> list[str]:
    kinds = {"learned": "Skipped, since the model has learned them", "copies": "Skipped as copies of other images here"}
    conflicts = ["{image}: labelled {label}, learned as {learned_as}".format(**c) for c in repeats["conflicts"]]
    heading = "Of those, these have two labels. To change one, `forget` its task and learn again:"
    return [f"{text}: {repeats[key]:,}." for key, text in kinds.items() if repeats[key]] + _listed(heading, conflicts)


def _listed(heading: str, items: list[str]) -> list[str]:
    more = [f"and {len(items) - _MAX_NAMED:,} more"] if len(items) > _MAX_NAMED else []
    return [heading, *(f"  {item}" for item in items[:_MAX_NAMED] + more)] if items else []


def _confusions(confusions: list[dict[str, Any]]) -> str:
    return ", ".join("{class} as {taken_for} ({images})".format(**c) for c in confusions[:_MAX_CONFUSIONS])


def forget_summary(task: int, label: str | None, relabel: str | None, gone: list[str], head_only: bool) -> str:
    images = f"task {task}'s images" + ("" if label is None else f" labelled {label}")
    lines = [f"The head has forgotten {images}." if relabel is None else f"The head now counts {images} as {relabel}."]
    if gone:
        lines.append(f"These classes had no other images, and are gone: {', '.join(gone)}.")
    if head_only:
        lines.append("The adapters did not train on that task, so nothing of it stays in them.")
    else:
        lines.append("Whatever the adapters learned from that task stays in them. Only a new model is free of it.")
    return "\n".join(map(printable, lines))


def evaluation_summary(result: Mapping[str, Any]) -> str:
    tasks = [[number, accuracy] for number, accuracy in enumerate(result["per_task"])]
    parts = [
        format_table([["Class", "Accuracy"], *result["per_class"].items()]),
        format_table([["Task", "Accuracy"], *tasks]),
        "\n".join(map(printable, result["data"])),
        f"Accuracy on {result['num_images']} images: {result['accuracy']:.2f}%",
    ]
    if result["confusions"]:
        parts.append(f"Worst confusions: {printable(_confusions(result['confusions']))}.")
    if result.get("unknown_images"):
        parts.append(f"Images marked unknown: {result['unknown_images']:,}. Each still counts by its best class.")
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
        ["Size", sizes if info["task_incremental"] else f"{sizes}, without the base model"],
        ["Stored images", info["stored_images"]],
        ["Classes", len(info["classes"])],
        *(
            [f"Task {number}", ", ".join(names) or "(nothing is left of it)"]
            for number, names in enumerate(info["tasks"])
        ),
    ]
    return format_table(rows, "<")
