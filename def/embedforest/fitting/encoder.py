"""The pretrained text encoder. Only training loads it, and only if `features.pretrained` names one."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from embedforest.errors import InputError
from embedforest.fingerprints import digest
from embedforest.redaction import redacted
from embedforest.runtime.progress import Progress

BATCH_TEXTS, REPORTED_TEXTS = 64, 2_048
_WORD_STARTS = "▁Ġ"  # how SentencePiece and byte-level vocabularies mark them


def encoder_version(name: str | None) -> str | None:
    """What changes when a folder's files do. A name on the hub is taken to keep its meaning."""
    if name is None or not os.path.isdir(name):
        return name
    files = sorted(path for path in Path(name).rglob("*") if path.is_file())
    return digest([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files])


class Encoder:
    """A model that Sentence Transformers can load from the Hugging Face hub or a folder. No code is run from it."""

    def __init__(self, name: str) -> None:
        if find_spec("sentence_transformers") is None:
            raise InputError("features.pretrained needs the extra `pretrained`: pip install '.[pretrained]'.")
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        try:
            self._model = SentenceTransformer(name, device="cpu", trust_remote_code=False)
        except Exception as error:  # each file of a model has a reader, and each reader has errors of its own
            cause = redacted(f"{type(error).__name__}: {error}").splitlines()[0][:300].rstrip(".")
            raise InputError(
                f"Can't load features.pretrained, {name!r} ({cause}). "
                "Name a text encoder on the Hugging Face hub, or a folder that holds one."
            ) from None

    def words(self) -> list[str]:
        """Its vocabulary, which is roughly from the commonest. Some are only parts of words."""
        numbers = self._model.tokenizer.get_vocab()
        return [token.lstrip(_WORD_STARTS) for token in sorted(numbers, key=numbers.__getitem__)]

    def encode(self, texts: Sequence[str], step: str, progress: Progress) -> np.ndarray:
        """Float32 (texts, dimensions). A processor that has bfloat16 uses it, which is about three times as fast."""
        import torch

        order, chunks = np.argsort([*map(len, texts)], kind="stable"), []
        with torch.autocast("cpu", enabled=torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            for at in range(0, len(texts), REPORTED_TEXTS):
                own = [texts[k] for k in order[at : at + REPORTED_TEXTS]]
                encoded = self._model.encode(
                    own, batch_size=BATCH_TEXTS, convert_to_tensor=True, show_progress_bar=False
                )
                chunks.append(encoded.float().numpy())
                progress(step, at + len(own), len(texts))
        return np.concatenate(chunks)[np.argsort(order)]
