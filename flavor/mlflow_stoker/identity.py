"""Which logged model is running, in the registry's terms."""

import re
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Identity:
    """A model that was saved to a folder has none of these, and an unregistered one only an id."""

    registered_name: str | None = None
    version: str | None = None
    model_id: str | None = None

    @classmethod
    def of(cls, uri: str, model_uuid: str | None) -> Self:
        """`uri` is resolved. A model that was logged to a store has its id as its `model_uuid`."""
        found = re.fullmatch(r"models:(?://[^/]+)?/([^/]+)/(\d+)", uri)
        model_id = model_uuid if model_uuid and model_uuid.startswith("m-") else None
        return cls(found[1], found[2], model_id) if found else cls(model_id=model_id)

    def known(self) -> dict[str, str]:
        return {key: value for key, value in vars(self).items() if value}
