"""A trace is reused only while nothing that its function reads has changed."""

import dataclasses
import functools
import itertools
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from flex_support import normal, over_pairs

import attnc
from attnc import _trace, flex

LENGTH = 12
WINDOW = 0


@pytest.fixture(autouse=True)
def _no_history(monkeypatch):
    monkeypatch.setattr(_trace, "_programs", {})
    monkeypatch.setattr(_trace, "_recipes", {})


@pytest.fixture
def runs(monkeypatch):
    """Gains an entry whenever functions are run."""
    entries, original = [], _trace._run
    monkeypatch.setattr(_trace, "_run", lambda *given: entries.append(1) or original(*given))
    return entries


program = functools.cache(attnc.compile)


def visible(mask_mod):
    source, bind = _trace.trace(mask_mod)
    zeros, rows = torch.zeros(1, 1, LENGTH, 16), torch.eye(LENGTH, 16)[None, None]
    out = program(source).reference(zeros, zeros, rows, bind=bind)[0]
    return torch.from_numpy(out[0, 0, :, :LENGTH] > 0)


def within(window):
    return lambda b, h, q, kv: q - kv < window


def expected(window):
    return over_pairs(within(window), (1, 1, LENGTH, LENGTH), "cpu")[0, 0]


@dataclasses.dataclass
class Settings:
    window: int = 0

    @property
    def same(self):
        return self.window

    def method(self, b, h, q, kv):
        return q - kv < self.same

    def __call__(self, b, h, q, kv):
        return self.method(b, h, q, kv)


class Module(torch.nn.Module):
    window = 0

    def forward(self, b, h, q, kv):
        return q - kv < self.window


