"""What a stage found, as a frozen model."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    """The figures that a stage found, apart from its tables and tensors. They are stored as `facts.json`.

    Results that earlier releases stored must still open. So give every new field a default, and keep a field's stored
    name, with an alias if need be. JSON has no NaN, so a figure that could not be measured is None.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=False,
        defer_build=True,
    )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read a stored result. A key that the class no longer has is passed over."""
        keeps_other_keys = cls.model_config.get("extra") == "allow"
        return cls.model_validate(stored, extra=None if keeps_other_keys else "ignore")

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
