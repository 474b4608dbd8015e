"""The body of /api/show and /api/pull."""

from edgespec.server.apis.fields import Fields
from edgespec.server.errors import ApiError


class Named(Fields):
    model: str | None = None
    name: str | None = None  # as older clients have it
    verbose: bool | None = None
    stream: bool | None = None

    def takes(self, name: str, value: object) -> bool:
        return True  # no other key bears on which model is meant

    @property
    def meant(self) -> str:
        if not (name := self.model or self.name):
            raise ApiError(400, "model is required. Give a name from /api/tags.", "model")
        return name
