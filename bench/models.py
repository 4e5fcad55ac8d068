"""A training step and generation through transformers, for each attention implementation.

    python bench/models.py [attnc sdpa flex_attention] [--tokens 8192]

The model is a random Gemma 3 in bf16, and is not compiled. Each loss must agree with the first.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import attnc.transformers  # noqa: F401

LOSS_TOLERANCE = 2e-3
GRADIENT_TOLERANCE = 0.05


def make_model(options: argparse.Namespace) -> Any:
    """Three layers of four have a sliding window."""
    config = transformers.Gemma3TextConfig(
        vocab_size=4096,
        hidden_size=128 * options.heads,
        intermediate_size=4 * 128 * options.heads,
        num_hidden_layers=4,
        num_attention_heads=options.heads,
        num_key_value_heads=max(options.heads // 4, 1),
        head_dim=128,
        query_pre_attn_scalar=128,
        sliding_window=max(options.tokens // 8, 2),
        layer_types=["sliding_attention"] * 3 + ["full_attention"],
        eos_token_id=None,
    )
    torch.manual_seed(0)
    models: Any = transformers.AutoModelForCausalLM
    with torch.device(options.device):
        return models.from_config(config, dtype=torch.bfloat16)


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(work: Callable[[], Any]) -> float:
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def report(name: str, what: str) -> None:
    print(f"{name:15} {what}", flush=True)


def train(name: str, model: Any, ids: torch.Tensor, first: dict[str, Any]) -> None:
    found: dict[str, Any] = {}

    def step() -> None:
        model.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        found.update(
            loss=loss.detach(), gradient=model.model.layers[0].self_attn.v_proj.weight.grad
        )

    model.train()
    report(name, f"first training step  {seconds(step):9.2f} s")
    loss, gradient = found["loss"].item(), found["gradient"].float()
    # A random model's loss hardly depends on its attention, but this gradient does.
    other = first.setdefault("gradient", gradient)
    error = ((gradient - other).norm() / other.norm()).item()
    report(name, f"loss                 {loss:9.4f}    gradient {error:.4f} from the first's")
    if not (abs(loss / first.setdefault("loss", loss) - 1) < LOSS_TOLERANCE):
        raise ValueError("the losses disagree")
    if not error < GRADIENT_TOLERANCE:
        raise ValueError("the gradients disagree")
    step()
    median = statistics.median(seconds(step) for _ in range(7))
    report(name, f"training step        {median * 1e3:9.2f} ms")


def generate(name: str, model: Any, ids: torch.Tensor, count: int) -> None:
    def run(tokens: int) -> float:
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return seconds(lambda: model.generate(**inputs, max_new_tokens=tokens, do_sample=False))

    model.eval()
    report(name, f"first 4 tokens       {run(4):9.2f} s")
    prompt = statistics.median(run(1) for _ in range(3))
    report(name, f"prompt               {prompt * 1e3:9.2f} ms")
    # Some implementations prepare something for each new length, and only once.
    for title in ("token, new lengths", "token, seen lengths"):
        report(name, f"{title:20} {(run(count + 1) - prompt) / count * 1e3:9.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("implementations", nargs="*", default=["attnc", "sdpa", "flex_attention"])
    parser.add_argument("--tokens", type=int, default=8192, help="of each sequence and prompt")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--heads", type=int, default=16, help="which set the model's width too")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    model = make_model(options)
    ids = torch.randint(3, 4096, (options.batch, options.tokens), device=options.device)
    machine = torch.cuda.get_device_name() if options.device == "cuda" else options.device
    print(
        f"{machine}: {options.batch} x {options.tokens} tokens, {options.heads} heads", flush=True
    )
    first: dict[str, Any] = {}
    failed = False
    for name in options.implementations:
        try:
            model.set_attn_implementation(name)
            train(name, model, ids, first)
            generate(name, model, ids, options.new_tokens)
        except Exception as error:
            report(name, f"failed: {type(error).__name__}: {str(error)[:300]}")
            failed = True
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
