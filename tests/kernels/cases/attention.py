import torch

from ductile.kernels.attention import Band, Options, attention
from tests.kernels.cases.case import Case, drawn, meta

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}


def starts_of(documents):
    """From each row's list of document lengths."""
    return torch.stack([torch.cat([torch.arange(length) == 0 for length in row]) for row in documents])


def reference(query, key, value, sinks=None, *, documents, window=None, softcap=None, scale):
    """Each document alone, with all its scores at once. The inputs are [rows, length, heads, width]."""
    rows = []
    for row, lengths in enumerate(documents):
        results = []
        for q, k, v in zip(*(tensor[row].split(lengths) for tensor in (query, key, value)), strict=True):
            k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
            scores = torch.einsum("qhw,khw->hqk", q, k) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            terms = scores.exp().tril().triu(1 - (window or len(q)))
            totals = terms.sum(dim=2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
            results.append(torch.einsum("hqk,khw->qhw", terms / totals, v))
        rows.append(torch.cat(results))
    return torch.stack(rows)


def case(name, documents, heads, widths, dtype=torch.bfloat16, *, window=None, softcap=None, sinks=False):
    rows, length, scale = len(documents), sum(documents[0]), 1.5 * widths[0] ** -0.5
    shapes = [(heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])]

    def inputs():
        return [drawn(rows, length, *shape, dtype=dtype) for shape in shapes] + [drawn(heads[0], dtype=dtype)] * sinks

    def run(back_end, query, key, value, sinks=None):
        band = Band.of(rows, length, query.device, starts=starts_of(documents), window=window)
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return back_end(attention)(*heads_first, sinks, band, Options(scale, softcap))

    def expected(*inputs):
        return reference(*inputs, documents=documents, window=window, softcap=softcap, scale=scale)

    return Case(f"attention {name}", inputs, run, expected, TOLERANCES[dtype])


CASES = [
    case("causal", [[270]], (2, 1), (64, 64)),
    case("packed", [[3, 1, 330, 53]], (1, 1), (128, 128)),
    case("in a window", [[400]], (1, 1), (80, 80), torch.float16, window=270),
    case("packed in windows", [[70, 1, 4], [32, 43]], (4, 2), (10, 10), torch.float32, window=37),
    case("capped", [[9, 101]], (1, 1), (256, 256), softcap=2.0),
    case("with sinks", [[33], [20, 13]], (3, 1), (96, 96), sinks=True, window=7),
    case("capped with sinks", [[100]], (2, 2), (24, 6), torch.float32, softcap=1.5, sinks=True),
    case("with narrower values", [[66]], (2, 2), (192, 128)),
    case("of two tokens", [[2], [1, 1]], (2, 1), (16, 16), torch.float32),
]


def real_size(name, heads, widths, softcap=None, sinks=False):
    def run(back_end):
        shapes = [(heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])]
        inputs = [meta(1, 8192, *shape).transpose(1, 2) for shape in shapes]
        band, options = Band.of(1, 8192, torch.device("meta")), Options(widths[0] ** -0.5, softcap)
        out = back_end(attention)(*inputs, meta(heads[0]) if sinks else None, band, options)
        out.backward(torch.empty_like(out))

    run.__name__ = f"attention_of_{name}"
    return run


REAL_SIZES = [
    real_size("llama_8b", (32, 8), (128, 128)),
    real_size("qwen3_30b", (32, 4), (128, 128)),
    real_size("gpt_oss", (64, 8), (64, 64), sinks=True),
]
