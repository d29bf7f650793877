"""Which settings in a PEFT adapter's config mean plain LoRA. Any other setting is refused."""

from collections.abc import Mapping
from typing import Any

from ductile.errors import InputError

# These fields are read, and checked against the tensors.
READ = (
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_parameters", "ensure_weight_tying"),
    *("modules_to_save", "modules_to_tie", "trainable_token_indices"),
)

# These fields may have any value.
FREE = (
    # Where the adapter came from, and how PEFT ran it. Dropout is the recipe's to choose.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("runtime_config", "lora_dropout", "fan_in_fan_out", "merge_weights"),
    # What was trained, which the tensors show. A tensor of an unknown kind is refused when it is read.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # The options of an initialisation or a variant that another field has to turn on.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("qalora_group_size", "megatron_core"),
)

# These fields must have one of these values. The listed initialisations change neither the base nor what is trained.
CHOICES: Mapping[str, tuple[object, ...]] = {
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
    "bias": ("none", "all", "lora_only"),
    "use_rslora": (True, False),
}

# With one of these, the two matrices alone do not give what PEFT computes or trains.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "velora_config", "monteclora_config", "megatron_config"),
)

_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_ONLY = "only plain LoRA and rsLoRA are supported"


def require_plain_lora(config: Mapping[str, Any], origin: str) -> None:
    if config.get("peft_type") != "LORA":
        raise InputError(f"{origin} is of the type {config.get('peft_type')}, not LORA")
    if str(start := config.get("init_lora_weights")).lower().startswith(_BASE_CHANGING_STARTS):
        raise InputError(f"{origin} was started by {start}, which changes the base. Convert it to plain LoRA in PEFT")
    for key, value in config.items():
        # PEFT writes every field, so each release adds some that are off.
        if key in READ or key in FREE or value is None or value is False or value in ([], {}):
            continue
        if key in VARIANTS:
            raise InputError(f"{origin} sets {key}, and {_ONLY}")
        if key not in CHOICES:
            raise InputError(f"{origin} sets {key:.60}, which this release does not know, and {_ONLY}")
        if (value.lower() if isinstance(value, str) else value) not in CHOICES[key]:
            raise InputError(f"{origin} sets {key} to {value!r:.60}, and {_ONLY}")
