import json

import keras
import pytest
import tensorflow as tf
from keras import layers

import shrink
from shrink.internals import tf_api
from shrink.options import Options
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.ownership import passes_of
from shrink.read.frontend import read_job
from tests.helpers import assert_same_step, random_batch, training_peak

OPTIONS = {"batch_size": 1, "device": "cpu", "reserve": 0}
SHAPE = (192, 192, 8)


def convolutional(shape=SHAPE):
    stack = [layers.Conv2D(16, 5, padding="same", activation="tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input(shape), *stack, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def rewritten(model, share, **options):
    options = OPTIONS | {"input_shape": SHAPE} | options
    known = {key: value for key, value in options.items() if key != "passes"}
    budget = share * shrink.estimate(model, **known).peak_bytes
    small = shrink.rewrite(model, budget, allow="exact", validate=False, **options)
    report = shrink.report(small).to_dict()
    skipped = {each["name"]: each["reason"] for each in report["skipped"]}
    return small, {each["name"]: each for each in report["passes"]}, skipped


def unfolds(model):
    """Whether the step has TensorFlow's own kernel for a filter's gradient."""
    batch = random_batch(model, 1, shape=SHAPE)
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(batch).graph
    return "Conv2DBackpropFilter" in str(graph.as_graph_def())


def test_alone_it_lowers_the_peak_and_takes_the_same_step(tmp_path):
    small, passes, _ = rewritten(model := convolutional(), 0.6, passes="conv-gradients")
    batch = random_batch(model, 1)
    assert list(passes) == ["conv-gradients"]
    assert training_peak(small, batch) < 0.6 * training_peak(model, batch)
    small.save(tmp_path / "small.keras")
    assert not unfolds(shrink.load(tmp_path / "small.keras"))
    assert_same_step(model, small, batch)


def test_its_saving_is_not_credited_to_another_pass():
    _, passes, _ = rewritten(convolutional(), 0.1)
    assert passes["conv-gradients"]["saved_bytes"] > 2 * passes["tile"]["saved_bytes"] > 0


def test_left_out_it_stays_out_of_the_saved_model(tmp_path):
    small, passes, skipped = rewritten(convolutional(), 0.6, passes="tile")
    assert list(passes) == ["tile"] and "not among the chosen" in skipped["conv-gradients"]
    small.save(tmp_path / "small.keras")
    assert unfolds(small) and unfolds(shrink.load(tmp_path / "small.keras"))


def test_a_model_with_a_free_size_takes_it_only_when_it_needs_it():
    model = convolutional((None, None, 8))
    roomy, passes, _ = rewritten(model, 1.1)
    assert not passes and unfolds(roomy)
    tight, passes, _ = rewritten(model, 0.6)
    assert list(passes) == ["conv-gradients"] and not unfolds(tight)


def test_with_a_free_size_it_does_not_count_against_the_slowdown_allowed():
    options = Options(input_shape=SHAPE, **OPTIONS)
    workload = read_job(convolutional((None, None, 8)), options, None).workload
    costs = CostModel(PassManager(workload, options), options, lambda message: None)
    choice = costs.schedule((), False, int(0.6 * costs.before.peak_bytes))
    assert passes_of(choice.schedule) == {"conv-gradients"}
    assert choice.seconds > costs.before.seconds and choice.slowdown == 1


@pytest.mark.parametrize("whose", ["GPU", "oneDNN"])
def test_it_declines_where_the_stock_kernels_do_not_unfold(whose, monkeypatch):
    monkeypatch.setattr(tf_api, "uses_onednn", lambda: whose == "oneDNN")
    device = "gpu" if whose == "GPU" else "cpu"
    _, passes, skipped = rewritten(convolutional(), 0.7, device=device)
    assert passes and whose in skipped["conv-gradients"]


def test_a_file_from_before_it_was_a_pass_runs_as_it_did():
    small, _, _ = rewritten(convolutional(), 0.1)
    config = small.get_config()
    report = json.loads(config["shrink"]["report"])
    report["passes"] = [each for each in report["passes"] if each["name"] != "conv-gradients"]
    config["shrink"] |= {"format": 1, "report": json.dumps(report)}
    old = type(small).from_config(config)
    old.compile("sgd", "mse")
    assert unfolds(old) == unfolds(small) is False
