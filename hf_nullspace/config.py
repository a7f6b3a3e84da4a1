"""The typed settings. Each field states its default, its range, and whether it decides the result. No torch."""

from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, Lt

from hf_nullspace.errors import require
from hf_nullspace.registry import DEFAULT_CHECKPOINT, DEFAULT_METHOD
from hf_nullspace.settings import Count, Fraction, NonNegative, Positive, Share, Whole, field_types

NEUTRAL = "It has no effect on what is learned or measured."
Seed = Annotated[int, Ge(0), Lt(2**32)]
TOWERS = ("vision", "text")
MAX_UNITS = 8192


@dataclass(frozen=True)
class RunSettings:
    model_name_or_path: str = DEFAULT_CHECKPOINT
    model_revision: str | None = None
    method: str = DEFAULT_METHOD
    method_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelSettings:
    """Fixed when a model starts. docs/settings.md describes each."""

    adapter: Literal["bottleneck", "lora", "peft", "none"] = "bottleneck"
    head: str = "text"
    prompt: str = "a bad photo of a {}."
    image_size: Count | None = None
    adapter_towers: list[str] = field(default_factory=lambda: list(TOWERS))
    adapter_layers: list[int] | None = None
    adapter_depth: Fraction = 0.0
    adapter_bottleneck: Annotated[int, Ge(1), Le(MAX_UNITS)] = 64
    adapter_scale: Positive = 0.1
    adapter_dropout: Fraction = 0.1
    adapter_bias: bool = True
    adapter_experts: Count = 1
    adapter_top_k: Count = 2
    adapter_max_rank: Count | None = None
    adapter_average: Share = 1.0
    scramble_pixels: bool = False
    head_depth: Fraction = 0.0

    def __post_init__(self) -> None:
        require("{}" in self.prompt, f"prompt={self.prompt!r} has no {{}} for the class name.")
        require(not self.head_depth or self.head == "gaussian", f"The {self.head} head has no use for head_depth.")
        require(not self.adapter_max_rank or self.adapter == "lora", "adapter_max_rank is for the adapter lora.")

    def in_use(self) -> dict[str, Any]:
        """All but the sizes of an adapter that is not there."""
        return {k: v for k, v in asdict(self).items() if self.adapter != "none" or not k.startswith("adapter_")}


@dataclass(frozen=True)
class LoopSettings:
    """The training settings that `TrainingArguments` does not have."""

    min_crop_area: Share = 0.9
    validation_share: Fraction = 0.0
    patience: Count = 6
    lr_factor: Annotated[float, Ge(1)] = 2.0
    min_learning_rate: NonNegative = 1e-5


@dataclass(frozen=True)
class LearningSettings(LoopSettings):
    """A saved model keeps these. The values are the DMNSP paper's, or None where they suit themselves to the data."""

    learning_rate: NonNegative = 1e-3
    num_train_epochs: NonNegative = 4.0
    max_steps: int = -1
    per_device_train_batch_size: Count | None = None
    gradient_accumulation_steps: Count = 1
    dataloader_drop_last: bool = False
    lr_scheduler_type: str = "cosine"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: NonNegative | None = None
    optim: str = "adamw_torch_fused"
    optim_args: str | None = None
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 0.0
    label_smoothing_factor: Fraction = 0.0
    seed: Whole = 32
    data_seed: Whole | None = None


@dataclass(frozen=True)
class MachineSettings:
    """The machine's choice unless they are given. Any other field of `TrainingArguments` is neutral."""

    bf16: bool | None = None
    fp16: bool | None = None
    tf32: bool | None = None
    torch_compile: Annotated[bool | None, NEUTRAL] = None
    feature_cache: Annotated[bool, NEUTRAL] = False
    per_device_eval_batch_size: Annotated[Count | None, NEUTRAL] = None


@dataclass(frozen=True)
class DataSettings:
    """A run's data and its split into tasks. docs/settings.md describes each."""

    dataset_name: str = ""
    dataset_revision: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    class_folders: str | None = None
    no_label: str | list[str] | None = None
    name_column: str | None = None
    train_split: str | None = None
    test_split: str | None = None
    resplit_seed: Seed | None = None
    rename_classes: dict[str, str] | None = None
    wordnet_names: list[str] | None = None
    clean_names: bool = False
    expected_classes: Annotated[int | None, NEUTRAL] = None
    expected_train_images: Annotated[int | None, NEUTRAL] = None
    expected_test_images: Annotated[int | None, NEUTRAL] = None
    num_tasks: Count = 10
    initial_classes: Count | None = None
    class_order: int | list[int] | list[str] | None = None
    max_classes: Count | None = None
    max_train_per_class: Count | None = None
    max_eval_per_class: Count | None = None
    validation_per_class: Count | None = None
    split_seed: Seed = 0
    eval_batch_statistics: bool = False
    residual_samples: Annotated[Whole, NEUTRAL] = 64


LEARNING_DEFAULTS = asdict(LearningSettings())


@cache
def own_types() -> dict[str, Any]:
    groups = (RunSettings, ModelSettings, DataSettings, LearningSettings, MachineSettings)
    return {key: kind for group in groups for key, kind in field_types(group).items()}


def decides(key: str) -> bool:
    """Whether a run with another value of this setting is another run: it cannot resume this one, or be averaged."""
    kind = own_types().get(key.partition(".")[0])
    return kind is not None and NEUTRAL not in getattr(kind, "__metadata__", ())
