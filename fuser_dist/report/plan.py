"""`Plan`: one rank's plan, as users see it."""

from dataclasses import fields
from typing import Self

from fuser_dist.plan.plan import RankPlan
from fuser_dist.report.page import Page, page
from fuser_dist.report.text import as_text


class Plan(RankPlan):
    """The steps, collectives, memory and estimated time of one rank. It prints as a program."""

    @classmethod
    def of(cls, plan: RankPlan) -> Self:
        return cls(*(getattr(plan, own.name) for own in fields(plan)))

    def explain(self, all_tensors: bool = False) -> str:
        """The text that `print` shows. `all_tensors` adds the intermediate ones."""
        return as_text(self, all_tensors)

    def to_html(self) -> Page:
        """One self-contained page, with pictures of the timeline and of the shards."""
        return page(f"Plan of rank {self.rank}", {"program": self})

    def _repr_html_(self) -> str:
        return self.to_html()._repr_html_()

    def __repr__(self) -> str:
        return self.explain()
