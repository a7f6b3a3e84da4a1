"""Changes to what a model's tasks taught. Each gives a new state, and none touches the backbone's weights."""

from dataclasses import replace

from hf_nullspace.backbones.base import Backbone
from hf_nullspace.classifier.state import ModelState
from hf_nullspace.data.names import class_key, require_few_enough
from hf_nullspace.errors import require
from hf_nullspace.heads.base import Outcome
from hf_nullspace.heads.discriminant.edits import Correction
from hf_nullspace.heads.discriminant.statistics import NO_TASK
from hf_nullspace.heads.gaussian import GaussianHead

Moves = dict[tuple[int, str], str | None]
"""For a task and one of its labels, the label that those images get, or None if they are forgotten."""


def forgotten(state: ModelState, backbone: Backbone, task: int, label: str | None, relabel: str | None) -> ModelState:
    manifest = state.manifest
    require(task in range(len(manifest.tasks)), f"There is no task {task}. They count from 0, as `info` lists them.")
    labels = manifest.tasks[task]
    require(labels, f"Nothing is left of task {task}.")
    if label is not None:
        labels = [manifest.classes[manifest.class_id(label)]]
        require(labels[0] in manifest.tasks[task], f"Task {task} had no {labels[0]!r}. `info` lists its classes.")
    if relabel is not None:
        require(relabel.strip(), "The new label is empty.")
        relabel = next((name for name in manifest.classes if class_key(name) == class_key(relabel)), relabel)
        require(labels != [relabel], f"Those images have the label {relabel!r} already.")
    return _moved(state, backbone, {(task, name): relabel for name in labels}, is_merge=False)


def merged(state: ModelState, backbone: Backbone, source: str, into: str) -> ModelState:
    manifest = state.manifest
    source, into = (manifest.classes[manifest.class_id(name)] for name in (source, into))
    require(source != into, f"Cannot merge {source!r} into itself.")
    moves: Moves = {(task, source): into for task, names in enumerate(manifest.tasks) if source in names}
    return _moved(state, backbone, moves, is_merge=True)


def with_class(state: ModelState, backbone: Backbone, name: str) -> ModelState:
    """The class is a task of its own, with no images."""
    manifest, head = state.manifest, state.open_head()
    require(name.strip(), "The name is empty.")
    require(class_key(name) not in map(class_key, manifest.classes), f"The model has a class {name!r} already.")
    require(backbone.text, "This model's backbone has no text tower, so a class needs images. Use `learn`.")
    require(
        manifest.model.head in ("text", "gaussian") and not state.differs_by_task,
        f"{manifest.method} needs images of a new class. Use `learn`.",
    )
    require_few_enough(len(manifest.classes) + 1)
    assert backbone.text
    prompts = backbone.prompts_with(manifest.prompts, [name])
    if isinstance(head, GaussianHead):
        outcome = head.with_names(backbone, prompts)
    else:
        outcome = Outcome(backbone.text.embed_names(prompts, head.linear))
    head_only = [*manifest.head_only_tasks, len(manifest.tasks)]
    lists = {"classes": [*manifest.classes, name], "prompts": prompts, "tasks": [*manifest.tasks, [name]]}
    return state.changed(**lists, head_only_tasks=head_only).with_head(outcome, state.rule())


def _moved(state: ModelState, backbone: Backbone, moves: Moves, is_merge: bool) -> ModelState:
    """A class goes with the last task that has it."""
    manifest, head = state.manifest, state.open_head()
    tasks = [
        [name for name in dict.fromkeys(moves.get((task, old), old) for old in names) if name is not None]
        for task, names in enumerate(manifest.tasks)
    ]
    left = {name for names in tasks for name in names}
    require(left, "That would leave the model no class. Delete the model instead.")
    if not isinstance(head, GaussianHead):
        require(
            not any(target or name in left for (_, name), target in moves.items()),
            f"The head of {manifest.method} keeps no statistics by task, so it can only forget whole classes.",
        )
        for _, name in moves:
            state = state.without_class(name)
        return state

    added = sorted(left - set(manifest.classes))
    names, prompts = manifest.classes + added, backbone.prompts_with(manifest.prompts, added)
    ids = {name: class_id for class_id, name in enumerate(names)}
    kept = [ids[name] for name in names if name in left]
    require_few_enough(len(kept))
    by_id = {(task, ids[name]): None if target is None else ids[target] for (task, name), target in moves.items()}
    # Format 1 pooled a class's tasks. That mean can follow only if they all go the same way.
    for name in {name for _, name in moves}:
        ways = {by_id.get((task, ids[name]), ids[name]) for task, own in enumerate(manifest.tasks) if name in own}
        by_id |= {(NO_TASK, ids[name]): ways.pop()} if len(ways) == 1 else {}
    outcome = head.corrected(backbone, prompts, Correction(by_id, kept, is_merge))
    images = state.learned_images().corrected(by_id, kept)
    state = state.changed(classes=[names[i] for i in kept], prompts=[prompts[i] for i in kept], tasks=tasks)
    return replace(state, learned_images=lambda: images).with_head(outcome, state.rule())
