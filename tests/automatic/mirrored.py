"""A script that trains on two CPU devices: as it is started, and with shrink turned off."""

import numpy as np
import tensorflow as tf

import shrink
from tests.automatic.models import X, Y, assert_same_state, build

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def trained():
    with strategy.scope():
        model = build()
    model.fit(X, Y, batch_size=512, epochs=2, validation_data=(X, Y), verbose=0)
    with strategy.scope():
        model.fit(X, Y, batch_size=512, verbose=0)
    return model, model.predict(X, batch_size=512, verbose=0)


model, predictions = trained()
shrink.auto(False)
expected, wanted = trained()
assert_same_state(model, expected)
np.testing.assert_allclose(predictions, wanted, atol=1e-4)
