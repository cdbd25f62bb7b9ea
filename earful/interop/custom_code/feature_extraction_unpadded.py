"""w2v-BERT's filter banks, with no frame that holds padding."""

from typing import Any

import transformers


class UnpaddedExtractor(transformers.SeamlessM4TFeatureExtractor):
    """Its parent pads to an even number of mel frames, and the pipeline decodes that padding as audio."""

    def __call__(self, *args: Any, pad_to_multiple_of: int | None = None, **kwargs: Any) -> Any:
        return super().__call__(*args, pad_to_multiple_of=pad_to_multiple_of, **kwargs)
