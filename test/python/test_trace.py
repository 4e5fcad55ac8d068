"""Traced functions mean what PyTorch makes of them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from flex_support import assert_close, assert_same_gradients, normal, qkv, unfused

import attnc
from attnc import _trace, flex

ROWS, COLUMNS = 5, 8
FLOATS, MATRIX, CUBE = normal(COLUMNS), normal(COLUMNS, 4), normal(COLUMNS, 3, 4)
WEIGHTS, SIX = normal(3, 4, seed=1), normal(2, 3, 2, 2, ROWS, COLUMNS)
INTEGERS = torch.tensor([3, -7, 0, 250, -128, 1, 5, -2])
BYTES, SHORTS = INTEGERS.to(torch.uint8), (INTEGERS * 100).to(torch.int16)
HALVES, ORDER = torch.full((COLUMNS,), 0.1, dtype=torch.bfloat16), torch.tensor([2, 0, -1])
LAYERS = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.SiLU(), torch.nn.Linear(4, 2))
SORTED = torch.tensor([[-1, -0.375, 0, 0, 2], [-3, -2, 0.1, 0.625, 4]])
LOOKUP = torch.nn.Embedding(COLUMNS, 2)
ZERO_D = [torch.tensor(x) for x in (2**40 + 3, 0.25, True)] + [torch.tensor(3, dtype=torch.int32)]


def scores_of(score_mod):
    """The program's value for each pair, from the LSE of rows that see one key each."""
    source, bind = flex.trace(score_mod=score_mod)
    source += "def mask(b, h, q, kv): return kv == b\n"
    q = torch.zeros(COLUMNS, 1, ROWS, 8)
    k = torch.zeros(COLUMNS, 1, COLUMNS, 8)
    q[..., 0], k[..., 0] = torch.arange(ROWS) - 1.75, torch.arange(COLUMNS) / 4 - 0.5
    lse = attnc.compile(source).reference(q, k, k, scale=1.0, bind=bind)[1]
    return torch.from_numpy(lse[:, 0].T), q[0, 0] @ k[0, 0].T


def in_place(s, q, kv):
    total = torch.zeros(())
    total += s
    alias, copy = total.float(), total.clone()
    total.mul_(2).clamp_(min=-1)
    near = q > kv
    near |= kv == 6
    return alias + near + copy


def unpacked(s, q, kv):
    first, second, _ = CUBE[kv]
    best = MATRIX[q].max(dim=0)
    return first[1] * second[-1] + best.values + best.indices + len(first)


