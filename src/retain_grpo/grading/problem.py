"""A problem: what a model is asked, and what a grader needs to judge its response."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Problem:
    """One question with its gold answer.

    `id` pairs the problem across evaluations. The last two fields are passed to a reward function.
    """

    id: str
    text: str
    ground_truth: Any
    messages: list[dict[str, Any]] | None = None  # None for a bare question, which still needs its instruction
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)

    def conversation(self, instruction: str) -> list[dict[str, Any]]:
        """The messages to give a model. `instruction` follows a bare question only."""
        content = f"{self.text}\n\n{instruction}" if instruction else self.text
        return self.messages or [{"role": "user", "content": content}]

    def with_default_source(self, data_source: str) -> "Problem":
        return self if self.data_source else replace(self, data_source=data_source)

    def transcript(self) -> str:
        """The prompt for a person to read."""
        if self.messages is None:
            return self.text
        return "\n".join(f"{turn.get('role')}: {turn['content']}" for turn in self.messages)
