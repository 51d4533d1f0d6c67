"""A folder of lowered steps, each with a JSON file of what is known about it.

A name is WORKLOAD.METHOD, as in `denoiser.plain`, `denoiser.shrink-4GB` or
`denoiser.accumulation-4`. Whatever is deleted is made again, and nothing else is.
"""

import hashlib
import json
from pathlib import Path

import xla
from measure import Facts, Job, lower


def name_of(job: Job) -> str:
    if job.rival:
        return f"{job.case}.{job.rival}-{job.setting}"
    return f"{job.case}.shrink-{job.budget / 1e9:g}GB" if job.budget else f"{job.case}.plain"


class Programs:
    def __init__(self, folder: Path, *, make: bool = True) -> None:
        self.folder, self.make = folder, make
        folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, job: Job) -> Facts:
        """The compiled peak, and the modelled time of one update."""
        name = name_of(job)
        facts = self.read(name)
        if facts is None:
            if not self.make:
                return {"error": "not made"}
            program = self.folder / f"{name}.mlir"
            facts = lower(job, program) | {"name": name}
            if "error" not in facts:
                digest = hashlib.sha256(program.read_bytes()).hexdigest()
                facts |= {"program": program.name, "digest": digest}
            if "error" not in facts or facts.get("final"):
                self._write(facts)
        return self._compiled(facts)

    def on_card(self, job: Job, card_bytes: float) -> Facts:
        """The same step, where XLA knows the card to be so small, and recomputes by itself."""
        name, whole = f"{job.case}.xla-{card_bytes / 1e9:g}GB", self(job)
        if "error" in whole:
            return whole
        facts = self.read(name)
        if facts is None or facts["digest"] != whole["digest"]:
            facts = {key: whole[key] for key in ("program", "digest")}
            facts |= {"name": name, "card_bytes": int(card_bytes)}
        return self._compiled(facts)

    def read(self, name: str) -> Facts | None:
        path = self.folder / f"{name}.json"
        facts = json.loads(path.read_text()) if path.exists() else None
        lost = facts and "program" in facts and not (self.folder / facts["program"]).exists()
        return None if lost else facts

    def show(self, workload: str, fitting: dict[str, bool]) -> None:
        """Tell replay.py which of its steps the table has, and whether each is within budget."""
        for path in sorted(self.folder.glob(f"{workload}.*.json")):
            if facts := self.read(path.stem):
                self._write(facts | {"shown": path.stem in fitting, "fits": fitting.get(path.stem)})

    def _compiled(self, facts: Facts) -> Facts:
        if "error" in facts or "peak_bytes" in facts:
            return facts
        if not self.make:
            return {"error": "not made"}
        card_bytes = facts.get("card_bytes", xla.UNLIMITED)
        facts = facts | xla.examine(self.folder / facts["program"], card_bytes)
        if "error" not in facts:  # a failure may be the machine's, so it is not kept
            # All micro-steps but the last only add to the gradients.
            adding = (facts.get("micro_steps", 1) - 1) * facts["shortest_seconds"]
            facts["update_seconds"] = facts["modelled_seconds"] + adding
            self._write(facts)
        return facts

    def _write(self, facts: Facts) -> None:
        partial = self.folder / f"{facts['name']}.partial"
        partial.write_text(json.dumps(facts) + "\n")
        partial.replace(partial.with_suffix(".json"))
