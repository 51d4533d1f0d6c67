"""Files and loops, on small ONNX graphs that are built by hand."""

import numpy as np
import onnx
import onnx_ir as ir

from shrink.export.graph import edit, files, loops
from shrink.export.graph.optimize import rejection
from shrink.export.quantize.int8 import Int8Rewriter
from shrink.export.quantize.nodes import quantizable_nodes

X = np.random.default_rng(0).normal(size=(5, 33)).astype("float32")
KERNEL = np.random.default_rng(1).normal(size=(33, 301)).astype("float32")


def dense(kernel=KERNEL):
    x = ir.val("x", ir.DataType.FLOAT, ("batch", 33))
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": edit.OPSET})
    y = edit.Builder(graph, "block/dense")("MatMul", x, kernel)
    y.name, y.dtype, y.shape = "y", ir.DataType.FLOAT, ir.Shape(("batch", 301))
    graph.outputs.append(y)
    return ir.Model(graph, ir_version=8)


def test_floats_after_an_odd_number_of_int8_weights_are_aligned(file, tmp_path):
    model = dense()
    forms = dict.fromkeys(quantizable_nodes(model), "stored")
    files.save(Int8Rewriter(model, tmp_path).variant(forms), file.path, external=True)
    weights = list(ir.load(file.path).graph.initializers.tensors())
    assert [weight.nbytes for weight in weights] == [KERNEL.size, 4 * 301]
    assert weights[1].offset % 64 == 0
    np.testing.assert_allclose(file.run(X)[0], X @ KERNEL, atol=0.2)


def test_a_draft_refers_to_a_weight_on_disk_and_a_finished_file_holds_it(file, tmp_path):
    model = dense(files.from_blocks([KERNEL[:7], KERNEL[7:]], KERNEL.shape, tmp_path))
    assert files.file_size(files.save_draft(model, file.path)) < 1000
    np.testing.assert_allclose(file.run(X)[0], X @ KERNEL, atol=1e-4)
    files.save(model, file.path, external=False)
    assert not files.data_path(file.path).exists()
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(file.graph.initializer[0]), KERNEL)


def test_a_loop_holds_its_own_weights_and_takes_any_batch(file):
    model = dense()
    files.save(loops.in_micro_batches(model, 2), file.path, external=False)
    (loop,) = (node for node in file.graph.node if node.op_type == "Loop")
    assert [33, 301] in [weight.dims for weight in loop.attribute[0].g.initializer]
    for rows in (0, 2, 5):
        np.testing.assert_allclose(file.run(X[:rows])[0], X[:rows] @ KERNEL, atol=1e-4)
    assert [node.op_type for node in model.graph] == ["MatMul"]


def test_a_complaint_about_a_node_names_its_layer(file):
    files.save(dense(), file.path, external=False)
    error = rejection(file.path, RuntimeError(f"Node ({file.graph.node[0].name}) failed"))
    assert "layer 'block/dense'" in str(error)
