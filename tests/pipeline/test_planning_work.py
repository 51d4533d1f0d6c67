"""How much planning traces. Traces are counted, since times vary."""

import keras
import pytest
from keras import layers, ops

import shrink
from shrink.pipeline import cost_model
from shrink.pipeline.one_device import on_one_device
from shrink.runtime.analysis import traits
from shrink.runtime.analysis.graph import Graph
from shrink.runtime.plan import Plan
from shrink.runtime.scheduling.executor import Executor


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


class Centred(layers.Layer):
    def __init__(self, axis=-1, from_rows=0):
        super().__init__()
        self.dense, self.axis, self.from_rows = layers.Dense(4), axis, from_rows

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        is_large = self.from_rows and (x.shape[0] or 0) >= self.from_rows
        return self.dense(x - ops.mean(x, 0 if is_large else self.axis, keepdims=True))


def test_equal_blocks_share_a_proof_and_others_do_not(monkeypatch):
    blocks = [Centred(), Centred(), Centred(), Centred(axis=0), Centred(from_rows=20)]
    graph = Graph(keras.Sequential([keras.Input((4,)), *blocks]))
    proofs = counted(monkeypatch, traits, "_proved")

    def independent(rows):
        executor = Executor(graph, Plan(), rows)
        return [executor.traits(node).independent for node in graph.nodes]

    planned, again = on_one_device(lambda: (independent(32), independent(32)))
    assert planned == again == [True, True, True, False, False] and len(proofs) == 3
    assert independent(32) == planned and len(proofs) == 3 + 5  # training shares nothing


@pytest.mark.parametrize("passes", [None, "float16"])
def test_an_impossible_budget_takes_few_traces_and_names_one_that_works(monkeypatch, passes):
    model = keras.Sequential(
        [keras.Input((2**16, 8)), *(layers.Dense(8, "tanh") for _ in range(4))]
    )
    model.compile("sgd", "mse")
    options = {"batch_size": 4, "device": "gpu", "reserve": 0, "passes": passes}
    options |= {"validate": False, "verbose": False, "allow": "approximate"}
    steps = counted(monkeypatch, cost_model, "estimate_step")
    with pytest.raises(shrink.BudgetError) as refusal:
        shrink.rewrite(model, 1000, **options)
    assert len(steps) <= 4
    report = shrink.report(shrink.rewrite(model, refusal.value.smallest_bytes, **options)).to_dict()
    assert report["after"]["peak_bytes"] <= refusal.value.smallest_bytes
    assert refusal.value.smallest_bytes < 0.95 * report["before"]["peak_bytes"]


def test_a_deep_models_report_takes_no_trace_for_a_pass_that_goes_with_every_schedule(monkeypatch):
    monkeypatch.setattr(cost_model, "_MANY_LAYERS", 2)
    model = keras.Sequential(
        [keras.Input((2**12, 8)), *(layers.Dense(8, "relu") for _ in range(4))]
    )
    model.compile("sgd", "mse")
    options = {"batch_size": 16, "device": "gpu", "reserve": 0}
    budget = shrink.estimate(model, **options).peak_bytes * 0.4
    steps = counted(monkeypatch, cost_model, "estimate_step")
    report = shrink.report(shrink.rewrite(model, budget, validate=False, **options)).to_dict()
    lean, *rest = report["passes"]
    assert "counted with the next pass" in lean["summary"] and lean["saved_bytes"] == 0
    saved = sum(each["saved_bytes"] for each in rest)
    assert saved == report["before"]["peak_bytes"] - report["after"]["peak_bytes"]
    assert all(s.micro_rows or s.blocks for _, s in steps if s.lean_activations)


def test_layers_that_differ_only_in_a_closure_share_no_proof():
    def centred_from(rows):
        return lambda x: x - ops.mean(x, 0) if (x.shape[0] or 0) >= rows else x

    blocks = [layers.Dense(4, centred_from(rows)) for rows in (10**9, 20)]
    graph = Graph(keras.Sequential([keras.Input((4,)), *blocks]))

    def independent():
        return [Executor(graph, Plan(), 32).traits(node).independent for node in graph.nodes]

    assert on_one_device(independent) == [True, False]