# Each gives a few terms, from the score and the two positions.
CASES = {
    "floor division": lambda s, q, kv: [
        (q - kv) // 3,
        (q - kv) % -3,
        s // 0.3,
        s % -0.7,
        7 // (kv + 1),
    ],
    "truncation": lambda s, q, kv: [
        torch.div(q - kv, 3, rounding_mode="trunc"),
        torch.div(kv - q, -2, rounding_mode="trunc"),
        torch.div(s, 0.3, rounding_mode="trunc"),
        torch.div(q - kv, 3, rounding_mode="floor"),
        torch.fmod(q - kv, -3),
        s.fmod(0.7),
        (s * 3).long(),
        s.frac(),
    ],
    "rounding": lambda s, q, kv: [
        ((q - kv) / 2).round(),
        torch.round(s, decimals=1),
        (s * 9).round(decimals=-1),
        s.floor() / 2,
        s.ceil(),
        s.trunc(),
        (s * 1e30).floor() / 1e30,
        s.sign(),
    ],
    "bools": lambda s, q, kv: [
        (q > 1) + (kv > 2),
        (q > 1) * (kv > 2),
        ~(q > kv),
        (q > 1) ^ (kv > 2),
        (q > 1) + 1,
        (q > 1) & 3,
        torch.logical_and(q, s),
        torch.logical_not(kv),
        (q > 1) == (kv > 2),
        True & (q > kv),
        (q > kv) | False,
        kv.bool(),
    ],
    "bits and powers": lambda s, q, kv: [
        ~q,
        (q - kv) >> 1,
        1 << q,
        q ^ kv & 5,
        2**q,
        (-3) ** q,
        (q - 2) ** (kv - 5),
        (q - kv) ** 2,
        2.0**-kv,
        (kv + 1) ** -0.5,
        (-s) ** 3,
        -(s**2),
        q - (kv - 1),
        q / (kv + 1) / 2,
        q * (kv // 2),
    ],
    "narrow integers": lambda s, q, kv: [
        BYTES[kv] + BYTES[q],
        BYTES[kv] - 9,
        BYTES[kv] + q,
        ~BYTES[kv],
        -BYTES[kv],
        SHORTS[kv] * 7 // 64,
        (q * 100).to(torch.int8),
        (INTEGERS.int()[kv] * 1103515245 + 12345) >> 24,
        (INTEGERS[kv] * 1103515245 + 12345) % 101,
        (INTEGERS * 3**30)[kv].int() % 7,
        BYTES[kv] > -1,
        BYTES[kv] < 300,
        BYTES[kv] | -16,
        INTEGERS.char()[kv].abs(),
        INTEGERS.char()[kv] // -1,
    ],
    "small arguments": lambda s, q, kv: [
        F.softplus(s - 20).log(),
        F.logsigmoid(s + 20) * 1e8,
        *(
            f(s * 1e-9) * 1e9
            for f in (torch.expm1, torch.log1p, torch.sinh, torch.asinh, torch.atanh)
        ),
        *(f(s / 20) * 20 for f in (torch.expm1, torch.log1p)),
    ],
    "other floats": lambda s, q, kv: [
        s + HALVES[kv],
        HALVES[kv] == 0.1,
        FLOATS.half()[kv] * s,
        FLOATS.double()[kv] * s,
        torch.tensor(0.1, dtype=torch.bfloat16) * s,
        torch.where(q > kv, s, torch.finfo(torch.float32).min).exp(),
    ],
    "0-d tensors": lambda s, q, kv: [(ZERO_D[0] + q) % 7, *(x * s for x in ZERO_D[1:])],
    "selection": lambda s, q, kv: [
        torch.where(q > kv, 1, 0.5),
        s.where(q > kv, -s),
        ZERO_D[2].where(q > kv, other=kv > 2),
        s.masked_fill(q == kv, 3),
        q.clamp(1, 3),
        kv.clamp(max=2.5),
        torch.clamp(s, min=FLOATS[q]),
        torch.max(q, kv),
        torch.minimum(s, kv),
        torch.add(s, q, alpha=2),
        torch.lerp(s, FLOATS[kv], 0.3),
        (s / q).isfinite(),
        torch.full_like(s, 2) + q.new_ones(()) + s.new_tensor(0.5) + torch.zeros_like(kv),
    ],
    "activations": lambda s, q, kv: [
        *(f(s) for f in (F.gelu, F.relu, F.silu, F.mish, F.elu, F.selu, F.softplus, F.logsigmoid)),
        *(f(s) for f in (F.leaky_relu, F.hardtanh, F.softsign, F.hardswish, F.relu6, F.celu)),
        F.gelu(s, approximate="tanh"),
        F.softplus(s, beta=3, threshold=2),
    ],
    "functions": lambda s, q, kv: [
        *(f(s) for f in (torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.erfc, torch.expm1)),
        *(
            f(kv + 1)
            for f in (torch.log1p, torch.log10, torch.rsqrt, torch.reciprocal, torch.acosh)
        ),
        torch.tan(s / 4),
        torch.atanh(s / 4),
        torch.asin(s / 4) + 2 * torch.arccos(s / 4),
        torch.atan2(s, q - kv),
        torch.logaddexp(s, FLOATS[kv]),
        torch.hypot(s, FLOATS[kv]),
    ],
    "indexing": lambda s, q, kv: [
        FLOATS[q - kv],
        FLOATS[-1],
        MATRIX[kv][q % 4],
        MATRIX[:, q % 4][kv],
        CUBE[kv, ..., 1][-1],
        CUBE[kv, 1:, ::2][-1, q % 2 - 1],
        MATRIX[kv, ORDER][q % 3],
        MATRIX[kv, [3, 1]][q % 2],
        CUBE[ORDER + q, :, ORDER][2, q % 3],
        CUBE[kv, None].squeeze(0).T[q % 4, 2],
        CUBE[kv].reshape(2, -1)[q % 2, -q],
        CUBE[kv].flatten()[q * 2],
        MATRIX[kv].gather(0, q.view(1) % 4)[0],
        torch.stack([q, kv, s])[kv % 3 - 1],
        torch.cat([MATRIX[kv], FLOATS])[q * 2],
        SIX[q % 2, -1 - kv % 3, 1, -(q % 2), q, kv],
        FLOATS.cumsum(0)[kv] + torch.arange(9)[q],
    ],
    "reductions": lambda s, q, kv: [
        torch.dot(MATRIX[q], MATRIX[kv]),
        (MATRIX[q] - MATRIX[kv]).pow(2).sum(-1),
        (MATRIX[q] - MATRIX[kv]).norm(),
        torch.linalg.vector_norm(MATRIX[kv], 1),
        CUBE[kv].mean(),
        CUBE[kv].sum(0, keepdim=True)[0, q % 4],
        CUBE[kv].amax((0, 1)),
        MATRIX[kv].min(),
        MATRIX[kv].argmin(),
        MATRIX[kv].prod(),
        INTEGERS.eq(kv).any(),
        (MATRIX[kv] > -1).all(-1),
        INTEGERS.gt(q).sum(),
    ],
    "products": lambda s, q, kv: [
        (WEIGHTS @ MATRIX[kv])[q % 3],
        (MATRIX[kv] @ WEIGHTS.T).sum(),
        (CUBE[kv] @ WEIGHTS.T)[q % 3, 1],
        torch.einsum("d,d->", MATRIX[q], MATRIX[kv]),
        F.cosine_similarity(MATRIX[q], MATRIX[kv], dim=0),
        MATRIX[kv].softmax(0)[q % 4],
        LAYERS(s[None])[q % 2],
        LOOKUP(kv)[q % 2],
    ],
    "searches": lambda s, q, kv: [
        torch.searchsorted(SORTED[0], s),
        torch.searchsorted(SORTED[q % 2], kv - 3, side="right"),
        torch.searchsorted(SORTED, torch.stack([s, -s])[:, None])[q % 2, 0],
        torch.searchsorted(SORTED[q % 2, 1:] + kv, q, right=True),
        torch.bucketize(s, torch.arange(-2, 3), out_int32=True),
        torch.bucketize(s.double(), SORTED[1].double()),
        torch.bucketize(s, SORTED[1].bfloat16()),
    ],
    "statements": lambda s, q, kv: [in_place(s, q, kv), unpacked(s, q, kv)],
}


@pytest.mark.parametrize("case", CASES)
def test_values_are_pytorchs(case):
    terms = CASES[case]
    for place in range(len(terms(torch.tensor(0.5), torch.tensor(0), torch.tensor(0)))):
        values, scores = scores_of(lambda s, b, h, q, kv, place=place: terms(s, q, kv)[place])
        truth = torch.empty_like(values)
        for q, kv in itertools.product(range(ROWS), range(COLUMNS)):
            truth[q, kv] = terms(scores[q, kv], torch.tensor(q), torch.tensor(kv))[place].detach()
        assert torch.allclose(values, truth, atol=2e-6, rtol=2e-6), f"term {place}"


def source_of(**functions):
    return flex.trace(**functions).source


def test_source_reads_like_a_written_program():
    document, table = torch.zeros(300, dtype=torch.int64), normal(4, 257)

    def same_document(b, h, q_idx, kv_idx):
        return document[q_idx] == document[kv_idx]

    traced = flex.trace(
        mask_mod=flex.and_masks(lambda b, h, q, kv: q >= kv, same_document),
        score_mod=lambda s, b, h, q, kv: s + table[h, (kv - q).clamp(-128, 128) + 128],
    )
    assert traced.bindings == {"document": document, "table": table}
    assert traced.source == (
        "document: i64[document_size0]\n"
        "table: f32[table_size0, 257]\n\n\n"
        "def mask(b, h, q, kv):\n"
        "    return q >= kv and document[q] == document[kv]\n\n\n"
        "def score(s, b, h, q, kv):\n"
        "    return s + table[h, clamp(kv - q, -128, 128) + 128]\n"
    )


def test_functions_that_change_nothing_are_left_out():
    assert source_of(mask_mod=flex.noop_mask, score_mod=lambda s, b, h, q, kv: s) == ""


def test_unsafe_names_stay_out_of_the_source():
    names = ["q", "exp", "t1", "heads", "if", "größe", "x]\nimport os", "a", "a_size0"]
    tables = {name: normal(COLUMNS, seed=seed) for seed, name in enumerate(names)}

    def score_mod(s, b, h, q, kv, tables=tables):
        total = s.exp()
        return total * total + sum(table[kv] for table in tables.values())

    values, scores = scores_of(score_mod)
    assert "import" not in source_of(score_mod=score_mod)
    torch.testing.assert_close(values.float(), (2 * scores).exp() + sum(tables.values()))


def test_sinks():
    sinks = normal(2)
    source, bindings = _trace.trace(sink_mod=lambda b, h: sinks[h] + b)
    assert source.endswith("def sink(b, h):\n    return sinks[h] + float(b)\n")
    assert bindings["sinks"] is sinks


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.library.custom_op("attnc_test::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() + 1)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, q, kv: s if q > kv else -s, "cannot branch.*torch.where"),
        (lambda s, b, h, q, kv: s + max(q, kv), "cannot branch"),
        (lambda s, b, h, q, kv: s + math.exp(h), "cannot branch"),
        (lambda s, b, h, q, kv: s + [1, 2][h], "cannot branch"),
        (lambda s, b, h, q, kv: s + FLOATS[kv].item(), "cannot branch"),
        (lambda s, b, h, q, kv: torch.lgamma(s), "cannot trace lgamma"),
        (lambda s, b, h, q, kv: MATRIX[kv].sort()[0][0], "cannot trace sort"),
        (lambda s, b, h, q, kv: through_numpy(s), "cannot trace through_numpy"),
        (lambda s, b, h, q, kv: F.dropout(s), "cannot trace dropout"),
        (lambda s, b, h, q, kv: s + torch.rand(()), "cannot trace rand"),
        (lambda s, b, h, q, kv: torch.searchsorted(FLOATS, s, sorter=INTEGERS), "a sorter"),
        (lambda s, b, h, q, kv: torch.searchsorted(MATRIX, s), "cannot search the shape"),
        (lambda s, b, h, q, kv: StraightThrough.apply(s), "StraightThrough: its backward"),
        (lambda s, b, h, q, kv: FLOATS[q : q + 2].sum(), "slice's bounds"),
        (lambda s, b, h, q, kv: FLOATS[s], "an index must be"),
        (lambda s, b, h, q, kv: FLOATS[q, kv], "too many indices"),
        (lambda s, b, h, q, kv: MATRIX[kv, 4], "index 4 is out of range"),
        (lambda s, b, h, q, kv: (torch.ones(2000) * s).sum(), "2000 elements"),
        (lambda s, b, h, q, kv: FLOATS.clone().add_(s)[0], "in place"),
        (lambda s, b, h, q, kv: s.view(1).add_(1) + s, "in place through a view"),
        (lambda s, b, h, q, kv: s.expand(q), "cannot trace expand"),
        (lambda s, b, h, q, kv: torch.tensor([q, kv]).sum(), "cannot (trace|branch)"),
        (lambda s, b, h, q, kv: (MATRIX[q] * FLOATS).sum(), "do not broadcast"),
        (lambda s, b, h, q, kv: s + 1j, "cannot trace add"),
        (lambda s, b, h, q, kv: q + 2**70, "64-bit"),
        (lambda s, b, h, q, kv: MATRIX[kv], r"one element, not the shape \[4\]"),
        (lambda s, b, h, q, kv: None, "must return a tensor"),
        (lambda b, h, q, kv: q, r"must take \(s, b, h, q, kv\)"),
        (3, "must be a function"),
    ],
)
def test_refusals_name_the_cause(score_mod, message):
    with pytest.raises(attnc.Error, match=message):
        flex.trace(score_mod=score_mod)


