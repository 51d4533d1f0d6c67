"""What the user's process already holds: reuse it, or say how to free it."""

import gc
import os

import keras

from shrink import card
from shrink.internals import deferred, keras_api, keras_fit
from shrink.ir.host_weights import is_on_host
from shrink.ir.workload import Workload
from shrink.runtime.memory.allowance import variable_bytes
from shrink.runtime.optimizers import optimizers_of
from shrink.sizes import format_size


def release_traces(model: keras.Model) -> None:
    """A traced step holds constants as large as activations. Keras traces it again on demand."""
    if any(getattr(model, f"{kind}_function", None) for kind in ("train", "test", "predict")):
        model.train_function = model.test_function = model.predict_function = None
        gc.collect()


def adopt_optimizer_state(model: keras.Model, original: keras.Model) -> list[str]:
    """Share the original's optimizer state where it still applies. Returns notes."""
    old_optimizers, notes = optimizers_of(original), []
    same_weights = _has_same_weights(model, original)
    for name, outer in optimizers_of(model).items():
        new, old = _inner(outer), _inner(old_optimizers.get(name))
        if old is None or not old.built:
            continue
        if not same_weights or type(new) is not type(old):
            if int(old.iterations):
                notes.append("The optimizer starts afresh: its state does not fit the new model.")
            continue
        weights = keras_fit.optimized_variables(old)
        if name == "optimizer":  # float16 has given the weights new names for the same memory
            renamed = dict(
                zip(map(id, original.trainable_variables), model.trainable_variables, strict=True)
            )
            weights = [renamed.get(id(weight), weight) for weight in weights]
        with deferred.deferred_weights():
            outer.build(weights)
        if [v.shape for v in new.variables] == [v.shape for v in old.variables]:
            for variable, source in zip(new.variables, old.variables, strict=True):
                if variable.name != "learning_rate":
                    keras_api.share_storage(variable, source)
        if outer is not new and old_optimizers[name] is not old and old_optimizers[name].built:
            for state in ("dynamic_scale", "step_counter"):
                getattr(outer, state).assign(getattr(old_optimizers[name], state))
        deferred.materialize(outer.variables)
    return notes


def _has_same_weights(model: keras.Model, original: keras.Model) -> bool:
    ours, theirs = model.trainable_variables, original.trainable_variables
    return len(ours) == len(theirs) and all(map(keras_api.same_storage, ours, theirs))


def _inner(optimizer: keras.Optimizer | None) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def foreign_bytes(model: keras.Model, original: keras.Model, device: str) -> int:
    """Device memory in use that `model` does not own."""
    own = _storage(model)
    known = sum(size for key, size in _storage(original).items() if key not in own)
    on_card = device == "gpu" and card.holds_gpu()
    if not (on_card or (device == "cpu" and os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB"))):
        return known if device == "cpu" else 0
    in_use = card.allocated_bytes("GPU:0" if on_card else "CPU:0")
    return max(known, in_use - sum(own.values()))


def own_bytes(model: keras.Model) -> int:
    """The model's variables and its optimizers', as far as they are on the device."""
    return sum(_storage(model).values())


def bytes_beside(workload: Workload, original: keras.Model) -> int:
    """What this process holds on the card, but for what the workload will take over."""
    gc.collect()
    own = _storage(workload.subject)
    if _has_same_weights(workload.subject, original) and not workload.compact_optimizer:
        own |= _storage(original)
    return max(card.allocated_bytes() - sum(own.values()), 0)


def how_to_free(size: int) -> str:
    return (
        f"This process holds {format_size(size)} that the rewritten model does not use, which is "
        "more than the budget has to spare. Free it before training: `del` the original model and "
        "any tensors or data sets made from your arrays, then run `import gc, sys; sys.last_value "
        "= sys.last_traceback = sys.last_exc = None; gc.collect()`. Or save the rewritten model, "
        "restart, and open it with shrink.load."
    )


def _storage(model: keras.Model) -> dict[int, int]:
    state = [v for optimizer in optimizers_of(model).values() for v in optimizer.variables]
    held = [variable for variable in (*model.variables, *state) if deferred.has_value(variable)]
    return {id(keras_api.storage_of(v)): variable_bytes(v) for v in held if not is_on_host(v)}
