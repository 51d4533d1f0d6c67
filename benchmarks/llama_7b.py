"""Plans LoRA on a Llama of 7 billion weights in 4 bits, from its configuration alone.

    .venv-hub/bin/python benchmarks/llama_7b.py [--budget 8GB]

No weight is made and no step is run, so every figure is an estimate. Where the budget is too
small, it prints the smallest plan.
"""

import argparse
import json

from keras_hub import models

from shrink.internals.deferred import deferred_weights
from shrink.options import Options
from shrink.pipeline.budget import nothing_fits, reserve_for
from shrink.pipeline.cost_model import CostModel
from shrink.pipeline.pass_manager import PassManager
from shrink.planner.policy import TierPolicy
from shrink.read.frontend import read_job
from shrink.sizes import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=parse_size, default="8GB")
    parser.add_argument("--tokens", type=int, default=2_048)
    args = parser.parse_args()
    with deferred_weights():
        backbone = models.LlamaBackbone(32_000, 32, 32, 4_096, 11_008, num_key_value_heads=32)
        backbone.enable_lora(8)
        task = models.LlamaCausalLM(backbone, preprocessor=None)
    options = Options(
        batch_size=1,
        input_shape=[(args.tokens,)] * len(task.inputs),
        device="gpu",
        passes=["int4", "chunk", "recompute"],
    )
    manager = PassManager(read_job(task, options, values=False).workload, options)
    costs = CostModel(manager, options, print)
    reserve = reserve_for(args.budget, manager.workload, options)
    choice = TierPolicy(costs, args.budget - reserve, options.allow, options.max_slowdown).choose()
    if choice is None:
        raise SystemExit(str(nothing_fits(manager, costs, args.budget, options)))
    after = costs.estimate(choice.stack, choice.schedule)
    found = {"before_bytes": costs.before.peak_bytes, "after_bytes": after.peak_bytes}
    print(json.dumps({**found, **after.parts, "reserve": reserve, "passes": choice.passes}))


if __name__ == "__main__":
    main()
