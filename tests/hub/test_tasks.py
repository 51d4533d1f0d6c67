"""A KerasHub task is an ordinary model, and is still a task after a real rewrite."""

import json

import keras
import numpy as np
import onnxruntime
import pytest
from keras_hub import models, samplers

import shrink
from shrink import cli
from shrink.ir.assemble import assemble
from shrink.ir.targets import sample_batch
from shrink.options import Options
from shrink.passes.low_rank import LowRank
from shrink.read.frontend import read_job
from shrink.runtime.model import plan_of
from shrink.validate.serialize import SerializedWorkload
from tests.hub import tasks
from tests.hub.tasks import LABELS, ROWS, TEXTS, TOKENS
from tests.quality.support import applied, reloaded


def test_the_command_rewrites_a_preset_from_raw_text(tmp_path):
    plain, preset, out = tasks.classifier(), str(tmp_path / "preset"), tmp_path / "out"
    plain.save_to_preset(preset)
    np.savez(tmp_path / "data.npz", x=TEXTS, y=LABELS)
    budget = int(0.7 * shrink.estimate(plain, batch_size=4 * ROWS, device="cpu").peak_bytes)
    options = f"--budget {budget} --batch-size {4 * ROWS} --device cpu --passes microbatch"
    paths = ["--data", str(tmp_path / "data.npz"), "--out", str(out)]
    assert cli.main([preset, *options.split(), "--reserve", str(budget // 4), *paths]) == 0
    report = json.loads((out / "report.json").read_text())
    assert 0 < report["validation"]["measured_peak_bytes"] <= budget
    assert "no cap" not in str(report["validation"]["notes"]) and not report["warnings"]

    session = onnxruntime.InferenceSession(out / "model.onnx", providers=["CPUExecutionProvider"])
    tokens = plain.preprocessor(TEXTS)
    (found,) = session.run(None, {name: np.asarray(t, "int32") for name, t in tokens.items()})
    np.testing.assert_allclose(found, plain(tokens), atol=1e-5)
    small = shrink.load(out / "model.keras")
    assert isinstance(small, models.BertTextClassifier) and plan_of(small).schedule.micro_rows
    for model in (plain, small):
        model.compile(keras.optimizers.SGD(0.5))  # the loss and the metric are the task's defaults
    batch = (TEXTS * 4, np.tile(LABELS, 4), 4 * ROWS)
    expected, found = (m.fit(*batch, epochs=2, verbose=0).history for m in (plain, small))
    assert found.keys() == expected.keys()
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-4)


def test_a_language_model_still_generates_and_saves(tmp_path):
    model, plain = tasks.language_model(), tasks.language_model()
    for each in (model, plain):
        each.compile(keras.optimizers.SGD(0.5), sampler=samplers.TopKSampler(1), jit_compile=False)
    traced = model.make_generate_function()
    small = tasks.shrunk(model, 0.5, passes="microbatch", validate=False, jit_compile=False)
    assert plan_of(small).schedule.micro_rows
    assert small.backbone is model.backbone and small.sampler is model.sampler
    assert small.generate_function is None and model.generate_function is traced
    expected, found = (m.fit(TEXTS, batch_size=ROWS, verbose=0).history for m in (plain, small))
    assert found == {name: pytest.approx(values, rel=1e-4) for name, values in expected.items()}
    for theirs, ours in zip(plain.get_weights(), small.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    small.save(tmp_path / "small.keras")
    loaded = shrink.load(tmp_path / "small.keras")
    assert (loaded.sampler.k, loaded.jit_compile, type(loaded.optimizer).__name__) == (1, 0, "SGD")
    assert loaded.get_compile_config()["weighted_metrics"]
    assert small.generate("the", 8) == loaded.generate("the", 8) == plain.generate("the", 8)
    small.compile(sampler="greedy")
    assert (type(small.sampler), model.sampler.k) == (samplers.GreedySampler, 1)
    small.save_to_preset(str(tmp_path / "preset"))
    reopened = models.CausalLM.from_preset(str(tmp_path / "preset"))
    assert type(reopened) is models.GPT2CausalLM
    assert all(map(np.array_equal, reopened.get_weights(), small.get_weights()))


def test_a_worker_trains_only_the_lora_adapters_too(tmp_path):
    model = tasks.classifier()
    model.backbone.enable_lora(2)
    workload = read_job(model, Options(device="cpu")).workload
    found = SerializedWorkload(workload, tmp_path / "weights").open().subject
    assert [w.shape for w in found.trainable_weights] == [w.shape for w in model.trainable_weights]
    assert all(np.any(w) for w in found.trainable_weights if w.name == "lora_kernel_a")


def test_fit_warns_of_a_larger_batch_and_a_file_keeps_lora(tmp_path):
    model = tasks.classifier()
    model.backbone.enable_lora(2)
    small = tasks.shrunk(model, 1.5, validate=False)
    with pytest.warns(shrink.ShrinkWarning, match="batches of 16, not 32"):
        small.fit(TEXTS, LABELS, epochs=0, verbose=0)  # the task's default
    small.save(tmp_path / "small.keras")
    loaded = shrink.load(tmp_path / "small.keras")
    assert [w.shape for w in loaded.trainable_weights] == [w.shape for w in model.trainable_weights]
    loaded.backbone.save_lora_weights(str(tmp_path / "adapters.lora.h5"))
    plain = tasks.classifier()
    plain.backbone.load_lora_weights(str(tmp_path / "adapters.lora.h5"))
    assert all(map(np.array_equal, plain.backbone.get_weights(), model.backbone.get_weights()))


def test_the_preprocessor_gives_the_shapes_and_sample_weights():
    workload = read_job(tasks.language_model(), Options(batch_size=2)).workload
    assert workload.own_step is None and workload.input_shapes == ((TOKENS,), (TOKENS,))
    assert [part.shape for part in sample_batch(workload)[1:]] == [(2, TOKENS)] * 2
    masked = tasks.masked_language_model()
    x, y, _ = sample_batch(read_job(masked, Options(batch_size=2)).workload)
    assert masked(x).shape[:2] == y.shape == (2, 8)


def test_low_rank_reaches_a_tasks_layers_and_keeps_its_class(tmp_path):
    backbone = models.GPT2Backbone(29, 1, 2, 64, 128, dropout=0.0, max_sequence_length=TOKENS)
    model = models.GPT2CausalLM(backbone, tasks.language_model().preprocessor)
    tokens, count = model.preprocessor(TEXTS)[0], model.count_params()
    before = read_job(model, Options(batch_size=2, device="cpu")).workload
    small = assemble(applied(LowRank(), before, -1))
    assert isinstance(small, models.GPT2CausalLM) and model.count_params() == count
    assert small.backbone.count_params() == small.count_params() < count / 2
    loaded = reloaded(small, tmp_path)
    np.testing.assert_array_equal(loaded(tokens), small(tokens))
    with pytest.raises(shrink.ShrinkError, match="would write a model that does not open"):
        small.save_to_preset(str(tmp_path / "preset"))
