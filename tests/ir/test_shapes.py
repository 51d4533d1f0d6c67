import keras
import pytest
from keras import layers

from shrink.ir.shapes import ShapeInfo, ValueSpec, output_shapes, sample_shapes
from shrink.runtime.analysis.graph import Graph
from tests.quality.support import workload


def test_every_view_gives_the_planned_sizes_of_a_model_with_a_free_length():
    model = keras.Sequential([
        keras.Input((None,), dtype="int32"),
        layers.Embedding(9, 4, mask_zero=True),
        layers.Dense(3),
    ])  # fmt: skip
    planned, graph = workload(model, input_shapes=((7,),)), Graph(model)
    (output,) = graph.outputs
    assert ShapeInfo(planned, model).specs[output] == ValueSpec((8, 7, 3), "float32", (8, 7))
    assert sample_shapes(graph, planned)[output] == (1, 7, 3)
    assert output_shapes(model, [(7,)]) == [(7, 3)]


def test_shapes_follow_another_input_size_and_an_edited_sequential():
    model = keras.Sequential([keras.Input((None, 2)), layers.MaxPooling1D(2, name="pool")])
    assert [output_shapes(model, [(length, 2)]) for length in (12, 24)] == [[(6, 2)], [(12, 2)]]
    model.pop()
    model.add(layers.MaxPooling1D(3, name="pool"))
    assert output_shapes(model, [(12, 2)]) == [(4, 2)]


def test_a_size_that_a_nested_model_refuses_is_an_error():
    inputs = keras.Input((None, 1))
    inner = keras.Input((16, 1))
    fixed = keras.Model(inner, layers.Conv1D(1, 3)(inner))
    model = keras.Model(inputs, layers.Concatenate(axis=1)([inputs, fixed(inputs)]))
    assert output_shapes(model, [(16, 1)]) == [(30, 1)]
    with pytest.raises(ValueError, match="16"):
        output_shapes(model, [(8, 1)])
