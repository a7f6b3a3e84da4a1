"""All that the Gaussian head remembers, and its form as named tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_nullspace.backbones.base import Tensors
from hf_nullspace.backbones.linear import Linear
from hf_nullspace.errors import require
from hf_nullspace.heads.discriminant.evidence import Evidence
from hf_nullspace.heads.discriminant.fit import Fitter
from hf_nullspace.heads.discriminant.metric import Trials
from hf_nullspace.heads.discriminant.statistics import NO_TASK, Batches, ClassStatistics

# About this many images are tried, but two of each class until there are _MAX_TRIALS.
_TRIALS = 1500
MAX_TRIALS = 2000


def trials_per_class(num_classes: int) -> int:
    return min(max(_TRIALS // max(num_classes, 1), 2), 100)


class Memory(NamedTuple):
    statistics: ClassStatistics
    evidence: Evidence
    names: Linear | None = None
    """The classes' prompts."""
    aliases: Linear | None = None
    """Those of classes that were merged into others."""

    @classmethod
    def empty(cls, size: int) -> Memory:
        return cls(ClassStatistics.empty(size), Evidence.empty())

    @classmethod
    def read(cls, tensors: Tensors, num_classes: int, size: int) -> Memory:
        if not num_classes:
            return cls.empty(size)
        _require_whole(tensors, num_classes, size)
        batches, evidence = ([tensors[f"/{field}"] for field in kind._fields] for kind in (Batches, Evidence))
        shared = (tensors[f"/{field}"] for field in ClassStatistics._fields[1:])
        prompts = (
            Linear(tensors[f"{prefix}weight"], tensors[f"{prefix}bias"]) if f"{prefix}weight" in tensors else None
            for prefix in ("/", "/alias_")
        )
        return cls(ClassStatistics(Batches(*batches), *shared), Evidence(*evidence), *prompts)

    def tensors(self) -> Tensors:
        named = self.statistics._asdict() | self.evidence._asdict()
        named |= named.pop("batches")._asdict() | (self.names._asdict() if self.names else {})
        named |= {"alias_weight": self.aliases.weight, "alias_bias": self.aliases.bias} if self.aliases else {}
        # A file takes no views, and an empty tensor stands in several places.
        return {f"/{key}": tensor.clone(memory_format=torch.contiguous_format) for key, tensor in named.items()}

    def fitter(self, num_classes: int, narrow: int) -> Fitter:
        names = Linear.join([self.names, self.aliases]) if self.names and self.aliases else self.names
        return Fitter(self.statistics, names, num_classes, narrow)

    def stand_ins(self, generator: torch.Generator) -> Trials:
        """Draws for every batch, so that a class's earlier kinds of image count whatever the new task has of it."""
        count = len(self.statistics.batches.counts_G)
        batches_N = torch.arange(count).repeat(trials_per_class(count))
        batches_N = batches_N[torch.randperm(len(batches_N), generator=generator)[:MAX_TRIALS]]
        z_ND = self.statistics.sample(batches_N, generator) if count else self.statistics.batches.means_GD
        return Trials(z_ND, batches_N, torch.arange(len(batches_N)))

    def missing_evidence(self) -> dict[int, Trials]:
        """Stand-ins, if no real image's evidence is left: after a correction, or in a model of format 1."""
        return {} if len(self.evidence.tasks_T) else {NO_TASK: self.stand_ins(torch.Generator().manual_seed(0))}


def with_batches(tensors: Tensors, tasks_C: Tensor) -> Tensors:
    """The memory of format 1, which had one mean for each class, as that of one batch each, from these tasks."""
    keys = ("counts_C", "means_CD", "scatter_DD", "degrees")
    counts_C, means_CD, scatter_DD, degrees = parts = [tensors.get(f"/{key}", torch.zeros(0)) for key in keys]
    require(
        [part.dim() for part in parts] == [1, 2, 2, 0], "The model's memory is damaged: it has no class statistics."
    )
    squares_C = (counts_C - 1) * scatter_DD.trace() / degrees.clamp(min=1)
    ids = (torch.arange(len(counts_C)), tasks_C, torch.full_like(tasks_C, -1))
    batches = Batches(*ids, counts_C, counts_C, means_CD, squares_C)
    statistics = ClassStatistics.empty(len(scatter_DD))._replace(
        batches=batches, scatter_DD=scatter_DD, degrees=degrees
    )
    names = {key: tensors[key] for key in ("/weight", "/bias") if key in tensors}
    return Memory(statistics, Evidence.empty()).tensors() | names


def _require_whole(tensors: Tensors, num_classes: int, size: int) -> None:
    """The first letter of a name's suffix tells which tensors have the same number of rows."""
    damaged = "The model's memory is damaged: its {} does not fit the rest."
    rows: dict[str, torch.Size] = {"D": torch.Size([size]), "d": torch.Size()}
    for key, model in Memory.empty(size).tensors().items():
        found = tensors.get(key, torch.zeros(0, dtype=torch.bool))
        first = rows.setdefault(key.strip("/").rpartition("_")[2][0], found.shape[:1])
        require((found.dtype, found.shape) == (model.dtype, first + model.shape[1:]), damaged.format(key[1:]))
    for prefix in ("/", "/alias_"):
        weight, bias = (tensors.get(prefix + key, torch.zeros(0, 0)) for key in ("weight", "bias"))
        if prefix + "weight" in tensors:
            count = (num_classes,) if prefix == "/" else weight.shape[:1]
            fits = weight.dim() == 2 and weight.shape[:1] == bias.shape == count and weight.shape[1] <= size
            require(fits and weight.dtype == bias.dtype == torch.float32, damaged.format(f"{prefix[1:]}weight"))
    aliases = len(tensors["/alias_weight"]) if "/alias_weight" in tensors else 0
    limits = {"classes_G": (0, num_classes), "aliases_G": (-1, aliases), "weights_T": (1e-9, 2**40)}
    limits |= dict.fromkeys(["counts_G", "independent_G", "totals_T"], (1, 2**40))
    for key, (least, over) in (limits | dict.fromkeys(["squares_G", "compared_T", "degrees"], (0, 2**40))).items():
        require(((tensors[f"/{key}"] >= least) & (tensors[f"/{key}"] < over)).all(), damaged.format(key))
    learned = len(tensors["/classes_G"].unique())
    require(learned == num_classes or "/weight" in tensors, damaged.format("classes_G"))
