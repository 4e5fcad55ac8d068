"""The `attnc` command."""

import json
import resource
import struct
import zlib

import numpy as np
import pytest
from support import (
    assert_accurate,
    assert_accurate_gradients,
    example,
    example_path,
    generator,
    gradient_for,
    qkv,
    reference_gradients,
)

CAUSAL, SINKS = example_path("causal"), example_path("sinks")
FILES = ["--q", "q.npy", "--k", "k.npy", "--v", "v.npy"]
KERNEL_KEYS = {"schedule", "block_m", "block_n", "stages", "warps", "shared_bytes", "shared_limit"}


@pytest.fixture
def save(tmp_path):
    def write(**arrays):
        for name, array in arrays.items():
            np.save(tmp_path / f"{name}.npy", array)

    return write


@pytest.fixture
def inputs(save):
    q, k, v = qkv(2, 4, 200, 300, 36, kv_heads=2, v_dim=20)
    save(q=q, k=k, v=v)
    return q, k, v


def test_run(driver, device, inputs, save, tmp_path):
    save(sinks=np.arange(4.0))
    flags = (
        f"--device {device.name} --dtype fp16 --align end --bind window=90 --bind sinks=sinks.npy"
    )
    done = driver(
        "run", *flags.split(), SINKS, *FILES, "--out", "o.npy", "--lse", "l.npy", "--json"
    )
    results = [np.load(tmp_path / name) for name in ("o.npy", "l.npy")]
    assert {result.dtype for result in results} == {np.dtype(np.float32)}
    keywords = {"align": "end", "window": 90, "sinks": np.arange(4.0)}
    references = (example("sinks").reference(*inputs, plain=p, **keywords) for p in (False, True))
    assert_accurate(results, *references)
    report = json.loads(done.stdout)
    assert report.keys() >= KERNEL_KEYS
    assert report["device"] == device.name
    assert report["tiles"] == {"full": 0, "partial": 8 * 11, "empty": 8 * 9}


