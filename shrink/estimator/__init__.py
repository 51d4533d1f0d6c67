"""The peak memory and time of a traced step, without running it.

`program/` reads the trace into plain operations. `tf/` replays them as TensorFlow's executor would,
and `xla/` as XLA would compile them. Both leave a `MemoryTrace`, which `simulate` sums up.
"""
