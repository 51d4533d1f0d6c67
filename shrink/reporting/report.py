"""What shrink did to a model, as data, text and a page."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from shrink.reporting import page, text
from shrink.reporting.contents import ReportData


class Report:
    """What changed, why, and what was measured."""

    def __init__(self, stored: Mapping[str, object]) -> None:
        self._contents = cast(ReportData, stored)

    def to_dict(self) -> dict[str, Any]:
        """The contents of `report.json`."""
        return copy.deepcopy(dict(self._contents))

    def to_html(self) -> str:
        """The contents of `report.html`: one page that needs no other file."""
        return page.render(self._contents)

    def _repr_html_(self) -> str:
        return page.render_for_notebook(self._contents)

    def __str__(self) -> str:
        return "\n".join(text.lines(self._contents))

    __repr__ = __str__
