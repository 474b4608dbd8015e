"""The one place where a failure becomes an error, in OpenAI's shape, Anthropic's or Ollama's."""

import logging
import re

from edgespec import EdgespecError, PromptTooLongError
from edgespec.errors import with_flags
from edgespec.sampling.grammar import GrammarError

log = logging.getLogger("edgespec.server")
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message := with_flags(message))
        self.status, self.param, self.code = status, param, code
        self.message = message.encode(errors="replace").decode()  # it may quote half a character from the request
        self.sizes: tuple[int, int] | None = None  # of a prompt that is too long, and of the context

    @staticmethod
    def of(error: BaseException, is_the_requests_fault: bool = True) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, PromptTooLongError):
            too_long = ApiError(400, str(error), code="context_length_exceeded")
            too_long.sizes = error.sizes
            return too_long
        if isinstance(error, EdgespecError):
            status = 400 if is_the_requests_fault or isinstance(error, GrammarError) else 500
            field = re.search(r"`(\w+)", with_flags(str(error)))
            return ApiError(status, str(error), field[1] if field and status == 400 else None)
        log.error("A request failed", exc_info=error)
        return ApiError(500, "The server failed; its log has the cause.")

    def body(self) -> dict[str, object]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        # Clients know a prompt that is too long by these words, and by those below.
        lead = f"This model's maximum context length is {self.sizes[1]} tokens. " if self.sizes else ""
        return {"error": {"message": lead + self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, object]:
        lead = f"prompt is too long: {self.sizes[0]} tokens > {self.sizes[1] - 1} maximum. " if self.sizes else ""
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Anthropic's tool runner asks for a thread by default. Told this, it sends whole conversations instead.
        details = {"details": {"error_code": "thread_unsupported_request"}} if self.param == "thread" else {}
        return {"type": "error", "error": {"type": kind, "message": lead + self.message, **details}}

    def ollama_body(self) -> dict[str, object]:
        return {"error": self.message}
