import keras
from keras import layers

import shrink


def test_a_card_holds_the_model_as_it_is_exactly_where_it_fits_that_budget():
    down = [layers.Conv2D(24, 3, activation="relu"), layers.MaxPooling2D()]
    up = [layers.Conv2D(64, 3, activation="relu"), layers.UpSampling2D(), layers.Conv2D(1, 3)]
    model = keras.Sequential([keras.Input((256, 256, 1)), *down, *up])

    def estimate(rows):
        return shrink.estimate(model, "4GB", batch_size=rows, device="gpu", jit_compile=False)

    largest = estimate(8).largest_batch
    for rows, fits in ((largest, True), (largest + 1, False)):
        found = estimate(rows)
        (card,) = (card for card in found.cards if card["gigabytes"] == 4)
        assert found.fits is card["as_is"] is fits
    # Only the allocator's margin keeps that last batch out.
    assert found.peak_bytes < 4e9 - found.to_dict()["reserve_bytes"]
