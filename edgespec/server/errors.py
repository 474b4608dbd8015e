"""The one place where a failure becomes a response, in OpenAI's shape."""

import logging

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from edgespec import EdgespecError, PromptTooLongError

log = logging.getLogger("edgespec.server")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: BaseException, is_the_requests_fault: bool = True) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            routes = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
            return ApiError(error.status_code, f"{error.detail}. The routes are {routes}.")
        if isinstance(error, EdgespecError):
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            return ApiError(400 if is_the_requests_fault else 500, str(error), code=code)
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
        message = str(self).encode(errors="replace").decode()  # it may quote half a character from the request
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)
