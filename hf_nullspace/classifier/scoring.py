"""From decoded images to logits, for a classifier as it stands."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_nullspace.classifier.state import ModelState
from hf_nullspace.errors import UsageError, first_line, require
from hf_nullspace.methods import method_class
from hf_nullspace.models.conv_encoder import ConvEncoder
from hf_nullspace.models.encoder import Encoder
from hf_nullspace.models.head import Head
from hf_nullspace.models.task_view import viewing
from hf_nullspace.models.text_head import class_prompt, extend_prompts, fixed_prompt_head
from hf_nullspace.runtime.memory import short_of_memory


@dataclass(frozen=True)
class Scorer:
    encoder: Encoder | ConvEncoder
    """With the state's weights in it."""
    state: ModelState
    batch_size: int | None

    @property
    def feature_size(self) -> int:
        if isinstance(self.encoder, Encoder) and self.state.manifest.head_depth:
            return self.encoder.embedding_size + self.encoder.vision_tower.config.hidden_size
        return self.encoder.embedding_size

    @torch.no_grad()
    def require_fitting(self) -> None:
        """For a state that was read from files. A method may score its own way, so the head is tried."""
        size, wanted = self.state.manifest.preprocessing.size, self.encoder.image_size
        require(wanted is None or size == (wanted,) * 2, f"The model's network takes no images of {size}.")
        if self.state.head:
            try:
                shape = self.scores(torch.ones(1, self.feature_size, device=self.encoder.device)).shape
            except (RuntimeError, LookupError, ValueError) as error:
                raise UsageError(f"The model's head does not fit its network: {first_line(error)}") from error
            require(shape == (1, len(self.state.manifest.classes)), "The model's head does not fit its classes.")

    def pixel_values(self, pixels_BHWC: Tensor, rows: Tensor) -> Tensor:
        batch = pixels_BHWC[rows.to(pixels_BHWC.device)].to(self.encoder.device, non_blocking=True)
        return self.state.manifest.preprocessing(batch)

    @torch.no_grad()
    def features(self, pixels_BHWC: Tensor, rows: Tensor | None = None, progress: bool = False) -> Tensor:
        """What the head reads of decoded images, or of some rows of them, on the model's device."""
        device = self.encoder.device
        # On a CPU a few images at a time are fastest: their activations stay in cache.
        size = self.batch_size or (256 if device.type != "cpu" else 64 if self.state.is_conv else 4)
        rows = (torch.arange(len(pixels_BHWC)) if rows is None else rows).to(pixels_BHWC.device)
        self.encoder.eval()
        z_BD = torch.empty(len(rows), self.feature_size, device=device)
        starts = range(0, len(rows), size)
        with short_of_memory(f"Lower per_device_eval_batch_size, which is {size}."):
            for start in tqdm(starts, "Embedding", unit="batch", leave=False, delay=1, disable=not progress):
                batch = self.pixel_values(pixels_BHWC, rows[start : start + size])
                z_BD[start : start + size] = self._embed(batch)
        require(
            z_BD.isfinite().all(), "The model's embeddings are not finite. Lower the learning rate, or leave out fp16."
        )
        return z_BD

    def logits(self, pixels_BHWC: Tensor, tasks_B: Tensor | None = None, progress: bool = False) -> Tensor:
        """Logits by class id, on the CPU. Where the network differs by task, each task's classes take a pass.

        Args:
            tasks_B: Each image's task, for a task-incremental model. Other tasks' classes get −∞.
        """
        manifest = self.state.manifest
        if not self.state.differs_by_task:
            return self.scores(self.features(pixels_BHWC, progress=progress))
        logits_BC = torch.full((len(pixels_BHWC), len(manifest.classes)), -torch.inf)
        owners_C, head = torch.tensor(manifest.class_tasks), self.head_with([])
        for task in (owners_C if tasks_B is None else tasks_B).unique().tolist():
            rows = torch.arange(len(pixels_BHWC)) if tasks_B is None else torch.nonzero(tasks_B == task)[:, 0]
            with viewing(task):
                own_BC = self.scores(self.features(pixels_BHWC, rows, progress), head)
            logits_BC[rows] = own_BC.where(owners_C == task, logits_BC[rows])
        return logits_BC

    def scores(self, z_BD: Tensor, head: Head | None = None) -> Tensor:
        """The logits of raw embeddings, on the CPU. `head` is one from `head_with`."""
        state, device = self.state, self.encoder.device
        head = head or self.head_with([])
        if state.is_conv:
            return head(z_BD).cpu()
        shared = {key: tensor.to(device) for key, tensor in state.shared.items()}
        return method_class(state.manifest.method).scores(z_BD.to(device), head, shared).cpu()

    def head_with(self, unseen: Sequence[str]) -> Head:
        """The head of the classes by id, followed by classes that were not learned, which are scored by their names."""
        heads = [Head(**self.state.head).to(self.encoder.device)] if self.state.head else []
        if unseen:
            assert isinstance(self.encoder, Encoder)
            prompts = self.prompts_with(unseen)[-len(unseen) :]
            heads.append(fixed_prompt_head(self.encoder, self.encoder.tokenize(prompts)).widened(self.feature_size))
        return Head.join(heads)

    def prompts_with(self, names: Sequence[str]) -> list[str]:
        encoder, manifest = self.encoder, self.state.manifest
        added = [class_prompt(manifest.prompt, name) for name in names]
        if isinstance(encoder, Encoder) and encoder.has_text:
            return extend_prompts(manifest.prompts, added, encoder.tokenize)
        return manifest.prompts + added

    def _embed(self, pixel_values: Tensor) -> Tensor:
        if isinstance(self.encoder, Encoder) and (depth := self.state.manifest.head_depth):
            return self.encoder.wide_features(pixel_values, depth)
        return self.encoder.image_features(pixel_values)
