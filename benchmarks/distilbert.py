"""Fine-tunes the pretrained DistilBERT from raw text, under a cap that the original fails.

    .venv-hub/bin/python benchmarks/distilbert.py

It downloads 268 MB from Hugging Face, and runs on the CPU. Each stage has a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PRESET = "hf://distilbert/distilbert-base-uncased"
MIB = 2**20
OPINIONS = [("wonderful", "dreadful"), ("a delight", "a bore"), ("superb", "awful")]
THINGS = ["film", "meal", "hotel", "book", "concert", "trip", "play", "service"]


def reviews(rows: int) -> tuple[list[str], list[int]]:
    labels = [row % 2 for row in range(rows)]
    texts = [
        f"The {THINGS[row // 2 % 8]} was {OPINIONS[row % 3][label]}. " * (1 + row % 20)
        for row, label in enumerate(labels)
    ]
    return texts, labels


def task(args: argparse.Namespace) -> str:
    return f"TextClassifier(num_classes=2, sequence_length={args.tokens})"


def rewrite(args: argparse.Namespace) -> dict[str, Any]:
    import shrink

    options = {"batch_size": args.batch_size, "device": "cpu", "allow": "exact"}
    data = reviews(args.batch_size)
    small = shrink.rewrite(PRESET, args.cap, task=task(args), data=data, **options)
    small.save(args.file)
    report = shrink.report(small).to_dict()
    return {
        "passes": [each["name"] for each in report["passes"]],
        "estimated_bytes": [report[key]["peak_bytes"] for key in ("before", "after")],
        **{k: report["validation"][k] for k in ("measured_peak_bytes", "relative_error", "notes")},
    }


def train(args: argparse.Namespace) -> dict[str, Any]:
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(int(args.cap) // MIB)
    import tensorflow as tf

    import shrink

    # Claim one region at the start, as a GPU's allocator does.
    tf.raw_ops.Empty(shape=[int(args.cap) // MIB - 2, MIB], dtype=tf.uint8)
    is_original = args.stage == "original"
    model = shrink.load(PRESET, task=task(args)) if is_original else shrink.load(args.file)
    tf.config.experimental.reset_memory_stats("CPU:0")
    texts, labels = reviews(args.batch_size)
    try:
        run = model.fit(texts, labels, args.batch_size, epochs=args.steps, verbose=0)
    except tf.errors.ResourceExhaustedError:
        return {"out_of_memory": True}
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    return {"out_of_memory": False, "peak_bytes": peak, "losses": run.history["loss"]}


STAGES = {"original": train, "rewrite": rewrite, "rewritten": train}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=2e9, help="in bytes")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--stage", choices=STAGES, help="run only this one, here")
    parser.add_argument("--file", default="distilbert.keras", help="for a single stage")
    args = parser.parse_args()
    if args.stage:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}
        start, found = time.monotonic(), STAGES[args.stage](args)
        print(
            json.dumps({"stage": args.stage, **found, "seconds": round(time.monotonic() - start)})
        )
        return int(found.get("out_of_memory", False) != (args.stage == "original"))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--file", str(Path(folder, "model.keras"))]
        return int(any(subprocess.call([*command, "--stage", stage]) for stage in STAGES))


if __name__ == "__main__":
    sys.exit(main())
