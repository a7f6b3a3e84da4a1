"""Running a tower on images of another size than it was trained on."""

from inspect import signature
from typing import Any


def fit_to_size(tower: Any, side: int | None) -> dict[str, Any]:
    """Ready the tower for square images of this size, and return what each of its passes must be told."""
    if side is None:
        return {}
    size = (side, side)
    inner = getattr(tower, "timm_model", None)
    if inner is not None:
        if hasattr(inner, "set_input_size") and tuple(tower.config.pretrained_cfg["input_size"][1:]) != size:
            inner.set_input_size(img_size=size)
            tower.config.model_args = (tower.config.model_args or {}) | {"img_size": list(size)}
            tower.requires_grad_(False)
        return {}
    can_interpolate = "interpolate_pos_encoding" in signature(tower.forward).parameters
    own = getattr(tower.config, "image_size", None)
    return {"interpolate_pos_encoding": True} if can_interpolate and size != (own, own) else {}
