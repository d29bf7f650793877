import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

import ductile
from tests.models.shrink import tiny_configs
from tests.support import tiny
from tests.support.sharded import whole

ROWS = [{"input_ids": [5, 9, 33, 7, 61, 18, 90, 44, 12, 70, 3]}, {"input_ids": [8, 21, 54, 6, 87, 40]}]


REFUSED = dict.fromkeys(["cpmant", "prophetnet", "xlnet", "paligemma"], "is not causal")


REFUSED["reformer"] = "has values only while its unit runs"  # its backward runs the layers again by itself


REFUSED["shieldgemma2"] = "weights of .* lack"  # an image classifier, which transformers maps to another model's class
KINDS = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)


def stock_model(kind, folder, grouped=(True, False), rows=ROWS):
    """The first tiny config that transformers itself can save, load and train, with its loss and gradients.

    A multimodal model is saved as it is published, with its towers, unless only its language model can be shrunk.
    """
    reasons = []
    autos = {
        transformers.AutoModelForMultimodalLM: MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        transformers.AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    }
    for auto, make in ((auto, make) for auto in autos if kind in autos[auto] for make in tiny_configs(kind, grouped)):
        try:
            with torch.device("meta"):
                size = auto.from_config(make()).num_parameters()
            if size > 5_000_000:
                raise ValueError(f"{size} parameters")
            torch.manual_seed(0)
            built = auto.from_config(make())
            built.save_pretrained(folder)
            if type(built.config) is not type(make()):
                (whole_config := make()).update({"architectures": [type(built).__name__], "dtype": torch.float32})
                whole_config.save_pretrained(folder)  # the text part of a model that is published whole
            stock = tiny.load_model(folder).train()
            for name, parameter in built.named_parameters() if type(built) is type(stock) else ():
                stock.get_parameter(name).requires_grad_(parameter.requires_grad)  # from_pretrained unfreezes tables
            loss, gradients = tiny.gradients(stock, rows)
            if not all(gradient.isfinite().all() for gradient in gradients.values()):
                raise ValueError("its gradients are not finite")
            return stock, loss, gradients
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {' '.join(str(error).split())[:150]}")
    pytest.skip(f"the stock {kind} cannot run tiny: {'; '.join(dict.fromkeys(reasons))}")


def gradients(model, *microbatches, optimizer=None):
    window, loss = ductile.Window(model), ductile.CausalLoss(model)
    for rows in microbatches:
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True, -100)
        window.backward(loss(labels.clamp(min=0), labels), count=int((labels[:, 1:] != -100).sum()))
    mean = window.finish()
    found = {name: gradient.clone() for name, gradient in whole(model, mean.pieces).items()}
    if optimizer:
        optimizer.step(mean)
    return mean.totals.mean_loss, found
