"""What an export produced, and what was measured."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shrink.sizes import format_size


@dataclass(frozen=True)
class ExportReport:
    """The file that an export wrote, and how it ran. What was not measured is None."""

    path: str
    precision: str
    size_bytes: int  # with the external weights, where there are any
    error: float  # the largest difference from Keras, as a share of the largest output
    latency_seconds: float | None  # of one batch
    peak_bytes: int | None  # of a session that runs that batch
    provider: str  # the one that really ran
    batch_size: int = 1
    session_options: dict[str, Any] = field(default_factory=dict)
    quality: dict[str, Any] | None = None  # metric, before, after
    notes: tuple[str, ...] = ()

    def with_notes(self, *notes: str) -> "ExportReport":
        return replace(self, notes=(*self.notes, *notes))

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "notes": list(self.notes)}

    def __str__(self) -> str:
        latency, peak, quality = self.latency_seconds, self.peak_bytes, self.quality
        rows = {
            "Size": f"{format_size(self.size_bytes)} in {self.precision}",
            "Error": f"{self.error:.2g} (relative, against Keras)",
            "Quality": quality and "{metric} {before:.4g} -> {after:.4g}".format(**quality),
            "Latency": latency and f"{latency * 1000:.4g} ms for a batch of {self.batch_size}",
            "Peak memory": peak and format_size(peak),
            "Provider": self.provider,
        }
        if self.precision == "float32":
            del rows["Quality"]
        lines = [f"  {name:<12} {value or 'not measured'}" for name, value in rows.items()]
        return "\n".join([f"Wrote {self.path}", *lines, *(f"  Note: {n}" for n in self.notes)])
