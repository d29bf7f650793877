"""Full training of a mixture of experts, beside FSDP2 and transformers' expert parallelism: python -m benchmarks.moe

The model is a random Qwen3-MoE of 208M parameters: 8 layers of width 512, each with 16 experts of which a token visits
2.
"""

import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.common import Work, print_ratios, print_throughput, run_ductile, run_fsdp2, write_rows


def moe_config(vocabulary: int) -> transformers.Qwen3MoeConfig:
    return transformers.Qwen3MoeConfig(
        vocab_size=vocabulary,
        hidden_size=512,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_experts=16,
        num_experts_per_tok=2,
        moe_intermediate_size=896,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    )


def write_model(folder: Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(Work.model)
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(moe_config(len(tokenizer))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, write_model(Path(folder, "model")))
        write_rows(work)
        ours = run_ductile(work, "Ductile, 2 owners", "layout.expert=all")
        inexact = run_ductile(work, "Ductile, 2 owners, exact: false", "layout.expert=all", "exact=false")
        one_owner = run_ductile(work, "Ductile, 1 owner")
        peers = [
            run_fsdp2(work, "FSDP2", "--experts=grouped_mm"),
            run_fsdp2(work, "FSDP2, weights kept, one reduction a step", "--experts=grouped_mm", "--keep"),
            run_fsdp2(work, "transformers' expert parallelism", "--expert-parallel"),
            run_fsdp2(work, "transformers' expert parallelism, one reduction a step", "--expert-parallel", "--keep"),
        ]
    print_throughput([ours, inexact, one_owner, *peers])
    print_ratios(ours, peers)
    print(f"exact:  {ours.tokens_a_second / inexact.tokens_a_second:.2f} of the speed without it")


if __name__ == "__main__":
    main()
