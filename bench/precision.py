"""The error of each precision against fp64, on random inputs and on those of GPT-2's layers.

    python bench/precision.py [--device cuda]

On the CPU the kernels run in the simulator. GPT-2's weights come from the Hugging Face Hub. The
last column is a model of SageAttention's rounding.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import sage_model
import torch
import transformers

import attnc

TOKENS = 1024
MODEL = "openai-community/gpt2"
EXAMPLES = Path(__file__).parents[1] / "examples"
PRECISIONS: dict[str, dict[str, Any]] = {
    "fp16": {},
    "bf16": {"dtype": "bf16"},
    "int8": {"quantize": "int8", "always_quantize": True},
    "fp8": {"quantize": "fp8", "always_quantize": True},
}


def layers_of_gpt2() -> list[list[torch.Tensor]]:
    """Q, K and V of each, as it reads a part of Python's language reference."""
    library: Any = transformers
    model = library.AutoModel.from_pretrained(MODEL)
    text = " ".join(topics["specialnames"].split())
    ids = library.AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=TOKENS)
    layers: list[list[torch.Tensor]] = []

    def keep(module: Any, inputs: Any, qkv: torch.Tensor) -> None:
        layers.append(list(qkv.view(1, TOKENS, 3, model.config.n_head, -1).permute(2, 0, 3, 1, 4)))

    for block in model.h:
        block.attn.c_attn.register_forward_hook(keep)
    with torch.no_grad():
        model(torch.tensor([ids["input_ids"]]))
    return layers


def inputs() -> Iterator[tuple[str, str, list[list[torch.Tensor]]]]:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, TOKENS, 128)
    yield "Unit normal", "full", [[q, k, v]]
    yield "20 added to 8 channels of K", "full", [[q, k + 20 * (torch.arange(128) < 8), v]]
    yield "4 channels of K times 10", "full", [[q, k * (1 + 9 * (torch.arange(128) % 37 == 0)), v]]
    yield "128k keys", "full", [[q[:, :1, :64], *torch.randn(2, 1, 1, 2**17, 128)]]
    yield "Scale sqrt(128)", "full", [[q * 128, k, v]]
    yield "GPT-2", "causal", layers_of_gpt2()


def errors_of_sage(
    attend: attnc.Attention, qkv: list[torch.Tensor], causal: bool
) -> tuple[float, float]:
    q, k, v = (x.half() for x in qkv)
    truth = torch.from_numpy(attend.reference(q, k, v)[0]).flatten()
    out = sage_model.attend(q, k, v, causal).flatten()
    return float((out - truth).norm(1) / truth.norm(1)), float(
        torch.cosine_similarity(out, truth, 0)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"{'relative L1 (cosine)':32}" + "".join(f"{name:>20}" for name in [*PRECISIONS, "Sage"]))
    for title, example, layers in inputs():
        attend = attnc.load(EXAMPLES / f"{example}.attn")
        errors: list[list[tuple[float, float]]] = []
        for options in PRECISIONS.values():
            reports = [
                attnc.check(
                    attend, *(x.to(device, torch.float16) for x in qkv), decode=False, **options
                )
                for qkv in layers
            ]
            if not all(reports):
                raise SystemExit(next(str(report) for report in reports if not report))
            errors.append([(r["output"]["relative_l1"], r["output"]["cosine"]) for r in reports])
        errors.append([errors_of_sage(attend, qkv, example == "causal") for qkv in layers])
        rows = {title: [tuple(map(statistics.mean, zip(*e, strict=True))) for e in errors]}
        if len(layers) > 1:
            rows[f"{title}, the worst layer"] = [max(e) for e in errors]
        for name, cells in rows.items():
            print(f"{name:32}" + "".join(f"{l1:10.4f} ({c:.5f})" for l1, c in cells), flush=True)


if __name__ == "__main__":
    main()