def ways_to_read_a_window(monkeypatch):
    """Each is a mask function, and a function that changes its window."""
    window, box, table, settings, module = 0, [0], {"w": 0}, Settings(), Module()
    array, tensor, marked, holder = np.zeros(1, int), torch.tensor([0]), torch.ones(1), Settings()

    def rebind(value):
        nonlocal window
        window = value

    def by_default(b, h, q, kv, window=0):
        return q - kv < window

    def by_keyword(b, h, q, kv, *, window=0):
        return q - kv < window

    def by_alias(b, h, q, kv):
        alias = settings
        return q - kv < alias.window

    def by_own_attribute(b, h, q, kv):
        return q - kv < by_own_attribute.window

    @functools.wraps(torch.nn.functional.relu)
    def disguised():
        return window

    def setter(target, name="window", change=lambda value: value):
        return lambda value: setattr(target, name, change(value))

    def reading(read):
        return lambda b, h, q, kv: q - kv < read()

    in_module = functools.partial(monkeypatch.setattr, sys.modules[__name__], "WINDOW")
    in_box, in_table = functools.partial(box.__setitem__, 0), lambda value: table.update(w=value)
    partial = functools.partial(by_keyword, window=0)
    return {
        "cell": (reading(lambda: window), rebind),
        "inner function": (reading(lambda: functools.reduce(lambda *_: window, [0, 0])), rebind),
        "generator": (reading(lambda: sum(window for _ in range(1))), rebind),
        "disguise": (reading(disguised), rebind),
        "branch": (lambda b, h, q, kv: q - kv < [0, 1, 2, 3, 4, 5][window], rebind),
        "global": (reading(lambda: WINDOW), in_module),
        "globals()": (reading(lambda: globals()["WINDOW"]), in_module),
        "list": (reading(lambda: box[0]), in_box),
        "dict": (reading(lambda: table["w"]), in_table),
        "dict's method": (reading(lambda: table.get("w")), in_table),
        "default": (by_default, setter(by_default, "__defaults__", lambda value: (value,))),
        "keyword": (by_keyword, lambda value: by_keyword.__kwdefaults__.update(window=value)),
        "partial": (partial, lambda value: partial.keywords.update(window=value)),
        "attribute": (reading(lambda: settings.window), setter(settings)),
        "either attribute": (
            reading(lambda: (settings if box else module).window),
            setter(settings),
        ),
        "alias": (by_alias, setter(settings)),
        "own attribute": (by_own_attribute, setter(by_own_attribute)),
        "method": (settings.method, setter(settings)),
        "object": (settings, setter(settings)),
        "module": (module, setter(module)),
        "class": (
            reading(lambda: Module.window),
            functools.partial(monkeypatch.setattr, Module, "window"),
        ),
        "array": (reading(lambda: array[0]), array.fill),
        "element": (reading(lambda: tensor[0]), tensor.fill_),
        "item": (reading(lambda: tensor.item()), tensor.fill_),
        "index": (reading(lambda: range(9)[tensor]), tensor.fill_),
        "computed": (reading(lambda: (tensor * 2).sum() // 2), tensor.fill_),
        "computed size": (reading(lambda: len(torch.ones(9)[: tensor[0]])), tensor.fill_),
        "size": (reading(lambda: len(holder.window)), setter(holder, change=torch.ones)),
        "new tensor": (reading(lambda: holder.window), setter(holder, change=torch.tensor)),
        "tensor's attribute": (reading(lambda: [marked][0].window), setter(marked)),
    }


def test_every_change_is_seen(monkeypatch):
    for way, (mask_mod, change) in ways_to_read_a_window(monkeypatch).items():
        for window in (2, 2, 5, 3, 2):
            change(window)
            assert torch.equal(visible(mask_mod), expected(window)), way


def test_a_function_with_state_runs_at_every_call():
    counter = itertools.count(1)

    def mask_mod(b, h, q, kv):
        return q - kv < next(counter)

    for window in (1, 2, 3):
        assert torch.equal(visible(mask_mod), expected(window))


def test_fresh_functions_and_tensors_are_not_traced_again(runs):
    def made(config, document):
        def same_document(b, h, q, kv):
            return torch.eq(document[q], document.long()[kv])

        return flex.and_masks(same_document, lambda b, h, q, kv: abs(q - kv) < config.window)

    for seed in range(3):
        document = (normal(LENGTH, seed=seed) > 0).int()
        truth = (document[:, None] == document) & expected(4) & expected(4).T
        assert torch.equal(visible(made(types.SimpleNamespace(window=4), document)), truth)
    assert len(runs) == 1


def test_one_tensor_under_two_names():
    def made(left, right):
        return lambda b, h, q, kv: left[q] <= right[kv]

    x, y = normal(LENGTH), normal(LENGTH, seed=1)
    for left, right in ((x, x), (x, y), (y, x), (y, y)):
        assert torch.equal(visible(made(left, right)), left[:, None] <= right)


def test_a_number_is_a_constant_until_it_changes():
    def made(window):
        return lambda b, h, q, kv: (q // 128 == kv // 128) & (q - kv < window)

    first, second, third = (_trace.trace(made(window)) for window in (7, 8, 9))
    assert "q - kv < 7" in first.source
    assert not first.bindings
    assert second.source == third.source
    assert "q // 128 == kv // 128 and q - kv < window" in second.source
    assert (second.bindings, third.bindings) == ({"window": 8}, {"window": 9})
    assert "q - kv < 9" in flex.trace(mask_mod=made(9)).source


def test_numbers_that_do_not_fit_32_bits():
    sources = []
    for shift in (0, 1, 2**31, -(2**31) - 1, 2**62 + 2**31 + 5, 7):

        def mask_mod(b, h, q, kv, shift=shift):
            return (kv + shift) % 1001 % 5 == q % 5

        assert torch.equal(visible(mask_mod), over_pairs(mask_mod, (1, 1, 12, 12), "cpu")[0, 0])
        sources.append(_trace.trace(mask_mod).source)
    assert len(set(sources[2:])) == 1
    for bound in (0.5, 2.5, 1e300, -1e300, float("inf"), float("nan")):
        assert torch.equal(visible(within(bound)), expected(bound))


def test_lengths_are_free_and_small_tables_are_constant_until_they_change():
    def source(length, buckets):
        bias, table, start = normal(length), normal(2, buckets), torch.zeros(2, dtype=torch.int32)

        def score_mod(s, b, h, q, kv):
            return s + bias[start[b] + kv - q] + table[h, (q - kv).abs() % 8]

        return _trace.trace(score_mod=score_mod).source

    assert source(40, 8) == source(41, 8)
    assert "table: f32[table_size0, 8]" in source(42, 8)
    assert source(43, 9) == source(44, 10)


def test_threads():
    with ThreadPoolExecutor(4) as pool:
        windows = [n % 7 + 1 for n in range(40)]
        for window, mask in zip(windows, pool.map(visible, map(within, windows)), strict=True):
            assert torch.equal(mask, expected(window))