def scaling(forward_gain, backward_gain, has_context):
    """All that it makes share the code of their methods."""

    def forward(x, copies):
        x = x.expand(copies) @ torch.ones(copies, 1, dtype=x.dtype)
        return x.sum() * forward_gain / copies

    methods = {"backward": lambda ctx, gradient: (gradient * backward_gain, None)}
    if has_context:
        methods["forward"] = lambda ctx, *inputs: forward(*inputs)
    else:
        methods |= {"forward": forward, "setup_context": lambda ctx, inputs, output: None}
    methods = {name: staticmethod(method) for name, method in methods.items()}
    return type("Scaling", (torch.autograd.Function,), methods)


@pytest.mark.parametrize("has_context", [False, True])
def test_an_autograd_function_is_judged_by_its_own_backward(has_context):
    right, wrong = scaling(2.0, 2.0, has_context), scaling(3.0, 2.0, has_context)
    assert "2.0" in flex.trace(score_mod=lambda s, *_: right.apply(s, 3)).source
    with pytest.raises(attnc.Error, match="Scaling: its backward"):
        flex.trace(score_mod=lambda s, *_: right.apply(s, 3) + wrong.apply(s, 3))
    context = [None] * has_context
    stopped = flex.trace(score_mod=lambda s, *_: torch.no_grad()(right.forward)(*context, s, 3))
    assert "stop_gradient" in stopped.source


