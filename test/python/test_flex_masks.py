"""What a block mask fixes when it is made, and what it reads anew at each call."""

import copy
import functools
import gc
import pickle
import re
import types
import weakref

import pytest
import torch
from flex_support import assert_close, place_of, qkv, unfused
from test_trace import CASES
from torch.nn.attention import flex_attention as pytorch

import attnc
from attnc import flex
from attnc.flex import _masks

SIZES, LENGTH, current = (8, 16, 24), 48, 0


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def in_chunks(b, h, q, kv, size):
    return q // size == kv // size


def by_global(b, h, q, kv):
    return in_chunks(b, h, q, kv, current)


class Chunks(torch.nn.Module):
    def forward(self, b, h, q, kv):
        return in_chunks(b, h, q, kv, self.size)


def masks_in_a_loop(through, create, place):
    global current
    masks, holder, settings, module = [], types.SimpleNamespace(), {}, Chunks()
    size, document = 0, None
    function = {
        "closure": lambda b, h, q, kv: q // size == kv // size,
        "global": by_global,
        "attribute": lambda b, h, q, kv: in_chunks(b, h, q, kv, holder.size),
        "dict": lambda b, h, q, kv: in_chunks(b, h, q, kv, **settings),
        "module": lambda *positions: module(*positions),
        "tensor": lambda b, h, q, kv: document[q] == (document + 0)[kv],
        "nested": flex.and_masks(flex.noop_mask, by_global),
    }[through]
    for size in SIZES:
        current = holder.size = settings["size"] = module.size = size
        document = torch.arange(LENGTH, device=place) // size
        masks.append(create(function, None, None, LENGTH, LENGTH, place, 8))
    size = current = holder.size = settings["size"] = module.size = 1
    document = None
    return masks


def assert_in_chunks(inputs, outs):
    for size, out in zip(SIZES, outs, strict=True):
        assert_close(out, unfused(*inputs, None, functools.partial(in_chunks, size=size))[0])


KINDS = ["closure", "global", "attribute", "dict", "module", "tensor", "nested"]


