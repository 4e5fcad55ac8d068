"""The table of options, and what follows from it."""

import json
import re

import numpy as np
import pytest
import references
from support import example_path, packed, qkv, ragged

import attnc
from attnc import _native


@pytest.mark.parametrize("name", references.PAGES)
def test_a_reference_page_is_what_the_code_says(name):
    if name == "python-reference.md":
        pytest.importorskip("torch")
    written = (references.DOCS / name).read_text()
    assert written == references.PAGES[name](), "run test/python/references.py"


def test_each_option_leads_to_a_heading_of_the_manual():
    for page in {option["page"] for option in _native.OPTIONS} - {""}:
        name, _, anchor = page.partition("#")
        headings = re.findall(r"^#+ (.*)", (references.DOCS / name).read_text(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
        assert anchor in {"", *anchors}, page


@pytest.mark.parametrize("command", ["compile", "run", "show"])
def test_a_command_has_the_flags_that_the_table_gives_it(driver, command):
    listed = set(re.findall(r"^ +(--[\w-]+)", driver(command, "--help").stdout, re.MULTILINE))
    of_table = {option["flag"] for option in _native.OPTIONS} - {"--v-head-dim"}  # also of --shape
    own = {option["flag"] for option in _native.OPTIONS if command in option["commands"]}
    assert listed & of_table == own & of_table


@pytest.mark.parametrize(
    ("lengths", "options", "decodes"),
    [
        ((16, 40), {}, True),
        ((17, 40), {}, False),
        ((8, 8), {}, False),
        ((8, 8), {"splits": 2}, True),
        ((40, 40), {"splits": 2}, False),
        ((40, 40), {"split_size": 32}, True),
        ((40, 40), {"omit_sink": True}, True),
        ((40, 40), {"decode": True}, True),
        ((4, 40), {"block_n": 64}, False),
        ((4, 40), {"quantize": "int8"}, True),
        ((40, 40), {"quantize": "int8"}, False),
    ],
)
def test_python_and_the_command_choose_the_same_kernel(driver, tmp_path, lengths, options, decodes):
    inputs = dict(zip("qkv", qkv(1, 2, *lengths, 64), strict=True))
    attend = attnc.load(example_path("full"))
    call = attend._prepare(attnc._numpy.NUMPY, *inputs.values(), options)
    assert bool(call.kernel.info.decode) == decodes

    flags = [f"--{n.replace('_', '-')}" + f"={x}" * (x is not True) for n, x in options.items()]
    for name, matrix in inputs.items():
        np.save(tmp_path / f"{name}.npy", matrix)
        flags.append(f"--{name}={name}.npy")
    done = driver("run", example_path("full"), *flags, "--out=o.npy", "--device=sim", "--json")
    assert ("decode" in json.loads(done.stdout)) == decodes


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: packed([20, 70], [33, 70]), {}),
        (lambda: packed([9] * 70, [9] * 70, dim=16), {}),
        (lambda: ragged([40, 3], [90, 50]), {}),
        (lambda: ragged([40, 3], [90, 50]), {"quantize": "fp8"}),
    ],
    ids=["packed", "tiny", "paged", "paged_fp8"],
)
def test_they_also_agree_where_a_table_chooses_the_kernel(driver, tmp_path, make, options):
    inputs, keywords = make()
    flags = ["--dtype=fp16", "--device=sim"]
    for name, value in (dict(zip("qkv", inputs, strict=True)) | keywords | options).items():
        if isinstance(value, np.ndarray):
            np.save(tmp_path / f"{name}.npy", value)
        flags.append(
            f"--{name.replace('_', '-')}={value if isinstance(value, str) else f'{name}.npy'}"
        )
    driver("run", example_path("causal"), *flags, "--out=o.npy")
    wanted = attnc.load(example_path("causal"))(*inputs, **keywords, **options)
    np.testing.assert_array_equal(np.load(tmp_path / "o.npy"), wanted)
    assert json.loads(driver("check", example_path("causal"), *flags, "--json").stdout)["passed"]


def test_an_option_that_no_bundle_records_is_in_the_key_of_the_kernel_cache(
    driver, tmp_path, monkeypatch
):
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "kernels"))
    flags = example_path("full"), "--arch=sm_86", "--head-dim=16", "-o", "b", "--json"
    reports = [driver("compile", *flags, *more) for more in ([], ["--line-info"]) * 2]
    assert [json.loads(done.stdout)["cached"] for done in reports] == [False, False, True, True]
