"""Models with a score head in place of the language-model head: reward models, classifiers and regressors.

They are transformers' own sequence classification classes, so an export computes what was trained.
"""

import copy
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers
from torch import nn

from ductile.errors import InputError
from ductile.models.build import build_on_meta
from ductile.models.description import Description
from ductile.nn.projection import TRAINED_IN_FULL
from ductile.state.schema import from_json, to_json

SCORE_HEAD = "score_head.json"
SCORE_MODULE = "score"

Problem = Literal["regression", "single_label_classification", "multi_label_classification"]


@dataclass(frozen=True)
class ScoreHead:
    """What a model's config lacks to be a classifier's. Checkpoints carry this as `score_head.json`."""

    labels: tuple[str, ...]
    problem_type: Problem
    pad_token_id: int  # A row is scored at its last token that is not this one.

    @staticmethod
    def of(description: Description) -> "ScoreHead | None":
        try:
            data = description.files.get(SCORE_HEAD)
            return None if data is None else from_json(ScoreHead, json.loads(data))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the {SCORE_HEAD} of {description.origin} cannot be used: {error}") from None

    def attached_to(self, description: Description) -> Description:
        return replace(description, files={**description.files, SCORE_HEAD: json.dumps(to_json(self)).encode()})


def build_model(description: Description, dtype: torch.dtype, seed: int = 0) -> Any:
    """Return `build_on_meta` of a description, with its score head if it has one."""
    config = description.config()
    if (head := ScoreHead.of(description)) is None:
        return build_on_meta(config, dtype, seed)
    architecture = classifier_class(description)
    config = copy.deepcopy(config)
    config.id2label, config.problem_type = dict(enumerate(head.labels)), head.problem_type
    config.label2id = {name: number for number, name in enumerate(head.labels)}
    module = build_on_meta(config, dtype, seed, architecture)
    if type(score := getattr(module, SCORE_MODULE, None)) is not nn.Linear:
        raise InputError(f"{architecture.__name__} has a head of several layers, and only a linear one can be trained")
    vars(score)[TRAINED_IN_FULL] = True
    # This is set last, because an embedding that is built with a padding index never trains that token.
    module.config.get_text_config().pad_token_id = head.pad_token_id
    return module


def classifier_class(description: Description) -> Any:
    config = description.config()
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"transformers has no sequence classification class for {config.model_type} models, so "
            f"{description.origin} could not be loaded with a score head. Choose a model of another family"
        )
    return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]


def stored_labels(description: Description) -> tuple[str, ...] | None:
    """Return the labels of a model that is a classifier already."""
    config = description.config()
    if not any("SequenceClassification" in name for name in config.architectures or ()):
        return None
    return tuple(str(name) for _, name in sorted(config.id2label.items()))


def padding_token(description: Description) -> int:
    """Return the token to pad with: the tokenizer's, since batches are padded with that at inference."""
    config, candidates = description.config().get_text_config(), []
    pad, eos = (getattr(config, key, None) for key in ("pad_token_id", "eos_token_id"))
    with suppress(InputError):
        tokenizer = description.tokenizer()
        candidates = [tokenizer.pad_token_id, pad, tokenizer.eos_token_id]
    candidates += [pad, *(eos if isinstance(eos, list) else [eos]), 0]
    return next(token for token in candidates if token is not None and 0 <= token < config.vocab_size)