def test_a_write_after_a_read_is_refused():
    def score_mod(s, b, h, q, kv):
        table = FLOATS.clone()
        term = table[kv]
        table.neg_()
        return s + term

    with pytest.raises(attnc.Error, match="in place after reading it"):
        flex.trace(score_mod=score_mod)


@pytest.mark.parametrize("function", [F.relu6, F.hardtanh, F.softplus, torch.asinh])
def test_gradients_at_bounds_are_pytorchs(function):
    table, (q, k, v) = torch.tensor([0.0, 6, -1, 1, 0.5], requires_grad=True), qkv("cpu")

    def score_mod(s, b, h, q, kv):
        return s + function(table[kv % 5])

    out = flex.flex_attention(q, k, v, score_mod)
    assert_same_gradients(out, unfused(q, k, v, score_mod)[0], [table])


def test_a_lazily_negated_tensor_is_read_with_its_sign():
    inputs, pairs = qkv("cpu"), torch.complex(normal(40), normal(40, seed=1))
    for table in (pairs.imag, pairs.conj().imag):

        def score_mod(s, b, h, q, kv, table=table):
            return s + table[kv]

        assert_close(flex.flex_attention(*inputs, score_mod), unfused(*inputs, score_mod)[0])


def test_a_mask_must_be_boolean():
    with pytest.raises(attnc.Error, match="must return a bool"):
        flex.trace(mask_mod=lambda b, h, q, kv: q - kv)


def test_detach_is_fine_where_no_gradient_flows():
    assert "where" in source_of(score_mod=lambda s, b, h, q, kv: s.where(s.detach() > 0, 0))
    with torch.no_grad():
        assert "round" in source_of(score_mod=lambda s, b, h, q, kv: StraightThrough.apply(s))
