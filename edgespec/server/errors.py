"""The one place where a failure becomes an error, in OpenAI's shape."""

import logging

from edgespec import EdgespecError, PromptTooLongError
from edgespec.sampling.grammar import GrammarError

log = logging.getLogger("edgespec.server")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.message = message.encode(errors="replace").decode()  # it may quote half a character from the request

    @staticmethod
    def of(error: BaseException, is_the_requests_fault: bool = True) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, EdgespecError):
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            return ApiError(
                400 if is_the_requests_fault or isinstance(error, GrammarError) else 500, str(error), code=code
            )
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
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
