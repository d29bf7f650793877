"""Each objective in plain torch and transformers, a row at a time, from full logits. Nothing here imports Ductile."""

import random

import torch
import torch.nn.functional as F
import transformers

from tests.support import tiny

CLASSES = ["bird", "cat", "dog"]
OPTIMIZER = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}  # This eps keeps the sign of a tiny gradient from mattering.


def _ids(generator, least, most):
    return [generator.randrange(3, tiny.VOCABULARY) for _ in range(generator.randint(least, most))]


def _rows(count, make):
    generator = random.Random(count)
    return [make(generator) | ({"weight": generator.uniform(0.2, 2)} if n % 3 == 1 else {}) for n in range(count)]


def pairs(count):
    def make(generator):
        sides = {key: _ids(generator, 2, 7) for key in ("prompt_ids", "chosen_ids", "rejected_ids")}
        return sides | ({"margin": generator.random()} if generator.random() < 0.5 else {})

    return _rows(count, make)


def labelled(count, kind):
    labels = {
        "class": lambda generator: generator.choice(CLASSES),
        "classes": lambda generator: generator.sample(CLASSES, generator.randint(0, 2)),
        "number": lambda generator: generator.gauss(0, 2),
        "vector": lambda generator: [generator.gauss(0, 2), generator.random()],
    }
    return _rows(count, lambda generator: {"input_ids": _ids(generator, 1, 12), "label": labels[kind](generator)})


def classifier(folder, outputs):
    """With a head of zeros."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "num_labels": outputs}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, **options)
    torch.nn.init.zeros_(model.score.weight)
    return model


def logits_of(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def answer_logs(model, prompt, answer):
    logs = logits_of(model, prompt + answer)[len(prompt) - 1 : -1].log_softmax(dim=1)
    return logs[torch.arange(len(answer)), torch.tensor(answer)]


# Each of these returns a row's loss and its weight.


def dpo(model, row, frozen, loss="sigmoid", beta=0.1, gamma=0.5, sft_weight=0.0):
    ratios, reduce = [], torch.sum if loss == "sigmoid" else torch.mean
    for side in ("chosen_ids", "rejected_ids"):
        with torch.no_grad():
            before = 0 if loss == "simpo" else answer_logs(frozen, row["prompt_ids"], row[side])
        ratios.append(reduce(answer_logs(model, row["prompt_ids"], row[side]) - before))
    h = ratios[0] - ratios[1]
    value = {"sigmoid": F.softplus(-beta * h), "ipo": (h - 0.5 / beta) ** 2, "simpo": F.softplus(gamma - beta * h)}[
        loss
    ]
    return value - sft_weight * answer_logs(model, row["prompt_ids"], row["chosen_ids"]).mean(), row.get("weight", 1)


def reward(model, row, frozen):
    chosen, rejected = (logits_of(model, row["prompt_ids"] + row[side])[0] for side in ("chosen_ids", "rejected_ids"))
    return F.softplus(rejected + row.get("margin", 0) - chosen), row.get("weight", 1)


def classify(model, row, frozen, class_weights=None, labels=CLASSES):
    scores, by_class = logits_of(model, row["input_ids"]), [(class_weights or {}).get(name, 1) for name in labels]
    if isinstance(row["label"], list):
        each = [
            w * F.softplus(-s) if name in row["label"] else F.softplus(s)
            for name, s, w in zip(labels, scores, by_class, strict=True)
        ]
        return torch.stack(each).mean(), row.get("weight", 1)
    number = labels.index(row["label"])
    return scores.logsumexp(dim=0) - scores[number], row.get("weight", 1) * by_class[number]


def regress(model, row, frozen, loss="squared", delta=1.0):
    errors = (logits_of(model, row["input_ids"]) - torch.tensor(row["label"])).abs()
    huber = torch.where(errors < delta, errors**2 / 2, delta * (errors - delta / 2))
    return (huber if loss == "huber" else errors**2).mean(), row.get("weight", 1)


def distill(model, row, frozen, kl="forward", temperature=1.0, cross_entropy=0.0):
    ids = row["input_ids"]
    labels = torch.tensor(row.get("labels", ids))[1:]
    weights = torch.tensor(row.get("token_weights", [row.get("weight", 1.0)] * len(ids)))[1:] * (labels != -100)
    logits = logits_of(model, ids)[:-1]
    with torch.no_grad():
        teacher = torch.distributions.Categorical(logits=logits_of(frozen, ids)[:-1] / temperature)
    student = torch.distributions.Categorical(logits=logits / temperature)
    divergence = torch.distributions.kl_divergence(*((teacher, student) if kl == "forward" else (student, teacher)))
    losses = (1 - cross_entropy) * temperature**2 * divergence + cross_entropy * F.cross_entropy(
        logits, labels, reduction="none"
    )
    return (losses * weights).sum() / weights.sum(), weights.sum().item()


def mean_loss(loss_of, model, rows):
    losses, weights = zip(*(loss_of(model, row) for row in rows), strict=True)
    return sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)


def train(loss_of, model, rows, step_rows):
    """Train for one epoch in the rows' order, and return each step's loss."""
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **OPTIMIZER), []
    for first in range(0, len(rows), step_rows):
        optimizer.zero_grad()
        (loss := mean_loss(loss_of, model, rows[first : first + step_rows])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses
