"""GRPO with LoRA: sample a group of answers to each prompt, and move towards those that beat their group.

    torchrun --standalone --nproc-per-node 2 examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct runs/grpo 22
    torchrun --standalone --nproc-per-node 3 examples/grpo.py HuggingFaceTB/SmolLM2-135M-Instruct runs/grpo 60

The arguments are the model, the run folder, and the microbatch to stop at. A microbatch is one prompt's group.
"""

import sys

import torch
import transformers

import ductile

TOPICS = ["rain", "bread", "the moon", "a bicycle", "music", "winter", "a library", "the sea", "coffee", "a bridge"]
PROMPTS_A_STEP, GROUP, KL_WEIGHT = 4, 6, 0.02
SAMPLING = ductile.Sampling(max_new_tokens=20, temperature=1.0, seed=0)


def reward(answer: str) -> float:
    """Your reward function. This one wants five words."""
    return -abs(len(answer.split()) - 5)


def prompt(tokenizer: transformers.PreTrainedTokenizerBase, number: int) -> list[int]:
    chat = [{"role": "user", "content": f"Describe {TOPICS[number % len(TOPICS)]}."}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def main(name: str, run: str, stop_at: int, group: ductile.Group) -> None:
    tokenizer, opened = transformers.AutoTokenizer.from_pretrained(name), ductile.open_model(name, lora=ductile.Lora())
    model = ductile.shard(opened.module.eval(), group, weights=opened.weights, keep_gathered="auto")
    policy, reference = ductile.LanguageModel(model), ductile.FrozenModel(model, adapters_off=True)
    optimizer = ductile.Optimizer(model, ductile.AdamW(lr=2e-3), clip=1.0)
    window, history = ductile.Window(model), ductile.History(run)
    done = resumed_at = ductile.load(run, model, optimizer, window)["done"] if history.newest() else 0

    while done < stop_at:
        step, within = divmod(done, PROMPTS_A_STEP)
        in_round = min(group.world, PROMPTS_A_STEP - within, stop_at - done)
        prompts = [prompt(tokenizer, done + n) for n in range(in_round) for _ in range(GROUP)]
        # Each answer depends on the weights and on its row's number, never on the rank that decodes it.
        answers = ductile.generate(
            model, prompts, SAMPLING, stop_ids=[tokenizer.eos_token_id], first_row=done * GROUP, micro_rows=GROUP
        )
        if window.turn < in_round:
            mine = slice(window.turn * GROUP, (window.turn + 1) * GROUP)
            rewards = torch.tensor(
                [float(reward(tokenizer.decode(a, skip_special_tokens=True))) for a in answers[mine]]
            )
            advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).to(group.device)
            batch = ductile.collate([*map(ductile.Row.of, prompts[mine], answers[mine])])
            before = reference.log_probabilities(batch)
            logs = policy.log_probabilities(batch)  # 0 outside the answers, so those tokens add nothing below
            kl = ((before - logs).exp() - (before - logs) - 1).sum()
            loss = (
                -(advantages[:, None] * logs).sum() + KL_WEIGHT * kl
            )  # On-policy, PPO's ratio is 1 and never clipped.
            window.backward(loss, count=batch.count, metrics={"reward": (rewards.sum(), GROUP), "kl": kl})
        else:
            reference.idle()
            window.idle()
        done += in_round
        if done % PROMPTS_A_STEP == 0:
            means = window.totals.means
            optimizer.step(window.finish())
            if group.rank == 0:
                print(f"step {step + 1}: reward {means['reward']:.3f}, KL {means['kl']:.4f}", flush=True)

    if done > resumed_at:
        path, state = history.path(*divmod(done, PROMPTS_A_STEP)), (model, optimizer, window)
        ductile.save(path, *state, extra={"done": done}, attachments=opened.files, adapters_only=True)


if __name__ == "__main__":
    with ductile.start() as ranks:
        main(sys.argv[1], sys.argv[2], int(sys.argv[3]), ranks)