@pytest.mark.parametrize("through", KINDS)
@pytest.mark.parametrize("create", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_masks_made_in_a_loop_keep_their_own_values(device, through, create):
    place = place_of(device)
    inputs = qkv(place, q_len=LENGTH, kv_len=LENGTH)
    masks = masks_in_a_loop(through, create(flex.create_block_mask), place)
    for attend in (flex.flex_attention, compiled(flex.flex_attention)):
        assert_in_chunks(inputs, [attend(*inputs, block_mask=mask) for mask in masks])
    for size, mask in zip(SIZES, masks, strict=True):
        function = functools.partial(in_chunks, size=size)
        theirs = pytorch.create_block_mask(function, None, None, LENGTH, LENGTH, place, 8)
        assert torch.equal(mask.to_dense(), theirs.to_dense())


@pytest.mark.parametrize("through", ["closure", "tensor"])
def test_a_loop_inside_a_compiled_function(device, through):
    def model(*inputs):
        masks = []
        for size in SIZES:
            document = torch.arange(LENGTH, device=inputs[0].device) // size

            def function(b, h, q, kv):
                if through == "closure":
                    return q // size == kv // size  # noqa: B023
                return document[q] == document[kv]  # noqa: B023

            masks.append(flex.create_block_mask(function, 1, 1, LENGTH, LENGTH, inputs[0].device))
        return [flex.flex_attention(*inputs, block_mask=mask) for mask in masks]

    inputs = qkv(place_of(device), q_len=LENGTH, kv_len=LENGTH)
    assert_in_chunks(inputs, compiled(model)(*inputs))


def refill(tensor, contents):
    """As a collective or a graph's replay does, it leaves the version counter alone."""
    version = tensor._version
    torch.from_dlpack(tensor).copy_(contents)
    assert tensor._version == version


@pytest.mark.parametrize("create", [lambda x: x, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("reads", ["tensor", "derived", "0-d"])
def test_a_write_that_leaves_no_version_counts(device, reads, create):
    place = place_of(device)
    inputs = [x.requires_grad_() for x in qkv(place, 1, 1, 300, 300)]
    reach = torch.full(() if reads == "0-d" else (1,), 5, device=place, dtype=torch.int32)
    function = {
        "tensor": lambda b, h, q, kv: (q - kv).abs() < reach[h],
        "derived": lambda b, h, q, kv: (q - kv).abs() < reach.cumsum(0)[0],
        "0-d": lambda b, h, q, kv: (q - kv).abs() < reach,
    }[reads]
    mask = create(flex.create_block_mask)(function, 1, 1, 300, 300, place)
    for value in (5, 250):
        refill(reach, torch.tensor(value))
        truth = unfused(*inputs, None, function)[0]
        assert_close(flex.flex_attention(*inputs, block_mask=mask), truth)


@pytest.mark.parametrize("library", [flex, pytorch])
def test_a_write_to_the_lists_that_leaves_no_version_counts(device, library):
    place = place_of(device)
    inputs = qkv(place, 1, 1, 256, 256)
    mask = library.create_block_mask(flex.noop_mask, 1, 1, 256, 256, place)
    counts = mask.full_kv_num_blocks
    for count in (1, 2, 1):
        refill(counts, torch.tensor(count))
        truth = unfused(*inputs, visible=torch.arange(256, device=place) < 128 * count)[0]
        assert_close(flex.flex_attention(*inputs, block_mask=mask), truth)
        assert_close(flex.flex_attention(*inputs, block_mask=mask.to(place)), truth)


def test_layers_share_the_plan_of_a_mask_of_numbers_even_after_printing_it(device):
    place = place_of(device)
    inputs = qkv(place)
    mask = flex.create_block_mask(functools.partial(in_chunks, size=9), 1, 1, 40, 40, place)
    assert str(mask) != repr(mask)
    assert mask.shape == (1, 1, 40, 40)
    for _ in range(3):
        flex.flex_attention(*inputs, block_mask=mask)
    assert _masks.plan_of(mask).fills == 1


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_mask_that_reads_contents_in_python_follows_them_or_refuses(is_compiled):
    create, attend = (
        torch.compile(x, backend="aot_eager", disable=not is_compiled)
        for x in (flex.create_block_mask, flex.flex_attention)
    )
    inputs, size, shift = qkv("cpu"), torch.tensor(8), 0

    def function(b, h, q, kv):
        return in_chunks(b, h, q + shift, kv, int(size))

    mask = create(function, 1, 1, 40, 40, "cpu")
    for value in (8, 16):
        size.fill_(value)
        truth = unfused(*inputs, None, function)[0]
        assert_close(attend(*inputs, block_mask=mask), truth)
    shift = 1
    with pytest.raises(attnc.Error, match="has changed since create_block_mask"):
        attend(*inputs, block_mask=mask)


def test_a_mask_can_be_copied_and_pickled_and_alone_keeps_its_tensors():
    inputs, size = qkv("cpu"), torch.tensor(8)
    function = functools.partial(in_chunks, size=size)
    mask = flex.create_block_mask(function, 1, 1, 40, 40, "cpu")
    truth = unfused(*inputs, None, function)[0]
    for other in (copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert_close(flex.flex_attention(*inputs, block_mask=other), truth)
    kept = weakref.ref(size)
    del size, function, mask, other
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("case", CASES)
def test_a_mask_has_the_program_of_its_function(case):
    def function(b, h, q, kv):
        terms = CASES[case]((q - kv) / 3, q, kv)
        return sum(term.float().sum() for term in terms) > 0.5

    def program(mask_mod):
        source, bindings = flex.trace(mask_mod=mask_mod)
        places = {name: f"parameter{place}" for place, name in enumerate(bindings)}
        source = re.sub(r"\b(\w+?)(?=_size\d|\b)", lambda x: places.get(x[1], x[1]), source)
        return source, [x.tolist() for x in bindings.values()]

    mask = flex.create_block_mask(function, 1, 1, 5, 8, "cpu")
    assert mask.mask_mod is not function
    assert program(mask.mask_mod) == program(function)
