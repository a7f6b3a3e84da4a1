"""The image-classification pipeline of a model exported by hf-nullspace. This file goes into each exported folder."""

from typing import Any

from transformers import ImageClassificationPipeline


class NullSpacePipeline(ImageClassificationPipeline):
    """The best class of each image also says whether the image is `unknown`, and its `familiarity`."""

    def postprocess(self, model_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        classes = super().postprocess(model_outputs, *args, **kwargs)
        if classes and "familiarity" in model_outputs:
            classes[0]["unknown"] = bool(model_outputs["unknown"][0])
            classes[0]["familiarity"] = float(model_outputs["familiarity"][0])
        return classes
