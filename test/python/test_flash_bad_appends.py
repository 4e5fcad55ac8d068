"""flash_attn_with_kvcache where only the device can see that a new key has no place."""

import pytest

import attnc

torch = pytest.importorskip("torch")
from unfused import where  # noqa: E402

from attnc.flash import flash_attn_with_kvcache  # noqa: E402

PAGES, PAGE, HUGE = 4, 8, 2**31 - 1
# The lengths, other arguments, and the (page, row) of each sequence's two tokens, if they have one.
CASES = {
    "padding row": ([0, 0], {"block_table": [[-1], [3]]}, [[], [(3, 0), (3, 1)]]),
    "beside page 0": ([2, 2], {"block_table": [[0], [-1]]}, [[(0, 2), (0, 3)], []]),
    "past the pages": ([2, 3], {"block_table": [[3], [4]]}, [[(3, 2), (3, 3)], []]),
    "second page": ([7, 7], {"block_table": [[1, HUGE], [2, 0]]}, [[(1, 7)], [(2, 7), (0, 0)]]),
    "all padding": ([0, 5], {"block_table": [[-1], [-7]]}, [[], []]),
    "past the table": ([15, 0], {"block_table": [[0, 1], [2, 3]]}, [[], [(2, 0), (2, 1)]]),
    "negative row": ([1, 1], {"cache_batch_idx": [2, -1]}, [[(2, 1), (2, 2)], []]),
    "past the rows": ([1, 1], {"cache_batch_idx": [9, 3]}, [[], [(3, 1), (3, 2)]]),
    "negative length": ([-1, 6], {}, [[], [(1, 6), (1, 7)]]),
    "huge length": ([0, HUGE], {}, [[(0, 0), (0, 1)], []]),
    "past the rotary table": ([3, 2], {"rotary": 4}, [[], [(1, 2), (1, 3)]]),
}


def call_of(case, place):
    """The positional arguments, the keywords, and the caches as they must be afterwards."""
    lengths, others, slots = CASES[case]
    torch.manual_seed(0)
    caches = [torch.randn(PAGES, PAGE, 1, 64).to(place, torch.float16) for _ in range(2)]
    q, *new = (torch.randn(2, 2, 1, 64).to(place, torch.float16) for _ in range(3))
    keywords = {
        name: torch.tensor(value, dtype=torch.int32, device=place)
        for name, value in {"cache_seqlens": lengths, **others}.items()
    }
    if keywords.pop("rotary", None):
        ones = torch.ones(others["rotary"], 16, device=place)
        keywords |= {"rotary_cos": ones, "rotary_sin": 0 * ones}
    expected = [x.clone() for x in caches]
    for cache, x in zip(expected, new, strict=True):
        for b, of_sequence in enumerate(slots):
            for i, slot in enumerate(of_sequence):
                cache[slot] = x[b, i]
    return (q, *caches, *new), keywords, expected


def assert_outcome(case, out, arguments, expected):
    assert all(map(torch.equal, arguments[1:3], expected))
    for b, slots in enumerate(CASES[case][2]):
        if out is not None:
            assert (out[b].isfinite() if len(slots) == 2 else out[b, -1].isnan()).all()
    attnc.take_faults()


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
@pytest.mark.parametrize("case", CASES)
def test_only_good_slots_are_written_when_compiled(device, case):
    torch.compiler.reset()
    arguments, keywords, expected = call_of(case, where(device))
    # This backend writes in place as it goes, so a refusal by the simulator hides no write.
    backend = "inductor" if device.name == "cuda" else "eager"
    step = torch.compile(flash_attn_with_kvcache, backend=backend, fullgraph=True)
    try:
        with torch.no_grad():  # a graph that raises does not restore the mode
            out = step(*arguments, **keywords)
    except attnc.Error:
        assert device.name != "cuda"
        out = None
    assert_outcome(case, out, arguments, expected)


@pytest.mark.parametrize("case", CASES)
def test_only_good_slots_are_written_by_a_call_or_a_replay(gpu, case):
    arguments, keywords, expected = call_of(case, "cuda")
    before = [x.clone() for x in arguments[1:3]]
    assert_outcome(case, flash_attn_with_kvcache(*arguments, **keywords), arguments, expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(*arguments, **keywords)
    for cache, contents in zip(arguments[1:3], before, strict=True):
        cache.copy_(contents)
    graph.replay()
    assert_outcome(case, out, arguments, expected)
