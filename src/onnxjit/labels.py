"""How a model's own node is referred to, also from the nodes and kernels that it becomes."""

from typing import Self


class Label(str):
    """A node's identity. As text it reads as in "Conv node 'stem'", which is how messages and users get it."""

    op_type: str
    name: str  # its first output's, if it has none of its own
    domain: str

    def __new__(cls, op_type: str, name: str, domain: str = "") -> Self:
        label = super().__new__(cls, f"{op_type} node {name!r}")
        label.op_type, label.name, label.domain = op_type, name, domain
        return label

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.op_type, self.name, self.domain

    @classmethod
    def of(cls, text: str) -> "Label":
        """Providers may label their steps with text of their own."""
        return text if isinstance(text, Label) else cls(text, "")
