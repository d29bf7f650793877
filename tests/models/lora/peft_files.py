import peft
import torch

from tests.support import tiny


def save_peft(base, folder, **settings):
    """With random A and B."""
    torch.manual_seed(1)
    settings = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | settings
    model = peft.get_peft_model(tiny.load_model(base), peft.LoraConfig(**settings))
    model.save_pretrained(folder)
    return folder
