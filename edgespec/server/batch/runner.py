"""Answers a file of requests, as the server would answer each of them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from edgespec import Stream
from edgespec.engine.stream import Multiplexer, Update
from edgespec.errors import SetupError
from edgespec.llama.files.purpose import Purpose
from edgespec.progress import Progress
from edgespec.server.apis.body_limits import MAX_BYTES_WITH_IMAGES
from edgespec.server.batch.files import BatchFiles, Line
from edgespec.server.completion import Completion
from edgespec.server.encodings import wrong_model
from edgespec.server.errors import ApiError
from edgespec.server.service import Service

STAGE = "Requests"
ROUTES = dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), "generation")
ROUTES |= {"/v1/embeddings": "embedding", "/v1/rerank": "reranking"}


@dataclass(eq=False)
class Job:
    line: Line
    completion: Completion
    streams: list[Stream] = field(default_factory=list)  # that are open
    has_failed: bool = False


def request_of(line: Line, model: str, purpose: Purpose) -> tuple[str, bytes]:
    """Its route and its body, if it is for a model of that purpose."""
    if not line.text:
        raise ApiError(400, f"It is longer than the limit of {MAX_BYTES_WITH_IMAGES >> 20} MiB. Send less.")
    try:
        fields = json.loads(line.text.decode())
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ApiError(
            400, f"It is not JSON in UTF-8: {reason}. Put one object on each line.", None, "invalid_json"
        ) from error
    if not line.custom_id:
        raise ApiError(400, "It must be an object whose custom_id is a text.", "custom_id")
    if line.owner != line.number:
        message = f"Line {line.owner} has the custom_id {line.custom_id!r} too. Give each line its own."
        raise ApiError(400, message, "custom_id", "duplicate_custom_id")
    if fields.get("method") != "POST":
        raise ApiError(400, 'Its method must be "POST".', "method")
    if not isinstance(route := fields.get("url"), str) or route not in ROUTES:
        own = (route for route, needed in ROUTES.items() if needed == purpose)
        raise ApiError(400, f"Its url must be {' or '.join(own)}.", "url", "invalid_url")
    if ROUTES[route] != purpose:
        raise ApiError(400, wrong_model(model, purpose, route).message, "url", "wrong_model")
    return route, json.dumps(fields.get("body")).encode()


def completion_of(service: Service, line: Line) -> Completion:
    completion = Completion(service, *request_of(line, service.name, "generation"))
    if completion.is_streamed:
        raise ApiError(400, "A reply in a file cannot be streamed. Leave out stream.", "stream")
    return completion


class Batch:
    def __init__(self, service: Service, files: BatchFiles, model_digest: str | None, progress: Progress) -> None:
        self._service, self._files, self._model_digest, self._progress = service, files, model_digest, progress

    def run(self) -> None:
        choices = self._choices()
        with Multiplexer[Job]() as reader:
            while True:
                while len(reader.streams) < self._service.engine.parallel and (choice := next(choices, None)):
                    reader.add(*choice)
                self._show_progress()
                if not reader.streams:
                    return
                for job, update in reader.step():
                    if update.has_ended:
                        self._end_choice(job, update)

    def _choices(self) -> Iterator[tuple[Stream, Job]]:
        """A line is looked at only when there is room for it."""
        for line in self._files.unanswered():
            try:
                job = Job(line, completion_of(self._service, line))
            except Exception as error:
                self._write_error(line, error, is_the_lines_fault=True)
                self._show_progress()
                continue
            while job.completion.has_unopened and not job.has_failed:
                try:
                    job.streams.append(job.completion.open_next()[1])
                except Exception as error:
                    self._fail(job, error, is_the_lines_fault=True)
                else:
                    yield job.streams[-1], job

    def _end_choice(self, job: Job, update: Update) -> None:
        job.streams.remove(update.stream)
        if update.error:
            self._fail(job, update.error, is_the_lines_fault=False)
        elif not (job.streams or job.completion.has_unopened or job.has_failed):
            body = job.completion.shape.whole(job.completion.replies)
            assert isinstance(body, dict)  # only llama-server's own routes give a list
            self._files.write_response(job.line, body, self._model_digest)

    def _fail(self, job: Job, error: Exception, is_the_lines_fault: bool) -> None:
        if not job.has_failed:
            job.has_failed = True
            self._write_error(job.line, error, is_the_lines_fault)
            for stream in job.streams:
                stream.cancel()

    def _write_error(self, line: Line, error: Exception, is_the_lines_fault: bool) -> None:
        if isinstance(error, SetupError | MemoryError):
            raise error  # the job stops, so that the next run can still answer this line
        self._files.write_error(line, ApiError.of(error, is_the_lines_fault))

    def _show_progress(self) -> None:
        self._progress(STAGE, self._files.answered, self._files.total)
