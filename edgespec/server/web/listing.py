"""The routes that list the models, say which are running, and unload one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from edgespec.server.apis.fields import read_json
from edgespec.server.apis.shape import Json
from edgespec.server.errors import ApiError
from edgespec.server.model_facts import Described, described
from edgespec.server.offered import Models, Offered, Running
from edgespec.server.web.endpoints import Route
from edgespec.server.web.guards import read_body


def listed(models: Sequence[Offered], running: Sequence[Running]) -> list[Json]:
    """With llama-server's fields. A model that is not loaded may get less context than this, if memory is short."""
    loaded = {one.offered.settings.name: one.context_size for one in running}

    def entry(model: Described) -> Json:
        own, file = model.offered.settings, model.file
        context = loaded.get(own.name) or own.loading.get("context_size") or file.trained_context
        sizes = {"n_vocab": file.vocab_size, "n_embd": file.width, "n_params": file.parameters, "size": file.size}
        return {
            "id": model.offered.name,
            "object": "model",
            "created": int(model.modified),
            "owned_by": "edgespec",
            "purpose": file.purpose,
            "context_length": context,
            "architecture": {"input_modalities": ["text", *["image"] * bool(model.projector)]},
            "meta": {"n_ctx": context, "n_ctx_train": file.trained_context, **sizes},
        }

    return list(map(entry, described(models)))


def as_json(running: Running) -> Json:
    """JSON has no infinity, so a model that stays for good has null seconds left."""
    own = {field.name: getattr(running, field.name) for field in fields(running) if field.name != "offered"}
    left = None if math.isinf(running.seconds_left) else running.seconds_left
    return {"model": running.offered.settings.name, **own, "seconds_left": left}


def routes_for(models: Models) -> Iterator[Route]:
    async def all_models(_: Request) -> Response:
        data = await run_in_threadpool(listed, await run_in_threadpool(models.offered), models.running())
        return JSONResponse({"object": "list", "data": data})

    async def one_model(request: Request) -> Response:
        offered = await run_in_threadpool(models.find, request.path_params["name"], exactly=True)
        return JSONResponse((await run_in_threadpool(listed, [offered], models.running()))[0])

    async def running(_: Request) -> Response:
        return JSONResponse({"models": list(map(as_json, models.running()))})

    async def unload(request: Request) -> Response:
        if not isinstance(name := read_json(await read_body(request, lambda _: None)).get("model"), str):
            raise ApiError(400, "model must be the name of a model.", "model")
        return JSONResponse({"success": True, "was_running": await models.unload(name)})

    yield Route("GET", "/v1/models", all_models)
    yield Route("GET", "/v1/models/{name:path}", one_model)
    yield Route("GET", "/running", running)
    yield Route("POST", "/models/unload", unload)