def test_run_on_a_packed_batch_with_block_lists(driver, device, save, tmp_path):
    q, k, v = (x[0].swapaxes(0, 1) for x in qkv(1, 2, 150, 150, 64))
    table, counts = np.array([0, 100, 100, 150], np.uint8), np.ones((1, 1, 2), int)
    save(q=q, k=k, v=v, table=table, counts=counts, indices=np.array([[[[0], [1]]]]))
    flags = "--cu-seqlens-q table.npy --cu-seqlens-kv table.npy --block-lists 64 --out o.npy"
    lists = "--partial-counts counts.npy --partial-indices indices.npy"
    driver("run", CAUSAL, *FILES, *flags.split(), *lists.split(), "--device", device.name)
    np.testing.assert_allclose(
        np.load(tmp_path / "o.npy")[[0, 64, 100]], v[[0, 64, 100]], rtol=2**-8
    )


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, lambda x: x.astype(">f2"), lambda x: x.astype(">f8"), np.longdouble],
)
def test_npy_files_as_numpy_writes_them(driver, inputs, tmp_path, form):
    driver("run", CAUSAL, *FILES, "--out", "plain.npy")
    for version, name, x in zip((1, 2, 3), "qkv", inputs, strict=True):
        with open(tmp_path / f"{name}.npy", "wb") as file:
            np.lib.format.write_array(file, form(x.swapaxes(1, 2)), (version, 0))
    driver("run", CAUSAL, *FILES, "--out", "o.npy", "--layout", "bshd")
    expected = np.load(tmp_path / "plain.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "o.npy").swapaxes(1, 2), expected)


def test_a_bundle_runs_like_its_source(driver, inputs, tmp_path):
    tiles = ["--block-m", 64, "--block-n", 48, "--stages", 3, "--warps", 4]
    done = driver(
        "compile", CAUSAL, "--head-dim", 40, "--v-head-dim", 24, *tiles, "-o", "b", "--json"
    )
    report = json.loads(done.stdout)
    assert [report[key] for key in ("block_m", "block_n", "stages", "warps")] == tiles[1::2]
    assert report["shared_bytes"] <= report["shared_limit"] == 232_448
    driver("run", "b", *FILES, "--out", "bundle.npy")
    driver("run", CAUSAL, *FILES, *tiles, "--out", "source.npy")
    assert (tmp_path / "bundle.npy").read_bytes() == (tmp_path / "source.npy").read_bytes()


@pytest.mark.parametrize(
    ("stage", "marker"),
    [("attn", "attn.mask"), ("tile", "tile.matmul"), ("llvm", "ptx_kernel"), ("ptx", "wgmma.mma")],
)
def test_emit(driver, stage, marker):
    assert marker in driver("compile", CAUSAL, "--head-dim", 64, "--emit", stage).stdout


def test_users_names_do_not_reach_the_ptx(driver, tmp_path):
    source = tmp_path / 'odd"; $(name).attn'
    source.write_text("secret: i32[7]\ndef mask(b, h, q, kv): return secret[kv]")
    ptx = driver("compile", source, "--head-dim", 64, "--emit", "ptx").stdout
    assert "secret" not in ptx
    assert "odd" not in ptx


def test_check(driver, device):
    flags = f"--shape 1,2,3,70,8 --bind sinks=random --json --device {device.name}"
    report = json.loads(driver("check", SINKS, *flags.split()).stdout)
    assert report["passed"]
    assert 0 < report["output"]["max_error"] <= report["output"]["max_error_allowed"] < 0.1


def test_check_passes_nan_only_where_the_truth_has_it(driver, inputs, save):
    inputs[2][0, 0, 100] = np.nan
    save(v=inputs[2])
    assert "fp64 gives NaN too" in driver("check", CAUSAL, *FILES).stdout
    save(against=np.full((*inputs[0].shape[:3], inputs[2].shape[3]), np.nan, np.float32))
    assert "OUTSIDE" in driver("check", CAUSAL, *FILES, "--against=against.npy", status=1).stdout


def test_show_in_the_terminal(driver):
    text = driver("show", CAUSAL, "--shape", "1,1,256,256,128").stdout
    assert "1 full, 2 partial, 1 empty" in text
    assert "50.2% of 256 x 256" in text
    assert "\n▒▒" + "░" * 30 + "·" * 32 + "\n" in text
    assert "\n" + "█" * 32 + "▓" * 30 + "▒▒\n" in text


def test_show_as_a_picture(driver, save, tmp_path):
    save(ids=np.arange(1024)[None].repeat(2, 0) // np.array([[1], [512]]))
    flags = ["--bind", "document=ids.npy", "--sequence", 1, "-o", "mask.png", "--json"]
    report = json.loads(driver("show", example_path("documents"), *flags).stdout)
    assert report["visible_pairs"] == 512 * 513
    assert report["tiles"] == {"full": 12, "partial": 8, "empty": 44}
    png = (tmp_path / "mask.png").read_bytes()
    assert struct.unpack(">8s8xII", png[:24]) == (b"\x89PNG\r\n\x1a\n", 512, 512)
    assert len(zlib.decompress(png[png.index(b"IDAT") + 4 :])) == 512 * (3 * 512 + 1)


RUN = ["run", CAUSAL, *FILES, "--out", "o.npy"]
COMPILE = ["compile", CAUSAL, "-o", "o.npy", "--head-dim"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["compile", "bad.attn", "--head-dim", 64, "-o", "o.npy"], 1, "bad.attn:1:5: error: name"),
        (["compile", "none.attn", "--head-dim", 64, "-o", "o.npy"], 1, "cannot read none.attn"),
        ([*COMPILE, 0], 1, "limit of 1 to 512"),
        ([*COMPILE, 577], 1, "limit of 1 to 512"),
        ([*COMPILE, 64, "--arch", "sm_75"], 1, "unknown architecture sm_75"),
        ([*COMPILE, 64, "--stages", 0], 1, "--stages must be an integer from 1"),
        ([*COMPILE, 256, "--block-n", 256, "--stages", 2], 1, "sm_90 allows 232,448"),
        ([*COMPILE, 64, "--emit", "sass"], 2, "--emit"),
        ([*RUN[:-1], "no/o.npy"], 1, "cannot write no/o.npy"),
        ([*RUN, "--lse", "no/l.npy"], 1, "cannot write no/l.npy"),
        ([*RUN, "--lse", "./o.npy"], 1, "both be written"),
        ([*RUN, "--bind", "x=1"], 1, "no parameter 'x'"),
        ([*RUN, "--bind", "x"], 2, "NAME=VALUE"),
        (["run", SINKS, *RUN[2:]], 1, "tensor 'sinks' is not bound"),
        (["run", SINKS, *RUN[2:], "--bind", "window=wide"], 1, "neither a number nor"),
        (["run", SINKS, *RUN[2:], "--bind", "window=q.npy"], 1, "holds floats, but must be i32"),
        (["run", "cut.bundle", *RUN[2:]], 1, "cut.bundle: the bundle is cut short"),
        (["run", CAUSAL, "--q", "cut.npy", *RUN[4:]], 1, "cut.npy is cut short"),
        (["run", CAUSAL, "--q", "bad.attn", *RUN[4:]], 1, "bad.attn is not a .npy file"),
        (["run", CAUSAL, "--q", "complex.npy", *RUN[4:]], 1, "its type is '<c16'"),
        (["run", CAUSAL, "--q", "v.npy", *RUN[4:]], 1, "k's head size is 36, but q's is 20"),
        (RUN[:-2], 2, "--out is required"),
        (["check", CAUSAL], 2, "give --shape"),
        (["check", CAUSAL, "--shape", "1,1,1073741824,1,64"], 1, "below 2^30"),
        (["check", CAUSAL, "--shape", "999999,999999,999999,1,64"], 1, "does not fit this machine"),
        (["show", CAUSAL, "--shape", "1,1,99999999,99999999,64"], 1, "the limit is 8 GiB"),
        (["frobnicate"], 2, "error"),
    ],
)
def test_bad_input_gets_one_error_and_leaves_no_file(
    driver, inputs, save, tmp_path, arguments, status, message
):
    (tmp_path / "bad.attn").write_text("x = y")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "q.npy").read_bytes()[:-1])
    (tmp_path / "cut.bundle").write_bytes(b"\x89attnc\r\n\x01")
    save(complex=np.zeros(3, complex))
    before = set(tmp_path.iterdir())
    done = driver(*arguments, status=status)
    assert message in done.stderr
    assert done.stderr.count("error:") == 1
    assert set(tmp_path.iterdir()) == before


