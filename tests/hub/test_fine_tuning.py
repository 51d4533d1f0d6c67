"""Fine-tuning language models: the code of docs/fine-tuning.md, and other architectures."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras_hub import models

import shrink
from shrink.internals import deferred
from shrink.runtime.model import plan_of, with_plan
from shrink.runtime.plan import Schedule
from tests.helpers import assert_same_step, peak_of, training_peak
from tests.hub import tasks

PAGE = (Path(__file__).parents[2] / "docs" / "fine-tuning.md").read_text()


def test_the_pages_code_runs_on_a_tiny_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone = models.GPT2Backbone(64, 1, 2, 256, 1024, dropout=0.0, max_sequence_length=64)
    plain = models.GPT2CausalLM(backbone, tasks.language_model().preprocessor)
    plain.save_to_preset("preset")
    budget = 4 * plain.count_params()  # which leaves no room for float32 weights
    code = "".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    tiny = {
        r'"hf://.*?"': '"preset"',
        "2048": "16",
        '"4GB"': f"{budget}, reserve=0, device='gpu', jit_compile=False, passes='int8'",
    }
    for pattern, value in tiny.items():
        code, count = re.subn(pattern, value, code)
        assert count == 1
    exec(code, found := {"texts": tasks.TEXTS})

    small, original = found["small"], found["original"]
    assert shrink.report(small).to_dict()["validation"]["quality"]["metric"] == "perplexity"
    assert found["history"].history["loss"][1] < found["history"].history["loss"][0]
    assert found["answer"].startswith("the quick")
    tuned, loaded = ([w for w in m.weights if "lora" in w.name] for m in (small, original))
    assert len(tuned) == 4 and all(map(np.any, tuned))
    assert all(np.array_equal(ours, theirs) for ours, theirs in zip(tuned, loaded, strict=True))


def tokens(length, words):
    ids = np.random.default_rng(0).integers(1, words, (1, length), "int32")
    mask = np.arange(length)[None] < length - 9
    return {"token_ids": ids, "padding_mask": mask.astype("int32")}, np.roll(ids, -1), 1.0 * mask


def llama():
    return models.LlamaCausalLM(models.LlamaBackbone(2_000, 1, 4, 16, 64, num_key_value_heads=2))


def gemma():
    caps = {"attention_logit_soft_cap": 5.0, "final_logit_soft_cap": 3.0}
    window = {"use_sliding_window_attention": True, "sliding_window_size": 100}
    return models.GemmaCausalLM(models.GemmaBackbone(2_000, 2, 4, 2, 16, 64, 4, **caps, **window))


@pytest.fixture(scope="module")
def chunked(request):
    keras.utils.set_random_seed(0)
    model, batch = request.param(), tokens(640, 2_000)
    model.backbone.enable_lora(2)
    model.compile(keras.optimizers.SGD(1.0), sampler="greedy", jit_compile=False)
    workload = {"data": batch, "batch_size": 1, "device": "gpu", "reserve": 0, "jit_compile": False}
    budget = shrink.estimate(model, **workload).peak_bytes // 5
    small = shrink.rewrite(model, budget, passes="chunk", validate=False, **workload)
    return model, small, batch, budget


@pytest.mark.parametrize("chunked", [gemma], indirect=True)
def test_generate_reads_the_prompt_in_chunks(chunked):
    model, small, (prompt, _, _), budget = chunked
    runs = [functools.partial(m.generate, prompt, stop_token_ids=None) for m in (model, small)]
    np.testing.assert_array_equal(*(run()["token_ids"] for run in runs))
    whole, in_chunks = (peak_of(run, 1) for run in runs)
    assert in_chunks < min(budget, 0.7 * whole)


@pytest.mark.parametrize("chunked", [gemma, llama], indirect=True)
def test_a_decoder_takes_the_same_step_in_a_fifth_of_the_memory(chunked):
    model, small, batch, budget = chunked
    assert training_peak(small, batch) < 1.1 * budget
    assert_same_step(model, small, batch, loss="auto", jit_compile=False)


def test_generate_takes_the_planned_rows_in_turn_and_warns_of_a_cache_without_room():
    keras.utils.set_random_seed(0)
    model = models.OPTCausalLM(models.OPTBackbone(50, 1, 2, 64, 64, dropout=0.0))
    model.compile("sgd", sampler="greedy", jit_compile=False)
    batch = keras.tree.map_structure(lambda row: np.repeat(row, 16, 0), tokens(32, 50))
    prompts = {**batch[0], "token_ids": np.random.default_rng(0).integers(1, 50, (16, 32), "int32")}
    workload = {"batch_size": 16, "device": "gpu", "reserve": 0, "jit_compile": False}
    budget = shrink.estimate(model, data=batch, **workload).peak_bytes * 2 // 3
    options = {"passes": "microbatch", "validate": False, **workload}
    small = with_schedule(shrink.rewrite(model, budget, data=batch, **options), micro_rows=4)

    runs = [functools.partial(m.generate, prompts, stop_token_ids=None) for m in (model, small)]
    np.testing.assert_array_equal(*(run()["token_ids"] for run in runs))
    whole, in_turn = (peak_of(run, 1) for run in runs)
    assert in_turn < 0.5 * whole
    long = keras.tree.map_structure(lambda row: np.repeat(row, 4, 0), tokens(512, 50)[0])
    with pytest.warns(shrink.ShrinkWarning, match="cache of keys"):
        small.generate(long, stop_token_ids=None)


def with_schedule(model, **schedule):
    return with_plan(model, dataclasses.replace(plan_of(model), schedule=Schedule(**schedule)))


def test_seven_billion_weights_are_estimated_from_a_configuration_alone(tmp_path):
    with deferred.lazy_weights():
        backbone = models.LlamaBackbone(32_000, 2, 32, 16_384, 56_000, num_key_value_heads=32)
    (tmp_path / "config.json").write_text(json.dumps(keras.saving.serialize_keras_object(backbone)))
    (tmp_path / "metadata.json").write_text('{"keras_hub_version": "0.32.0"}')
    task = "CausalLM(lora_rank=8, preprocessor=None)"
    found = shrink.estimate(tmp_path, task=task, batch_size=1, input_shape="128;128", device="gpu")
    assert found.parts["weights"] == pytest.approx(4 * backbone.count_params(), rel=0.01)
    assert found.parts["weights"] > 4 * 7e9 > 100 * found.parts["optimizer"]


@pytest.mark.parametrize("rank", ["0", "2.5", "'8'"])
def test_a_bad_rank_is_named(rank, tmp_path):
    tasks.language_model().save_to_preset(str(tmp_path))
    with pytest.raises(shrink.InputError, match="lora_rank must be a whole number"):
        shrink.load(tmp_path, task=f"CausalLM(lora_rank={rank})")
