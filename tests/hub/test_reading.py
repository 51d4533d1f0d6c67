"""Raw data, presets, and what is wrong with either."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

import shrink
from shrink.options import Options
from shrink.read.frontend import read_job
from tests.hub import tasks
from tests.hub.tasks import IMAGES, LABELS, ROWS, TEXTS


@pytest.fixture(scope="module")
def classifier():
    return tasks.classifier()


@pytest.fixture(scope="module")
def backbone_preset(classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    classifier.backbone.save_to_preset(str(folder))
    classifier.preprocessor.tokenizer.save_to_preset(str(folder))
    return folder


@pytest.mark.parametrize(
    "data",
    [
        lambda: (TEXTS, LABELS),
        lambda: {"x": np.array(TEXTS), "y": list(LABELS)},
        lambda: tf.data.Dataset.from_tensor_slices((TEXTS, LABELS)).batch(5),
    ],
)
def test_text_is_tokenized_as_fit_does(classifier, data):
    job = read_job(classifier, Options(data=data()))
    x, (y,) = job.workload.data.take(slice(None))
    expected = classifier.preprocessor(TEXTS)
    np.testing.assert_array_equal(x, [expected[name] for name in sorted(expected)])
    np.testing.assert_array_equal(y, LABELS)
    assert job.batch_size == (5 if isinstance(data(), tf.data.Dataset) else 32)


def test_pairs_of_sentences_and_a_language_models_text(classifier):
    data = read_job(classifier, Options(data=((TEXTS, TEXTS), LABELS))).workload.data
    assert data.rows == ROWS and data.x[1].max() == 1  # the second segment
    data = read_job(tasks.language_model(), Options(data=TEXTS)).workload.data
    np.testing.assert_array_equal(data.y[0][:, :-1], data.x[1][:, 1:])
    assert 0 < data.sample_weight.mean() < 1


def test_images_are_resized_and_scaled():
    model = tasks.image_classifier()
    (x,), _ = read_job(model, Options(data=(IMAGES, LABELS))).workload.data.take(slice(None))
    np.testing.assert_allclose(x, model.preprocessor(IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": (TEXTS, LABELS[:3])}, "different numbers of rows"),
        ({"data": []}, "no rows"),
        ({"data": (TEXTS, LABELS + 5)}, "2 classes"),
        ({"data": ({"token_ids": np.ones((ROWS, 4), "int32")}, LABELS)}, "preprocessor refuses"),
        ({"data": tf.data.Dataset.from_tensor_slices((TEXTS, LABELS))}, "Batch it"),
        ({"input_shape": "8;8;8"}, "sequence_length"),
        ({"task": "CausalLM"}, "only for a KerasHub preset"),
    ],
)
def test_bad_input_names_its_cause(classifier, options, cause):
    with pytest.raises(shrink.InputError, match=cause):
        shrink.estimate(classifier, **options)


def test_a_backbones_preset_opens_as_the_named_task(classifier, backbone_preset):
    task = "TextClassifier(num_classes=3, sequence_length=8)"
    with pytest.warns(shrink.ShrinkWarning, match="head is untrained"):
        model = shrink.load(backbone_preset, task=task)
    assert type(model) is models.BertTextClassifier and model.num_classes == 3
    assert all(map(np.array_equal, *(m.backbone.get_weights() for m in (model, classifier))))
    job = read_job(backbone_preset, Options(task=task), values=False)
    assert job.workload.input_shapes == ((8,),) * 3


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (None, "no task"),
        ("Clasifier", "It has .*TextClassifier"),
        ("TextClassifier", "num_classes"),
        ("CausalLM", "BertBackbone"),
        ("TextClassifier(num_classes=2, image_size=(8, 8))", "has no image_size"),
        ("TextClassifier(num_classes=2, sequence_length=0)", "above zero"),
    ],
)
def test_a_wrong_task_names_its_cause(backbone_preset, task, cause):
    with pytest.raises(shrink.InputError, match=cause):
        shrink.estimate(backbone_preset, task=task)


def test_a_preset_may_not_read_other_files(classifier, tmp_path):
    classifier.save_to_preset(str(tmp_path))
    config = json.loads((tmp_path / "tokenizer.json").read_text())
    config["config"]["vocabulary"] = str(tmp_path / "config.json")
    (tmp_path / "tokenizer.json").write_text(json.dumps(config))
    with pytest.raises(shrink.InputError, match="may not read other files"):
        shrink.load(tmp_path)


def test_a_saved_task_says_when_keras_hub_is_missing(classifier, tmp_path, monkeypatch):
    classifier.save(tmp_path / "task.keras")
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(shrink.InputError, match="needs keras-hub, which is not installed"):
        shrink.load(tmp_path / "task.keras")
