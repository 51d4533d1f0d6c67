"""What a pass is: see docs/writing-a-pass.md. Importing this loads no TensorFlow."""

from shrink.pass_api.passes import ModelPass, SchedulePass, replace_layers, why_not_editable
from shrink.pass_api.registry import register
from shrink.pass_api.rewrites import Alternatives, Declined, Rewrite
from shrink.pass_api.schedules import BlockOption, ScheduleOptions
from shrink.runtime.plan import Block

__all__ = [
    "Alternatives",
    "Block",
    "BlockOption",
    "Declined",
    "ModelPass",
    "Rewrite",
    "ScheduleOptions",
    "SchedulePass",
    "register",
    "replace_layers",
    "why_not_editable",
]