def test_a_failed_write_keeps_the_earlier_file(driver, inputs, tmp_path):
    (tmp_path / "o.npy").write_text("earlier")
    before = set(tmp_path.iterdir())

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = driver(*RUN, "--device", "sim", status=1, preexec_fn=limit_files)
    assert "cannot write o.npy" in done.stderr
    assert (tmp_path / "o.npy").read_text() == "earlier"
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("command", [[*RUN, "--device", "cuda"], ["bench", CAUSAL, *FILES]])
def test_without_a_gpu(driver, inputs, monkeypatch, command):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no GPU" in driver(*command, status=1).stderr
    assert "the simulator" in driver(*RUN).stdout


def test_run_with_gradients(driver, device, save, tmp_path):
    q, k, v = qkv(2, 4, 200, 300, 36, kv_heads=2, v_dim=20)
    dout, bias = gradient_for(q, v), generator(0).standard_normal((32, 4))
    dlse = generator(1).standard_normal((2, 4, 200), np.float32)
    save(
        bias=bias,
        dlse=dlse,
        **{name: x.swapaxes(1, 2) for name, x in (("q", q), ("k", k), ("v", v), ("dout", dout))},
    )
    flags = f"""--device {device.name} --dtype fp16 --layout bshd --bind bias=bias.npy
        --out o.npy --json --dout dout.npy --dlse dlse.npy --grads new/folder --grad bias
        --splits 2 --dropout 0.1 --dropout-seed 9"""
    report = json.loads(driver("run", example_path("t5_buckets"), *FILES, *flags.split()).stdout)
    assert report["backward"].keys() == KERNEL_KEYS
    folder = tmp_path / "new" / "folder"
    ours = {name: np.load(folder / f"{name}.npy").swapaxes(1, 2) for name in ("dq", "dk", "dv")}
    keywords = {"dlse": dlse, "bias": bias, "grad": "bias", "dropout": 0.1, "dropout_seed": 9}
    references = reference_gradients(example("t5_buckets"), q, k, v, dout, **keywords)
    assert_accurate_gradients({**ours, "bias": np.load(folder / "dbias.npy")}, *references)


def test_check_with_gradients_on_a_bundle(driver, device):
    driver("compile", SINKS, "--head-dim=64", "--grad=sinks", "--deterministic", "-o", "bundle")
    flags = f"--device {device.name} --shape 1,16,90,90,64 --bind sinks=random --backward --json"
    report = json.loads(driver("check", "bundle", *flags.split()).stdout)
    assert report["passed"]
    for name in ("dq", "dk", "dv", "dsinks"):
        assert 0 < report[name]["max_error"] <= report[name]["max_error_allowed"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--dout q.npy --grads g", 1, "but the output's is [2, 4, 200, 20]"),
        ("--dout dout.npy", 2, "--grads"),
        ("--dout dout.npy --grads g --grad t", 1, "no parameter 't'"),
        ("--dout dout.npy --grads q.npy/g", 1, "cannot make the folder"),
        ("--dout dout.npy --grads g/h --lse nowhere/l.npy", 1, "cannot write"),
        ("--dout dout.npy --grads g --splits 5000", 1, "splits must be from 1 to 1,024"),
        ("--dout dout.npy --grads g --bwd-block-n 100", 1, "a multiple of 16"),
        ("--dropout 1", 1, "dropout must be from 0 to below 1"),
    ],
)
def test_a_refused_training_run_leaves_nothing(
    driver, inputs, save, tmp_path, flags, status, message
):
    save(dout=gradient_for(*inputs[::2]))
    before = set(tmp_path.iterdir())
    assert (
        message
        in driver("run", CAUSAL, *FILES, "--out=o.npy", *flags.split(), status=status).stderr
    )
    assert set(tmp_path.iterdir()) == before
