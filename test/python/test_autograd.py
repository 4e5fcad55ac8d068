"""PyTorch's autograd. CPU tensors run on the simulator."""

import numpy as np
import pytest
from support import example, example_path, program

import attnc

torch = pytest.importorskip("torch", reason="needs PyTorch")

LEARNING = """
table: f32[heads, 17]
temperature: f32
sinks: bf16[heads]
def mask(b, h, q, kv): return kv <= q
def score(s, b, h, q, kv): return s * temperature + table[h, min(q - kv, 16)]
def sink(b, h): return sinks[h]
"""


@pytest.fixture
def leaf(device):
    torch.manual_seed(0)
    where = "cuda" if device.name == "cuda" else "cpu"
    return lambda *shape, dtype=torch.float16: torch.randn(
        shape, dtype=dtype, device=where
    ).requires_grad_()


def assert_near(ours, truth, tolerance=2e-3):
    assert (ours.double() - truth.double()).norm() <= tolerance * truth.double().norm()


def test_every_gradient_is_that_of_unfused_attention(leaf):
    q, k, v = leaf(2, 8, 150, 36), leaf(2, 2, 150, 36), leaf(2, 2, 150, 20)
    learned = {
        "table": leaf(8, 17, dtype=torch.float32),
        "temperature": leaf(dtype=torch.float32),
        "sinks": leaf(8, dtype=torch.bfloat16),
    }
    inputs, weights = [q, k, v, *learned.values()], leaf(2, 8, 150, 20).detach()

    def gradients(out, lse):
        return torch.autograd.grad((out * weights).sum() + (lse**2).sum(), inputs)

    keys, values = (x.double().repeat_interleave(4, 1) for x in (k, v))
    distance = torch.arange(150, device=q.device)[:, None] - torch.arange(150, device=q.device)
    logits = (
        q.double() @ keys.mT / 6 * learned["temperature"]
        + learned["table"][:, distance.clamp(0, 16)]
    )
    sinks = learned["sinks"].double()[:, None, None].expand(2, 8, 150, 1)
    logits = torch.cat([logits.masked_fill(distance < 0, -np.inf), sinks], -1)
    truths = gradients(logits.softmax(-1)[..., :-1] @ values, logits.logsumexp(-1))
    for ours, truth in zip(
        gradients(*program(LEARNING)(q, k, v, return_lse=True, **learned)), truths, strict=True
    ):
        assert (ours.dtype, ours.shape) == (truth.dtype, truth.shape)
        assert_near(ours, truth, 8e-3 if ours.dtype == torch.bfloat16 else 2e-3)


def test_the_sum_of_an_output_from_one_packed_tensor(leaf):
    together = leaf(2, 130, 3, 4, 64)
    example("causal")(*together.unbind(2), layout="bshd").sum().backward()
    exact = together.detach().double().requires_grad_()
    torch.nn.functional.scaled_dot_product_attention(
        *exact.transpose(1, 3).unbind(2), is_causal=True
    ).sum().backward()
    assert_near(together.grad, exact.grad)


def test_only_lse_and_only_a_bias(leaf):
    x, bias = leaf(1, 2, 70, 64).detach(), leaf(70, 70, dtype=torch.float32)
    _, lse = example("dense_bias")(
        x, x, x, bias=bias.expand(1, 2, 70, 70), scale=0.0, return_lse=True
    )
    lse.sum().backward()
    assert_near(bias.grad, 2 * bias.bfloat16().float().softmax(-1), 8e-3)


def test_dropout_follows_the_generator_and_survives_checkpointing(leaf):
    from torch.utils.checkpoint import checkpoint  # noqa: PLC0415

    x = leaf(1, 2, 100, 64)

    def attend(x):
        return example("causal")(x, x, x, dropout=0.5, deterministic=True)

    def gradient(seed, run):
        torch.manual_seed(seed)
        return torch.autograd.grad(run(x).float().square().sum(), x)[0]

    assert torch.equal(
        gradient(1, attend), gradient(1, lambda x: checkpoint(attend, x, use_reentrant=False))
    )
    assert not torch.equal(gradient(1, attend), gradient(2, attend))


def test_layers_share_one_plan_in_both_passes(leaf):
    x, plan = leaf(1, 2, 200, 64), attnc.Plan()
    out = x
    for _ in range(3):
        out = example("sliding_window")(out, x, x, window=70, plan=plan)
    out.sum().backward()
    assert plan.fills == 1


def test_a_masks_tensor_changed_before_the_backward_pass(leaf):
    x = leaf(1, 1, 50, 64)
    document = torch.zeros(1, 50, dtype=torch.int32, device=x.device)
    out = example("documents")(x, x, x, document=document)
    document[0, 20:] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_is_refused(leaf):
    x = leaf(1, 1, 20, 64)
    (gradient,) = torch.autograd.grad(example("full")(x, x, x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def test_a_gradient_penalty_is_refused_even_beside_another_path(leaf):
    x, gain = leaf(1, 1, 20, 64), leaf(64)
    h = x * gain
    (gradient,) = torch.autograd.grad((h + example("full")(h, h, h)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(gradient.square().sum(), gain)


@pytest.mark.parametrize(
    ("flags", "message"), [([], "--backward"), (["--backward"], "--deterministic")]
)
def test_a_bundle_names_the_flag_that_it_lacks(leaf, driver, tmp_path, flags, message):
    driver("compile", example_path("full"), "--head-dim=64", "--dtype=fp16", *flags, "-o", "bundle")
    x = leaf(1, 1, 20, 64)
    out = attnc.load(tmp_path / "bundle")(x, x, x)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(attnc.Error, match=message):
            out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
