"""A pretrained language model's perplexity in fewer bits, before and after a short LoRA run.

    .venv-hub/bin/python benchmarks/perplexity.py [--preset hf://owner/name]

It downloads the model from Hugging Face, and runs on the CPU. The text is the Python language
reference, from the standard library's `pydoc_data` package.
"""

import argparse
import json
import os
import subprocess
import sys
from pydoc_data.topics import topics
from typing import Any

import numpy as np

PRECISIONS = ("float32", "int8", "int4")


def passages(tokens: int) -> tuple[list[str], list[str]]:
    """For training, and from other topics for scoring. Each is long enough to fill a row."""
    rng, parts = np.random.default_rng(0), ([], [])
    seen = set()  # some topics hold others
    for index, name in enumerate(sorted(topics)):
        paragraphs = [" ".join(each.split()) for each in topics[name].split("\n\n")]
        words = " ".join(each for each in paragraphs if each not in seen).split()
        seen.update(paragraphs)
        for start in range(0, len(words) - tokens + 1, tokens):
            parts[index % 4 == 0].append(" ".join(words[start : start + tokens]))
    return [*map(str, rng.permutation(parts[0]))], [*map(str, rng.permutation(parts[1]))]


def perplexity(task: Any, texts: list[str]) -> float:
    import keras

    total = count = 0.0
    for text in texts:
        x, y, weights = task.preprocessor([text])
        losses = keras.losses.sparse_categorical_crossentropy(y, task(x), from_logits=True)
        total, count = total + float(np.sum(losses * np.float32(weights))), count + np.sum(weights)
    return float(np.exp(total / count))


def measure(args: argparse.Namespace) -> dict[str, Any]:
    import keras

    import shrink

    keras.utils.set_random_seed(0)
    task = shrink.load(args.preset, task=f"CausalLM(lora_rank=8, sequence_length={args.tokens})")
    task.compile(keras.optimizers.Adam(1e-3), jit_compile=False)
    if args.precision != "float32":
        options = {"passes": args.precision, "batch_size": args.batch_size, "device": "cpu"}
        options |= {"reserve": 0, "validate": False, "verbose": False}
        try:
            shrink.rewrite(task, 1, **options)
        except shrink.BudgetError as refusal:
            task = shrink.rewrite(task, refusal.smallest_bytes, **options)
        assert [each["name"] for each in shrink.report(task).to_dict()["passes"]] == [
            args.precision
        ]
    training, held_out = passages(args.tokens)
    held_out, before = held_out[: args.rows], perplexity(task, held_out[: args.rows])
    task.fit(training[: args.steps * args.batch_size], None, args.batch_size, verbose=0)
    return {
        "weight_bytes": sum(np.asarray(weight).nbytes for weight in task.weights),
        "steps": int(task.optimizer.iterations),
        "rows": len(held_out),
        "before": before,
        "after": perplexity(task, held_out),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rows", type=int, default=40, help="to score")
    parser.add_argument("--precision", choices=PRECISIONS, help="run only this one, here")
    args = parser.parse_args()
    if args.precision:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
        print(json.dumps({"precision": args.precision, **measure(args)}))
        return 0
    command = [sys.executable, *sys.argv, "--precision"]
    return int(any(subprocess.call([*command, precision]) for precision in PRECISIONS))


if __name__ == "__main__":
    sys.exit(main())
