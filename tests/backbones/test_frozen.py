"""The disk cache of a frozen backbone's embeddings."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from hf_nullspace import UsageError
from hf_nullspace.backbones.pretrained import PretrainedBackbone
from hf_nullspace.experiment.run import run
from hf_nullspace.recipe_files import load_recipe
from tests.support import assert_identical, photo_folder, save_tiny_checkpoint, start, state_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def embedded(monkeypatch):
    """The sizes of the batches of images that reach a backbone."""
    sizes, original = [], PretrainedBackbone._embed
    monkeypatch.setattr(
        PretrainedBackbone,
        "_embed",
        lambda self, x, *args: (x.any() and sizes.append(len(x))) or original(self, x, *args),
    )
    return sizes


def test_runs_methods_seeds_and_splits_share_it(clip, colours_on_disk, embedded, tmp_path):
    common = {"model_name_or_path": clip, "dataset_name": colours_on_disk, "num_train_epochs": 1}
    for seed, method in enumerate(["rapf", "proof", "zero_shot"]):
        own = {"seed": seed, "class_order": seed, "num_tasks": seed + 1, "output_dir": str(tmp_path / method)}
        run(load_recipe(f"cifar100/{method}", common | own))
        assert sum(embedded) == (48 + 30) * min(seed + 1, 2)  # only PROOF's preprocessing is another


@pytest.mark.parametrize("method", ["rapf", "clap4clip", "proof"])
def test_cached_and_uncached_agree_and_learn_leaves_nothing_by_default(method, clip, tasks, cache, embedded):
    states = []
    for settings in ({}, {"feature_cache": True}, {"feature_cache": True}):
        embedded.clear()
        classifier = start(clip, method, bf16=False, **settings)
        classifier.learn(tasks[0]), classifier.learn(tasks[1])
        states.append(state_of(classifier))
        assert cache.exists() == bool(settings)
    assert not embedded
    assert_identical(states[1], states[2])
    assert_close(states[0], states[1], atol=1e-4, rtol=0)


def test_it_is_keyed_by_content_weights_format_and_view(clip, embedded, tmp_path):
    paths = sorted(photo_folder(tmp_path / "photos", {"a": "red"}, count=2).rglob("*.jpg"))
    base = shutil.copytree(clip, tmp_path / "base")

    def embed(sources=paths, flipped=False, bf16=False):
        images = start(str(base), "rapf", bf16=bf16).backbone.read(sources, disk_cache=True)
        return (images.mirrored() if flipped else images).features()

    first = embed()
    assert_identical(embed([shutil.copy(paths[1], tmp_path / "copy.jpg")]), first[1:])
    assert sum(embedded) == 2
    assert not torch.equal(embed(flipped=True), first) and not torch.equal(embed(bf16=True), first)
    shutil.copy(paths[1], paths[0])
    assert_identical(embed(), first[[1, 1]])
    save_tiny_checkpoint("clip", base, seed=1)
    assert not torch.equal(embed()[1], first[1])


def test_unreadable_images_and_a_damaged_cache_are_named(clip, cache, tmp_path):
    folder = photo_folder(tmp_path / "photos", {"a": "red", "b": "blue"})
    classifier = start(clip, "rapf", feature_cache=True)
    classifier.learn(folder), classifier.undo()
    (folder / "a/1.jpg").write_bytes(b""), (folder / "b/2.jpg").write_bytes(b"")
    with pytest.raises(UsageError, match=r"(?s)2 of the images.*a/1\.jpg.*b/2\.jpg"):
        classifier.learn(folder)
    for path in cache.rglob("*.sqlite"):
        path.write_text("not a database, and long enough to be read as one")
    with pytest.raises(UsageError, match="Delete it"):
        classifier.learn(folder)
