"""Whole models with attn_implementation="attnc", against transformers' eager attention."""

import copy

import pytest

import attnc
from attnc._kernel import Kernel

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("attnc.transformers")

# A model that fell back on a dense mask would still be right, and must not pass for that.
pytestmark = pytest.mark.filterwarnings("error:.*attnc builds a dense")

VOCABULARY, IMAGE = 96, 95
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOWED = {**SMALL, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "patch_size": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", SMALL),
    "mistral": ("MistralForCausalLM", {**SMALL, "sliding_window": 12}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**WINDOWED, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": {**WINDOWED, "query_pre_attn_scalar": 32},
            "vision_config": {**VISION, "num_attention_heads": 2, "image_size": 16},
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE,
        },
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        {**WINDOWED, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {
            **{"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 2},
            **{"num_heads": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0},
            "eos_token_id": None,
        },
    ),
    "bloom": ("BloomForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 64, "n_head": 2}),
}


@pytest.fixture
def place(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return "cuda" if device.name == "cuda" else "cpu"


def twins(name, place, **changes):
    """(on attnc, on eager attention), with the same random weights."""
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1] | changes
    options = {"experts_implementation": "eager"} if name == "gpt-oss" else {}
    ours, eager = (
        kind._from_config(
            kind.config_class(**copy.deepcopy(settings)), attn_implementation=attention, **options
        )
        for attention in ("attnc", "eager")
    )
    for title, parameter in eager.named_parameters():
        if "sinks" in title or "mm_input_projection" in title:  # these start at or near 0
            torch.nn.init.normal_(parameter)
    ours.load_state_dict(eager.state_dict())
    return ours.to(place).eval(), eager.to(place).eval()


def tokens(place, length=70, padding=None):
    """Two rows, with that much padding on the left of each."""
    inputs = {"input_ids": torch.randint(2, IMAGE, (2, length), device=place)}
    if padding:
        positions = torch.arange(length, device=place)
        inputs["attention_mask"] = torch.stack([positions >= n for n in padding]).long()
    return inputs


def results(model, inputs, counted=None):
    """The logits of the counted tokens, and every gradient of a loss on them."""
    model.zero_grad()
    logits = model(**inputs).logits
    logits = logits if counted is None else logits[counted.bool()]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    (logits * weights.to(logits)).sum().backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": logits.detach(), **found}


def assert_same(ours, truths):
    """Both sides round to fp32 through several layers, so each gets the accuracy rule's 2e-5."""
    assert ours.keys() == truths.keys()
    for name, truth in truths.items():
        allowed = 4e-5 * max(1, truth.abs().max().item())
        assert (ours[name] - truth).abs().max().item() <= allowed, name


@pytest.fixture
def calls(monkeypatch):
    """The plan of each call of attnc."""
    plans, attend = [], attnc._dispatch.attend

    def recording(*arguments, **options):
        plans.append(options.get("plan"))
        return attend(*arguments, **options)

    monkeypatch.setattr(attnc._dispatch, "attend", recording)
    return plans


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss"])
def test_left_padded_decoders(place, name, calls):
    inputs = tokens(place, padding=(0, 9))
    ours, eager = (results(x, inputs, inputs["attention_mask"]) for x in twins(name, place))
    assert_same(ours, eager)
    assert len(calls) == 2
    assert (name == "gpt-oss") == ("model.layers.0.self_attn.sinks" in ours)


def with_two_images(inputs):
    """Each row has one, longer than the window."""
    ids = inputs["input_ids"]
    ids[0, 3:19] = ids[1, 20:36] = IMAGE
    pixels = torch.randn(2, 3, 16, 16, device=ids.device)
    return {**inputs, "pixel_values": pixels, "token_type_ids": (ids == IMAGE).long()}


def test_gemma3_with_two_images_in_a_row(place, calls):
    inputs = with_two_images(tokens(place, padding=(0, 9)))
    inputs["input_ids"][0, 40:56] = IMAGE
    inputs["token_type_ids"][0, 40:56] = 1
    inputs["pixel_values"] = torch.randn(3, 3, 16, 16, device=place)
    ours, eager = (results(x, inputs, inputs["attention_mask"]) for x in twins("gemma3", place))
    assert_same(ours, eager)
    assert len(calls) == 3
    assert max(x.abs().max() for name, x in ours.items() if "vision_tower" in name) > 0.01


def test_t5_with_its_bias_and_cross_attention(place, calls):
    inputs = tokens(place, padding=(0, 9))
    inputs["decoder_input_ids"] = tokens(place, 33)["input_ids"]
    ours, eager = (results(x, inputs) for x in twins("t5", place))
    assert_same(ours, eager)
    assert len(calls) == 6
    assert sum("relative_attention_bias" in name for name in ours) == 2


def test_head_size_512(place):
    inputs = tokens(place, 40)
    models = twins("llama", place, head_dim=512, num_hidden_layers=1)
    assert_same(*(results(model, inputs) for model in models))


def test_bf16_is_as_close_to_fp32_as_eager_is(place):
    inputs, models = tokens(place, padding=(0, 9)), twins("gpt-oss", place)
    for model in models:
        model.bfloat16()
    truth = results(copy.deepcopy(models[1]).float(), inputs, inputs["attention_mask"])
    ours, eager = (results(model, inputs, inputs["attention_mask"]) for model in models)
    for name in ("logits", "model.layers.0.self_attn.q_proj.weight"):
        errors = [(found[name] - truth[name]).abs().mean() for found in (ours, eager)]
        assert errors[0] <= 1.5 * errors[1], name


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(place, by, calls):
    ours, eager = twins("mistral", place)
    positions = torch.cat([torch.arange(n) for n in (30, 1, 39, 5, 65)]).view(2, 70).to(place)
    inputs = {**tokens(place), "position_ids": positions, "use_cache": False}
    truth = results(eager, inputs)
    if by == "cu_seq_lens":  # with a cache, transformers does not look at the positions
        starts = torch.tensor([0, 30, 31, 70, 75, 140], dtype=torch.int32, device=place)
        inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "use_cache": True}
    assert_same(results(ours, inputs), truth)
    assert len(calls) == 2


def flattened(place, lengths=(30, 1, 39)):
    rows = [{"input_ids": torch.randint(2, IMAGE, (n,)).tolist()} for n in lengths]
    batch = transformers.DataCollatorWithFlattening()(rows)
    return {name: x.to(place) for name, x in batch.items()}


@pytest.mark.parametrize("given", ["nothing", "ones", "ones alone", "static cache", "compiled"])
def test_flattened_documents_do_not_see_each_other(place, given):
    ours, eager = twins("gemma2", place)
    inputs = flattened(place)
    truth = results(eager, inputs | {"use_cache": False})
    if given.startswith("ones"):
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["use_cache"] = given == "ones"
    if given == "compiled":
        torch.compiler.reset()
        ours.compile(backend="aot_eager", fullgraph=True)
    if given == "static cache":
        with torch.no_grad():
            found = ours(**inputs, past_key_values=transformers.StaticCache(ours.config, 90))
        assert_same({"logits": found.logits}, {"logits": truth["logits"]})
    else:
        assert_same(results(ours, inputs), truth)


def test_padding_within_a_row_starts_no_document(place):
    """`generate` gives padding the position 0."""
    inputs = {"input_ids": tokens(place, 12)["input_ids"][:1]}
    inputs["attention_mask"] = (torch.arange(12, device=place)[None] != 5).long()
    assert_same(*(generated(model, inputs, 3) for model in twins("llama", place)))


def test_a_models_own_keywords_are_known_and_others_refused(place):
    ours, _ = twins("llama", place)
    inputs = tokens(place, 8)
    inputs |= dict.fromkeys(("labels", "shift_labels", "token_type_ids"), inputs["input_ids"])
    assert ours(**inputs, num_items_in_batch=16, output_hidden_states=True).loss.isfinite()
    with pytest.raises(attnc.Error, match="refuses temperature_of_attention"):
        ours(**inputs, temperature_of_attention=2.0)


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_prepared_masks(place, kind):
    ours, eager = twins("llama", place)
    visible = (torch.rand(2, 1, 70, 70, device=place) < 0.3) | torch.eye(70, device=place).bool()
    terms = torch.randn(visible.shape, device=place) * (kind == "additive")
    additive = terms.masked_fill(~visible, torch.finfo(torch.float32).min)
    inputs = {**tokens(place), "attention_mask": additive}
    truth = results(eager, inputs)
    inputs["attention_mask"] = visible if kind == "bool" else additive
    assert_same(results(ours, inputs), truth)


def test_a_decoder_made_bidirectional(place):
    inputs = {**tokens(place), "is_causal": False}
    assert_same(*(results(model, inputs) for model in twins("llama", place)))


def test_activation_checkpointing(place):
    inputs, models = tokens(place, padding=(0, 9)), twins("llama", place)
    models[0].train().gradient_checkpointing_enable()
    assert_same(*(results(model, inputs, inputs["attention_mask"]) for model in models))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_share_one_plan(place, mode, calls):
    ours, _ = twins("llama", place, num_hidden_layers=3)
    with mode():
        ours(**tokens(place, padding=(0, 9)))
    assert len(calls) == 3
    assert len(set(calls)) == calls[0].fills == 1


def test_a_model_with_attention_of_its_own_is_right_and_says_so(place, calls):
    inputs, (ours, eager) = tokens(place, padding=(0, 9)), twins("bloom", place)
    with pytest.warns(UserWarning, match="do not run on attnc"):
        assert_same(results(ours, inputs), results(eager, inputs))
    assert not calls


def generated(model, inputs, count, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    done = model.generate(**inputs, max_new_tokens=count, **options)
    assert len(done.logits) == count
    return {"tokens": done.sequences, "logits": torch.stack(done.logits)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt-oss", "t5"])
def test_generation(place, name, cache):
    """The prompt is shorter than the window, and the text longer."""
    inputs = tokens(place, 8, padding=(0, 3))
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same(*(generated(model, inputs, 9, **options) for model in twins(name, place)))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_after_images(place, cache):
    inputs = with_two_images(tokens(place, 40, padding=(0, 3)))
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same(*(generated(model, inputs, 4, **options) for model in twins("gemma3", place)))


def test_a_static_cache_compiles_to_one_graph(place):
    """On a GPU that is transformers' own default, with CUDA graphs."""
    ours, eager = twins("gemma2", place)
    backend = {} if place == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    inputs = tokens(place, 14, padding=(0, 3))
    torch.compiler.reset()
    found = generated(ours, inputs, 12, cache_implementation="static", compile_config=config)
    assert hasattr(ours, "_compiled_call")
    assert_same(found, generated(eager, inputs, 12))


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_a_training_step_compiles_to_one_graph(place, name):
    inputs, (ours, eager) = tokens(place, padding=(0, 9)), twins(name, place)
    if name == "t5":
        inputs |= {"decoder_input_ids": inputs["input_ids"], "use_cache": False}
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same(*(results(model, inputs, inputs["attention_mask"]) for model in (ours, eager)))


def test_200_tokens_past_a_window_compile_nothing_after_the_third(place, monkeypatch):
    compiled, by_token, from_source = [], [], Kernel.from_source

    def counting(*arguments):
        compiled.append(arguments)
        return from_source(*arguments)

    def note(_, scores):
        by_token.append(len(compiled))
        return scores

    monkeypatch.setattr(Kernel, "from_source", counting)
    # No other test has this cap, so its kernels are not in memory yet.
    ours, eager = twins("gemma2", place, attn_logit_softcapping=1.75)
    inputs = tokens(place, 5, padding=(0, 2))
    found = generated(ours, inputs, 210, logits_processor=[note])
    assert 0 < by_token[2] == by_token[-1]
    assert_same(found, generated(eager, inputs, 210))


def test_a_decoding_step_does_not_wait_for_the_gpu(gpu):
    ours, _ = twins("gemma2", "cuda")
    inputs = tokens("cuda", 20, padding=(0, 3))
    ids, padding, cache = inputs["input_ids"], inputs["attention_mask"], None
    try:
        for start, end in ((0, 17), (17, 18), (18, 19), (19, 20)):
            torch.cuda.set_sync_debug_mode("error" if end == 20 else "default")
            with torch.no_grad():
                step = ours(ids[:, start:end], padding[:, :end], past_key_values=cache)
            cache = step.past_key_values
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 20


def test_gpt2_writes_the_same_text():
    name = "openai-community/gpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="attnc", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The quickest way to compute attention over a long text is", "Once upon a time"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert model.config._attn_implementation == "attnc"
    ours = generated(model, inputs, 16)
    model.set_attn_implementation("eager")
    eager = generated(model, inputs, 16)
    assert torch.equal(ours["tokens"], eager["tokens"])
    assert not torch.equal(ours["logits"], eager["logits"])
    assert_same(ours, eager)
